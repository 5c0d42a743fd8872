/* The int8 product for a few rows of x, on the tensor cores of Turing and later.
 *
 * The order of K does not matter to a sum, so the 16 bytes that a lane loads of a row serve as its
 * fragments for four multiplications, and neither operand passes through shared memory. A block
 * takes one tile, and its warps split K. */
#include "backends/cuda/imma/params.h"
#include "backends/cuda/isa/ptx.cuh"
#include "backends/gpu/kernels/int8_product.h"

namespace {

constexpr int OCTET = 8; /* rows of a fragment */
constexpr int COLUMN_OCTETS = IMMA_WIDTH / OCTET;
constexpr int QUAD_K = 4 * sizeof(uint4);
constexpr int CHUNKS = IMMA_STEP_K / QUAD_K;

/* d[8 x 8] += a[8 x 16 bytes] · b[8 x 16 bytes]ᵀ */
KB_FN void mma_octets(int2 &d, uint32_t a, uint32_t b) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(d.x), "+r"(d.y)
        : "r"(a), "r"(b));
}

/* A quad's row in each of some octets. Past the edge it repeats the last row. */
template <int OCTETS> struct quad_rows {
    const int8_t *starts[OCTETS];

    KB_MEMBER quad_rows(const int8_t *codes, int64_t ld, int64_t first, int64_t end) {
        KB_UNROLL
        for (int i = 0; i < OCTETS; i++)
            starts[i] = codes + min_i64(first + i * OCTET + quad_id(), end - 1) * ld;
    }

    KB_MEMBER const uint4 *chunk(int octet, int k) const {
        return (const uint4 *)(starts[octet] + k);
    }
};

template <int ROW_OCTETS>
KB_FN void multiply(const int8_product_params &p, int64_t row, int64_t column,
                    int2 (&sums)[ROW_OCTETS][COLUMN_OCTETS]) {
    const quad_rows<COLUMN_OCTETS> w_rows(p.w, p.ld_w, column, p.n);
    const quad_rows<ROW_OCTETS> x_rows(p.x_codes, p.ld_codes, row, p.m);
    const int length = (int)p.k;
    KB_NO_UNROLL
    for (int step = warp_id() * IMMA_STEP_K; step < length;
         step += blockDim.x / WARP * IMMA_STEP_K) {
        uint4 w[CHUNKS][COLUMN_OCTETS], x[CHUNKS][ROW_OCTETS];
        KB_UNROLL
        for (int i = 0; i < CHUNKS; i++) {
            const int k = step + i * QUAD_K + lane_in_quad() * sizeof(uint4);
            KB_UNROLL
            for (int c = 0; c < COLUMN_OCTETS; c++)
                w[i][c] = load_once(w_rows.chunk(c, min(k, length - (int)sizeof(uint4))), true);
            KB_UNROLL
            for (int r = 0; r < ROW_OCTETS; r++)
                x[i][r] = k < length ? *x_rows.chunk(r, k) : uint4{};
        }
        KB_UNROLL
        for (int word = 0; word < 4 * CHUNKS; word++) {
            KB_UNROLL
            for (int i = 0; i < ROW_OCTETS * COLUMN_OCTETS; i++) {
                const int r = i / COLUMN_OCTETS, c = i % COLUMN_OCTETS;
                mma_octets(sums[r][c], chunk_word(w[word / 4][c], word % 4),
                           chunk_word(x[word / 4][r], word % 4));
            }
        }
    }
}

template <int HEIGHT>
__global__ void __launch_bounds__(IMMA_MOST_WARPS *WARP, 1)
    imma_gemv(const __grid_constant__ int8_product_params p) {
    constexpr int PITCH = IMMA_WIDTH + 4; /* keeps the lanes of a warp in different banks */
    __shared__ int totals[HEIGHT * PITCH];
    for (int i = threadIdx.x; i < HEIGHT * PITCH; i += blockDim.x)
        totals[i] = 0;
    __syncthreads();
    /* Neighbouring blocks take the same weights, so that all but one find them in the cache. */
    const uint32_t row_tiles = (uint32_t)divide_up(p.m, HEIGHT);
    const int64_t row = (int64_t)(blockIdx.x % row_tiles) * HEIGHT;
    const int64_t column = (int64_t)(blockIdx.x / row_tiles) * IMMA_WIDTH;
    wait_for_inputs();

    int2 sums[HEIGHT / OCTET][COLUMN_OCTETS] = {};
    multiply(p, row, column, sums);
    KB_UNROLL
    for (int i = 0; i < HEIGHT / OCTET * COLUMN_OCTETS; i++) {
        const int r = i / COLUMN_OCTETS, c = i % COLUMN_OCTETS;
        int *total = &totals[(r * OCTET + 2 * lane_in_quad()) * PITCH + c * OCTET + quad_id()];
        atomicAdd(total, sums[r][c].x);
        atomicAdd(total + PITCH, sums[r][c].y);
    }
    __syncthreads();
    static_assert(IMMA_WIDTH == WARP);
    const int rows = column + lane_id() < p.n ? valid_part(p.m - row, HEIGHT) : 0;
    KB_NO_UNROLL
    for (int r = threadIdx.x / WARP; r < rows; r += blockDim.x / WARP)
        store_int8_sum(&p, row + r, column + lane_id(), totals[r * PITCH + lane_id()]);
}

} // namespace

#define IMMA_KERNEL(height)                                                                        \
    { (const void *)imma_gemv<height>, "imma_gemv" #height, height }

extern "C" const imma_kernel imma_kernels[] = {
    IMMA_KERNEL(8),
    IMMA_KERNEL(16),
    IMMA_KERNEL(32),
    {},
};
