/* The codes of one step of a tile, as the 16 operand pairs of a lane, before their scales. `load`
 * starts a step, and `look_up` decodes it. A box of the weights has rows of PITCH bytes.
 *
 * Backward, K runs down the stored rows. A transposing load gives a lane the same two bytes of two
 * rows, and the decoded pairs are transposed. */
#ifndef KBIT_CUDA_TILE_CODES_CUH
#define KBIT_CUDA_TILE_CODES_CUH

#include "backends/cuda/weights/byte_codes.cuh"
#include "backends/cuda/weights/pair_table.cuh"

#include "backends/cuda/tile/params.h"

/* Two values that are neighbours along K. */
template <int DTYPE> using operand_pair = std::conditional_t<DTYPE == GPU_F32, float2, uint32_t>;

/* The first, or the second, of both pairs. */
KB_FN float2 join_pairs(float2 a, float2 b, int which) {
    return which ? make_float2(a.y, b.y) : make_float2(a.x, b.x);
}

KB_FN uint32_t join_pairs(uint32_t a, uint32_t b, int which) {
    return which ? high_halves(a, b) : low_halves(a, b);
}

template <int PITCH> KB_FN uint4 load_down(const uint8_t *w, uint32_t offset, int step, int half) {
    return load_matrices<true>(shared_address(w) + offset +
                               (step * TILE_STEP_K + half * WARP) * PITCH);
}

/* The swizzle of a sum of separate bits is that of each, joined by exclusive or. */
template <int PITCH>
KB_FN const uint8_t *chunk_at(const uint8_t *w, uint32_t offset, int row, int byte) {
    return w + (offset ^ swizzled<PITCH>(row * PITCH + byte));
}

/* Forward, a stored byte is one operand register, and lane t of a quad needs byte t of each word of
 * its two rows. */
template <int DTYPE, bool BACKWARD, int PITCH> struct tile_nibbles {
    using pair = operand_pair<DTYPE>;

    pair_lookup<DTYPE> lookup;
    /* Of this lane's first load from a box of weights, and of its byte in a word. */
    uint32_t offset, selector;
    uint4 words[BACKWARD ? 2 : 4];

    KB_MEMBER tile_nibbles(const weight_params &, const pair_table &table, int warp)
        : lookup(table),
          offset(kept_in_register(swizzled<PITCH>(BACKWARD ? lane_id() * PITCH + warp / 2 * 16
                                                           : own_column(warp) * PITCH))),
          selector(kept_in_register(byte_selector(BACKWARD ? warp % 2 : lane_in_quad()))) {}

    static KB_MEMBER int own_column(int warp) {
        return BACKWARD ? warp / 2 * 32 + 4 * quad_id() + warp % 2 * 2 : warp * 16 + 2 * quad_id();
    }

    KB_MEMBER void load(const uint8_t *w, int step) {
        KB_UNROLL
        for (int i = 0; i < (BACKWARD ? 2 : 4); i++)
            words[i] = BACKWARD ? load_down<PITCH>(w, offset, step, i)
                                : *(const uint4 *)chunk_at<PITCH>(w, offset, i % 2,
                                                                  step * 32 + i / 2 * 16);
    }

    KB_MEMBER void look_up(pair *values) const {
        KB_UNROLL
        for (int i = 0; i < 8; i++) {
            if constexpr (BACKWARD) {
                const pair even = lookup(chunk_word(words[i / 4], i % 4), selector);
                const pair odd = lookup(chunk_word(words[i / 4], i % 4), selector << 16);
                values[2 * i] = join_pairs(even, odd, 0);
                values[2 * i + 1] = join_pairs(even, odd, 1);
            } else {
                values[2 * i] = lookup(chunk_word(words[i / 4 * 2], i % 4), selector);
                values[2 * i + 1] = lookup(chunk_word(words[i / 4 * 2 + 1], i % 4), selector);
            }
        }
    }
};

/* Forward, lane t of a quad needs bytes 2 t and 2 t + 1 of every eight. The last four quads load
 * their two rows in the other order, so that no two quads meet in a bank, and their selectors undo
 * that. */
template <int DTYPE, bool BACKWARD, int PITCH> struct tile_bytes {
    byte_decoder<DTYPE> decode;
    uint32_t offset, selectors[2];
    uint32_t words[8][BACKWARD ? 1 : 2]; /* for each octet of K */

    KB_MEMBER tile_bytes(const weight_params &weight, const no_table &, int warp) : decode(weight) {
        const int swapped = quad_id() / 4;
        const int along = (own_column(warp) + swapped) * PITCH + lane_in_quad() / 2 * 4;
        offset =
            kept_in_register(swizzled<PITCH>(BACKWARD ? lane_id() * PITCH + warp * 16 : along));
        KB_UNROLL
        for (int side = 0; side < 2 && !BACKWARD; side++) {
            const int byte = (side ^ swapped) * 4 + lane_in_quad() % 2 * 2;
            selectors[side] = kept_in_register(byte_pair_selector(byte, byte + 1));
        }
    }

    static KB_MEMBER int own_column(int warp) {
        return warp * 16 + 2 * quad_id();
    }

    KB_MEMBER void load(const uint8_t *w, int step) {
        KB_UNROLL
        for (int i = 0; i < (BACKWARD ? 2 : 16); i++) {
            if constexpr (BACKWARD) {
                const uint4 half = load_down<PITCH>(w, offset, step, i);
                KB_UNROLL
                for (int octet = 0; octet < 4; octet++)
                    words[4 * i + octet][0] = chunk_word(half, octet);
            } else {
                const int octet = i / 2, row = i % 2;
                const uint8_t *chunk =
                    chunk_at<PITCH>(w, offset, row, step * TILE_STEP_K + octet / 2 * 16);
                words[octet][row] = *(const uint32_t *)(chunk + octet % 2 * 8);
            }
        }
    }

    KB_MEMBER void look_up(uint32_t *values) const {
        KB_UNROLL
        for (int i = 0; i < 16; i++) {
            const int octet = i / 2, side = i % 2;
            if constexpr (BACKWARD)
                values[i] = decode(words[octet][0], 0, byte_pair_selector(side, side + 2));
            else
                values[i] = decode(words[octet][0], words[octet][1], selectors[side]);
        }
    }
};

#endif
