#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/checkpoint/fixture.h"

#define DOWN "model.layers.0.mlp.down_proj"

enum { DOWN_ROWS = 64, DOWN_COLUMNS = 272, DOWN_WEIGHTS = DOWN_ROWS * DOWN_COLUMNS };

static void tensors_and_metadata(void **state) {
    (void)state;
    kbit_checkpoint *model = open_checkpoint(CHECKPOINTS "bf16/");
    kbit_checkpoint_info info = {.struct_size = sizeof info};
    assert_ok(kbit_checkpoint_get_info(model, &info));
    assert_string_equal(info.model_type, "llama");
    assert_string_equal(info.architecture, "LlamaForCausalLM");
    assert_true(info.tensor_count == 12 && info.module_count == 0 && info.known_architecture);

    const char *key;
    const char *value;
    assert_ok(kbit_checkpoint_get_metadata(model, 0, &key, &value));
    assert_string_equal(key, "format");
    assert_string_equal(value, "pt");
    assert_ptr_equal(kbit_checkpoint_find_metadata(model, "format"), value);
    assert_null(kbit_checkpoint_find_metadata(model, "absent"));

    kbit_tensor_info tensor;
    char *bytes = read_tensor(model, "lm_head.weight", &tensor);
    assert_true(tensor.dtype == KBIT_BF16 && tensor.rank == 2 && tensor.module == -1);
    assert_true(tensor.shape[0] == 96 && tensor.shape[1] == 64);
    char part[5];
    assert_ok(kbit_checkpoint_read_tensor(model, 0, 101, sizeof part, part));
    assert_memory_equal(part, bytes + 101, sizeof part);
    free(bytes);
    kbit_checkpoint_close(model);
}

static void bad_arguments_are_refused(void **state) {
    const fixture *test = *state;
    kbit_checkpoint *model = open_checkpoint(CHECKPOINTS "fp4");
    kbit_module_info module = {.struct_size = sizeof module};
    const kbit_layer *layer;
    char byte;
    const kbit_status results[] = {
        kbit_checkpoint_get_module(model, -1, &module),
        kbit_checkpoint_get_module(model, 7, &module),
        kbit_checkpoint_get_module(model, 0, &(kbit_module_info){0}),
        kbit_checkpoint_get_info(NULL, KBIT_ARGS(kbit_checkpoint_info, .bytes = 0)),
        kbit_checkpoint_read_tensor(model, 0, UINT64_MAX, 2, &byte),
        kbit_checkpoint_read_tensor(model, 0, 1, SIZE_MAX, &byte),
        kbit_layer_load(model, 0, NULL, 0, &layer),
        kbit_layer_load(model, 0, test->device, KBIT_BF16 + 1, &layer),
    };
    for (size_t i = 0; i < sizeof results / sizeof *results; i++)
        assert_int_equal(results[i], KBIT_ERROR_ARGUMENT);
    assert_int_equal(kbit_checkpoint_find_module(model, "lm_head"), -1);
    assert_int_equal(kbit_layer_load(model, -1, test->device, 0, &layer), KBIT_ERROR_ARGUMENT);
    assert_non_null(strstr(kbit_last_error(), "no module named 'lm_head'"));
    assert_int_equal(
        kbit_checkpoint_read_tensor(model, kbit_checkpoint_find_tensor(model, "a.b"), 0, 1, &byte),
        KBIT_ERROR_ARGUMENT);
    assert_non_null(strstr(kbit_last_error(), "no tensor named 'a.b'"));
    assert_int_equal(kbit_checkpoint_find_module(model, DOWN ".weight"), -1);

    kbit_module_info older = {.struct_size = offsetof(kbit_module_info, k), .k = -5};
    assert_ok(kbit_checkpoint_get_module(model, 0, &older));
    assert_true(older.n == DOWN_ROWS && older.k == -5);
    kbit_checkpoint_close(model);
}

