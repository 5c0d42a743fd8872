/* The slots of the op table. */
#ifndef KBIT_CPU_OPS_H
#define KBIT_CPU_OPS_H

#include "backends/cpu/threads/run.h"

/* The ops that have a kernel. */
/* clang-format off */
#define CPU_OPS(X) \
    X(quantize4) X(dequantize4) X(quantize8) X(dequantize8) \
    X(matmul) X(matmul4) X(matmul4_backward) X(matmul4_grouped) X(matmul4_grouped_backward) \
    X(int8_quantize) X(int8_outliers) X(int8_dequantize) \
    X(int8_matmul) X(int8_rescale) X(int8_linear) \
    X(optimizer_step) X(matmul4_multi) X(gather_columns)
/* clang-format on */

#define CPU_DECLARE_OP(name)                                                                       \
    kbit_status cpu_##name(void *device, const kbit_##name##_args *args, kbit_call *call);
CPU_OPS(CPU_DECLARE_OP)
#undef CPU_DECLARE_OP

/* What this plugin keeps of a codebook. It starts with the table, which is all that most ops read.
 */
typedef struct {
    code_table table;
    const float *values; /* in `storage`, at the start of a cache line: vectors load them often */
    float storage[CODE_TABLE_SIZE + MAX_LANES];
} cpu_codebook;

/* For the first `count` values. The result points into `weight`, and reads none of its data. */
cpu_weight4 cpu_weight4_from(const kbit_weight4 *weight, int64_t count);

#endif
