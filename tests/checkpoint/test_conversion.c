#include <locale.h>
#include <math.h>
#include <stdio.h>

#include "checkpoint/os/files.h"
#include "tests/checkpoint/fixture.h"

enum { MOST_ROWS = 40, MOST_COLUMNS = 300 };

static kbit_status quantize_to(const fixture *test, const kbit_checkpoint *source, const char *path,
                               const kbit_quantize_options *options) {
    return kbit_checkpoint_quantize(
        source, test->device,
        KBIT_ARGS(kbit_destination, .path = path, .flags = KBIT_DESTINATION_REPLACE), options);
}

/* `values` holds the weights and then the bias. */
static void write_layer(const char *path, int rows, int columns, const float *values) {
    char header[256];
    const int weight_bytes = rows * columns * (int)sizeof *values;
    const uint64_t length = snprintf(
        header, sizeof header,
        "{\"fc.weight\":{\"dtype\":\"F32\",\"shape\":[%d,%d],\"data_offsets\":[0,%d]},"
        "\"fc.bias\":{\"dtype\":\"F32\",\"shape\":[%d],\"data_offsets\":[%d,%d]}}",
        rows, columns, weight_bytes, rows, weight_bytes, weight_bytes + rows * (int)sizeof *values);
    FILE *file = fopen(path, "wb");
    fwrite(&length, sizeof length, 1, file);
    fwrite(header, 1, length, file);
    fwrite(values, sizeof *values, (size_t)rows * (columns + 1), file);
    assert_int_equal(fclose(file), 0);
}

static void assert_bias_is_converted(const fixture *test, const kbit_checkpoint *model,
                                     const float *bias, int rows) {
    const kbit_layer *layer;
    uint16_t expected[MOST_ROWS];
    assert_ok(kbit_layer_load(model, 0, test->device, KBIT_BF16, &layer));
    assert_ok(kbit_convert(expected, KBIT_BF16, bias, KBIT_F32, rows));
    assert_memory_equal(layer->bias, expected, rows * sizeof *expected);
    kbit_layer_destroy(layer);
}

static void any_shape_survives_a_round_trip(void **state) {
    /* Half the widest gap between codes, and room for a nested scale's error. */
    static const double bounds[] = {
        [KBIT_FORMAT_NF4] = 0.17, [KBIT_FORMAT_FP4] = 0.18, [KBIT_FORMAT_INT8] = 0.004};
    static float values[MOST_ROWS * (MOST_COLUMNS + 1)];
    const fixture *test = *state;
    const scratch_path dense_path = in_scratch(test, "dense");
    const scratch_path small_path = in_scratch(test, "small");
    const scratch_path back_path = in_scratch(test, "back");
    uint64_t seed = 2;
    for (int round = 0; round < 30; round++) {
        const int rows = 1 + (int)(test_random(&seed) % MOST_ROWS);
        const int columns = 1 + (int)(test_random(&seed) % MOST_COLUMNS);
        const int count = rows * columns;
        for (int i = 0; i < count + rows; i++)
            values[i] = (float)test_random(&seed) * 0x1p-31F - 1.0F;
        write_layer(dense_path.text, rows, columns, values);
        const kbit_format format = KBIT_FORMAT_NF4 + round % 3;
        const int64_t block = format == KBIT_FORMAT_INT8 ? 0 : 32 << test_random(&seed) % 8;

        kbit_checkpoint *dense = open_checkpoint(dense_path.text);
        assert_ok(quantize_to(test, dense, small_path.text,
                              KBIT_ARGS(kbit_quantize_options, .format = format, .flags = round % 2,
                                        .block_size = block)));
        kbit_checkpoint *small = open_checkpoint(small_path.text);
        assert_bias_is_converted(test, small, values + count, rows);
        assert_ok(kbit_checkpoint_dequantize(
            small, test->device,
            KBIT_ARGS(kbit_destination, .path = back_path.text, .flags = KBIT_DESTINATION_REPLACE),
            NULL));
        kbit_checkpoint *back = open_checkpoint(back_path.text);
        kbit_tensor_info info;
        float *decoded = read_tensor(back, "fc.weight", &info);
        assert_true(info.dtype == KBIT_F32 && info.shape[0] == rows && info.shape[1] == columns);
        double largest = 0;
        for (int i = 0; i < count; i++) {
            /* With fmax, gcc 12 for aarch64 stops with an internal error. */
            const double error = fabs((double)decoded[i] - values[i]);
            largest = error > largest ? error : largest;
        }
        assert_true(largest <= bounds[format]);

        kbit_comparison sums = {.struct_size = sizeof sums};
        assert_ok(kbit_checkpoint_compare(small, kbit_checkpoint_find_tensor(small, "fc.weight"),
                                          dense, test->device, &sums));
        assert_true(sums.max_error == largest);
        free(decoded);
        kbit_checkpoint_close(back);
        kbit_checkpoint_close(small);
        kbit_checkpoint_close(dense);
    }
}

typedef struct {
    int calls_left;
    uint64_t done, total;
} countdown;

static int count_down(void *user, uint64_t done, uint64_t total, const char *item) {
    countdown *count = user;
    assert_non_null(item);
    assert_true(count->done <= done && done <= total);
    *count = (countdown){count->calls_left - 1, done, total};
    return count->calls_left == 0;
}

