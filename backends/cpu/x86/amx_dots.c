/* The dot kernel for bf16 on AMX, whose cost is that of decoding whatever the rows of activations.
 * The vector units decode a step of the band's 16 rows into a ring of buffers, and between their
 * instructions the matrix unit multiplies an earlier step.
 *
 * Register 0 holds the sums, 1 to 4 the weights, and 5 to 7 the activations. */
#include "backends/cpu/vector/multiply.h"
#include "backends/cpu/x86/amx.h"
#include "backends/cpu/x86/x86.h"

enum {
    STEP_TILES = STEP / CODE_GROUP,
    RING = 2,
    FIRST_WEIGHT_TILE = 1,
    STEP_SHIFT = 7,
    A_AND_B_OR_C = 0xea,
};

/* About half a unit of bf16, so that cutting the low bits off a product rounds it. Its products
 * with small whole numbers are exact. */
#define HALF_UNIT_MORE 0x1.00b8p0F

typedef vu step_buffer[STEP_TILES][SIDE];

static void begin(int x_rows) {
    tile_shapes shapes = {.palette = 1};
    for (int tile = 0; tile < TILES; tile++) {
        const bool of_weights = tile >= FIRST_WEIGHT_TILE && tile < FIRST_WEIGHT_TILE + STEP_TILES;
        shapes.rows[tile] = SIDE;
        shapes.row_bytes[tile] = (uint16_t)(of_weights ? ROW_BYTES : 4 * x_rows);
    }
    tiles_may_read(&shapes);
    _tile_loadconfig(&shapes);
}

static void end(void) {
    _tile_release();
}

typedef struct {
    vf values;
    vu starts, nibble_bits, upper_bytes;
} decoder;

/* Each 64 bits of a decoded group come from 16 bits of its codes, from their two halves in turn.
 * Both bytes of a value get its nibble times four, and so pick the upper half of an f32. The next
 * bit tells the halves of the group apart. */
CPU_INLINE decoder decoder_for(const float *values) {
    const vu lanes = v_lane_numbers();
    decoder d = {.values = v_load(values, KBIT_F32, 0) * HALF_UNIT_MORE,
                 .starts = (lanes / 4 * 16 + lanes % 2 * 8) * 0x01010101U + 0x3e3e0202U,
                 .nibble_bits = v_splat(0x3c3c3c3cU),
                 .upper_bytes = 0x03020302U + lanes / 2 % 2 * 0x40404040U};
    /* Or else gcc builds them anew for each row. */
    __asm__("" : "+v"(d.starts), "+v"(d.nibble_bits), "+v"(d.upper_bytes));
    return d;
}

CPU_INLINE __m512i table_indices(const decoder *d, const uint8_t *codes) {
    const __m512i windows =
        _mm512_multishift_epi64_epi8((__m512i)d->starts, broadcast_group(codes));
    return _mm512_ternarylogic_epi32(windows, (__m512i)d->nibble_bits, (__m512i)d->upper_bytes,
                                     A_AND_B_OR_C);
}

static void arrange(void *arranged, const float *x) {
    /* Word i of the result is a pair of values, of which this is the first. */
    const vu lanes = v_lane_numbers();
    const vu firsts = lanes / 2 % 2 * 16 + lanes / 4 * 4 + lanes % 2 * 2;
    for (int64_t at = 0; at < STEP; at += CODE_GROUP) {
        const vf low = v_load(x, KBIT_F32, at);
        const vf high = v_load(x, KBIT_F32, at + LANES);
        ((vu *)arranged)[at / CODE_GROUP] =
            (vu)_mm512_permutex2var_ps(low, (__m512i)firsts, high) >> 16 |
            (vu)_mm512_permutex2var_ps(low, (__m512i)(firsts + 1), high);
    }
}

/* The intrinsics paste register numbers into assembly, so only macros can pass them on. */
#define MULTIPLY_CASE(tile, weights, activations)                                                  \
    case tile:                                                                                     \
        _tile_loadd(weights, (*buffer)[tile], ROW_BYTES);                                          \
        _tile_loadd(activations, x + x_stride * SIDE * (tile), x_stride);                          \
        _tile_dpbf16ps(0, weights, activations);                                                   \
        break

CPU_INLINE void multiply_one(const cpu_dot4 *dot, step_buffer *ring, uint64_t step, int tile) {
    step_buffer *buffer = &ring[step % RING];
    const int64_t x_stride = 4 * (int64_t)dot->x_rows;
    const char *x = (const char *)dot->x + step * STEP_TILES * SIDE * x_stride;
    tiles_may_read(buffer);
    switch (tile) {
        MULTIPLY_CASE(0, 1, 5);
        MULTIPLY_CASE(1, 2, 6);
        MULTIPLY_CASE(2, 3, 7);
        MULTIPLY_CASE(3, 4, 6);
    }
}

/* How much of a step there is; the rest is decoded as zeros. */
typedef struct {
    int64_t rows, groups;
    int scale_shift;
    const cpu_weight4 *nested; /* a weight with no traits, whose scales are decoded here */
    float offset;
    bool has_zeros, has_one_scale, in_halves;
} step_form;

/* The codebook times the scale of half a group. `first` is the step's first scale or block. */
CPU_INLINE vf group_table(const cpu_dot4 *dot, const decoder *d, step_form form, uint64_t first,
                          int64_t half) {
    const int64_t within = form.has_one_scale ? 0 : half * HALF_GROUP >> form.scale_shift;
    if (form.has_zeros)
        return v_fma(X86(set1_ps)((dot->zeros + first)[within]), X86(set1_ps)(-HALF_UNIT_MORE),
                     d->values) *
               (dot->scales + first)[within];
    if (!form.nested)
        return d->values * (dot->scales + first)[within];
    const float code = form.nested->scale_values[(form.nested->scale_codes + first)[within]];
    return v_fma(X86(set1_ps)(code),
                 d->values * form.nested->factors.values[first / KBIT_NESTED_BLOCK],
                 d->values * form.offset);
}

