/* A codebook with what it takes to find the nearest code.
 *
 * A sorted 256-entry codebook is searched in constant time: the sign, exponent and top mantissa
 * bits of a value pick a bucket that holds at most one threshold, and adding the bucket's entry to
 * the value's bits carries into the code exactly at that threshold. Codebooks too dense for that
 * are searched by bisection. */
#ifndef KBIT_COMMON_CODE_TABLE_H
#define KBIT_COMMON_CODE_TABLE_H

#include "common/numerics/scalar.h"

#define CODE_TABLE_SIZE 256
#define CODE_TABLE_BUCKETS 3080

typedef struct {
    uint32_t bucket_count;   /* 0: use code_by_bisection */
    uint32_t shift;          /* mantissa bits that do not pick the bucket */
    uint32_t smallest;       /* bits of the magnitude that stands for all below it */
    uint32_t negative_start; /* the first bucket of negative values */
    float lowest;            /* stands for all values below it */
    uint32_t last_negative;  /* the highest code whose value is negative; 255 if none is */
    uint32_t zero_code;      /* the code of 0 */
    uint32_t first_positive; /* the lowest code whose value is positive; 0 if none is */
} code_search;

/* A block of an optimizer's mean whose largest value had the lowest code and has only decayed.
 * That code may stand for less than 1 in size, so the largest value, taken as the absmax, would
 * shrink the block again in each step. The old absmax decays instead. */
typedef struct {
    float largest, absmax;
} idle_block;

KB_FN idle_block idle_block_for(float decay, float lowest_value, float old_absmax) {
    const idle_block idle = {decay * (-lowest_value * old_absmax), decay * old_absmax};
    return idle;
}

KB_FN float absmax_unless_idle(float largest, idle_block idle) {
    return largest == idle.largest && idle.absmax > largest ? idle.absmax : largest;
}

/* No negative value gets a code above last_negative, and no positive one below first_positive. */
typedef struct {
    uint32_t last_negative, first_positive;
    idle_block idle;
} code_limits;

KB_FN code_limits no_code_limits(void) {
    const code_limits limits = {CODE_TABLE_SIZE - 1, 0, {0.0F, 0.0F}};
    return limits;
}

KB_FN uint32_t keep_negative(uint32_t code, float value, uint32_t last_negative) {
    const uint32_t lowered = code < last_negative ? code : last_negative;
    return value < 0.0F ? lowered : code;
}

KB_FN uint32_t keep_positive(uint32_t code, float value, uint32_t first_positive) {
    const uint32_t raised = code > first_positive ? code : first_positive;
    return value > 0.0F ? raised : code;
}

typedef struct {
    float values[CODE_TABLE_SIZE];
    /* Rising; a value's code is the number of these that it exceeds. The last is infinity. */
    float thresholds[CODE_TABLE_SIZE];
    uint32_t buckets[CODE_TABLE_BUCKETS];
    code_search search;
} code_table;

KB_FN uint32_t code_by_bisection(const float *thresholds, float value) {
    uint32_t code = 0;
    for (uint32_t step = CODE_TABLE_SIZE / 2; step; step /= 2)
        code += value > thresholds[code + step - 1] ? step : 0;
    return code;
}

/* `value` comes from block_normalize: not NaN, and at most a rounding error outside [-1, 1]. */
KB_FN uint32_t code_by_bucket(code_search search, const uint32_t *buckets, float value) {
    const uint32_t bits = f32_bits(value > search.lowest ? value : search.lowest);
    const uint32_t negative = (uint32_t)((int32_t)bits >> 31);
    const uint32_t magnitude = bits & F32_MAGNITUDE;
    const uint32_t above =
        (magnitude > search.smallest ? magnitude : search.smallest) - search.smallest;
    const uint32_t entry = buckets[(above >> search.shift) + (negative & search.negative_start)];
    return (entry + (above ^ negative)) >> search.shift;
}

#ifndef KB_DEVICE_CODE
/* Fills the table from 16 or 256 values. Only a sorted 256 gets thresholds and buckets. */
void code_table_build(code_table *table, const float *values, int size, bool sorted);

/* The highest value that gets a negative code, or 0 if that is not in [-1, 0). */
static inline float code_table_negative_limit(const code_table *table) {
    const float limit = table->thresholds[table->search.last_negative];
    return limit < 0.0F && limit >= -1.0F ? limit : 0.0F;
}

/* The highest value that gets no positive code, or 0 if that is not in (0, 1). */
static inline float code_table_positive_limit(const code_table *table) {
    const uint32_t first = table->search.first_positive;
    const float limit = first ? table->thresholds[first - 1] : 0.0F;
    return limit > 0.0F && limit < 1.0F ? limit : 0.0F;
}
#endif

#endif