static void cancelling_at_any_point_leaves_nothing(void **state) {
    const fixture *test = *state;
    const scratch_path folder = in_scratch(test, "cancel");
    const scratch_path path = in_scratch(test, "cancel/out");
    assert_ok(folder_create(folder.text));
    kbit_checkpoint *source = open_checkpoint(CHECKPOINTS "bf16");
    for (int calls = 1;; calls++) {
        countdown count = {.calls_left = calls};
        const kbit_status status = kbit_checkpoint_quantize(
            source, test->device,
            KBIT_ARGS(kbit_destination, .path = path.text, .progress = count_down, .user = &count),
            NULL);
        folder_listing listing;
        assert_ok(folder_list(folder.text, &listing));
        assert_int_equal(listing.count, status == KBIT_OK);
        folder_listing_free(&listing);
        kbit_device_usage usage = {.struct_size = sizeof usage};
        assert_ok(kbit_device_get_usage(test->device, &usage));
        assert_int_equal(usage.memory_allocated, 0);
        if (status == KBIT_OK) {
            assert_true(calls > 12 && count.done == count.total);
            break;
        }
        assert_int_equal(status, KBIT_ERROR_CANCELLED);
    }
    kbit_checkpoint_close(source);
}

static void progress_counts_the_stored_bytes(void **state) {
    const fixture *test = *state;
    const scratch_path path = in_scratch(test, "counted");
    kbit_checkpoint *source = open_checkpoint(CHECKPOINTS "fp4");
    kbit_checkpoint_info info = {.struct_size = sizeof info};
    assert_ok(kbit_checkpoint_get_info(source, &info));
    countdown count = {.calls_left = -1};
    assert_ok(kbit_checkpoint_dequantize(
        source, test->device,
        KBIT_ARGS(kbit_destination, .path = path.text, .progress = count_down, .user = &count),
        NULL));
    assert_int_equal(count.done, info.bytes);
    assert_int_equal(count.total, info.bytes);
    kbit_checkpoint_close(source);
}

static void bad_options_write_nothing(void **state) {
    const fixture *test = *state;
    const scratch_path path = in_scratch(test, "refused");
    kbit_checkpoint *source = open_checkpoint(CHECKPOINTS "bf16");
    const struct {
        kbit_quantize_options known;
        uint64_t unknown;
    } newer = {{.struct_size = sizeof newer}, 1};
    const kbit_quantize_options *const cases[] = {
        KBIT_ARGS(kbit_quantize_options, .block_size = 48),
        KBIT_ARGS(kbit_quantize_options, .block_size = -1),
        KBIT_ARGS(kbit_quantize_options, .format = KBIT_FORMAT_INT8, .block_size = 64),
        KBIT_ARGS(kbit_quantize_options, .format = KBIT_FORMAT_INT8 + 1),
        KBIT_ARGS(kbit_quantize_options, .flags = 1U << 31),
        KBIT_ARGS(kbit_quantize_options, .skip_count = 1),
        &newer.known,
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_int_equal(quantize_to(test, source, path.text, cases[i]), KBIT_ERROR_ARGUMENT);
    assert_int_equal(path_kind_of(path.text), PATH_MISSING);
    kbit_checkpoint_close(source);
}

static void assert_same_file(const fixture *test, const char *name, const char *other) {
    FILE *files[] = {fopen(in_scratch(test, name).text, "rb"),
                     fopen(in_scratch(test, other).text, "rb")};
    assert_true(files[0] && files[1]);
    for (int byte = 0; byte != EOF;) {
        byte = getc(files[0]);
        assert_int_equal(byte, getc(files[1]));
    }
    fclose(files[0]);
    fclose(files[1]);
}

/* meson.build compiles the locale where it can. */
static void a_decimal_comma_changes_nothing(void **state) {
    const fixture *test = *state;
    if (!setlocale(LC_NUMERIC, "decimal_comma")) {
        print_message("needs localedef and the locales package\n");
        const char *ci = getenv("CI");
        assert_false(ci && same_text(ci, "true"));
        skip();
    }
    assert_string_equal(localeconv()->decimal_point, ",");
    const scratch_path path = in_scratch(test, "comma");
    kbit_checkpoint *source = open_checkpoint(CHECKPOINTS "bf16");
    assert_ok(quantize_to(test, source, path.text, NULL));
    kbit_checkpoint *written = open_checkpoint(path.text);
    const kbit_layer *layer;
    assert_ok(kbit_layer_load(written, 0, test->device, 0, &layer));
    setlocale(LC_NUMERIC, "C");
    assert_true(layer->weight4->nested_offset == 0.0518951416015625F);
    assert_ok(quantize_to(test, source, in_scratch(test, "point").text, NULL));
    assert_same_file(test, "comma/config.json", "point/config.json");
    assert_same_file(test, "comma/model.safetensors", "point/model.safetensors");
    kbit_layer_destroy(layer);
    kbit_checkpoint_close(written);
    kbit_checkpoint_close(source);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_shape_survives_a_round_trip),
        cmocka_unit_test(cancelling_at_any_point_leaves_nothing),
        cmocka_unit_test(progress_counts_the_stored_bytes),
        cmocka_unit_test(bad_options_write_nothing),
        cmocka_unit_test(a_decimal_comma_changes_nothing),
    };
    return cmocka_run_group_tests(tests, fixture_setup, fixture_teardown);
}