CPU_INLINE vu decode_group(const cpu_dot4 *dot, const decoder *d, step_form form,
                           const uint8_t *codes, uint64_t first, int64_t group) {
    const __m512i indices = table_indices(d, codes + group * CODE_GROUP / 2);
    const __m512i table = (__m512i)group_table(dot, d, form, first, 2 * group);
    if (!form.in_halves)
        return (vu)_mm512_permutexvar_epi8(indices, table);
    return (vu)_mm512_permutex2var_epi8(table, indices,
                                        (__m512i)group_table(dot, d, form, first, 2 * group + 1));
}

CPU_INLINE void advance(const cpu_dot4 *dot, step_buffer *ring, const decoder *d, int64_t step,
                        step_form form) {
    step_buffer *buffer = &ring[(uint64_t)step % RING];
    const uint8_t *codes = dot->codes + step * VECTOR_BYTES;
    const uint8_t *upcoming = dot->upcoming + step * form.rows * VECTOR_BYTES;
    uint64_t scale = (form.nested ? dot->first_block : 0) + (step * STEP >> form.scale_shift);
    UNROLLED_FOR (int64_t row = 0; row < SIDE; row++) {
        vu decoded[STEP_TILES] = {{0}};
        UNROLLED_FOR (int64_t group = 0; group < STEP_TILES; group++) {
            if (row < form.rows && group < form.groups)
                decoded[group] = decode_group(dot, d, form, codes, scale, group);
        }
        UNROLLED_FOR (int64_t group = 0; group < STEP_TILES; group++)
            (*buffer)[group][row] = decoded[group];
        prefetch_at(upcoming, row * VECTOR_BYTES);
        if (row + 1 < form.rows) {
            codes += dot->code_stride;
            scale += dot->scale_stride;
            /* Or else gcc keeps 32 addresses, on the stack. */
            __asm__("" : "+r"(codes), "+r"(scale));
        }
        if (step > 0 && row % STEP_TILES == STEP_TILES - 1)
            multiply_one(dot, ring, (uint64_t)(step - 1), (int)row / STEP_TILES);
    }
}

#define WHOLE_STEP(...)                                                                            \
    ((step_form){.rows = SIDE, .groups = STEP_TILES, .scale_shift = __VA_ARGS__})

CPU_INLINE void advance_all(const cpu_dot4 *dot, step_buffer *ring) {
    const decoder d = decoder_for(dot->values);
    const int64_t whole_steps = dot->rows == SIDE ? dot->k / STEP : 0;
    if (dot->nested) {
        const cpu_weight4 nested = *dot->nested;
        const float offset = nested_term(nested.offsets, 0);
        for (int64_t step = 0; step < whole_steps; step++)
            advance(dot, ring, &d, step,
                    WHOLE_STEP(USUAL_SCALE_SHIFT, .nested = &nested, .offset = offset));
        return;
    }
    const int shift = dot->scale_shift;
    for (int64_t step = 0; step * STEP < dot->k; step++) {
        if (step >= whole_steps || (dot->zeros && shift < GROUP_SHIFT))
            advance(dot, ring, &d, step,
                    (step_form){.rows = dot->rows,
                                .groups = (dot->k - step * STEP) / CODE_GROUP,
                                .scale_shift = shift,
                                .has_zeros = dot->zeros != NULL,
                                .in_halves = true});
        else if (dot->zeros && shift >= STEP_SHIFT)
            advance(dot, ring, &d, step,
                    WHOLE_STEP(shift, .has_zeros = true, .has_one_scale = true));
        else if (dot->zeros)
            advance(dot, ring, &d, step, WHOLE_STEP(shift, .has_zeros = true));
        else if (shift >= STEP_SHIFT)
            advance(dot, ring, &d, step, WHOLE_STEP(shift, .has_one_scale = true));
        else if (shift == USUAL_SCALE_SHIFT)
            advance(dot, ring, &d, step, WHOLE_STEP(USUAL_SCALE_SHIFT));
        else if (shift == GROUP_SHIFT)
            advance(dot, ring, &d, step, WHOLE_STEP(GROUP_SHIFT));
        else
            advance(dot, ring, &d, step, WHOLE_STEP(GROUP_SHIFT - 1, .in_halves = true));
    }
}

static void multiply(const cpu_dot4 *given) {
    const cpu_dot4 dot = *given;
    step_buffer ring[RING];
    _tile_zero(0);
    advance_all(&dot, ring);
    UNROLLED_FOR (int tile = 0; tile < STEP_TILES; tile++)
        multiply_one(&dot, ring, (uint64_t)(dot.k - 1) / STEP, tile);
    vf sums[SIDE] = {{0}};
    tiles_may_read(sums);
    _tile_stored(0, sums, ROW_BYTES);
    v_transpose(sums);
    for (int64_t i = 0; i < dot.x_rows; i++)
        v_store(dot.sums, KBIT_F32, i * dot.sums_stride, sums[i]);
}

void cpu_fill_amx_dots(cpu_kernels *kernels) {
    kernels->product.matrix_dot4_bf16 = (cpu_matrix_dot4_kernel){
        dot4_kernel("amx-dots", SIDE, STEP_TILES, arrange, multiply), begin, end};
    kernels->product.matrix_dot4_bf16.dots.max_nested_rows = SIDE;
}
