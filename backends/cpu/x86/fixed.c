/* The dot kernel for f16 and bf16 activations, in 16-bit fixed point: one instruction then
 * multiplies twice as many values as in f32, and a code is two bytes to look up and not four.
 *
 * The eight activations of a lane share a power of two as their scale, so most of them stay exact.
 * Rows and codebooks that would lose more than the type's tolerance allows are declined. */
#include "backends/cpu/x86/fixed.h"

#include "backends/cpu/x86/x86.h"
#if LANES == 8
#include "backends/cpu/x86/avx2_fixed.h"
#endif

enum {
    TOP_BIT = 14, /* of a lane's largest activation */
    /* Eight products fit in an int32, and FP4, E2M1 and INT4 become whole numbers. */
    CODEBOOK_TOP = 8064,
    /* With this top, E2M1 and INT4 have no low bytes to look up. */
    COARSE_TOP = 6144,
    EXPONENT_SHIFT = 23,
};

/* With AVX-VNNI, gcc spills the sums if it must hold two steps of weights. */
#if defined(VNNI) && LANES == 8
#define HAS_SPARE_REGISTERS false
#else
#define HAS_SPARE_REGISTERS true
#endif

/* With VNNI or wider vectors, loading and storing the sums costs more than decoding again. */
#if !defined(VNNI) && LANES == 8
#define TAKES_ALL_ROWS 1
#else
#define TAKES_ALL_ROWS 0
#endif

#define SMALLEST_TOP 0x1p-64F
#define SMALLEST_TYPICAL 0x1p-40F
#define CODEBOOK_ERROR 0x1p-11F /* relative, as from rounding to f16 */
/* The rounding error of a row is at most 5e-5 times its root mean square. That may be so many times
 * its geometric mean, which outliers do not move; normal data has 1.9. */
#define BF16_SPREAD 64.0F
#define F16_SPREAD 12.0F

typedef struct {
    uint32_t whole[CODES4];
    float unit;
    bool is_close, is_coarse;
} fixed_codebook;

CPU_INLINE fixed_codebook fixed_codebook_of(const float *values, float whole_top) {
    vu largest = {0};
    UNROLLED_FOR (int at = 0; at < CODES4; at += LANES)
        largest = v_max_words(largest, v_magnitude(v_load(values, KBIT_F32, at)));
    const float top = f32_from_bits(v_largest_word(largest));
    fixed_codebook book = {.unit = top / whole_top};
    vu far = {0}, low_bytes = {0};
    UNROLLED_FOR (int at = 0; at < CODES4; at += LANES) {
        const vf scaled = v_load(values, KBIT_F32, at) * (whole_top / top);
        const vu whole = v_nearest(scaled);
        v_store_words(book.whole + at, whole);
        low_bytes |= whole & UINT8_MAX;
        far |= ~(vu)((vf)v_magnitude(v_real(whole) - scaled) <=
                     (vf)v_magnitude(scaled) * CODEBOOK_ERROR);
    }
    book.is_close = !v_largest_word(far) && top >= 0x1p-8F && top <= 0x1p8F;
    book.is_coarse = book.is_close && !v_largest_word(low_bytes);
    return book;
}

static bool takes_codebook(const float *values) {
    return fixed_codebook_of(values, CODEBOOK_TOP).is_close;
}

/* The bits of a float are nearly its logarithm. An infinity or a NaN fails the last comparison. */
static bool takes_row(const void *x, kbit_dtype dtype, int64_t count) {
    vf squares = {0}, logarithms = {0};
    vu nonzero = {0};
    for (int64_t at = 0; at < count; at += LANES) {
        const vf values = v_load(x, dtype, at);
        squares = v_fma(values, values, squares);
        logarithms += v_real(v_magnitude(values));
        nonzero -= (vu)(values != 0.0F);
    }
    const float terms = v_sum(v_real(nonzero));
    if (terms == 0)
        return true;
    const float typical = f32_from_bits((uint32_t)(v_sum(logarithms) / terms));
    const float most = typical * (dtype == KBIT_BF16 ? BF16_SPREAD : F16_SPREAD);
    return typical >= SMALLEST_TYPICAL && v_sum(squares) / terms < most * most;
}

