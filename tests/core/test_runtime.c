/* Memory, events, codebooks, preparing, and what a plugin is handed. */
#include <math.h>
#include <string.h>

#include "tests/core/fixture.h"

static int64_t allocated(kbit_device *device) {
    kbit_device_usage usage = {.struct_size = sizeof usage};
    assert_ok(kbit_device_get_usage(device, &usage));
    return usage.memory_allocated;
}

static void budget_follows_a_model(void **state) {
    (void)state;
    enum { SLOTS = 32, BUDGET = 10000 };
    kbit_device *device = open_device(new_context(OPTIONS(.memory_budget = BUDGET)), "cpu");
    void *held[SLOTS] = {0};
    int64_t sizes[SLOTS] = {0}, total = 0;
    int refusals = 0;
    uint64_t seed = 4;
    for (int round = 0; round < 2000; round++) {
        const uint32_t slot = test_random(&seed) % SLOTS;
        assert_ok(kbit_free(device, held[slot]));
        total -= sizes[slot];
        sizes[slot] = test_random(&seed) % 1000;
        const kbit_status status = kbit_alloc(device, slot % 3, (size_t)sizes[slot], &held[slot]);
        if (total + sizes[slot] > BUDGET) {
            assert_status(status, KBIT_ERROR_MEMORY, "would pass its budget");
            sizes[slot] = 0;
            refusals++;
        }
        total += sizes[slot];
        assert_int_equal(held[slot] != NULL, sizes[slot] > 0);
        assert_int_equal((uintptr_t)held[slot] % 64, 0);
        assert_int_equal(allocated(device), total);
    }
    assert_true(refusals > 0);
    for (int slot = 0; slot < SLOTS; slot++)
        assert_ok(kbit_free(device, held[slot]));
    assert_int_equal(allocated(device), 0);
}

static void misuse_of_memory(void **state) {
    (void)state;
    add_fake();
    kbit_context *context = new_context(OPTIONS());
    kbit_device *device = open_device(context, "fake");
    void *pointer;
    assert_status(kbit_alloc(device, KBIT_MEMORY_DEVICE, SIZE_MAX, &pointer), KBIT_ERROR_MEMORY,
                  "cannot hold");
    assert_status(kbit_alloc(device, KBIT_MEMORY_DEVICE, INT32_MAX, &pointer), KBIT_ERROR_MEMORY,
                  "full");
    assert_refused(kbit_alloc(device, 3, 1, &pointer), "kind is 3");
    assert_int_equal(allocated(device), 0);

    assert_ok(kbit_alloc(device, KBIT_MEMORY_DEVICE, 8, &pointer));
    char host[8] = "abcdefg", *bytes = pointer;
    assert_ok(kbit_upload(device, bytes, host, 8, NULL));
    assert_ok(kbit_copy(device, bytes + 3, bytes, 3, NULL));
    assert_ok(kbit_fill(device, bytes, '-', 1, NULL));
    assert_refused(kbit_copy(device, bytes + 2, bytes, 3, NULL), "overlaps");
    assert_refused(kbit_upload(device, host, host, 8, NULL), "cannot reach");
    assert_refused(kbit_download(device, NULL, bytes, 8, NULL), "dst is NULL");
    assert_refused(kbit_fill(device, bytes, 0, SIZE_MAX, NULL), "negative size");
    assert_refused(kbit_prefetch(device, bytes, 8, KBIT_MEMORY_PAGED, NULL), "to is 2");
    assert_ok(kbit_prefetch(device, bytes, 8, KBIT_MEMORY_HOST, NULL));
    assert_ok(kbit_copy(device, NULL, NULL, 0, NULL));
    assert_ok(kbit_download(device, host, bytes, 8, NULL));
    assert_string_equal(host, "-bcabcg");

    assert_refused(kbit_free(open_device(context, "cpu"), pointer), "did not give for cpu:0");
    assert_ok(kbit_free(device, pointer));
    assert_refused(kbit_free(device, pointer), "already freed");
}

static void defaults_without_a_runtime_table(void **state) {
    (void)state;
    kbit_device *device = open_device(new_context(OPTIONS()), "cpu");
    kbit_stream stream = device;
    assert_ok(kbit_stream_create(device, &stream));
    assert_null(stream);
    kbit_event *first, *second;
    assert_ok(kbit_event_create(device, &first));
    assert_ok(kbit_event_create(device, &second));
    assert_ok(kbit_event_record(first, stream));
    double forward, backward;
    assert_refused(kbit_event_elapsed(first, second, &forward), "end was never recorded");
    on_device(device, NULL, 1 << 20);
    assert_ok(kbit_event_record(second, stream));
    assert_ok(kbit_stream_wait(device, stream, second));
    assert_ok(kbit_event_elapsed(first, second, &forward));
    assert_ok(kbit_event_elapsed(second, first, &backward));
    assert_true(forward > 0 && backward == -forward);
    kbit_event_destroy(first);
    kbit_event_destroy(second);
    assert_status(kbit_graph_begin(device, stream), KBIT_ERROR_UNSUPPORTED, "cpu:0 has no graphs");
}

