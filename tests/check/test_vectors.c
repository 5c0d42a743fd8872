/* Reproduces other libraries' results, from the folder in the argument or in $KBIT_TEST_DATA. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check/product.h"
#include "tests/check/vectors.h"

enum { MAX_CASES = 128, MAX_PATH = 4096 };

static element_type type_named(const kbit_tensor_info *info) {
    static const char *const names[] = {[ELEMENT_F32] = "F32", "F16", "BF16", "U8", "I8", "I32"};
    element_type type = ELEMENT_F32;
    while (type < ELEMENT_I64 && strcmp(names[type], info->type) != 0)
        type++;
    return type;
}

part part_of(const vector_case *c, const char *name) {
    char path[MAX_PATH];
    kbit_tensor_info info = {.struct_size = sizeof info};
    snprintf(path, sizeof path, "%s/%s", c->name, name);
    const int64_t tensor = kbit_checkpoint_find_tensor(c->file, path);
    if (tensor < 0)
        return (part){.type = ELEMENT_U8,
                      .shape = on_host(2, sizeof(int64_t)),
                      .values = on_host(1, sizeof(double))};
    assert_ok(kbit_checkpoint_get_tensor(c->file, tensor, &info));
    void *bytes = on_host(1, info.bytes);
    assert_ok(kbit_checkpoint_read_tensor(c->file, tensor, 0, info.bytes, bytes));
    part result = {type_named(&info), info.count, info.shape, upload(bytes, 1, info.bytes), NULL};
    result.values = download_as(result.type, result.memory, result.count);
    return result;
}

double parameter_of(const vector_case *c, const char *key) {
    return json_number_value(json_object_get(c->parameters, key));
}

void assert_holds(const void *memory, part want) {
    const double *got = download_as(want.type, memory, want.count);
    assert_true(want.count > 0);
    for (int64_t i = 0; i < want.count; i++)
        assert_near(got[i], want.values[i], 0.0);
}

static void *room_for(part like) {
    return on_device(like.count, element_size(like.type));
}

static void codebooks_vector(void **state) {
    static const char *const names[] = {"", "nf4", "fp4", "dynamic_signed", "dynamic_unsigned"};
    for (kbit_codebook_id id = KBIT_CODEBOOK_NF4; id <= KBIT_CODEBOOK_DYNAMIC_UNSIGNED; id++) {
        const part want = part_of(*state, names[id]);
        int size = 0;
        const float *values = kbit_codebook_values(id, &size);
        assert_int_equal(size, want.count);
        assert_memory_equal(values, download(want.memory, size, sizeof *values),
                            (size_t)size * sizeof *values);
    }
}

static kbit_type4 type4_of(const vector_case *c) {
    return strncmp(c->name, "nf4", 3) == 0 ? KBIT_NF4 : KBIT_FP4;
}

/* In a block of zeros bitsandbytes writes other codes, so there the code of zero is wanted. */
static part codes_of(const vector_case *c, int64_t bytes_per_block, int zero_byte) {
    const part codes = part_of(c, "codes");
    const part absmax = part_of(c, "absmax");
    for (int64_t i = 0; absmax.type == ELEMENT_F32 && i < codes.count; i++)
        if (absmax.values[i / bytes_per_block] == 0.0)
            codes.values[i] = zero_byte;
    return codes;
}

static void codec8_vector(const vector_case *c) {
    enum { ZERO_CODE = 127 };
    const int64_t block_size = (int64_t)parameter_of(c, "blocksize");
    const part input = part_of(c, "input");
    const part codes = codes_of(c, block_size, ZERO_CODE);
    const part absmax = part_of(c, "absmax");
    const kbit_quantize8_args *encode =
        KBIT_ARGS(kbit_quantize8_args, .dtype = (kbit_dtype)input.type, .count = input.count,
                  .block_size = block_size, .input = input.memory, .codes = room_for(codes),
                  .absmax = room_for(absmax));
    assert_ok(kbit_quantize8(device, encode, NULL));
    assert_holds(encode->codes, codes);
    assert_holds(encode->absmax, absmax);
    const kbit_dequantize8_args *decode =
        KBIT_ARGS(kbit_dequantize8_args, .dtype = encode->dtype, .count = input.count,
                  .block_size = block_size, .codes = codes.memory, .absmax = absmax.memory,
                  .output = room_for(input));
    assert_ok(kbit_dequantize8(device, decode, NULL));
    assert_holds(decode->output, part_of(c, "output"));
}

