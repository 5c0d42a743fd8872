/* Launches of the LLM.int8 ops. */
#include "backends/gpu/plan.h"

_Static_assert(INT8_MAX_K == KBIT_INT8_MAX_K, "int8_linear_direct has a bit for each column");

enum {
    ROWS_IN_ONE_BAND = 16, /* up to here a second launch costs more than it saves */
    SMALLEST_BAND = 4,
    FLAG_RESIDENT = 8,
    DIRECT_RESIDENT = 4,
    CODE_ROW_ALIGNMENT = 16, /* tuned kernels copy 16 bytes at a time */
};

static kbit_status flag_outliers(gpu_device *device, int8_params params, const kbit_call *call) {
    const int64_t strips = gpu_divide_up(params.columns, INT8_STRIP);
    const int64_t rows = params.threshold > 0.0F && strips > 0 ? params.rows : 0;
    /* A group that sees every row writes every flag. Over no rows, that clears them. */
    params.rows = rows <= ROWS_IN_ONE_BAND ? rows : 0;
    params.band = ROWS_IN_ONE_BAND;
    GPU_LAUNCH(device, call, GPU_KERNEL_int8_flag, strips, GPU_ANY_RESIDENT, &params);
    if (params.rows == rows)
        return KBIT_OK;
    const int64_t bands = gpu_divide_up((int64_t)device->compute_units * FLAG_RESIDENT, strips);
    params.rows = rows;
    params.band = gpu_min(gpu_divide_up(gpu_divide_up(rows, bands), SMALLEST_BAND) * SMALLEST_BAND,
                          ROWS_IN_ONE_BAND);
    GPU_LAUNCH(device, call, GPU_KERNEL_int8_flag, strips * gpu_divide_up(rows, params.band),
               GPU_ANY_RESIDENT, &params);
    return KBIT_OK;
}

static kbit_status quantize(gpu_device *device, const int8_params *params, const kbit_call *call) {
    if (params->outliers) {
        const kbit_status status = flag_outliers(device, *params, call);
        if (status != KBIT_OK)
            return status;
    }
    if (params->per_column)
        GPU_LAUNCH(device, call, GPU_KERNEL_int8_quantize_columns,
                   gpu_divide_up(params->columns, INT8_COLUMN_STRIP), GPU_ANY_RESIDENT, params);
    else
        GPU_LAUNCH(device, call, GPU_KERNEL_int8_quantize_rows,
                   params->rows + (params->outlier_count != NULL), GPU_ANY_RESIDENT, params);
    return KBIT_OK;
}

#define MATRIX_FIELDS(args) .rows = (args)->rows, .columns = (args)->columns, .dtype = (args)->dtype
#define INPUT_FIELDS(args)                                                                         \
    .values = (void *)(args)->x, .ld_values = (args)->ld_x, .threshold = (float)(args)->threshold

kbit_status gpu_int8_quantize(void *device, const kbit_int8_quantize_args *args, kbit_call *call) {
    const int8_params params = {
        MATRIX_FIELDS(args),
        INPUT_FIELDS(args),
        .codes = args->codes,
        .ld_codes = args->ld_codes,
        .absmax = args->absmax,
        .outliers = args->outliers,
        .per_column = args->axis == KBIT_PER_COLUMN,
    };
    call->kernel = params.per_column ? "int8_quantize_columns" : "int8_quantize_rows";
    return quantize(device, &params, call);
}

kbit_status gpu_int8_outliers(void *device, const kbit_int8_outliers_args *args, kbit_call *call) {
    const int8_params params = {MATRIX_FIELDS(args), INPUT_FIELDS(args), .outliers = args->outliers,
                                .indices = args->indices, .outlier_count = args->count};
    call->kernel = "int8_flag";
    const kbit_status status = flag_outliers(device, params, call);
    if (status == KBIT_OK && (args->indices || args->count))
        GPU_LAUNCH(device, call, GPU_KERNEL_int8_list, 1, 1, &params);
    return status;
}

kbit_status gpu_int8_dequantize(void *device, const kbit_int8_dequantize_args *args,
                                kbit_call *call) {
    const int8_params params = {
        MATRIX_FIELDS(args),
        .values = args->y,
        .ld_values = args->ld_y,
        .codes = (int8_t *)args->codes,
        .ld_codes = args->ld_codes,
        .absmax = (float *)args->absmax,
        .per_column = args->axis == KBIT_PER_COLUMN,
    };
    call->kernel = "int8_dequantize";
    GPU_LAUNCH(device, call, GPU_KERNEL_int8_dequantize,
               gpu_divide_up(args->rows * gpu_divide_up(args->columns, 8), GPU_GROUP),
               GPU_ANY_RESIDENT, &params);
    return KBIT_OK;
}

