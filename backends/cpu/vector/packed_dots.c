/* What the dot kernels need for the packed formats: 8-bit codes, and zero points. */
#include "backends/cpu/vector/bytes.h"
#include "backends/cpu/vector/vector.h"

enum { BYTE_DOTS_MAX_ROWS = 2 * DOT_ROWS };

static void arrange(void *arranged, const float *x) {
    memcpy(arranged, x, CODE_GROUP * sizeof *x);
}

CPU_INLINE void add_group(group_kind kind, int x_rows, vf sums[DOT_ROWS], const uint8_t *codes,
                          float scale, const vf *x) {
    vf weights[GROUP_VECTORS];
    load_byte_group(weights, kind, codes);
    UNROLLED_FOR (int64_t row = 0; row < x_rows; row++) {
        vf partial = weights[0] * x[row * GROUP_VECTORS];
        UNROLLED_FOR (int64_t i = 1; i < GROUP_VECTORS; i++)
            partial = v_fma(weights[i], x[row * GROUP_VECTORS + i], partial);
        sums[row] = v_fma(partial, (vf)v_splat(f32_bits(scale)), sums[row]);
    }
}

/* The two groups of a cache line have sums of their own, which halves the chain of additions. */
CPU_INLINE void multiply_rows(group_kind kind, int x_rows, cpu_dot4 dot) {
    const int64_t group_vectors = (int64_t)x_rows * GROUP_VECTORS;
    for (int64_t row = 0; row < dot.rows; row++) {
        const uint8_t *codes = dot.codes + row * dot.code_stride;
        const float *scales = dot.scales + row * dot.scale_stride;
        const vf *x = dot.x;
        vf sums[2][DOT_ROWS] = {{{0}}};
        int64_t at = 0;
        for (; at + CACHE_LINE <= dot.k; at += CACHE_LINE, x += 2 * group_vectors) {
            prefetch_at(dot.upcoming, row * dot.k + at);
            UNROLLED_FOR (int64_t i = 0; i < 2; i++)
                add_group(kind, x_rows, sums[x_rows == 1 ? i : 0], codes + at + i * CODE_GROUP,
                          scales[(at + i * CODE_GROUP) >> dot.scale_shift], x + i * group_vectors);
        }
        if (at < dot.k)
            add_group(kind, x_rows, sums[0], codes + at, scales[at >> dot.scale_shift], x);
        UNROLLED_FOR (int64_t i = 0; i < x_rows; i++)
            dot.sums[i * dot.sums_stride + row] += v_sum(sums[0][i] + sums[1][i]) * byte_unit(kind);
    }
}

static void multiply_fp8(const cpu_dot4 *dot) {
    WITH_DOT_ROWS(dot->x_rows, multiply_rows(GROUP_FP8, ROWS, *dot))
}

static void multiply_int8(const cpu_dot4 *dot){
    WITH_DOT_ROWS(dot->x_rows, multiply_rows(GROUP_INT8, ROWS, *dot))}

CPU_INLINE void subtract_from_rows(int x_rows, cpu_dot4 dot, const float *x_sums) {
    const int64_t count = dot.scale_stride;
    const vu inside = (vu)(v_lane_numbers() < (uint32_t)(count % LANES));
    for (int64_t row = 0; row < dot.rows; row++) {
        vf sums[DOT_ROWS] = {{0}};
        for (int64_t at = 0; at < count; at += LANES) {
            const vf offsets = v_load(dot.zeros, KBIT_F32, row * count + at) *
                               v_load(dot.scales, KBIT_F32, row * count + at);
            UNROLLED_FOR (int64_t i = 0; i < x_rows; i++) {
                const vf x = v_load(x_sums, KBIT_F32, i * count + at);
                /* Past the end are the next rows' values, which may be NaN. */
                if (__builtin_expect(at + LANES <= count, 1))
                    sums[i] = v_fma(offsets, x, sums[i]);
                else
                    sums[i] += (vf)((vu)(offsets * x) & inside);
            }
        }
        UNROLLED_FOR (int64_t i = 0; i < x_rows; i++)
            dot.sums[i * dot.sums_stride + row] -= v_sum(sums[i]);
    }
}

static void subtract_zeros(const cpu_dot4 *dot, const float *x_sums) {
    WITH_DOT_ROWS(dot->x_rows, subtract_from_rows(ROWS, *dot, x_sums))
}

static cpu_dot4_kernel byte_kernel(void (*multiply)(const cpu_dot4 *)) {
    return (cpu_dot4_kernel){.name = CPU_TIER_NAME "-byte-dots",
                             .max_rows = BYTE_DOTS_MAX_ROWS,
                             .step = CODE_GROUP,
                             .step_bytes = CODE_GROUP * sizeof(float),
                             .finest_scale_shift = GROUP_SHIFT,
                             .arrange = arrange,
                             .multiply = multiply};
}

void TIERED(cpu_fill_packed_dots)(cpu_kernels *kernels) {
    kernels->product.dot_fp8_codes = byte_kernel(multiply_fp8);
    kernels->product.dot_int8_codes = byte_kernel(multiply_int8);
    kernels->product.subtract_zeros = subtract_zeros;
}
