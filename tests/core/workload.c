#include "tests/core/workload.h"

#include <stdlib.h>
#include <string.h>

#include "core/error.h"
#include "tests/unit.h"

enum { BLOCK = 64, GROUPS = 2, RESULTS = 4, RANK = 8 };

typedef struct {
    workload *work;
    kbit_device *device;
    size_t bytes;  /* of `values` and of each result */
    float *values; /* every input, whatever its type */
    int64_t *offsets;
    char *results;
    float *host; /* room for the results */
    const kbit_codebook *codebook;
    kbit_stream stream;
    kbit_event *event;
} bench;

uint64_t digest_bytes(uint64_t digest, const void *bytes, size_t size) {
    for (size_t at = 0; at < size; at += sizeof digest) {
        uint64_t word = 0;
        if (size - at >= sizeof word)
            memcpy(&word, (const char *)bytes + at, sizeof word);
        else
            memcpy(&word, (const char *)bytes + at, size - at);
        digest = (digest ^ digest >> 29 ^ word) * 1099511628211U;
    }
    return digest;
}

static void *result(const bench *on, size_t number) {
    return on->results + number * on->bytes;
}

static kbit_status run_op(const bench *on, kbit_op op, const void *args) {
    const size_t bytes = RESULTS * on->bytes;
    TRY(kbit_fill(on->device, on->results, 0, bytes, on->stream));
    const kbit_status status =
        kbit_run(on->device, op, args,
                 KBIT_ARGS(kbit_exec, .stream = on->stream, .num_threads = on->work->threads));
    TRY(kbit_download(on->device, on->host, on->results, bytes, on->stream));
    const uint64_t digest = digest_bytes(0, on->host, bytes);
    /* Its steps may each be staged, and a later one may run out of memory. */
    const bool is_in_steps = op == KBIT_OP_MATMUL4_MULTI && status == KBIT_ERROR_MEMORY;
    on->work->wrote_and_failed = status != KBIT_OK && digest != 0 && !is_in_steps;
    on->work->digest = digest_bytes(on->work->digest, &digest, sizeof digest);
    return status;
}

