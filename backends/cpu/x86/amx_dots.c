/* The dot kernel for bf16 on AMX, whose cost is that of decoding whatever the rows of activations.
 * The vector units decode a step of the band's 16 rows into a ring of buffers, and between their
 * instructions the matrix unit multiplies an earlier step.
 *
 * Register 0 holds the sums, 1 to 4 the weights, and 5 to 7 the activations. */
#include "backends/cpu/vector/multiply.h"
#include "backends/cpu/x86/amx_decode.h"
#include "backends/cpu/x86/x86.h"
#include "common/numerics/codebooks.h"

enum {
    STEP_TILES = STEP / CODE_GROUP,
    RING = 2,
    FIRST_WEIGHT_TILE = 1,
    STEP_SHIFT = 7,
};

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

CPU_INLINE void advance(const cpu_dot4 *dot, step_buffer *ring, const decoder *d, int64_t step,
                        step_form form) {
    step_buffer *buffer = &ring[(uint64_t)step % RING];
    const uint8_t *codes = dot->codes + step * VECTOR_BYTES;
    const uint8_t *upcoming = dot->upcoming + step * form.rows * VECTOR_BYTES;
    const uint64_t first = (uint64_t)step * STEP >> form.scale_shift;
    uint64_t scale = form.batch ? first % SCALE_BATCH : dot->first_block + first;
    UNROLLED_FOR (int64_t row = 0; row < SIDE; row++) {
        vu decoded[STEP_TILES] = {{0}};
        UNROLLED_FOR (int64_t group = 0; group < STEP_TILES; group++) {
            if (row < form.rows && group < form.groups)
                decoded[group] = decode_group(d, form, codes, row, scale, group);
        }
        UNROLLED_FOR (int64_t group = 0; group < STEP_TILES; group++)
            (*buffer)[group][row] = decoded[group];
        prefetch_at(upcoming, row * VECTOR_BYTES);
        if (row + 1 < form.rows) {
            codes += dot->code_stride;
            /* Or else gcc keeps 32 addresses, on the stack. */
            __asm__("" : "+r"(codes));
            if (!form.batch) {
                scale += dot->scale_stride;
                __asm__("" : "+r"(scale));
            }
        }
        if (step > 0 && row % STEP_TILES == STEP_TILES - 1)
            multiply_one(dot, ring, (uint64_t)(step - 1), (int)row / STEP_TILES);
    }
}

#define WHOLE_STEP(...)                                                                            \
    ((step_form){.rows = SIDE, .groups = STEP_TILES, .scale_shift = __VA_ARGS__})

CPU_INLINE void advance_nested(const cpu_dot4 *dot, step_buffer *ring) {
    const decoder d = decoder_for(dot->values, TABLE_F32);
    const cpu_weight4 nested = *dot->nested;
    const float offset = nested_term(nested.offsets, 0);
    for (int64_t step = 0; step < dot->k / STEP; step++)
        advance(dot, ring, &d, step,
                WHOLE_STEP(USUAL_SCALE_SHIFT, .weight = &nested, .offset = offset));
}

/* A step's share of those of the next rows. */
CPU_INLINE void prefetch_scales(const cpu_dot4 *dot, const cpu_weight4 *weight, int64_t step,
                                int shift) {
    const int64_t count = (int64_t)SIDE * STEP >> shift;
    weight4_prefetch_blocks(weight, dot->first_block + SIDE * dot->scale_stride + step * count,
                            count);
}

/* For each scale code, its products with the codebook, which are exact in bf16. */
static __m256i nvfp4_codebooks[CODE_TABLE_SIZE];

static void fill_nvfp4_codebooks(void) {
    static bool is_filled;
    const vf values = v_load(standard_codebooks[KBIT_CODEBOOK_E2M1].values, KBIT_F32, 0);
    const float *scales = standard_codebooks[KBIT_CODEBOOK_E4M3].values;
#pragma omp critical
    {
        for (int code = 0; !is_filled && code < CODE_TABLE_SIZE; code++)
            v_store(&nvfp4_codebooks[code], KBIT_BF16, 0, values * scales[code]);
        is_filled = true;
    }
}

CPU_INLINE bool is_whole_nvfp4(const cpu_dot4 *dot) {
    return dot->stored && dot->stored->scale_codebook == KBIT_CODEBOOK_E4M3 && dot->rows == SIDE &&
           dot->k % STEP == 0;
}

