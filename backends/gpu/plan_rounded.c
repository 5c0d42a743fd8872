/* Products under KBIT_EXEC_INT8_ACTIVATIONS. Both operands are rounded to int8 in the workspace,
 * and the backend's int8 kernel multiplies them.
 *
 * A line is what one sum reads of an operand: a row of x, and a row of the weights, or backward a
 * column. It gets one scale. An outlier would take most of that range, so every 64 values are first
 * rotated by a Hadamard matrix, which spreads it and leaves the sums as they are. Before that, a
 * value is negated for each of the bit pairs 0-1, 2-3 and 4-5 that is set in its index, or else a
 * common offset of the values would become an outlier. */
#include "backends/gpu/plan.h"

enum {
    SPARE_WORKSPACE = 60 << 20, /* what an op may want beyond the size of its activations */
    PANEL_MULTIPLE = 128,       /* whole tiles of every int8 kernel */
    MOST_LINES = 1 << 26,
    BAND_RESIDENT = 8,
};

/* The adapter and `low` are copied in pieces of 16 bytes. */
static bool can_add_term(const gpu_device *device, const matmul_params *product) {
    return device->backend->int8_adds_term && product->dtype != KBIT_F32 &&
           gpu_is_aligned(product->low, 16) && gpu_is_aligned(product->adapter, 16) &&
           (product->ld_low | product->ld_adapter) % 8 == 0;
}

static int64_t padded_length(const matmul_params *product) {
    return gpu_divide_up(product->k, ROTATION) * ROTATION;
}

static int8_product_params int8_product_of(const matmul_params *product) {
    return (int8_product_params){.m = product->m,
                                 .n = product->width,
                                 .k = padded_length(product),
                                 .ld_codes = padded_length(product),
                                 .ld_w = padded_length(product),
                                 .ld_y = product->ld_y,
                                 .dtype = product->dtype,
                                 .rank = product->rank,
                                 .transposed = product->transposed,
                                 .low = product->low,
                                 .ld_low = product->ld_low,
                                 .ld_adapter = product->ld_adapter};
}

bool gpu_would_round(gpu_device *device, const matmul_params *product, const kbit_call *call) {
    const gpu_backend *backend = device->backend;
    if (!(call->flags & KBIT_EXEC_INT8_ACTIVATIONS) || call->tier == 0 || product->k > INT8_MAX_K ||
        gpu_max(product->m, product->width) > MOST_LINES || !backend->gains_from_rounding ||
        !backend->gains_from_rounding(device, product, call))
        return false;
    kbit_call query = *call;
    query.query = 1;
    const int8_product_params whole = int8_product_of(product);
    return backend->int8_product(device, &whole, &query) == KBIT_OK;
}

/* Panels of equal width, as few as the bound on the workspace allows. */
static int64_t panel_width(const matmul_params *product) {
    const int64_t length = padded_length(product);
    const int64_t line_bytes = length + (1 + ROUNDING_MOST_BANDS) * (int64_t)sizeof(float);
    const int64_t activations = 2 * product->m * (product->k + product->width);
    const int64_t fit = (SPARE_WORKSPACE + activations) / line_bytes - product->m;
    const int64_t tiles = gpu_divide_up(product->width, PANEL_MULTIPLE);
    const int64_t panels = gpu_divide_up(tiles, gpu_max(fit / PANEL_MULTIPLE, 1));
    return gpu_min(gpu_divide_up(tiles, panels) * PANEL_MULTIPLE, product->width);
}

static kbit_status round_lines(gpu_device *device, rounding_params params, kbit_call *call) {
    const kbit_status status = device->backend->round_lines
                                   ? device->backend->round_lines(device, &params, call)
                                   : KBIT_ERROR_UNSUPPORTED;
    if (status != KBIT_ERROR_UNSUPPORTED)
        return status;
    const int64_t strips = gpu_divide_up(params.lines, GPU_GROUP);
    const int64_t bands = gpu_divide_up((int64_t)device->compute_units * BAND_RESIDENT, strips);
    params.bands =
        (uint32_t)gpu_min(gpu_min(bands, ROUNDING_MOST_BANDS), params.ld_codes / ROTATION);
    call->kernel = "rounded_int8";
    for (int measures = 1; measures >= 0; measures--) {
        params.measures = (uint32_t)measures;
        GPU_LAUNCH(device, call, GPU_KERNEL_round_lines, strips * params.bands, GPU_ANY_RESIDENT,
                   &params);
    }
    return KBIT_OK;
}

static kbit_status multiply_panel(gpu_device *device, const matmul_params *product,
                                  const rounding_params *x, const rounding_params *weights,
                                  const kbit_call *call) {
    const int64_t size = gpu_value_bytes(product->dtype);
    int8_product_params panel = int8_product_of(product);
    panel.n = weights->lines;
    panel.x_codes = x->codes;
    panel.x_absmax = x->absmax;
    panel.w = weights->codes;
    panel.w_absmax = weights->absmax;
    panel.y = gpu_advance(product->y, weights->first, size);
    panel.bias = gpu_advance(product->bias, weights->first, size);
    panel.adapter = gpu_advance(
        product->adapter, weights->first * (product->transposed ? 1 : product->ld_adapter), size);
    kbit_call on_fresh_weights = *call;
    on_fresh_weights.flags &= ~(uint64_t)KBIT_EXEC_CONSTANT_WEIGHTS;
    return device->backend->int8_product(device, &panel, &on_fresh_weights);
}

kbit_status gpu_multiply_rounded(gpu_device *device, const matmul_params *product,
                                 kbit_call *call) {
    if (product->rank && !can_add_term(device, product))
        return gpu_leave_to_core(device, "the low-rank term");
    const int64_t width = panel_width(product);
    rounding_params x = {.x = product->x,
                         .ld = product->ld_x,
                         .dtype = product->dtype,
                         .lines = product->m,
                         .length = product->k,
                         .ld_codes = padded_length(product),
                         .follows_weights = 1};
    rounding_params weights = {.weight = product->weight,
                               .ld = product->ld_w,
                               .transposed = product->transposed,
                               .length = product->k,
                               .ld_codes = x.ld_codes};
    x.codes = gpu_want_workspace(call, x.lines * x.ld_codes);
    x.absmax = gpu_want_workspace(call, x.lines * (int64_t)sizeof(float));
    weights.codes = gpu_want_workspace(call, width * x.ld_codes);
    weights.absmax = gpu_want_workspace(call, width * (int64_t)sizeof(float));
    x.partials = weights.partials = gpu_want_workspace(
        call, ROUNDING_MOST_BANDS * gpu_max(x.lines, width) * (int64_t)sizeof(uint32_t));
    if (!gpu_has_workspace(call))
        return gpu_decline(device, "rounded_int8", "it needs workspace");

    kbit_status status = KBIT_OK;
    for (; weights.first < product->width && status == KBIT_OK; weights.first += width) {
        weights.lines = gpu_min(width, product->width - weights.first);
        status = round_lines(device, weights, call);
        kbit_call unnamed = *call;
        if (status == KBIT_OK && weights.first == 0)
            status = round_lines(device, x, &unnamed);
        if (status == KBIT_OK)
            status = multiply_panel(device, product, &x, &weights, call);
    }
    return status;
}
