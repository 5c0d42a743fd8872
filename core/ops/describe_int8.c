/* The arguments of the LLM.int8 ops. */
#include "core/ops/request.h"

static void check_threshold(request *call, double *threshold) {
    check_magnitude(call, "threshold", *threshold);
    if (call->status == KBIT_OK)
        *threshold = (float)*threshold;
}

/* Returns the number of absmax values. */
static int64_t check_axis(request *call, kbit_axis axis, int64_t *rows, int64_t *columns) {
    if (axis != KBIT_PER_ROW && axis != KBIT_PER_COLUMN)
        request_refuse(call, "axis is %d; use KBIT_PER_ROW or KBIT_PER_COLUMN", (int)axis);
    check_size(call, "rows", rows);
    check_size(call, "columns", columns);
    return axis == KBIT_PER_ROW ? *rows : *columns;
}

static void check_exact_sum(request *call, int64_t k) {
    if (k > KBIT_INT8_MAX_K)
        request_refuse(call,
                       "k is %" PRId64 "; use at most %d, past which the int32 sum can overflow", k,
                       KBIT_INT8_MAX_K);
}

void describe_int8_quantize(request *call, kbit_int8_quantize_args *args) {
    const size_t size = check_dtype(call, args->dtype);
    const int64_t scales = check_axis(call, args->axis, &args->rows, &args->columns);
    check_threshold(call, &args->threshold);
    const bool marks_columns = args->axis == KBIT_PER_ROW && args->threshold > 0;
    MATRIX(x, OPERAND_IN, size, args->rows, args->columns);
    MATRIX(codes, OPERAND_OUT, 1, args->rows, args->columns);
    VECTOR(absmax, OPERAND_OUT, sizeof(float), scales);
    VECTOR(outliers, OPERAND_OUT | (marks_columns ? 0 : OPERAND_OPTIONAL), 1, args->columns);
}

void describe_int8_outliers(request *call, kbit_int8_outliers_args *args) {
    const size_t size = check_head(call, args->dtype, args->reserved);
    CHECK_SIZE(rows);
    CHECK_SIZE(columns);
    check_threshold(call, &args->threshold);
    MATRIX(x, OPERAND_IN, size, args->rows, args->columns);
    VECTOR(outliers, OPERAND_OUT, 1, args->columns);
    VECTOR(indices, OPERAND_INOUT | OPERAND_OPTIONAL, sizeof(int64_t), args->columns);
    VECTOR(count, OPERAND_OUT | OPERAND_OPTIONAL, sizeof(int64_t), 1);
}

void describe_int8_dequantize(request *call, kbit_int8_dequantize_args *args) {
    const size_t size = check_dtype(call, args->dtype);
    const int64_t scales = check_axis(call, args->axis, &args->rows, &args->columns);
    MATRIX(codes, OPERAND_IN, 1, args->rows, args->columns);
    VECTOR(absmax, OPERAND_IN, sizeof(float), scales);
    MATRIX(y, OPERAND_OUT, size, args->rows, args->columns);
}

void describe_int8_matmul(request *call, kbit_int8_matmul_args *args) {
    CHECK_SHAPE();
    check_exact_sum(call, args->k);
    MATRIX(x, OPERAND_IN, 1, args->m, args->k);
    MATRIX(w, OPERAND_IN, 1, args->n, args->k);
    MATRIX(product, OPERAND_OUT, sizeof(int32_t), args->m, args->n);
}

void describe_int8_rescale(request *call, kbit_int8_rescale_args *args) {
    const size_t size = check_head(call, args->dtype, args->reserved);
    CHECK_SIZE(m);
    CHECK_SIZE(n);
    MATRIX(product, OPERAND_IN, sizeof(int32_t), args->m, args->n);
    VECTOR(x_absmax, OPERAND_IN, sizeof(float), args->m);
    VECTOR(w_absmax, OPERAND_IN, sizeof(float), args->n);
    VECTOR(bias, OPERAND_IN | OPERAND_OPTIONAL, size, args->n);
    MATRIX(y, OPERAND_OUT, size, args->m, args->n);
}

void describe_int8_linear(request *call, kbit_int8_linear_args *args) {
    const size_t size = check_head(call, args->dtype, args->reserved);
    CHECK_SHAPE();
    check_exact_sum(call, args->k);
    check_threshold(call, &args->threshold);
    MATRIX(x, OPERAND_IN, size, args->m, args->k);
    MATRIX(w, OPERAND_IN, 1, args->n, args->k);
    VECTOR(w_absmax, OPERAND_IN, sizeof(float), args->n);
    VECTOR(bias, OPERAND_IN | OPERAND_OPTIONAL, size, args->n);
    MATRIX(y, OPERAND_OUT, size, args->m, args->n);
}
