/* Every kind of layer, through the calls that do not ask for its format. */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/checkpoint/fixture.h"

#define PACKED TEST_DATA "/packed/"
#define VARIANTS TEST_DATA "/variants/"
#define DOWN "model.layers.0.mlp.down_proj"
#define EXPERTS "model.layers.0.mlp.experts"
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

enum { ROWS = 5, GAP = 3, GUARD = 0x5A };

static const char *const packed_names[] = {
    "awq",      "ct-fp8",    "ct-int4",       "ct-int4-asym", "ct-int8",        "ct-mxfp4",
    "ct-nvfp4", "fp8-block", "gpt-oss-mxfp4", "gptq",         "gptq-act-order", "modelopt-nvfp4"};

static kbit_checkpoint *open_in(const char *folder, const char *name, const char *ending) {
    scratch_path path;
    snprintf(path.text, sizeof path.text, "%s%s%s", folder, name, ending);
    return open_checkpoint(path.text);
}

static kbit_checkpoint_info info_of(const kbit_checkpoint *model) {
    kbit_checkpoint_info info = {.struct_size = sizeof info};
    assert_ok(kbit_checkpoint_get_info(model, &info));
    return info;
}

static const kbit_layer *load_named(const fixture *test, const char *path, const char *name) {
    kbit_checkpoint *model = open_checkpoint(path);
    const kbit_layer *layer;
    assert_ok(kbit_layer_load_named(model, name, test->device, KBIT_F32, &layer));
    kbit_checkpoint_close(model);
    return layer;
}

/* In two parts, so that one starts inside the layer. */
static float *decode(const kbit_layer *layer) {
    float *weights = malloc(layer->n * layer->k * sizeof *weights);
    const int64_t cuts[] = {0, layer->n / 3, layer->n};
    for (int i = 0; i < 2; i++)
        assert_ok(kbit_layer_decode(layer,
                                    KBIT_ARGS(kbit_layer_decode_args, .dtype = KBIT_F32,
                                              .first_row = cuts[i], .rows = cuts[i + 1] - cuts[i],
                                              .output = weights + cuts[i] * layer->k),
                                    NULL));
    return weights;
}

/* `key` names dense weights in `vectors`, and from `skipped` bytes on those in the model. */
static void expect_weights(const fixture *test, const kbit_checkpoint *model,
                           const kbit_checkpoint *vectors, const char *key, size_t skipped) {
    kbit_tensor_info info;
    float *expected = read_tensor(vectors, key, &info);
    const size_t suffix = info.rank == 2 ? strlen(".weight") : 0;
    char *name = strndup(key + skipped, strlen(key) - skipped - suffix);
    const kbit_layer *layer;
    assert_ok(kbit_layer_load_named(model, name, test->device, 0, &layer));
    assert_int_equal(layer->n * layer->k, info.count);
    float *weights = decode(layer);
    /* compressed-tensors divides where the layer multiplies by a rounded reciprocal. */
    const bool divides = layer->format == KBIT_FORMAT_NVFP4 &&
                         strcmp(info_of(model).quant_method, "compressed-tensors") == 0;
    for (int64_t i = 0; i < info.count; i++) {
        const int64_t n = layer->groups ? layer->n / layer->groups : 0;
        const int64_t row = i / layer->k;
        const float want = expected[n ? (row / n * layer->k + i % layer->k) * n + row % n : i];
        if (!(fabsf(weights[i] - want) <= (divides ? 0x1p-22F * fabsf(want) : 0)))
            fail_msg("%s[%lld] is %g, not %g", key, (long long)i, weights[i], want);
    }
    kbit_layer_destroy(layer);
    free(weights);
    free(name);
    free(expected);
}

static const char *tensor_name(const kbit_checkpoint *model, int64_t tensor) {
    kbit_tensor_info info = {.struct_size = sizeof info};
    assert_ok(kbit_checkpoint_get_tensor(model, tensor, &info));
    return info.name;
}

static void packed_layers_decode_as_their_libraries_do(void **state) {
    for (size_t i = 0; i < COUNT_OF(packed_names); i++) {
        kbit_checkpoint *model = open_in(TEST_DATA "/foreign/", packed_names[i], "");
        kbit_checkpoint *vectors =
            open_in(TEST_DATA "/foreign/", packed_names[i], ".expected.safetensors");
        expect_weights(*state, model, vectors, tensor_name(vectors, 0), 0);
        kbit_checkpoint_close(vectors);
        kbit_checkpoint_close(model);
    }
}