static void arrange(void *arranged, const float *x) {
    vf parts[CODES_PER_LANE];
    arrange_f32((float *)parts, x, v_pair_order);
    const vu top = v_max_words(v_largest_of(parts), v_splat(f32_bits(SMALLEST_TOP))) & F32_INFINITY;
    const vu scales = top - (TOP_BIT << EXPONENT_SHIFT);
    const vf inverses = (vf)(2 * f32_bits(1.0F) - scales);
    fixed_step *step = arranged;
    step->scales = (vf)scales;
    UNROLLED_FOR (int i = 0; i < PAIRS; i++)
        step->pairs[i] = (v_nearest(parts[i] * inverses) & UINT16_MAX) |
                         v_nearest(parts[PAIRS + i] * inverses) << 16;
}

CPU_INLINE whole_step decode_step(const code4_table *table, vu codes) {
    whole_step weights;
    v_decode_pairs(weights.parts, table, codes, 0);
    v_decode_pairs(weights.parts + PAIRS / 2, table, codes, 1);
    return weights;
}

CPU_INLINE void multiply_step(int x_rows, vf sums[DOT_ROWS], const whole_step *weights, vf scales,
                              const vu *x) {
    UNROLLED_FOR (int row = 0; row < x_rows; row++)
        sums[row] = add_products(sums[row], weights, scales, (const fixed_step *)x + row);
}

CPU_INLINE dot4_style style_for(const fixed_codebook *book) {
    return (dot4_style){.parts = sizeof(fixed_step) / VECTOR_BYTES,
                        .order_for_halves = v_pair_halves(),
                        .decode_whole = decode_step,
                        .step = multiply_step,
                        .unit = book->unit,
                        .decodes_ahead = HAS_SPARE_REGISTERS};
}

#if LANES == 8
static void multiply_one_row(const cpu_dot4 *dot) {
    if (!dot->nested) {
        const fixed_codebook coarse = fixed_codebook_of(dot->values, COARSE_TOP);
        if (coarse.is_coarse) {
            multiply_in_twos(dot, v_table_of_high_bytes(coarse.whole), coarse.unit);
            return;
        }
    }
    const fixed_codebook book = fixed_codebook_of(dot->values, CODEBOOK_TOP);
    if (dot->nested)
        multiply_nested_in_twos(*dot, v_table_of_halves(book.whole), book.unit);
    else
        multiply_in_twos(dot, v_table_of_halves(book.whole), book.unit);
}
#endif

static void multiply(const cpu_dot4 *dot) {
#if LANES == 8
    if (goes_in_twos(dot)) {
        multiply_one_row(dot);
        return;
    }
#endif
    const fixed_codebook book = fixed_codebook_of(dot->values, CODEBOOK_TOP);
    const code4_table table = v_table_of_halves(book.whole);
#if TAKES_ALL_ROWS
    if (dot->x_rows > DOT_ROWS) {
        multiply_all_rows(*dot, table, book.unit);
        return;
    }
#endif
    WITH_DOT_ROWS(dot->x_rows, dot4_ordered_rows(style_for(&book), ROWS, &table, dot))
}

void TIERED(cpu_fill_fixed)(cpu_kernels *kernels) {
    cpu_dot4_kernel kernel = dot4_kernel(CPU_TIER_NAME "-fixed-dots", MAX_LANES,
                                         sizeof(fixed_step) / VECTOR_BYTES, arrange, multiply);
    kernel.order_for_halves = v_pair_halves();
    kernel.takes_codebook = takes_codebook;
    kernel.takes_all_rows = TAKES_ALL_ROWS;
    kernel.takes_row = takes_row;
    kernels->product.dot4_f16 = kernel;
    kernels->product.dot4_bf16 = kernel;
}