#define RUN(constant, name, ...)                                                                   \
    TRY(run_op(on, KBIT_OP_##constant, KBIT_ARGS(kbit_##name##_args, __VA_ARGS__)))

static kbit_status run_4bit_ops(const bench *on) {
    const int64_t m = on->work->rows, side = on->work->side;
    const float *x = on->values;
    const kbit_weight4 *weight = KBIT_ARGS(kbit_weight4, KBIT_NF4, .block_size = BLOCK,
                                           .codes = (const uint8_t *)x, .absmax = x);
    RUN(QUANTIZE4, quantize4, KBIT_F32, KBIT_NF4, side * side, BLOCK, x, result(on, 0),
        .scale_codes = result(on, 1), .nested_absmax = result(on, 2),
        .nested_offset = result(on, 3));
    RUN(DEQUANTIZE4, dequantize4, KBIT_F32, .count = side * side, .weight = weight,
        .output = result(on, 0));
    RUN(MATMUL4, matmul4, KBIT_F32, .m = m, side, side, x, .weight = weight, .y = result(on, 0));
    RUN(MATMUL4_BACKWARD, matmul4_backward, KBIT_F32, .m = m, side, side, x, .weight = weight,
        .dx = result(on, 0));
    RUN(MATMUL4_GROUPED, matmul4_grouped, KBIT_F32, .m = m, side, side, GROUPS, on->offsets, x,
        .weight = weight, .y = result(on, 0));
    RUN(MATMUL4_GROUPED_BACKWARD, matmul4_grouped_backward, KBIT_F32, .m = m, side, side, GROUPS,
        on->offsets, x, .weight = weight, .dx = result(on, 0));
    const kbit_weight4 *int4 = KBIT_ARGS(kbit_weight4, KBIT_INT4, .block_size = BLOCK,
                                         .codes = weight->codes, .row_length = side, x, KBIT_F32);
    const kbit_matmul4_args *products[] = {KBIT_ARGS(kbit_matmul4_args, KBIT_F32, .m = m, side,
                                                     side, x, .weight = weight, .y = result(on, 0)),
                                           KBIT_ARGS(kbit_matmul4_args, KBIT_F32, .m = m, side,
                                                     side, x, .weight = int4, .y = result(on, 1),
                                                     .rank = RANK, x, .up = x)};
    RUN(MATMUL4_MULTI, matmul4_multi, 2, products);
    /* The results start as zeros, which make an order. */
    RUN(GATHER_COLUMNS, gather_columns, KBIT_F32, .m = m, side, x, .order = result(on, 1),
        result(on, 0));
    RUN(MATMUL, matmul, KBIT_F32, .m = m, side, side, x, .w = x, .y = result(on, 0));
    return KBIT_OK;
}

static kbit_status run_8bit_ops(const bench *on) {
    const int64_t m = on->work->rows, side = on->work->side;
    const float *x = on->values;
    const void *codes = x;
    const double threshold = 0.49;
    RUN(QUANTIZE8, quantize8, KBIT_F32, .count = side * side, BLOCK, on->codebook, x, result(on, 0),
        result(on, 1));
    RUN(DEQUANTIZE8, dequantize8, KBIT_F32, .count = side * side, BLOCK, on->codebook, codes, x,
        result(on, 0));
    RUN(INT8_QUANTIZE, int8_quantize, KBIT_F32, .rows = side, side, threshold, x,
        .codes = result(on, 0), .absmax = result(on, 1), result(on, 2));
    RUN(INT8_OUTLIERS, int8_outliers, KBIT_F32, .rows = side, side, threshold, x,
        .outliers = result(on, 0), result(on, 1), result(on, 2));
    RUN(INT8_DEQUANTIZE, int8_dequantize, KBIT_F32, .rows = side, side, codes, .absmax = x,
        result(on, 0));
    RUN(INT8_MATMUL, int8_matmul, m, side, side, codes, .w = codes, .product = result(on, 0));
    RUN(INT8_RESCALE, int8_rescale, KBIT_F32, .m = side, side, codes, .x_absmax = x, x,
        .y = result(on, 0));
    RUN(INT8_LINEAR, int8_linear, KBIT_F32, .m = m, side, side, threshold, x, .w = codes,
        .w_absmax = x, .y = result(on, 0));
    const kbit_optimizer_tensor tensor = {.count = side * side,
                                          .param = result(on, 0),
                                          .grad = x,
                                          .state1 = result(on, 1),
                                          .state2 = result(on, 2)};
    RUN(OPTIMIZER_STEP, optimizer_step, KBIT_LAMB, KBIT_F32, 32, .tensors = &tensor, 1,
        sizeof tensor, .step = 1, .lr = 0.1, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-8,
        .max_unorm = 1);
    return KBIT_OK;
}

static kbit_status allocate(const bench *on, size_t bytes, void *pointer) {
    return kbit_alloc(on->device, KBIT_MEMORY_DEVICE, bytes, pointer);
}

static kbit_status set_up_and_run(bench *on) {
    const int64_t offsets[GROUPS + 1] = {0, on->work->rows / 2, on->work->rows};
    TRY(allocate(on, on->bytes, &on->values));
    TRY(allocate(on, sizeof offsets, &on->offsets));
    TRY(allocate(on, RESULTS * on->bytes, &on->results));
    TRY(kbit_codebook_create(on->device, kbit_codebook_values(KBIT_CODEBOOK_DYNAMIC_SIGNED, NULL),
                             256, &on->codebook));
    TRY(kbit_stream_create(on->device, &on->stream));
    TRY(kbit_event_create(on->device, &on->event));
    uint64_t seed = 1;
    for (size_t i = 0; i < on->bytes / sizeof(float); i++)
        on->host[i] = (float)test_random(&seed) * 0x1p-32F - 0.5F;
    TRY(kbit_upload(on->device, on->values, on->host, on->bytes, on->stream));
    TRY(kbit_upload(on->device, on->offsets, offsets, sizeof offsets, on->stream));
    TRY(run_4bit_ops(on));
    TRY(run_8bit_ops(on));
    return kbit_event_record(on->event, on->stream);
}

kbit_status workload_run(workload *work, kbit_device *device) {
    bench on = {.work = work, .device = device, .bytes = work->side * work->side * sizeof(float)};
    work->digest = 0;
    on.host = malloc(RESULTS * on.bytes);
    const kbit_status status = on.host ? set_up_and_run(&on) : OUT_OF_MEMORY();
    kbit_event_destroy(on.event);
    kbit_stream_destroy(device, on.stream);
    kbit_codebook_destroy(on.codebook);
    kbit_free(device, on.results);
    kbit_free(device, on.offsets);
    kbit_free(device, on.values);
    free(on.host);
    return status;
}