static float *random_rows(int64_t columns, uint64_t *seed) {
    float *values = malloc(ROWS * (columns + GAP) * sizeof *values);
    /* LLM.int8 holds these exactly, since each row has a 127. */
    for (int64_t i = 0; i < ROWS * (columns + GAP); i++)
        values[i] = (i % (columns + GAP) ? (float)(test_random(seed) % 255) - 127 : 127) / 64;
    return values;
}

/* Runs the product with a guarded workspace of just the planned size, or with none. */
static void run_product(const kbit_layer *layer, bool backward, bool lends, const float *in,
                        int64_t ld_in, float *out, int64_t ld_out, const int64_t *offsets) {
    const kbit_layer_multiply_args forward_args = {
        sizeof forward_args, KBIT_F32, 0, ROWS, in, ld_in, out, ld_out, offsets};
    const kbit_layer_backward_args backward_args = {
        sizeof backward_args, KBIT_F32, 0, ROWS, in, ld_in, out, ld_out, offsets};
    kbit_plan plan = {.struct_size = sizeof plan};
    assert_ok(backward ? kbit_layer_backward_query(layer, &backward_args, NULL, &plan)
                       : kbit_layer_multiply_query(layer, &forward_args, NULL, &plan));
    assert_true(*plan.kernel);
    const size_t bytes = plan.workspace_bytes;
    uint8_t *memory = memset(malloc(bytes + 2), GUARD, bytes + 2);
    const kbit_exec lent = {sizeof lent, .workspace = memory + 1, .workspace_bytes = bytes,
                            .flags = KBIT_EXEC_NO_STAGING};
    const kbit_exec *exec = lends ? &lent : NULL;
    assert_ok(backward ? kbit_layer_backward(layer, &backward_args, exec)
                       : kbit_layer_multiply(layer, &forward_args, exec));
    assert_true(memory[0] == GUARD && memory[bytes + 1] == GUARD);
    free(memory);
}

static void expect_product(const kbit_layer *layer, const float *weights, bool backward, bool lends,
                           const int64_t *offsets, uint64_t *seed) {
    const int64_t n = offsets ? layer->n / layer->groups : layer->n;
    const int64_t k = layer->k;
    const int64_t length = backward ? n : k;
    const int64_t width = backward ? k : n;
    float *in = random_rows(length, seed);
    float *out = calloc(ROWS * (width + GAP), sizeof *out);
    run_product(layer, backward, lends, in, length + GAP, out, width + GAP, offsets);
    for (int64_t row = 0, group = 0; row < ROWS; row++) {
        while (offsets && row >= offsets[group + 1])
            group++;
        for (int64_t i = 0; i < width; i++) {
            double sum = layer->bias && !backward ? ((const float *)layer->bias)[group * n + i] : 0;
            double size = fabs(sum);
            for (int64_t j = 0; j < length; j++) {
                const double term = (double)in[row * (length + GAP) + j] *
                                    weights[group * n * k + (backward ? j * k + i : i * k + j)];
                sum += term;
                size += fabs(term);
            }
            assert_true(fabs(out[row * (width + GAP) + i] - sum) <= 1e-5 * size);
        }
        assert_true(out[row * (width + GAP) + width] == 0);
    }
    free(in);
    free(out);
}

static void expect_products(const kbit_layer *layer, uint64_t *seed) {
    static const int64_t offsets[] = {0, 2, 2, 3, ROWS};
    float *weights = decode(layer);
    for (int backward = 0; backward < 2; backward++) {
        expect_product(layer, weights, backward, true, NULL, seed);
        expect_product(layer, weights, backward, false, NULL, seed);
        if (!layer->groups)
            continue;
        assert_int_equal(layer->groups, COUNT_OF(offsets) - 1);
        expect_product(layer, weights, backward, true, offsets, seed);
    }
    free(weights);
}

static void multiply_by_each_module(const fixture *test, kbit_checkpoint *model) {
    uint64_t seed = 1;
    assert_true(info_of(model).module_count > 0);
    for (int64_t i = 0; i < info_of(model).module_count; i++) {
        kbit_module_info module = {.struct_size = sizeof module};
        const kbit_layer *layer;
        assert_ok(kbit_checkpoint_get_module(model, i, &module));
        assert_int_equal(kbit_checkpoint_find_module(model, module.name), i);
        assert_ok(kbit_layer_load(model, i, test->device, KBIT_F32, &layer));
        assert_int_equal(layer->order != NULL, module.act_order);
        assert_int_equal(layer->bias != NULL, module.bias_tensor >= 0);
        expect_products(layer, &seed);
        kbit_layer_destroy(layer);
    }
    kbit_checkpoint_close(model);
}