/* Encodes `input` to the case's codes, decodes those to `output`, and returns them as a weight. */
static kbit_weight4 round_trip4(const vector_case *c, part input, part output) {
    const int64_t block_size = (int64_t)parameter_of(c, "blocksize");
    const part codes = codes_of(c, block_size / 2, type4_of(c) == KBIT_NF4 ? 0x77 : 0);
    const part scales = part_of(c, "absmax");
    const part nested_absmax = part_of(c, "nested_absmax");
    const part offset = part_of(c, "nested_offset");
    kbit_quantize4_args *encode =
        KBIT_ARGS(kbit_quantize4_args, .dtype = (kbit_dtype)input.type, .type = type4_of(c),
                  .count = input.count, .block_size = block_size, .input = input.memory,
                  .codes = room_for(codes));
    kbit_weight4 weight = {.struct_size = sizeof weight,
                           .type = encode->type,
                           .block_size = block_size,
                           .codes = codes.memory};
    if (offset.memory) {
        encode->scale_codes = room_for(scales);
        encode->nested_absmax = room_for(nested_absmax);
        encode->nested_offset = room_for(offset);
        weight.scale_codes = scales.memory;
        weight.nested_absmax = nested_absmax.memory;
        weight.nested_offset = (float)offset.values[0];
    } else {
        encode->absmax = room_for(scales);
        weight.absmax = scales.memory;
    }
    assert_ok(kbit_quantize4(device, encode, NULL));
    assert_holds(encode->codes, codes);
    assert_holds(offset.memory ? encode->scale_codes : (void *)encode->absmax, scales);
    if (offset.memory) {
        /* bitsandbytes takes the mean in f32, which may leave it one unit in the last place off. */
        const double unit = element_spacing(ELEMENT_F32, offset.values[0]);
        const double *got = download_as(ELEMENT_F32, encode->nested_absmax, nested_absmax.count);
        assert_near(*download_as(ELEMENT_F32, encode->nested_offset, 1), offset.values[0], unit);
        for (int64_t i = 0; i < nested_absmax.count; i++)
            assert_near(got[i], nested_absmax.values[i], unit);
    }
    const kbit_dequantize4_args *decode =
        KBIT_ARGS(kbit_dequantize4_args, .dtype = encode->dtype, .count = input.count,
                  .weight = &weight, .output = room_for(output));
    assert_ok(kbit_dequantize4(device, decode, NULL));
    assert_holds(decode->output, output);
    return weight;
}

static void mxfp4_vector(void **state) {
    const part output = part_of(*state, "output");
    const kbit_weight4 *weight = KBIT_ARGS(kbit_weight4, .type = KBIT_MXFP4, .block_size = 32,
                                           .codes = part_of(*state, "codes").memory,
                                           .scale_codes = part_of(*state, "scales").memory);
    const kbit_dequantize4_args *decode =
        KBIT_ARGS(kbit_dequantize4_args, .dtype = KBIT_F32, .count = output.count, .weight = weight,
                  .output = room_for(output));
    assert_ok(kbit_dequantize4(device, decode, NULL));
    assert_holds(decode->output, output);
}

static void quantize_vector(void **state) {
    const vector_case *c = *state;
    if (strncmp(c->name, "dynamic8", strlen("dynamic8")) == 0)
        codec8_vector(c);
    else
        round_trip4(c, part_of(c, "input"), part_of(c, "output"));
}

static void assert_product(const void *memory, part want) {
    assert_near(relative_error(download_as(want.type, memory, want.count), want.values, want.count),
                0.0, product_tolerance(want.type));
}

static void matmul4_vector(void **state) {
    const vector_case *c = *state;
    const kbit_weight4 weight = round_trip4(c, part_of(c, "weight"), part_of(c, "dequantized"));
    const part x = part_of(c, "x");
    const part y = part_of(c, "y");
    kbit_matmul4_args *args = KBIT_ARGS(
        kbit_matmul4_args, .dtype = (kbit_dtype)x.type, .m = x.shape[0], .n = y.shape[1],
        .k = x.shape[1], .x = x.memory, .weight = &weight, .bias = part_of(c, "bias").memory);
    for (int lend = 0; lend < 2; lend++) {
        args->y = room_for(y);
        assert_ok(kbit_matmul4(device, args, lend ? with_workspace(KBIT_OP_MATMUL4, args) : NULL));
        assert_product(args->y, y);
    }
}

static void assert_rows_quantize(part x, double threshold, part codes, part absmax) {
    const kbit_int8_quantize_args *args = KBIT_ARGS(
        kbit_int8_quantize_args, .dtype = (kbit_dtype)x.type, .rows = x.shape[0],
        .columns = x.shape[1], .threshold = threshold, .x = x.memory, .codes = room_for(codes),
        .absmax = room_for(absmax), .outliers = on_device(x.shape[1], 1));
    assert_ok(kbit_int8_quantize(device, args, NULL));
    assert_holds(args->codes, codes);
    assert_holds(args->absmax, absmax);
}

