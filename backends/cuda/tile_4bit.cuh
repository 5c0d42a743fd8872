/* 4-bit weights as operand A of a tile, in either direction. A step is 64 values of depth.
 *
 * Forward, a stored byte is one operand register, and lane t of a quad needs byte t of each word of
 * its two rows. Backward, the depth runs down the stored rows: a transposing load gives a lane the
 * same byte of two rows, and two permutes turn their pairs. Either way a lane's two operand rows
 * are neighbouring output columns. The producers decode the scales. */
#ifndef KBIT_CUDA_TILE_4BIT_CUH
#define KBIT_CUDA_TILE_4BIT_CUH

#include "backends/cuda/pair_table.cuh"
#include "backends/cuda/tile_kernel.cuh"
#include "backends/gpu/kernels/weight4.h"

template <class Shape, int DTYPE, bool BACKWARD> struct tile_4bit : Shape {
    using Shape::HEIGHT;
    using Shape::STAGES;
    using Shape::STEPS;
    using typename Shape::engine;
    using sum_type = float;

    static constexpr tile_op OP =
        (tile_op)((BACKWARD ? TILE_BACKWARD_F16 : TILE_FORWARD_F16) + DTYPE - GPU_F16);
    static constexpr bool GROUPED = true;
    static constexpr int STEP_DEPTH = 64;
    static constexpr int STAGE_DEPTH = STEPS * STEP_DEPTH;
    static constexpr int W_BOX_ROWS = BACKWARD ? STAGE_DEPTH : TILE_WIDTH;
    static constexpr int W_BOX_BYTES = (BACKWARD ? TILE_WIDTH : STAGE_DEPTH) / 2;
    static constexpr int FINE = 32; /* the smallest block */

    struct shared {
        pair_table pairs;
        /* Of two stored rows each; for the two halves of a step's 64 stored values. */
        uint32_t scales[STAGES][STEPS][2][2 * WARP];
    };

    pair_lookup lookup;
    int warp, second_half;

    KB_MEMBER tile_4bit(const tile_params &p, const shared &memory)
        : lookup(memory.pairs), warp(warp_id()), second_half(p.fine_scales) {}

    static KB_MEMBER void start(const tile_params &p, shared &memory) {
        memory.pairs.build(DTYPE, p.product.weight.values);
    }

    static KB_MEMBER int stored_rows(const tile_params &p) {
        return BACKWARD ? (int)p.product.depth : p.width;
    }

    static KB_MEMBER int2 weight_box(const tile_params &p, const tile &t, int stage) {
        const int k = stage * STAGE_DEPTH;
        return make_int2((BACKWARD ? t.column : k) / 2,
                         t.group * stored_rows(p) + (BACKWARD ? k : t.column));
    }

    /* Outside the matrix a scale is zero, whatever the box holds there. */
    static KB_MEMBER void prepare_stage(const tile_params &p, const tile &t, int stage,
                                        shared &memory, int slot) {
        const weight_params &weight = p.product.weight;
        const int length = (int)p.product.ld_w;
        const float offset = weight_offset(&weight);
        const int lane = lane_id();
        KB_NO_UNROLL
        for (int half = 0; half <= p.fine_scales; half++) {
            uint32_t blocks[STEPS * 4];
            float scales[STEPS * 4];
            uint32_t inside = 0;
            KB_UNROLL
            for (int i = 0; i < STEPS * 4; i++) {
                const int k = (stage * STEPS + i / 4) * STEP_DEPTH;
                const int column = t.column + i / 2 % 2 * (TILE_WIDTH / 2);
                const int row = (BACKWARD ? k : column) + 2 * lane + i % 2;
                const int at = (BACKWARD ? column : k) + half * FINE;
                const bool valid = row < stored_rows(p) && at < length;
                const uint32_t fine =
                    (uint32_t)(t.group * stored_rows(p) + row) * (length / FINE) + at / FINE;
                blocks[i] = valid ? fine >> (weight.block_shift - 5) : 0;
                inside |= valid << i;
            }
            /* Branching outside the loops lets all the loads start together. */
            if (weight.absmax) {
                KB_UNROLL
                for (int i = 0; i < STEPS * 4; i++)
                    scales[i] = weight.absmax[blocks[i]];
            } else {
                KB_UNROLL
                for (int i = 0; i < STEPS * 4; i++)
                    scales[i] =
                        nested_scale(weight.nested_values[weight.scale_codes[blocks[i]]],
                                     weight.nested_absmax[blocks[i] >> NESTED_BLOCK_SHIFT], offset);
            }
            const int place = BACKWARD ? lane % 4 * 8 + lane / 4 : lane;
            KB_UNROLL
            for (int i = 0; i < STEPS * 4; i += 2)
                memory.scales[slot][i / 4][half][i / 2 % 2 * WARP + place] =
                    narrow_pair(DTYPE, inside >> i & 1 ? scales[i] : 0.0F,
                                inside >> i & 2 ? scales[i + 1] : 0.0F);
        }
    }

    /* Of the tile's columns, the first of this lane's two. */
    KB_MEMBER int own_column() const {
        return BACKWARD ? warp / 2 * 32 + 4 * quad_id() + warp % 2 * 2 : warp * 16 + 2 * quad_id();
    }

    /* The 16 operand registers of a step, not yet scaled, and the scales of each two of them. */
    KB_MEMBER void look_up(const uint8_t *w, const uint32_t (*scales)[2 * WARP], int step,
                           uint32_t *values, uint32_t *factors) const {
        if constexpr (BACKWARD) {
            const uint4 *mine = (const uint4 *)&scales[warp / 2 % 2 * second_half]
                                                      [warp / 4 * WARP + 8 * lane_in_quad()];
            KB_UNROLL
            for (int half = 0; half < 2; half++) {
                const int row = step * STEP_DEPTH + half * WARP + lane_id();
                const uint4 words = load_matrices<true>(
                    shared_address(w) + swizzled<W_BOX_BYTES>(row * W_BOX_BYTES + warp / 2 * 16));
                const uint4 pairs = mine[half];
                KB_UNROLL
                for (int i = 0; i < 4; i++) {
                    const uint32_t word = chunk_word(words, i);
                    const uint32_t even = lookup(word, pair_lookup::selector(warp % 2));
                    const uint32_t odd = lookup(word, pair_lookup::selector(warp % 2 + 2));
                    const int at = 8 * half + 2 * i;
                    values[at] = low_halves(even, odd);
                    values[at + 1] = high_halves(even, odd);
                    factors[at] = factors[at + 1] = chunk_word(pairs, i);
                }
            }
        } else {
            KB_UNROLL
            for (int half = 0; half < 2; half++) {
                const uint32_t pair = scales[half * second_half][own_column() / 2];
                KB_UNROLL
                for (int row = 0; row < 2; row++) {
                    const int at = (own_column() + row) * W_BOX_BYTES + step * 32 + half * 16;
                    const uint4 words = *(const uint4 *)(w + swizzled<W_BOX_BYTES>(at));
                    KB_UNROLL
                    for (int i = 0; i < 4; i++) {
                        values[8 * half + 2 * i + row] =
                            lookup(chunk_word(words, i), pair_lookup::selector(lane_in_quad()));
                        factors[8 * half + 2 * i + row] =
                            row ? high_halves(pair, pair) : low_halves(pair, pair);
                    }
                }
            }
        }
    }

    /* The table loads of a step overlap the multiplications of the one before. */
    template <class Stage, class Release>
    KB_MEMBER void multiply_stage(const Stage &stage, const shared &memory, int slot,
                                  float (&sums)[HEIGHT / 2], Release release) const {
        KB_UNROLL
        for (int step = 0; step < STEPS; step++) {
            uint32_t values[16], factors[16], a[16];
            look_up(stage.w, memory.scales[slot][step], step, values, factors);
            engine::free_operand(values);
            KB_UNROLL
            for (int i = 0; i < 16; i++)
                a[i] = multiply_pairs<DTYPE>(values[i], factors[i]);
            engine::template multiply<DTYPE>(sums, a, stage.x[step]);
            if (step == 0)
                release();
        }
    }

    KB_MEMBER void store(const tile_params &p, const tile &t, shared &, float (&sums)[HEIGHT / 2],
                         uint32_t owned) const {
        const matmul_params &product = p.product;
        const int column = t.column + own_column();
        float bias[2] = {0.0F, 0.0F};
        KB_UNROLL
        for (int i = 0; i < 2; i++)
            if (!BACKWARD && product.bias && column + i < p.width)
                bias[i] = load_value(DTYPE, product.bias, t.group * p.width + column + i);
        store_pairs<HEIGHT>(product.y, product.ld_y, p.width, t, column, owned, [&](int octet) {
            const float *s = &sums[4 * octet];
            return make_uint2(narrow_pair(DTYPE, s[0] + bias[0], s[2] + bias[1]),
                              narrow_pair(DTYPE, s[1] + bias[0], s[3] + bias[1]));
        });
    }
};

/* The four entries of one shape in a list of tile kernels. */
#define TILE_4BIT_KERNELS(name, ...)                                                               \
    TILE_KERNEL(name, tile_4bit<__VA_ARGS__, GPU_F16, false>),                                     \
        TILE_KERNEL(name, tile_4bit<__VA_ARGS__, GPU_BF16, false>),                                \
        TILE_KERNEL(name, tile_4bit<__VA_ARGS__, GPU_F16, true>),                                  \
        TILE_KERNEL(name, tile_4bit<__VA_ARGS__, GPU_BF16, true>)

#endif