static bool suits_gemv(const int8_product_params *p) {
    return p->m <= INT8_GEMV_MOST_ROWS && p->n <= INT32_MAX && gpu_is_aligned(p->x_codes, 8) &&
           gpu_is_aligned(p->w, 8) && (p->k | p->ld_codes | p->ld_w) % 8 == 0;
}

static kbit_status launch_gemv(gpu_device *device, const int8_product_params *params,
                               kbit_call *call) {
    const bool is_short = params->m <= INT8_GEMV_MOST_BATCH / 2;
    call->kernel = is_short ? "int8_gemv_m4" : "int8_gemv_m8";
    GPU_LAUNCH(device, call, is_short ? GPU_KERNEL_int8_gemv_m4 : GPU_KERNEL_int8_gemv_m8,
               gpu_divide_up(params->m, INT8_GEMV_MOST_BATCH) *
                   gpu_divide_up(params->n, INT8_GEMV_WIDTH),
               GPU_ANY_RESIDENT, params);
    return KBIT_OK;
}

kbit_status gpu_multiply_int8(gpu_device *device, const int8_product_params *params,
                              kbit_call *call) {
    if (call->tier > 0 && device->backend->int8_product) {
        const kbit_status status = device->backend->int8_product(device, params, call);
        if (status != KBIT_ERROR_UNSUPPORTED)
            return status;
    }
    if (suits_gemv(params))
        return launch_gemv(device, params, call);
    call->kernel = "int8_tile";
    GPU_LAUNCH(device, call, GPU_KERNEL_int8_tile,
               gpu_divide_up(params->m, MATMUL_TILE) * gpu_divide_up(params->n, MATMUL_TILE),
               GPU_ANY_RESIDENT, params);
    return KBIT_OK;
}

kbit_status gpu_int8_matmul(void *device, const kbit_int8_matmul_args *args, kbit_call *call) {
    const int8_product_params params = {
        .x_codes = args->x,
        .ld_codes = args->ld_x,
        .w = args->w,
        .ld_w = args->ld_w,
        .product = args->product,
        .ld_product = args->ld_product,
        .m = args->m,
        .n = args->n,
        .k = args->k,
    };
    return gpu_multiply_int8(device, &params, call);
}

#define OUTPUT_FIELDS(args)                                                                        \
    .w_absmax = (args)->w_absmax, .bias = (args)->bias, .y = (args)->y, .ld_y = (args)->ld_y,      \
    .m = (args)->m, .n = (args)->n, .dtype = (args)->dtype

kbit_status gpu_int8_rescale(void *device, const kbit_int8_rescale_args *args, kbit_call *call) {
    const int8_product_params params = {OUTPUT_FIELDS(args), .product = (int32_t *)args->product,
                                        .ld_product = args->ld_product, .x_absmax = args->x_absmax};
    call->kernel = "int8_rescale";
    GPU_LAUNCH(device, call, GPU_KERNEL_int8_rescale, args->m * gpu_divide_up(args->n, INT8_STRIP),
               GPU_ANY_RESIDENT, &params);
    return KBIT_OK;
}

kbit_status gpu_int8_linear(void *device, const kbit_int8_linear_args *args, kbit_call *call) {
    int8_params input = {
        INPUT_FIELDS(args),
        .rows = args->m,
        .columns = args->k,
        .dtype = args->dtype,
        .ld_codes = gpu_divide_up(args->k, CODE_ROW_ALIGNMENT) * CODE_ROW_ALIGNMENT,
    };
    input.codes = gpu_want_workspace(call, args->m * input.ld_codes);
    input.absmax = gpu_want_workspace(call, args->m * (int64_t)sizeof(float));
    if (input.threshold > 0.0F) {
        input.outliers = gpu_want_workspace(call, args->k);
        input.indices = gpu_want_workspace(call, args->k * (int64_t)sizeof(int64_t));
        input.outlier_count = gpu_want_workspace(call, sizeof(int64_t));
    }
    const int8_product_params params = {
        OUTPUT_FIELDS(args),
        .k = args->k,
        .x = args->x,
        .ld_x = args->ld_x,
        .w = args->w,
        .ld_w = args->ld_w,
        .threshold = input.threshold,
        .x_codes = input.codes,
        .ld_codes = input.ld_codes,
        .x_absmax = input.absmax,
        .indices = input.indices,
        .outlier_count = input.outlier_count,
    };
    if (gpu_has_workspace(call)) {
        const kbit_status status = quantize(device, &input, call);
        return status == KBIT_OK ? gpu_multiply_int8(device, &params, call) : status;
    }
    call->kernel = "int8_linear_direct";
    GPU_LAUNCH(device, call, GPU_KERNEL_int8_linear_direct,
               args->m * gpu_divide_up(args->n, INT8_DIRECT_WIDTH), DIRECT_RESIDENT, &params);
    return KBIT_OK;
}