static void codebooks(void **state) {
    (void)state;
    fake_settings *fake = add_fake();
    kbit_device *device = open_device(new_context(OPTIONS()), "fake");
    int size;
    assert_true(kbit_codebook_values(KBIT_CODEBOOK_DYNAMIC_UNSIGNED, &size)[255] == 1 &&
                size == 256);
    assert_null(kbit_codebook_values(0, &size));
    const kbit_codebook *codebook;
    assert_refused(kbit_codebook_standard(device, 99, &codebook), "id is 99");
    assert_ok(kbit_codebook_standard(device, KBIT_CODEBOOK_NF4, &codebook));
    kbit_codebook_destroy(codebook);
    assert_int_equal(fake->codebooks, KBIT_CODEBOOK_INT8);

    float values[16] = {[3] = INFINITY};
    assert_refused(kbit_codebook_create(device, values, 16, &codebook), "values[3] is inf");
    assert_refused(kbit_codebook_create(device, values, 2, &codebook), "size is 2");
    values[3] = 1;
    assert_ok(kbit_codebook_create(device, values, 16, &codebook));
    values[3] = 2;
    assert_true(codebook->values[3] == 1 && !codebook->sorted);
    kbit_codebook_destroy(codebook);
    new_context(OPTIONS());
    assert_int_equal(fake->codebooks, 0);
}

static void preparing_is_lazy_and_not_captured(void **state) {
    (void)state;
    fake_settings *fake = add_fake();
    kbit_device *device = open_device(new_context(OPTIONS()), "fake");
    const kbit_int8_matmul_args *empty = KBIT_ARGS(kbit_int8_matmul_args, .m = 0);
    fake->capturing = true;
    assert_refused(kbit_int8_matmul(device, empty, NULL), "call kbit_device_prepare before");
    assert_int_equal(fake->prepares, 0);
    fake->capturing = false;
    fake->failing_prepares = 1;
    assert_status(kbit_int8_matmul(device, empty, NULL), KBIT_ERROR_DEVICE,
                  "cannot prepare fake:0: the fake is not warm yet");
    assert_ok(kbit_int8_matmul(device, empty, NULL));
    fake->capturing = true;
    assert_ok(kbit_int8_matmul(device, empty, NULL));
    assert_int_equal(fake->prepares, 2);
}

static void workspace_arrives_aligned_and_whole(void **state) {
    (void)state;
    fake_settings *fake = add_fake();
    fake->ops = OP_BIT(INT8_MATMUL);
    fake->workspace_wanted = 1000;
    kbit_device *device = open_device(new_context(OPTIONS(.num_threads = 3)), "fake");
    const kbit_int8_matmul_args *args =
        KBIT_ARGS(kbit_int8_matmul_args, .m = 1, .n = 1, .product = on_device(device, NULL, 4));
    kbit_plan plan = {.struct_size = sizeof plan};
    assert_ok(kbit_int8_matmul_query(device, args, NULL, &plan));
    assert_int_equal(fake->last_call.num_threads, 3);
    assert_int_equal(fake->runs, 0);
    char *memory = on_device(device, NULL, plan.workspace_bytes + KBIT_WORKSPACE_ALIGNMENT);
    for (char *lent = memory; lent < memory + KBIT_WORKSPACE_ALIGNMENT; lent++) {
        assert_ok(kbit_int8_matmul(
            device, args,
            KBIT_ARGS(kbit_exec, NULL, lent, plan.workspace_bytes, .num_threads = 1)));
        const char *seen = fake->last_call.workspace;
        assert_int_equal((uintptr_t)seen % KBIT_WORKSPACE_ALIGNMENT, 0);
        assert_int_equal(fake->last_call.workspace_bytes, fake->workspace_wanted);
        assert_true(seen >= lent && seen + fake->workspace_wanted <= lent + plan.workspace_bytes);
    }
    assert_int_equal(fake->last_call.num_threads, 1);
}

static void empty_inputs_may_have_outputs(void **state) {
    (void)state;
    kbit_device *device = open_device(new_context(OPTIONS()), "cpu");
    int64_t count = -1;
    float offset = -1;
    kbit_quantize4_args args = {sizeof args, KBIT_F16, KBIT_FP4, .block_size = 64};
    kbit_plan plan = {.struct_size = sizeof plan};
    assert_ok(kbit_quantize4_query(device, &args, NULL, &plan));
    assert_string_equal(plan.kernel, "none");
    args.nonfinite_blocks = &count;
    assert_ok(kbit_quantize4(device, &args, NULL));
    assert_int_equal(count, 0);
    args.nested_offset = &offset;
    assert_ok(kbit_quantize4(device, &args, NULL));
    assert_true(offset == 0);

    uint8_t flags[2] = {1, 1};
    count = -1;
    assert_ok(kbit_int8_outliers(device,
                                 KBIT_ARGS(kbit_int8_outliers_args, KBIT_F32, .columns = 2,
                                           .threshold = 6, .outliers = flags, .count = &count),
                                 NULL));
    assert_true(count == 0 && flags[0] == 0 && flags[1] == 0);
}

static void an_error_may_quote_the_last(void **state) {
    (void)state;
    kbit_set_error(KBIT_ERROR_IO, "inner");
    assert_status(kbit_set_error(KBIT_ERROR_FORMAT, "outer: %s", kbit_last_error()),
                  KBIT_ERROR_FORMAT, "outer: inner");
    assert_string_equal(kbit_status_name(KBIT_ERROR_CANCELLED + 1), "unknown");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(budget_follows_a_model),
        FIXTURE_TEST(misuse_of_memory),
        FIXTURE_TEST(defaults_without_a_runtime_table),
        FIXTURE_TEST(codebooks),
        FIXTURE_TEST(preparing_is_lazy_and_not_captured),
        FIXTURE_TEST(workspace_arrives_aligned_and_whole),
        FIXTURE_TEST(empty_inputs_may_have_outputs),
        FIXTURE_TEST(an_error_may_quote_the_last),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