static void variants_decode_and_multiply(void **state) {
    kbit_checkpoint *vectors = open_checkpoint(VARIANTS "expected.safetensors");
    int folders = 0;
    for (int64_t i = 0; i < info_of(vectors).tensor_count; i++) {
        const char *key = tensor_name(vectors, i);
        char *folder = strndup(key, strcspn(key, "/"));
        kbit_checkpoint *model = open_in(VARIANTS, folder, "");
        if (strstr(key, ".weight"))
            expect_weights(*state, model, vectors, key, strlen(folder) + 1);
        if (strstr(key, "/logits") && ++folders)
            multiply_by_each_module(*state, model);
        else
            kbit_checkpoint_close(model);
        free(folder);
    }
    assert_int_equal(folders, 14);
    kbit_checkpoint_close(vectors);
}

static void every_module_multiplies(void **state) {
    static const char *const others[] = {"packed/ct-int4-moe", "bnb-moe", "checkpoints/nf4-nested",
                                         "checkpoints/int8"};
    for (size_t i = 0; i < COUNT_OF(packed_names); i++)
        multiply_by_each_module(*state, open_in(PACKED, packed_names[i], ""));
    for (size_t i = 0; i < COUNT_OF(others); i++)
        multiply_by_each_module(*state, open_in(TEST_DATA "/", others[i], ""));
}

static void dense_layers_multiply(void **state) {
    const fixture *test = *state;
    uint64_t seed = 2;
    kbit_checkpoint *model = open_checkpoint(PACKED "gpt-oss-mxfp4");
    const scratch_path dense = in_scratch(test, "dense");
    assert_ok(kbit_checkpoint_dequantize(model, test->device,
                                         KBIT_ARGS(kbit_destination, .path = dense.text), NULL));
    const kbit_layer *packed = load_named(test, PACKED "gpt-oss-mxfp4", EXPERTS ".gate_up_proj");
    const kbit_layer *stack = load_named(test, dense.text, EXPERTS ".gate_up_proj");
    float *weights = decode(packed);
    assert_true(stack->format == KBIT_FORMAT_DENSE && stack->n == packed->n);
    assert_memory_equal(stack->dense, weights, stack->n * stack->k * sizeof *weights);
    assert_memory_equal(stack->bias, packed->bias, stack->n * sizeof *weights);
    expect_products(stack, &seed);

    const kbit_layer *linear =
        load_named(test, PACKED "gpt-oss-mxfp4", "model.layers.0.self_attn.k_proj");
    assert_true(linear->dense && linear->bias && !linear->groups);
    expect_products(linear, &seed);
    free(weights);
    kbit_layer_destroy(linear);
    kbit_layer_destroy(stack);
    kbit_layer_destroy(packed);
    kbit_checkpoint_close(model);
}

static void a_large_int8_layer_goes_backward_in_panels(void **state) {
    enum { N = 1 << 17, K = 70, SCALE_BYTES = N * sizeof(float) };
    const scratch_path path = in_scratch(*state, "int8");
    char header[256];
    const uint64_t length =
        snprintf(header, sizeof header,
                 "{\"m.SCB\":{\"dtype\":\"F32\",\"shape\":[%d],\"data_offsets\":[0,%d]},"
                 "\"m.weight\":{\"dtype\":\"I8\",\"shape\":[%d,%d],\"data_offsets\":[%d,%d]}}",
                 N, SCALE_BYTES, N, K, SCALE_BYTES, SCALE_BYTES + N * K);
    uint64_t seed = 3;
    float *data = malloc(SCALE_BYTES + N * K);
    for (int i = 0; i < N; i++)
        data[i] = (float)(1 + i % 3);
    for (int i = 0; i < N * K; i++)
        ((uint8_t *)(data + N))[i] = (uint8_t)test_random(&seed);
    FILE *file = fopen(path.text, "wb");
    fwrite(&length, sizeof length, 1, file);
    fputs(header, file);
    fwrite(data, 1, SCALE_BYTES + N * K, file);
    fclose(file);
    free(data);

    const kbit_layer *layer = load_named(*state, path.text, "m");
    kbit_plan plan = {.struct_size = sizeof plan};
    assert_ok(kbit_layer_backward_query(
        layer, KBIT_ARGS(kbit_layer_backward_args, .dtype = KBIT_F32), NULL, &plan));
    assert_true(plan.workspace_bytes < sizeof(float) * N * K);
    float *weights = decode(layer);
    expect_product(layer, weights, true, true, NULL, &seed);
    free(weights);
    kbit_layer_destroy(layer);
}

