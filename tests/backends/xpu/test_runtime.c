/* Memory, order, events and adoption on the stand-in, with two devices. No kernel runs. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tests/backends/xpu/caller.h"
#include "tests/check/fixture.h"

enum { BYTES = 64, STREAMS = 3 };

#define assert_fails(call, status, words)                                                          \
    do {                                                                                           \
        assert_int_equal(call, status);                                                            \
        if (!strstr(kbit_last_error(), words))                                                     \
            fail_msg("'%s' lacks '%s'", kbit_last_error(), words);                                 \
    } while (0)

static uint8_t *allocate(kbit_device *owner, kbit_memory_kind kind, size_t bytes) {
    void *memory;
    assert_ok(kbit_alloc(owner, kind, bytes, &memory));
    return memory;
}

static uint8_t byte_at(kbit_device *owner, const void *memory, kbit_stream stream) {
    uint8_t value = 0;
    assert_ok(kbit_download(owner, &value, memory, 1, stream));
    return value;
}

/* The other tests rest on this. */
static void nothing_runs_until_it_is_waited_for(void **state) {
    for (kbit_memory_kind kind = KBIT_MEMORY_HOST; kind <= KBIT_MEMORY_PAGED; kind++) {
        uint8_t *memory = allocate(device, kind, BYTES);
        memory[0] = 1;
        assert_ok(kbit_fill(device, memory, 2, BYTES, NULL));
        assert_ok(kbit_prefetch(device, memory, BYTES, KBIT_MEMORY_DEVICE, NULL));
        assert_int_equal(memory[0], 1);
        assert_ok(kbit_stream_synchronize(device, NULL));
        assert_int_equal(memory[0], 2);
        assert_ok(kbit_free(device, memory));
    }
}

static void an_upload_is_done_with_its_source(void **state) {
    uint8_t *memory = on_device(1, 1);
    uint8_t source = 7;
    assert_ok(kbit_upload(device, memory, &source, 1, NULL));
    memset(&source, 8, 1);
    assert_int_equal(byte_at(device, memory, NULL), 7);
}

static void a_free_waits_for_every_stream(void **state) {
    kbit_stream stream;
    assert_ok(kbit_stream_create(device, &stream));
    uint8_t *source = allocate(device, KBIT_MEMORY_DEVICE, BYTES);
    uint8_t *seen = allocate(device, KBIT_MEMORY_HOST, BYTES);
    assert_ok(kbit_fill(device, source, 9, BYTES, stream));
    assert_ok(kbit_copy(device, seen, source, BYTES, stream));
    assert_ok(kbit_free(device, source));
    assert_int_equal(seen[BYTES - 1], 9);
    kbit_stream_destroy(device, stream);
    assert_ok(kbit_free(device, seen));
}

static void each_kind_of_memory_passes_4_gb(void **state) {
    const size_t bytes = (size_t)5 << 30;
    for (kbit_memory_kind kind = KBIT_MEMORY_DEVICE; kind <= KBIT_MEMORY_PAGED; kind++) {
        uint8_t *memory = allocate(device, kind, bytes);
        assert_ok(kbit_fill(device, memory + bytes - 1, 5, 1, NULL));
        assert_int_equal(byte_at(device, memory + bytes - 1, NULL), 5);
        assert_ok(kbit_free(device, memory));
    }
    void *none;
    assert_fails(kbit_alloc(device, KBIT_MEMORY_DEVICE, 2 * bytes, &none), KBIT_ERROR_MEMORY,
                 "ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY");
}

static void foreign_memory_is_refused(void **state) {
    kbit_device *second;
    uint8_t plain[BYTES];
    assert_ok(kbit_device_open(kbit_device_context(device), "xpu:1", &second));
    assert_fails(kbit_fill(device, plain, 0, BYTES, NULL), KBIT_ERROR_ARGUMENT, "cannot reach");
    assert_fails(kbit_fill(second, on_device(1, 1), 0, 1, NULL), KBIT_ERROR_ARGUMENT,
                 "cannot reach");
}

