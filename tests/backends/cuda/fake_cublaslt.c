/* A cuBLASLt that multiplies on the host. It refuses what would break kbit's promises on a GPU:
 * TF32, a sum that is joined in another type, and an operand less aligned than was declared. */
#include "tests/backends/cuda/fake_cublaslt.h"

#include <string.h>

#include "backends/cuda/vendor/cublaslt.h"
#include "check/numbers.h"

enum { INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15, SHORT_SUM = 16 };

/* A descriptor keeps each attribute in the word of that number. */
enum { COMPUTE_TYPE = 0, TYPE = 0, ROWS, COLUMNS, LD };

fake_lt_settings fake_lt;

#define DECLARE(field, symbol, parameters) int symbol parameters;
LT_FUNCTIONS(DECLARE)

int cublasLtCreate(void **handle) {
    fake_lt.starts++;
    *handle = &fake_lt;
    fake_lt.handles += !fake_lt.fails_to_start;
    return fake_lt.fails_to_start;
}

int cublasLtDestroy(void *handle) {
    ((fake_lt_settings *)handle)->handles--;
    return LT_SUCCESS;
}

int cublasLtMatmulPreferenceInit_internal(lt_descriptor *preference, size_t room) {
    memset(preference, 0, room);
    return LT_SUCCESS;
}

int cublasLtMatmulDescInit_internal(lt_descriptor *product, size_t room, int compute_type,
                                    int scale_type) {
    memset(product, 0, room);
    product->words[COMPUTE_TYPE] = (uint64_t)compute_type;
    return compute_type == (scale_type == LT_F32 ? LT_COMPUTE_F32 : LT_COMPUTE_I32) ? LT_SUCCESS
                                                                                    : INVALID_VALUE;
}

int cublasLtMatmulDescSetAttribute(lt_descriptor *product, int attribute, const void *value,
                                   size_t bytes) {
    memcpy(&product->words[attribute], value, bytes);
    return LT_SUCCESS;
}

int cublasLtMatmulPreferenceSetAttribute(lt_descriptor *preference, int attribute,
                                         const void *value, size_t bytes) {
    return cublasLtMatmulDescSetAttribute(preference, attribute, value, bytes);
}

int cublasLtMatrixLayoutInit_internal(lt_descriptor *layout, size_t room, int type, uint64_t rows,
                                      uint64_t columns, int64_t ld) {
    (void)room;
    *layout = (lt_descriptor){{(uint64_t)type, rows, columns, (uint64_t)ld}};
    return (uint64_t)ld >= rows ? LT_SUCCESS : INVALID_VALUE;
}

/* As the real one, it has int8 kernels only for rows of whole words. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, lt_descriptor *product, lt_descriptor *a,
                                   lt_descriptor *b, lt_descriptor *c, lt_descriptor *d,
                                   lt_descriptor *preference, int most, lt_choice *choices,
                                   int *count) {
    (void)handle, (void)product, (void)c, (void)d, (void)most;
    if (preference->words[LT_REDUCTION_SCHEMES] != LT_REDUCE_IN_COMPUTE_TYPE ||
        (a->words[TYPE] == LT_I8 && (a->words[LD] | b->words[LD]) % 4))
        return NOT_SUPPORTED;
    *count = !fake_lt.lacks_short_sums || b->words[ROWS] >= SHORT_SUM;
    memcpy(choices->algorithm, &preference->words[LT_ALIGNMENT_OF_A], 4 * sizeof(uint64_t));
    return LT_SUCCESS;
}

static element_type type_of(const lt_descriptor *layout) {
    static const element_type types[] = {[LT_F32] = ELEMENT_F32,
                                         [LT_F16] = ELEMENT_F16,
                                         [LT_I8] = ELEMENT_I8,
                                         [LT_I32] = ELEMENT_I32,
                                         [LT_BF16] = ELEMENT_BF16};
    return types[layout->words[TYPE]];
}

static void *place(const void *values, const lt_descriptor *layout, uint64_t row, uint64_t column) {
    return (char *)values + (column * layout->words[LD] + row) * element_size(type_of(layout));
}

static double value_at(const void *values, const lt_descriptor *layout, uint64_t row,
                       uint64_t column) {
    return element_load(type_of(layout), place(values, layout, row, column));
}

int cublasLtMatmul(void *handle, lt_descriptor *product, const void *alpha, const void *a,
                   lt_descriptor *a_layout, const void *b, lt_descriptor *b_layout,
                   const void *beta, const void *c, lt_descriptor *c_layout, void *d,
                   lt_descriptor *d_layout, const uint64_t *algorithm, void *workspace,
                   size_t workspace_bytes, void *stream) {
    (void)handle, (void)stream;
    const element_type scale =
        product->words[COMPUTE_TYPE] == LT_COMPUTE_F32 ? ELEMENT_F32 : ELEMENT_I32;
    const bool transposes = product->words[LT_TRANSPOSE_A];
    const void *bias = NULL;
    if (product->words[LT_EPILOGUE] == LT_EPILOGUE_BIAS)
        memcpy((void *)&bias, &product->words[LT_BIAS_POINTER], sizeof bias);
    const void *operands[] = {a, b, bias, d};
    for (int i = 0; i < COUNT_OF(operands); i++)
        if ((uintptr_t)operands[i] % algorithm[i])
            return INVALID_VALUE;
    if (fake_lt.fails_to_multiply)
        return EXECUTION_FAILED;
    fake_lt.products++;
    /* The ends of the workspace show whether a panel lies in it. */
    memset(workspace, -1, SHORT_SUM);
    memset((char *)workspace + workspace_bytes - SHORT_SUM, -1, SHORT_SUM);
    for (uint64_t column = 0; column < d_layout->words[COLUMNS]; column++) {
        for (uint64_t row = 0; row < d_layout->words[ROWS]; row++) {
            double sum = 0.0;
            for (uint64_t i = 0; i < b_layout->words[ROWS]; i++)
                sum +=
                    (transposes ? value_at(a, a_layout, i, row) : value_at(a, a_layout, row, i)) *
                    value_at(b, b_layout, i, column);
            sum *= element_load(scale, alpha);
            if (element_load(scale, beta) != 0.0)
                sum += element_load(scale, beta) * value_at(c, c_layout, row, column);
            if (bias)
                sum += value_at(bias, d_layout, row, 0);
            element_store(type_of(d_layout), place(d, d_layout, row, column), sum);
        }
    }
    return LT_SUCCESS;
}
