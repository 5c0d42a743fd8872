/* Which ops multiply by each kind of layer, and decode it. */
#include "checkpoint/layer/call.h"

/* The most of LLM.int8's weights that its backward product decodes at a time. */
enum { PANEL_BYTES = 32 << 20, PANEL_COLUMN_STEP = 64 };

#define REFUSE(...) FAIL(KBIT_ERROR_ARGUMENT, __VA_ARGS__)

static kbit_status check_head(const kbit_layer *layer, kbit_dtype dtype, uint32_t reserved,
                              bool is_any_dtype) {
    if (reserved)
        return REFUSE("reserved is %u; leave it zero", (unsigned)reserved);
    if (is_any_dtype && !kbit_dtype_size(dtype))
        return REFUSE("dtype is %d; use KBIT_F32, KBIT_F16 or KBIT_BF16", (int)dtype);
    if (!is_any_dtype && dtype != layer->dtype)
        return REFUSE("dtype is %d; use %d (%s), with which the layer was loaded", (int)dtype,
                      (int)layer->dtype, kbit_dtype_name(layer->dtype));
    return KBIT_OK;
}

/* Gives the outputs of one product: the layer's, or one expert's. */
static kbit_status check_product(const kbit_layer *layer, int64_t m, const int64_t *offsets,
                                 int64_t *n) {
    if (m < 0)
        return REFUSE("m is %lld; use 0 or more", (long long)m);
    if (offsets && !layer->groups)
        return REFUSE("offsets is set, but the layer is no stack of experts");
    *n = offsets ? layer->n / layer->groups : layer->n;
    return KBIT_OK;
}

static const kbit_weight4 *weight_of(const kbit_layer *layer) {
    return layer->order ? layer->sorted_weight4 : layer->weight4;
}

static kbit_status gather(layer_call *call, kbit_dtype dtype, int64_t m, const int32_t *order,
                          const void *x, int64_t ld_x, void *y, int64_t ld_y) {
    return call_op(call, KBIT_OP_GATHER_COLUMNS,
                   KBIT_ARGS(kbit_gather_columns_args, .dtype = dtype, .m = m,
                             .columns = call->layer->k, .x = x, .ld_x = ld_x, .order = order,
                             .y = y, .ld_y = ld_y));
}

static kbit_status multiply(layer_call *call, const void *given) {
    const kbit_layer *layer = call->layer;
    kbit_layer_multiply_args args = {0};
    int64_t n;
    TRY(struct_read(&args, sizeof args, given, "args"));
    TRY(check_head(layer, args.dtype, args.reserved, false));
    TRY(check_product(layer, args.m, args.offsets, &n));
    if (layer->order) {
        void *sorted;
        TRY(call_scratch(call, args.m, layer->k, args.dtype, &sorted));
        TRY(gather(call, args.dtype, args.m, layer->order, args.x, args.ld_x, sorted, 0));
        args.x = sorted;
        args.ld_x = 0;
    }
#define FORWARD                                                                                    \
    .dtype = args.dtype, .m = args.m, .n = n, .k = layer->k, .x = args.x, .ld_x = args.ld_x,       \
    .bias = layer->bias, .y = args.y, .ld_y = args.ld_y
    if (layer->dense)
        return call_op(call, KBIT_OP_MATMUL,
                       KBIT_ARGS(kbit_matmul_args, FORWARD, .w = layer->dense,
                                 .groups = args.offsets ? layer->groups : 0,
                                 .offsets = args.offsets));
    if (layer->int8_codes)
        return call_op(call, KBIT_OP_INT8_LINEAR,
                       KBIT_ARGS(kbit_int8_linear_args, FORWARD, .w = layer->int8_codes,
                                 .w_absmax = layer->int8_absmax,
                                 .threshold = layer->int8_threshold));
    if (args.offsets)
        return call_op(call, KBIT_OP_MATMUL4_GROUPED,
                       KBIT_ARGS(kbit_matmul4_grouped_args, FORWARD, .weight = layer->weight4,
                                 .groups = layer->groups, .offsets = args.offsets));
    return call_op(call, KBIT_OP_MATMUL4,
                   KBIT_ARGS(kbit_matmul4_args, FORWARD, .weight = weight_of(layer)));
}

static kbit_status decode_int8(layer_call *call, kbit_dtype dtype, int64_t row, int64_t rows,
                               int64_t column, int64_t columns, void *output) {
    const kbit_layer *layer = call->layer;
    return call_op(
        call, KBIT_OP_INT8_DEQUANTIZE,
        KBIT_ARGS(kbit_int8_dequantize_args, .dtype = dtype, .rows = rows, .columns = columns,
                  .codes = layer->int8_codes + row * layer->k + column, .ld_codes = layer->k,
                  .absmax = layer->int8_absmax + row, .y = output));
}