static void packed_layers_keep_their_stored_form(void **state) {
    static const struct {
        const char *folder;
        kbit_type4 type;
        kbit_dtype scale_dtype;
        int64_t block_size;
        bool has_zeros;
    } forms[] = {
        {PACKED "gptq", KBIT_INT4, KBIT_F16, 128, false},
        {PACKED "awq", KBIT_INT4, KBIT_F16, 128, true},
        {PACKED "ct-int4-asym", KBIT_INT4, KBIT_BF16, 32, true},
        {PACKED "ct-mxfp4", KBIT_MXFP4, 0, 32, false},
        {PACKED "ct-nvfp4", KBIT_NVFP4, 0, 16, false},
        {PACKED "fp8-block", KBIT_FP8, KBIT_F32, 128, false},
        {VARIANTS "ct-w8a8", KBIT_INT8, KBIT_BF16, 96, false},
        {VARIANTS "gptq-short-group", KBIT_INT4, KBIT_F16, 64, true},
    };
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        const kbit_layer *layer = load_named(*state, forms[i].folder, DOWN);
        const kbit_weight4 *weight = layer->order ? layer->sorted_weight4 : layer->weight4;
        assert_int_equal(weight->type, forms[i].type);
        assert_int_equal(weight->scale_dtype, forms[i].scale_dtype);
        assert_int_equal(weight->block_size, forms[i].block_size);
        assert_int_equal(weight->zero_points != NULL, forms[i].has_zeros);
        kbit_layer_destroy(layer);
    }
}

static void a_program_from_before_packed_modules_sees_none(void **state) {
    kbit_checkpoint *model = open_checkpoint(PACKED "gptq-act-order");
    kbit_checkpoint_info info = {.struct_size = offsetof(kbit_checkpoint_info, refusal)};
    kbit_tensor_info tensor = {.struct_size = offsetof(kbit_tensor_info, format)};
    kbit_module_info module = {.struct_size = offsetof(kbit_module_info, block_rows)};
    const int64_t codes = kbit_checkpoint_find_tensor(model, DOWN ".qweight");
    assert_ok(kbit_checkpoint_get_info(model, &info));
    assert_ok(kbit_checkpoint_get_tensor(model, codes, &tensor));
    assert_true(info.module_count == 0 && tensor.module == -1);
    assert_int_equal(kbit_checkpoint_get_module(model, 0, &module), KBIT_ERROR_UNSUPPORTED);
    tensor.struct_size = sizeof tensor;
    assert_ok(kbit_checkpoint_get_tensor(model, codes, &tensor));
    assert_true(tensor.module == 0 && tensor.format == KBIT_FORMAT_INT4);

    /* Whichever of its two ops it picks is refused, since neither knows of the order. */
    const kbit_layer *layer = load_named(*state, PACKED "gptq-act-order", DOWN);
    assert_true(!layer->weight4 && !layer->int8_codes);
    kbit_layer_destroy(layer);
    kbit_checkpoint_close(model);
}

static void the_plan_tells_of_missing_workspace(void **state) {
    static float x[384], y[128];
    const kbit_layer *layer = load_named(*state, PACKED "gptq-act-order", DOWN);
    const kbit_layer_multiply_args *args =
        KBIT_ARGS(kbit_layer_multiply_args, .dtype = KBIT_F32, .m = 1, .x = x, .y = y);
    kbit_exec exec = {.struct_size = sizeof exec};
    kbit_plan plan = {.struct_size = sizeof plan};
    assert_ok(kbit_layer_multiply_query(layer, args, &exec, &plan));
    assert_true(plan.route == KBIT_ROUTE_STAGED && plan.workspace_bytes >= sizeof x);
    exec.flags = KBIT_EXEC_NO_STAGING;
    plan.workspace_bytes = 0;
    assert_int_equal(kbit_layer_multiply(layer, args, &exec), KBIT_ERROR_UNSUPPORTED);
    assert_int_equal(kbit_layer_multiply_query(layer, args, &exec, &plan), KBIT_ERROR_UNSUPPORTED);
    exec.workspace_bytes = plan.workspace_bytes;
    exec.workspace = malloc(exec.workspace_bytes);
    assert_ok(kbit_layer_multiply_query(layer, args, &exec, &plan));
    assert_true(plan.route == KBIT_ROUTE_COMPOSED && plan.workspace_bytes == exec.workspace_bytes);
    free(exec.workspace);
    kbit_layer_destroy(layer);
}