static void layers_decode_as_bitsandbytes_does(void **state) {
    static const char *const names[] = {"nf4-nested", "fp4", "nf4-bf16-storage"};
    const fixture *test = *state;
    kbit_checkpoint *vectors = open_checkpoint(CHECKPOINTS "expected.safetensors");
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        scratch_path name;
        snprintf(name.text, sizeof name.text, CHECKPOINTS "%s", names[i]);
        kbit_checkpoint *model = open_checkpoint(name.text);
        const kbit_layer *layer;
        assert_ok(kbit_layer_load(model, kbit_checkpoint_find_module(model, DOWN), test->device, 0,
                                  &layer));
        kbit_checkpoint_close(model);
        assert_true(layer->n == DOWN_ROWS && layer->k == DOWN_COLUMNS && !layer->bias);

        static uint16_t decoded[DOWN_WEIGHTS];
        assert_ok(kbit_dequantize4(test->device,
                                   KBIT_ARGS(kbit_dequantize4_args, .dtype = layer->dtype,
                                             .count = DOWN_WEIGHTS, .weight = layer->weight4,
                                             .output = decoded),
                                   NULL));
        snprintf(name.text, sizeof name.text, "%s/" DOWN ".weight", names[i]);
        kbit_tensor_info info;
        uint16_t *expected = read_tensor(vectors, name.text, &info);
        for (int j = 0; j < DOWN_WEIGHTS; j++) {
            const int both_zero = ((decoded[j] | expected[j]) & INT16_MAX) == 0;
            assert_true(decoded[j] == expected[j] || both_zero);
        }
        free(expected);
        kbit_layer_destroy(layer);
    }
    kbit_checkpoint_close(vectors);
}

static void write_file(const char *path, const void *bytes, size_t size) {
    remove(path);
    FILE *file = fopen(path, "wb");
    assert_int_equal(fwrite(bytes, 1, size, file), size);
    fclose(file);
}

/* Whatever still opens must load. The sanitizers watch the rest. */
static void damaged_files_are_refused_or_usable(void **state) {
    enum { ROUNDS = 300, HEADER_BYTES = 5000, STATE_BYTES = 1200 };
    static const char replacements[] = "0123456789\"\\{}[],: -e";
    static char whole[1 << 17];
    const fixture *test = *state;
    FILE *file = fopen(CHECKPOINTS "nf4-nested/model.safetensors", "rb");
    const size_t size = fread(whole, 1, sizeof whole, file);
    fclose(file);
    const scratch_path path = in_scratch(test, "damaged");
    uint64_t seed = 1;
    int refused = 0;
    for (int round = 0; round < ROUNDS; round++) {
        const size_t at = round % 2 ? test_random(&seed) % HEADER_BYTES
                                    : size - 1 - test_random(&seed) % STATE_BYTES;
        const char kept = whole[at];
        whole[at] = replacements[test_random(&seed) % sizeof replacements];
        write_file(path.text, whole, round % 10 ? size : at);
        whole[at] = kept;
        kbit_checkpoint *model;
        const kbit_status status = kbit_checkpoint_open(path.text, &model);
        if (status != KBIT_OK) {
            assert_int_equal(status, KBIT_ERROR_FORMAT);
            assert_non_null(strstr(kbit_last_error(), path.text));
            assert_null(model);
            refused++;
            continue;
        }
        kbit_checkpoint_info info = {.struct_size = sizeof info};
        assert_ok(kbit_checkpoint_get_info(model, &info));
        for (int64_t module = 0; module < info.module_count; module++) {
            const kbit_layer *layer;
            assert_ok(kbit_layer_load(model, module, test->device, 0, &layer));
            kbit_layer_destroy(layer);
        }
        kbit_checkpoint_close(model);
    }
    assert_in_range(refused, ROUNDS / 2, ROUNDS - 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tensors_and_metadata),
        cmocka_unit_test(bad_arguments_are_refused),
        cmocka_unit_test(layers_decode_as_bitsandbytes_does),
        cmocka_unit_test(damaged_files_are_refused_or_usable),
    };
    return cmocka_run_group_tests(tests, fixture_setup, fixture_teardown);
}
