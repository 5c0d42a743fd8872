#include "common/numerics/code_table.h"

enum { COARSEST_SHIFT = 20, FINEST_SHIFT = 14 };

static float midpoint(const float *values, int i) {
    return (values[i] + values[i + 1]) * 0.5F;
}

static void build_thresholds(code_table *table) {
    for (int i = 0; i + 1 < CODE_TABLE_SIZE; i++) {
        /* A tie goes to the even code, so after an odd one the midpoint itself goes up. */
        const float middle = midpoint(table->values, i);
        const float threshold = i % 2 ? nextafterf(middle, -INFINITY) : middle;
        /* Repeated values can leave these out of order. */
        int at = i;
        for (; at > 0 && table->thresholds[at - 1] > threshold; at--)
            table->thresholds[at] = table->thresholds[at - 1];
        table->thresholds[at] = threshold;
    }
    table->thresholds[CODE_TABLE_SIZE - 1] = INFINITY;
}

static uint32_t code_at(const code_table *table, uint32_t bits) {
    return code_by_bisection(table->thresholds, f32_from_bits(bits));
}

/* False if the bucket holds more than one threshold. */
static bool fill_bucket(code_table *table, uint32_t sign, uint32_t index) {
    const code_search *search = &table->search;
    const uint32_t width = 1U << search->shift;
    const uint32_t start = sign | (search->smallest + index * width);
    const uint32_t inner = code_at(table, start);
    const uint32_t outer = code_at(table, start + width - 1);
    if ((sign ? inner - outer : outer - inner) > 1)
        return false;
    uint32_t run = width; /* how many magnitudes get the inner code */
    if (outer != inner) {
        const uint32_t threshold = f32_bits(table->thresholds[sign ? outer : inner]);
        run = threshold - start + (sign ? 0 : 1);
    }
    if (sign)
        table->buckets[search->negative_start + index] = inner * width + run + index * width;
    else
        table->buckets[index] = inner * width + (width - run) - index * width;
    return true;
}

static bool build_buckets(code_table *table, uint32_t shift) {
    code_search *search = &table->search;
    uint32_t nearest_zero = f32_bits(1.0F);
    for (int i = 0; i + 1 < CODE_TABLE_SIZE; i++)
        if (f32_magnitude_bits(table->thresholds[i]) < nearest_zero)
            nearest_zero = f32_magnitude_bits(table->thresholds[i]);
    if (nearest_zero < f32_bits(0x1p-100F))
        return false;
    search->shift = shift;
    /* A power of two with a whole octave free above it, which GPUs map onto the subnormals. */
    search->smallest = ((nearest_zero - 1) & F32_INFINITY) - (1U << 23);
    const uint32_t per_sign = ((f32_bits(1.0F) - search->smallest) >> shift) + 1;
    const bool is_signed = table->thresholds[0] < 0.0F;
    const uint32_t negatives = is_signed ? per_sign : 1;
    search->lowest = is_signed ? -2.0F : 0.0F;
    search->negative_start = per_sign;
    if (per_sign + negatives > CODE_TABLE_BUCKETS)
        return false;
    for (uint32_t i = 0; i < per_sign; i++)
        if (!fill_bucket(table, 0, i) || (i < negatives && !fill_bucket(table, F32_SIGN, i)))
            return false;
    search->bucket_count = per_sign + negatives;
    return true;
}

void code_table_build(code_table *table, const float *values, int size, bool sorted) {
    memset(table, 0, sizeof *table);
    memcpy(table->values, values, (size_t)size * sizeof *values);
    if (size != CODE_TABLE_SIZE || !sorted)
        return;
    build_thresholds(table);
    table->search.zero_code = code_by_bisection(table->thresholds, 0.0F);
    table->search.last_negative = CODE_TABLE_SIZE - 1;
    for (uint32_t i = 0; i < CODE_TABLE_SIZE && values[i] < 0.0F; i++)
        table->search.last_negative = i;
    for (uint32_t i = CODE_TABLE_SIZE; i > 0 && values[i - 1] > 0.0F; i--)
        table->search.first_positive = i - 1;
    for (uint32_t shift = COARSEST_SHIFT; shift >= FINEST_SHIFT; shift--)
        if (build_buckets(table, shift))
            return;
}