/* Panels of whole columns, so that no sum is split. */
static kbit_status backward_int8(layer_call *call, const kbit_layer_backward_args *args) {
    const kbit_layer *layer = call->layer;
    const size_t size = kbit_dtype_size(args->dtype);
    const int64_t ld_dx = args->ld_dx ? args->ld_dx : layer->k;
    if (ld_dx < layer->k)
        return REFUSE("ld_dx is %lld; use 0, or at least %lld", (long long)ld_dx,
                      (long long)layer->k);
    const int64_t steps = PANEL_BYTES / PANEL_COLUMN_STEP / (int64_t)size / (layer->n + 1) + 1;
    const int64_t width = (int64_t)smaller(steps * PANEL_COLUMN_STEP, layer->k);
    void *panel;
    TRY(call_scratch(call, layer->n, width, args->dtype, &panel));
    call->exec.flags &= ~(uint32_t)KBIT_EXEC_CONSTANT_WEIGHTS; /* the panel is not */
    int64_t first = 0;
    do {
        const int64_t columns = (int64_t)smaller(width, layer->k - first);
        TRY(decode_int8(call, args->dtype, 0, layer->n, first, columns, panel));
        TRY(call_op(call, KBIT_OP_MATMUL,
                    KBIT_ARGS(kbit_matmul_args, .dtype = args->dtype, .layout = KBIT_LAYOUT_KN,
                              .m = args->m, .n = columns, .k = layer->n, .x = args->dy,
                              .ld_x = args->ld_dy, .w = panel,
                              .y = args->dx ? (char *)args->dx + first * size : NULL,
                              .ld_y = ld_dx)));
        first += width;
    } while (first < layer->k);
    return KBIT_OK;
}

static kbit_status backward(layer_call *call, const void *given) {
    const kbit_layer *layer = call->layer;
    kbit_layer_backward_args args = {0};
    int64_t n;
    TRY(struct_read(&args, sizeof args, given, "args"));
    TRY(check_head(layer, args.dtype, args.reserved, false));
    TRY(check_product(layer, args.m, args.offsets, &n));
    if (layer->int8_codes)
        return backward_int8(call, &args);
    if (layer->dense)
        return call_op(call, KBIT_OP_MATMUL,
                       KBIT_ARGS(kbit_matmul_args, .dtype = args.dtype, .layout = KBIT_LAYOUT_KN,
                                 .m = args.m, .n = layer->k, .k = n, .x = args.dy,
                                 .ld_x = args.ld_dy, .w = layer->dense, .y = args.dx,
                                 .ld_y = args.ld_dx, .groups = args.offsets ? layer->groups : 0,
                                 .offsets = args.offsets));
    void *dx = args.dx;
    TRY(layer->order ? call_scratch(call, args.m, layer->k, args.dtype, &dx) : KBIT_OK);
#define BACKWARD                                                                                   \
    .dtype = args.dtype, .m = args.m, .n = n, .k = layer->k, .dy = args.dy, .ld_dy = args.ld_dy,   \
    .weight = weight_of(layer), .dx = dx, .ld_dx = layer->order ? 0 : args.ld_dx
    if (args.offsets)
        return call_op(call, KBIT_OP_MATMUL4_GROUPED_BACKWARD,
                       KBIT_ARGS(kbit_matmul4_grouped_backward_args, BACKWARD,
                                 .groups = layer->groups, .offsets = args.offsets));
    TRY(call_op(call, KBIT_OP_MATMUL4_BACKWARD, KBIT_ARGS(kbit_matmul4_backward_args, BACKWARD)));
    return layer->order
               ? gather(call, args.dtype, args.m, layer->inverse_order, dx, 0, args.dx, args.ld_dx)
               : KBIT_OK;
}

static kbit_status copy_rows(layer_call *call, const kbit_layer_decode_args *args) {
    const size_t row_bytes = call->layer->k * kbit_dtype_size(args->dtype);
    const size_t bytes = args->rows * row_bytes;
    if (bytes && !args->output)
        return REFUSE("output is NULL; pass %zu bytes", bytes);
    call->plan.kernel = "copy";
    if (call->is_query || bytes == 0)
        return KBIT_OK;
    return kbit_copy(call->device, args->output,
                     (const char *)call->layer->dense + args->first_row * row_bytes, bytes,
                     call->exec.stream);
}

static kbit_status decode(layer_call *call, const void *given) {
    const kbit_layer *layer = call->layer;
    kbit_layer_decode_args args = {0};
    TRY(struct_read(&args, sizeof args, given, "args"));
    TRY(check_head(layer, args.dtype, args.reserved, !layer->dense));
    if (args.first_row < 0 || args.rows < 0 || args.rows > layer->n - args.first_row)
        return REFUSE("%lld rows from %lld are not among the layer's %lld", (long long)args.rows,
                      (long long)args.first_row, (long long)layer->n);
    if (layer->dense)
        return copy_rows(call, &args);
    if (layer->int8_codes)
        return decode_int8(call, args.dtype, args.first_row, args.rows, 0, layer->k, args.output);
    void *values = args.output;
    TRY(layer->order ? call_scratch(call, args.rows, layer->k, args.dtype, &values) : KBIT_OK);
    TRY(call_op(call, KBIT_OP_DEQUANTIZE4,
                KBIT_ARGS(kbit_dequantize4_args, .dtype = args.dtype,
                          .first = args.first_row * layer->k, .count = args.rows * layer->k,
                          .weight = weight_of(layer), .output = values)));
    return layer->order ? gather(call, args.dtype, args.rows, layer->inverse_order, values, 0,
                                 args.output, 0)
                        : KBIT_OK;
}

#define LAYER_FUNCTIONS(name)                                                                      \
    kbit_status kbit_layer_##name(const kbit_layer *layer, const kbit_layer_##name##_args *args,   \
                                  const kbit_exec *exec) {                                         \
        return layer_run("layer_" #name, name, layer, args, exec);                                 \
    }                                                                                              \
    kbit_status kbit_layer_##name##_query(const kbit_layer *layer,                                 \
                                          const kbit_layer_##name##_args *args,                    \
                                          const kbit_exec *exec, kbit_plan *plan) {                \
        return layer_query("layer_" #name, name, layer, args, exec, plan);                         \
    }
LAYER_FUNCTIONS(multiply)
LAYER_FUNCTIONS(backward)
LAYER_FUNCTIONS(decode)
