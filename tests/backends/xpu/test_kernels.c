/* What `kbit check` does not try: threads, and the CPU plugin's own bytes.
 * test_xpu_kernels.py runs it. */
#include <pthread.h>
#include <stdbool.h>
#include <string.h>

#include "tests/check/fixture.h"

enum { THREADS = 4, ROUNDS = 40, COUNT = 20011, BLOCK = 64, BLOCKS = (COUNT + BLOCK - 1) / BLOCK };

typedef struct {
    float input[COUNT];
    uint8_t codes4[2][(COUNT + 1) / 2], scale_codes[BLOCKS], codes8[COUNT];
    int8_t codes_int8[COUNT];
    float absmax4[BLOCKS], nested_absmax[2], offset, absmax8[BLOCKS], row_absmax;
} tensors;

static kbit_status quantize_every_way(kbit_device *on, tensors *t, kbit_stream stream) {
    const kbit_exec exec = {.struct_size = sizeof exec, .stream = stream};
#define SOURCE .dtype = KBIT_F32, .count = COUNT, .block_size = BLOCK, .input = t->input
    const bool failed =
        kbit_quantize4(on,
                       KBIT_ARGS(kbit_quantize4_args, SOURCE, .type = KBIT_FP4,
                                 .codes = t->codes4[0], .absmax = t->absmax4),
                       &exec) ||
        kbit_quantize4(on,
                       KBIT_ARGS(kbit_quantize4_args, SOURCE, .type = KBIT_NF4,
                                 .codes = t->codes4[1], .scale_codes = t->scale_codes,
                                 .nested_absmax = t->nested_absmax, .nested_offset = &t->offset),
                       &exec) ||
        kbit_quantize8(
            on, KBIT_ARGS(kbit_quantize8_args, SOURCE, .codes = t->codes8, .absmax = t->absmax8),
            &exec) ||
        kbit_int8_quantize(on,
                           KBIT_ARGS(kbit_int8_quantize_args, .dtype = KBIT_F32, .rows = 1,
                                     .columns = COUNT, .x = t->input, .codes = t->codes_int8,
                                     .absmax = &t->row_absmax),
                           &exec);
    return failed ? KBIT_ERROR_DEVICE : KBIT_OK;
}

typedef struct {
    pthread_t thread;
    kbit_device *cpu;
    kbit_stream stream;
    uint64_t random;
    tensors *want, *got, *remote;
    int equal_rounds;
} worker;

static void *work(void *state) {
    worker *w = state;
    for (int round = 0; round < ROUNDS; round++) {
        memset(w->want, 0, sizeof *w->want);
        for (int i = 0; i < COUNT; i++)
            w->want->input[i] = (float)(int32_t)test_random(&w->random) * 0x1p-30F;
        if (kbit_upload(device, w->remote, w->want, sizeof *w->want, w->stream) ||
            quantize_every_way(device, w->remote, w->stream) ||
            kbit_download(device, w->got, w->remote, sizeof *w->got, w->stream) ||
            quantize_every_way(w->cpu, w->want, NULL))
            print_error("%s\n", kbit_last_error());
        else
            w->equal_rounds += memcmp((void *)w->got, (void *)w->want, sizeof *w->got) == 0;
    }
    return NULL;
}

/* The threads race to build the modules. Two share the default stream. */
static void threads_quantize_to_the_cpu_plugins_bytes(void **state) {
    worker workers[THREADS];
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (worker){.random = (uint64_t)i,
                              .want = on_host(1, sizeof(tensors)),
                              .got = on_host(1, sizeof(tensors)),
                              .remote = on_device(1, sizeof(tensors))};
        assert_ok(kbit_device_open(kbit_device_context(device), "cpu", &workers[i].cpu));
        if (i >= 2)
            assert_ok(kbit_stream_create(device, &workers[i].stream));
    }
    assert_ok(kbit_stream_synchronize(device, NULL));
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);
    for (int i = 0; i < THREADS; i++) {
        kbit_stream_destroy(device, workers[i].stream);
        assert_int_equal(workers[i].equal_rounds, ROUNDS);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(threads_quantize_to_the_cpu_plugins_bytes)};
    return cmocka_run_group_tests_name("xpu kernels", tests, open_device, close_device);
}