/* A value hops between streams. Two events are recorded again while waits for them are pending. */
static void events_order_streams(void **state) {
    enum { HOPS = 600 };
    kbit_stream streams[STREAMS] = {NULL};
    kbit_event *events[2];
    for (int i = 0; i < 2; i++) {
        assert_ok(kbit_stream_create(device, &streams[1 + i]));
        assert_ok(kbit_event_create(device, &events[i]));
    }
    uint8_t *cells = on_device(HOPS + 1, 1);
    assert_ok(kbit_fill(device, cells, 42, 1, NULL));
    uint64_t random = 3;
    kbit_stream current = NULL;
    for (int hop = 1; hop <= HOPS; hop++) {
        kbit_event *event = events[test_random(&random) % 2];
        assert_ok(kbit_event_record(event, current));
        current = streams[test_random(&random) % STREAMS];
        assert_ok(kbit_stream_wait(device, current, event));
        assert_ok(kbit_copy(device, cells + hop, cells + hop - 1, 1, current));
        if (test_random(&random) % 16 == 0)
            assert_ok(kbit_event_synchronize(event));
    }
    assert_int_equal(byte_at(device, cells + HOPS, current), 42);
    for (int i = 0; i < 2; i++) {
        kbit_event_destroy(events[i]);
        kbit_stream_destroy(device, streams[1 + i]);
    }
}

/* The stand-in's counter wraps during the pause, so this is the first test that records. */
static void events_are_timed_across_a_wrap(void **state) {
    const struct timespec pause = {.tv_nsec = 120000000};
    kbit_event *start, *end;
    double forward = 0, backward = 0;
    assert_ok(kbit_event_create(device, &start));
    assert_ok(kbit_event_create(device, &end));
    assert_ok(kbit_event_record(start, NULL));
    assert_ok(kbit_event_synchronize(start));
    nanosleep(&pause, NULL);
    assert_ok(kbit_event_record(end, NULL));
    assert_ok(kbit_event_elapsed(start, end, &forward));
    assert_ok(kbit_event_elapsed(end, start, &backward));
    assert_true(forward > 0.119 && forward < 1000);
    assert_true(backward == -forward);
    kbit_event_destroy(start);
    kbit_event_destroy(end);
}

static kbit_context *new_context(void) {
    kbit_context *context;
    assert_ok(kbit_context_create(NULL, &context));
    return context;
}

static void work_between_the_callers(bool immediate) {
    caller *other = caller_create(immediate);
    kbit_context *context = new_context();
    kbit_device *adopted;
    kbit_stream stream;
    assert_ok(kbit_device_adopt(context, "xpu", caller_device(other), &adopted));
    assert_string_equal(kbit_device_id(adopted), "xpu:1");
    assert_ok(kbit_stream_adopt(adopted, caller_stream(other), &stream));
    uint8_t *theirs = caller_alloc(other, 2);
    uint8_t *ours = allocate(adopted, KBIT_MEMORY_DEVICE, 1);
    for (uint8_t value = 1; value <= 6; value++) {
        uint8_t result = 0;
        caller_copy(other, theirs, &value, 1);
        assert_ok(kbit_copy(adopted, ours, theirs, 1, stream));
        assert_ok(kbit_copy(adopted, theirs + 1, ours, 1, stream));
        caller_copy(other, &result, theirs + 1, 1);
        if (value % 2)
            caller_finish(other);
        else
            assert_ok(kbit_stream_synchronize(adopted, stream));
        assert_int_equal(result, value);
    }
    assert_ok(kbit_fill(adopted, ours, 0, 1, stream));
    assert_ok(kbit_free(adopted, ours));
    kbit_stream_destroy(adopted, stream);
    kbit_context_destroy(context);
    caller_destroy(other);
}

static void an_adopted_list_keeps_its_order(void **state) {
    work_between_the_callers(true);
}

static void an_adopted_queue_keeps_its_order(void **state) {
    work_between_the_callers(false);
}

/* The stand-in runs nothing until the host waits, and here nobody else does. */
static void a_blocking_stream_leaves_nothing_to_wait_for(void **state) {
    caller *other = caller_create(true);
    kbit_context *context = new_context();
    kbit_device *adopted;
    assert_ok(kbit_device_adopt(context, "xpu", caller_device(other), &adopted));
    uint8_t *memory = allocate(adopted, KBIT_MEMORY_HOST, 1);
    kbit_native_stream native = *caller_stream(other);
    kbit_stream stream;
    for (native.flags = 0; native.flags <= KBIT_ADOPT_BLOCKING; native.flags++) {
        assert_ok(kbit_stream_adopt(adopted, &native, &stream));
        *memory = 0;
        assert_ok(kbit_fill(adopted, memory, 1, 1, stream));
        assert_int_equal(*memory, native.flags == KBIT_ADOPT_BLOCKING);
        kbit_stream_destroy(adopted, stream);
    }
    assert_fails(kbit_stream_adopt(adopted, &native, &stream), KBIT_ERROR_ARGUMENT, "native.flags");
    assert_ok(kbit_free(adopted, memory));
    kbit_context_destroy(context);
    caller_destroy(other);
}

