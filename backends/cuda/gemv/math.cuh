/* How a warp of the GEMV multiplies one piece: 16 weight rows by 128 values of K. Lane t of quad g
 * holds values [32 t, 32 t + 32) of rows g and g + 8. */
#ifndef KBIT_CUDA_GEMV_MATH_CUH
#define KBIT_CUDA_GEMV_MATH_CUH

#include "backends/cuda/weights/pair_table.cuh"

constexpr int LANE_K = 32;

/* The weights are operand A of mma.sync. The order along K is free, so a lane just needs
 * the 32 values of x that match its bytes. */
template <int DTYPE_, int BATCHES> struct tensor_math {
    static constexpr int DTYPE = DTYPE_;
    static constexpr int X_ROWS = 8 * BATCHES;
    static constexpr int UNITS = BATCHES == 1 ? 8 : 7; /* as many sums as the registers hold */
    static constexpr int SUMS = 4 * BATCHES;
    using scale_type = uint16_t;

    uint4 x[BATCHES][4];

    KB_MEMBER void load_x(const void *first, int64_t ld, int rows, int k) {
        KB_UNROLL
        for (int batch = 0; batch < BATCHES; batch++) {
            const int row = 8 * batch + quad_id();
            const uint4 *at = (const uint4 *)((const uint16_t *)first + row * ld + k);
            KB_UNROLL
            for (int i = 0; i < 4; i++)
                x[batch][i] = row < rows ? at[i] : make_uint4(0, 0, 0, 0);
        }
    }

    KB_MEMBER void multiply(const uint4 *bytes, const scale_type *scales,
                            const pair_lookup<DTYPE> &lookup, float *sums) const {
        KB_UNROLL
        for (int byte = 0; byte < 16; byte += 2) {
            uint32_t a[4];
            KB_UNROLL
            for (int i = 0; i < 4; i++)
                a[i] = multiply_pairs<DTYPE>(
                    lookup(chunk_word(bytes[i % 2], byte / 4), byte_selector(byte % 4 + i / 2)),
                    low_halves(scales[i % 2], scales[i % 2]));
            KB_UNROLL
            for (int batch = 0; batch < BATCHES; batch++)
                mma<DTYPE>(sums + 4 * batch, a, chunk_word(x[batch][byte / 4], byte % 4),
                           chunk_word(x[batch][byte / 4], byte % 4 + 1));
        }
    }

    /* Leaves the sums as mma does: sum i is of weight row g + 8 (i / 2 % 2), and of the row
     * 8 (i / 4) + 2 t + i % 2 of x. */
    static KB_MEMBER void finish(float *) {}
};

/* f32 is multiplied exactly, outside the tensor cores. */
template <int X_ROWS_> struct scalar_math {
    static constexpr int DTYPE = GPU_F32;
    static constexpr int X_ROWS = X_ROWS_;
    static constexpr int UNITS = 4;
    static constexpr int SUMS = 4;
    using scale_type = float;

    float4 x[X_ROWS][LANE_K / 4];

    KB_MEMBER void load_x(const void *first, int64_t ld, int rows, int k) {
        KB_UNROLL
        for (int row = 0; row < X_ROWS; row++) {
            const float4 *at = (const float4 *)((const float *)first + row * ld + k);
            KB_UNROLL
            for (int i = 0; i < LANE_K / 4; i++)
                x[row][i] = row < rows ? at[i] : make_float4(0, 0, 0, 0);
        }
    }

    KB_MEMBER void multiply(const uint4 *bytes, const scale_type *scales,
                            const pair_lookup<DTYPE> &lookup, float *sums) const {
        float unscaled[2][X_ROWS] = {};
        KB_UNROLL
        for (int i = 0; i < 32; i++) {
            const int byte = i / 2;
            const float2 w = lookup(chunk_word(bytes[i % 2], byte / 4), byte_selector(byte % 4));
            KB_UNROLL
            for (int row = 0; row < X_ROWS; row++) {
                const float4 &v = x[row][byte / 2];
                float &sum = unscaled[i % 2][row];
                sum = f32_fma(w.y, byte % 2 ? v.w : v.y, f32_fma(w.x, byte % 2 ? v.z : v.x, sum));
            }
        }
        KB_UNROLL
        for (int i = 0; i < 2 * X_ROWS; i++) {
            float &sum = sums[2 * (i % 2) + i / 2];
            sum = f32_fma(unscaled[i % 2][i / 2], scales[i % 2], sum);
        }
    }

    static KB_MEMBER void finish(float *sums) {
        KB_UNROLL
        for (int i = 0; i < 2 * X_ROWS; i++) {
            float &sum = sums[2 * (i % 2) + i / 2];
            sum += __shfl_xor_sync(0xffffffffU, sum, 1);
            sum += __shfl_xor_sync(0xffffffffU, sum, 2);
        }
    }
};

#endif