/* Returns the factor of each row, which its sums still lack. */
CPU_INLINE vf advance_nvfp4(const cpu_dot4 *dot, step_buffer *ring) {
    const decoder d = decoder_for(dot->values, TABLE_JOINED);
    const cpu_weight4 bytes = {.scale_codes = dot->stored->scale_codes};
    for (int64_t step = 0; step < dot->k / STEP; step++) {
        prefetch_scales(dot, &bytes, step, GROUP_SHIFT - 1);
        advance(dot, ring, &d, step,
                WHOLE_STEP(GROUP_SHIFT - 1, .weight = &bytes, .codebooks = nvfp4_codebooks));
    }
    const nested_terms factors = dot->stored->factors;
    return factors.mask ? v_load(factors.values, KBIT_F32, dot->first_block / dot->scale_stride)
                        : (vf)X86(set1_ps)(*factors.values);
}

#define ADVANCE(...) advance(dot, ring, &d, step, WHOLE_STEP(__VA_ARGS__, .batch = &batch))

CPU_INLINE void advance_in_batches(const cpu_dot4 *dot, step_buffer *ring) {
    const int shift = dot->scale_shift;
    const decoder d = decoder_for(dot->values, shift < GROUP_SHIFT ? TABLE_INTERLEAVED : TABLE_F32);
    const int64_t whole_steps = dot->rows == SIDE ? dot->k / STEP : 0;
    scale_batch batch;
    for (int64_t step = 0; step * STEP < dot->k; step++) {
        if (!(step * STEP & (((int64_t)SCALE_BATCH << shift) - 1)))
            fetch_batch(&batch, *dot, step * STEP >> shift);
        if (dot->stored)
            prefetch_scales(dot, dot->stored, step, shift);
        if (step >= whole_steps || (dot->zeros && shift < GROUP_SHIFT))
            advance(dot, ring, &d, step,
                    (step_form){.rows = dot->rows,
                                .groups = (dot->k - step * STEP) / CODE_GROUP,
                                .scale_shift = shift,
                                .batch = &batch,
                                .has_zeros = dot->zeros != NULL,
                                .in_halves = true});
        else if (dot->zeros && shift >= STEP_SHIFT)
            ADVANCE(shift, .has_zeros = true, .has_one_scale = true);
        else if (dot->zeros && shift == USUAL_SCALE_SHIFT)
            ADVANCE(USUAL_SCALE_SHIFT, .has_zeros = true);
        else if (dot->zeros)
            ADVANCE(GROUP_SHIFT, .has_zeros = true);
        else if (shift >= STEP_SHIFT)
            ADVANCE(shift, .has_one_scale = true);
        else if (shift == USUAL_SCALE_SHIFT)
            ADVANCE(USUAL_SCALE_SHIFT);
        else if (shift == GROUP_SHIFT)
            ADVANCE(GROUP_SHIFT);
        else
            ADVANCE(GROUP_SHIFT - 1, .in_halves = true);
    }
}

static void multiply(const cpu_dot4 *given) {
    const cpu_dot4 dot = *given;
    step_buffer ring[RING];
    _tile_zero(0);
    vf factors = X86(set1_ps)(1);
    if (dot.nested)
        advance_nested(&dot, ring);
    else if (is_whole_nvfp4(&dot))
        factors = advance_nvfp4(&dot, ring);
    else
        advance_in_batches(&dot, ring);
    UNROLLED_FOR (int tile = 0; tile < STEP_TILES; tile++)
        multiply_one(&dot, ring, (uint64_t)(dot.k - 1) / STEP, tile);
    vf sums[SIDE] = {{0}};
    tiles_may_read(sums);
    _tile_stored(0, sums, ROW_BYTES);
    v_transpose(sums);
    for (int64_t i = 0; i < dot.x_rows; i++)
        v_store(dot.sums, KBIT_F32, i * dot.sums_stride, sums[i] * factors);
}

void cpu_fill_amx_dots(cpu_kernels *kernels) {
    fill_nvfp4_codebooks();
    kernels->product.matrix_dot4_bf16 = (cpu_matrix_dot4_kernel){
        dot4_kernel("amx-dots", SIDE, STEP_TILES, arrange, multiply), begin, end};
    kernels->product.matrix_dot4_bf16.dots.max_nested_rows = SIDE;
}