static void assert_outliers(part x, double threshold, part columns) {
    const kbit_int8_outliers_args *args = KBIT_ARGS(
        kbit_int8_outliers_args, .dtype = (kbit_dtype)x.type, .rows = x.shape[0],
        .columns = x.shape[1], .threshold = threshold, .x = x.memory,
        .outliers = on_device(x.shape[1], 1), .indices = on_device(x.shape[1], sizeof(int64_t)),
        .count = on_device(1, sizeof(int64_t)));
    assert_ok(kbit_int8_outliers(device, args, NULL));
    assert_int_equal(*download_as(ELEMENT_I64, args->count, 1), columns.count);
    if (columns.count)
        assert_holds(args->indices, columns);
}

static void int8_vector(void **state) {
    const vector_case *c = *state;
    const double threshold = parameter_of(c, "threshold");
    const part x = part_of(c, "x");
    const part x_codes = part_of(c, "x_codes");
    const part x_absmax = part_of(c, "x_absmax");
    const part w = part_of(c, "weight_codes");
    const part w_absmax = part_of(c, "weight_absmax");
    const part product = part_of(c, "product");
    const part y = part_of(c, "y");
    assert_rows_quantize(part_of(c, "weight"), 0.0, w, w_absmax);
    assert_rows_quantize(x, threshold, x_codes, x_absmax);
    assert_outliers(x, threshold, part_of(c, "outlier_columns"));

    const kbit_int8_matmul_args *exact =
        KBIT_ARGS(kbit_int8_matmul_args, .m = x.shape[0], .n = w.shape[0], .k = x.shape[1],
                  .x = x_codes.memory, .w = w.memory, .product = room_for(product));
    assert_ok(kbit_int8_matmul(device, exact, NULL));
    assert_holds(exact->product, product);

    const kbit_int8_linear_args *layer =
        KBIT_ARGS(kbit_int8_linear_args, .dtype = (kbit_dtype)x.type, .m = exact->m, .n = exact->n,
                  .k = exact->k, .threshold = threshold, .x = x.memory, .w = w.memory,
                  .w_absmax = w_absmax.memory, .bias = part_of(c, "bias").memory, .y = room_for(y));
    assert_ok(kbit_int8_linear(device, layer, with_workspace(KBIT_OP_INT8_LINEAR, layer)));
    assert_product(layer->y, y);
    if (threshold > 0.0)
        return;
    const kbit_int8_rescale_args *rescale =
        KBIT_ARGS(kbit_int8_rescale_args, .dtype = layer->dtype, .m = layer->m, .n = layer->n,
                  .product = product.memory, .x_absmax = x_absmax.memory,
                  .w_absmax = w_absmax.memory, .bias = layer->bias, .y = room_for(y));
    assert_ok(kbit_int8_rescale(device, rescale, NULL));
    assert_product(rescale->y, y);
}

/* Each case of the file is one test. A file with fewer than `least` is not the one meant. */
static int run_file(const char *folder, const char *name, CMUnitTestFunction test, int least) {
    char path[MAX_PATH];
    kbit_checkpoint *file = NULL;
    kbit_checkpoint_info info = {.struct_size = sizeof info};
    vector_case cases[MAX_CASES];
    struct CMUnitTest tests[MAX_CASES];
    int count = 0;
    snprintf(path, sizeof path, "%s/%s.safetensors", folder, name);
    if (kbit_checkpoint_open(path, &file) || kbit_checkpoint_get_info(file, &info)) {
        print_error("%s\n", kbit_last_error());
        return 1;
    }
    for (int64_t i = 0; i < info.metadata_count && count < MAX_CASES; i++) {
        const char *key = NULL;
        const char *value = NULL;
        if (kbit_checkpoint_get_metadata(file, i, &key, &value) || strcmp(key, "made_by") == 0)
            continue;
        cases[count] = (vector_case){file, key, json_loads(value, 0, NULL)};
        tests[count] = (struct CMUnitTest){key, test, NULL, NULL, &cases[count]};
        count++;
    }
    if (count < least)
        print_error("%s has %d cases, not %d\n", path, count, least);
    const int failed =
        _cmocka_run_group_tests(name, tests, (size_t)count, NULL, NULL) != 0 || count < least;
    for (int i = 0; i < count; i++)
        json_decref(cases[i].parameters);
    kbit_checkpoint_close(file);
    return failed;
}

int main(int argc, char **argv) {
    const char *folder = argc > 1 ? argv[1] : getenv("KBIT_TEST_DATA");
    folder = folder ? folder : "tests/data";
    if (open_device(NULL))
        return EXIT_FAILURE;
    int failed = run_file(folder, "codebooks", codebooks_vector, 1);
    failed |= run_file(folder, "quantize", quantize_vector, 42);
    failed |= run_file(folder, "mxfp4", mxfp4_vector, 2);
    failed |= run_file(folder, "matmul4", matmul4_vector, 6);
    failed |= run_file(folder, "int8", int8_vector, 4);
    failed |= run_file(folder, "optimizers", optimizer_vector, 24);
    close_device(NULL);
    return failed;
}