static void bad_adoptions_are_refused(void **state) {
    caller *other = caller_create(true);
    kbit_context *context = new_context();
    kbit_native_device native = *caller_device(other);
    kbit_device *adopted, *again;
    kbit_stream stream;
    assert_fails(kbit_device_adopt(context, "cpu", &native, &adopted), KBIT_ERROR_UNSUPPORTED,
                 "the cpu plugin adopts no handles");
    assert_ok(kbit_device_open(context, "cpu", &adopted));
    assert_fails(kbit_stream_adopt(adopted, caller_stream(other), &stream), KBIT_ERROR_UNSUPPORTED,
                 "cpu:0 adopts no streams");
    assert_ok(kbit_device_adopt(context, "xpu", &native, &adopted));
    assert_ok(kbit_device_prepare(adopted));
    assert_ok(kbit_device_adopt(context, "xpu", &native, &again));
    assert_ptr_equal(again, adopted);
    assert_fails(kbit_stream_adopt(adopted, KBIT_ARGS(kbit_native_stream, .list = NULL), &stream),
                 KBIT_ERROR_ARGUMENT, "set exactly one");
    native.context = &native;
    assert_fails(kbit_device_adopt(context, "xpu", &native, &again), KBIT_ERROR_ARGUMENT,
                 "already works in another Level Zero context");
    native.device = &native;
    assert_fails(kbit_device_adopt(context, "xpu", &native, &again), KBIT_ERROR_NO_DEVICE,
                 "no device of the xpu plugin");
    native.context = NULL;
    assert_fails(kbit_device_adopt(context, "xpu", &native, &again), KBIT_ERROR_ARGUMENT,
                 "native.context is NULL");
    assert_null(again);
    kbit_context_destroy(context);
    caller_destroy(other);
}

static void a_lost_device_is_named_and_passed_over(void **state) {
    static const char lost[] = "ZE_RESULT_ERROR_DEVICE_LOST";
    kbit_context *context = new_context();
    kbit_device *doomed;
    assert_ok(kbit_device_open(context, "xpu", &doomed));
    uint8_t *memory = allocate(doomed, KBIT_MEMORY_DEVICE, BYTES);
    assert_ok(kbit_fill(doomed, memory, 0, BYTES, NULL));
    setenv("STANDIN_FAULT", "lost", 1);
    assert_fails(kbit_stream_synchronize(doomed, NULL), KBIT_ERROR_DEVICE, lost);
    assert_fails(kbit_fill(doomed, memory, 0, BYTES, NULL), KBIT_ERROR_DEVICE, lost);
    assert_fails(kbit_quantize8(doomed,
                                KBIT_ARGS(kbit_quantize8_args, .dtype = KBIT_F32, .count = 1,
                                          .block_size = 64, .input = memory, .codes = memory + 4,
                                          .absmax = (float *)(memory + 8)),
                                NULL),
                 KBIT_ERROR_DEVICE, lost);
    assert_fails(kbit_free(doomed, memory), KBIT_ERROR_DEVICE, lost);
    kbit_context_destroy(context);

    context = new_context();
    assert_fails(kbit_device_open(context, "xpu", &doomed), KBIT_ERROR_NO_DEVICE, lost);
    assert_ok(kbit_device_open(context, "xpu,cpu", &doomed));
    assert_string_equal(kbit_device_id(doomed), "cpu:0");
    kbit_context_destroy(context);
}

static int heal(void **state) {
    return unsetenv("STANDIN_FAULT");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nothing_runs_until_it_is_waited_for),
        cmocka_unit_test(an_upload_is_done_with_its_source),
        cmocka_unit_test(a_free_waits_for_every_stream),
        cmocka_unit_test(each_kind_of_memory_passes_4_gb),
        cmocka_unit_test(foreign_memory_is_refused),
        cmocka_unit_test(events_are_timed_across_a_wrap),
        cmocka_unit_test(events_order_streams),
        cmocka_unit_test(an_adopted_list_keeps_its_order),
        cmocka_unit_test(an_adopted_queue_keeps_its_order),
        cmocka_unit_test(bad_adoptions_are_refused),
        cmocka_unit_test(a_blocking_stream_leaves_nothing_to_wait_for),
        cmocka_unit_test_teardown(a_lost_device_is_named_and_passed_over, heal),
    };
    return cmocka_run_group_tests_name("xpu runtime", tests, open_device, close_device);
}