#define assert_refused(call, words)                                                                \
    do {                                                                                           \
        assert_int_equal(call, KBIT_ERROR_ARGUMENT);                                               \
        if (!strstr(kbit_last_error(), words))                                                     \
            fail_msg("%s", kbit_last_error());                                                     \
    } while (0)
#define MULTIPLY(layer, ...)                                                                       \
    kbit_layer_multiply(layer, KBIT_ARGS(kbit_layer_multiply_args, __VA_ARGS__), NULL)
#define DECODE(layer, ...)                                                                         \
    kbit_layer_decode(layer, KBIT_ARGS(kbit_layer_decode_args, __VA_ARGS__), NULL)

static void bad_calls_are_refused(void **state) {
    static float x[384], y[384];
    const fixture *test = *state;
    const kbit_layer *sorted = load_named(test, PACKED "gptq-act-order", DOWN);
    const kbit_layer *dense = load_named(test, PACKED "gptq-act-order", "lm_head");
    const kbit_layer *int8 = load_named(test, CHECKPOINTS "int8", DOWN);
    assert_refused(MULTIPLY(NULL, .dtype = KBIT_F32), "layer_multiply: `layer`");
    assert_refused(kbit_layer_multiply(sorted, NULL, NULL), "args");
    assert_refused(MULTIPLY(sorted, .dtype = KBIT_F16, .m = 1, .x = x, .y = y), "f32");
    assert_refused(MULTIPLY(sorted, .dtype = KBIT_F32, .m = -1), "m is -1");
    assert_refused(MULTIPLY(sorted, .dtype = KBIT_F32, .m = INT64_MAX), "too many");
    assert_refused(MULTIPLY(sorted, .dtype = KBIT_F32, .m = 1, .y = y), "x is NULL");
    assert_refused(MULTIPLY(dense, .dtype = KBIT_F32, .offsets = (int64_t[]){0, 0}), "no stack");
    assert_refused(DECODE(sorted, .dtype = KBIT_F32, .first_row = 128, .rows = 1), "128");
    assert_refused(DECODE(dense, .dtype = KBIT_F16, .rows = 1, .output = y), "f32");
    assert_refused(kbit_layer_backward(int8,
                                       KBIT_ARGS(kbit_layer_backward_args, .dtype = KBIT_F32,
                                                 .m = 1, .dy = x, .dx = y, .ld_dx = 64),
                                       NULL),
                   "ld_dx");
    assert_ok(MULTIPLY(sorted, .dtype = KBIT_F32));

    kbit_checkpoint *model = open_checkpoint(PACKED "gptq");
    const kbit_layer *none;
    assert_refused(kbit_layer_load_named(model, "model.norm", test->device, 0, &none), "matrix");
    assert_refused(kbit_layer_load_named(model, "lm_head.weight", test->device, 0, &none),
                   "name of a tensor");
    assert_refused(
        kbit_checkpoint_quantize(model, test->device,
                                 KBIT_ARGS(kbit_destination, .path = in_scratch(test, "out").text),
                                 KBIT_ARGS(kbit_quantize_options, .format = KBIT_FORMAT_MXFP4)),
        "does not write mxfp4");
    kbit_checkpoint_close(model);
    kbit_layer_destroy(int8);
    kbit_layer_destroy(dense);
    kbit_layer_destroy(sorted);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(packed_layers_decode_as_their_libraries_do),
        cmocka_unit_test(variants_decode_and_multiply),
        cmocka_unit_test(every_module_multiplies),
        cmocka_unit_test(dense_layers_multiply),
        cmocka_unit_test(a_large_int8_layer_goes_backward_in_panels),
        cmocka_unit_test(packed_layers_keep_their_stored_form),
        cmocka_unit_test(a_program_from_before_packed_modules_sees_none),
        cmocka_unit_test(the_plan_tells_of_missing_workspace),
        cmocka_unit_test(bad_calls_are_refused),
    };
    return cmocka_run_group_tests(tests, fixture_setup, fixture_teardown);
}
