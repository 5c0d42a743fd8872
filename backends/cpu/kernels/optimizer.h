/* The kernels of the optimizer step. */
#ifndef KBIT_CPU_KERNELS_OPTIMIZER_H
#define KBIT_CPU_KERNELS_OPTIMIZER_H

#include "backends/cpu/kernels/values.h"
#include "common/numerics/code_table.h"
#include "common/numerics/optimizer_rule.h"

/* Up to KBIT_STATE_BLOCK values of an optimizer step. */
typedef struct {
    int64_t count;
    float *p, *m, *v, *s;
    const float *grad;
    float *u;       /* receives the update, or 0 where the parameter is left alone */
    float rate;     /* lr * clip */
    bool quantized; /* the state will be coded in 8 bits */
} cpu_step_span;

typedef struct {
    uint8_t *codes;
    float *absmax;
    const code_table *table;
} cpu_state8;

/* One whole block of an Adam step on 8-bit state. */
typedef struct {
    cpu_state8 m, v;
    float *p;
    const float *grad;
    float rate; /* lr * clip */
} cpu_adam8_block;

typedef struct {
    float (*sum_squares)(const float *values, int64_t count);
    void (*step)(const step_constants *constants, const cpu_step_span *span);
    void (*round_randomly)(float *values, int64_t count, kbit_dtype dtype, uint32_t key,
                           int64_t first);
    /* Optional: decode8, step and quantize8 in one, without skip_zeros. It also prefetches. For
     * unusual values or codebooks it writes nothing and returns false. */
    bool (*adam8)(const step_constants *constants, const cpu_adam8_block *block);
} cpu_optimizer_kernels;

#endif
