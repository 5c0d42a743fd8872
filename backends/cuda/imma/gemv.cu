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

KB_FN int warp_count() {
    return blockDim.x / WARP;
}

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
    for (int step = warp_id() * IMMA_STEP_K; step < length; step += warp_count() * IMMA_STEP_K) {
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

/* A lane finishes one column, in every so many rows. */
static_assert(IMMA_WIDTH == WARP);

template <int HEIGHT> struct tile_memory {
    static constexpr int PITCH = IMMA_WIDTH + 4; /* keeps the lanes of a warp in different banks */
    union {
        int sum;
        float value;
    } totals[HEIGHT][PITCH];
    /* A batch of outlier columns, one for each lane. */
    float x[HEIGHT][WARP], w[IMMA_WIDTH][WARP + 1];
};

/* The block gathers a batch at once, as loads for one output at a time would wait for each other.
 */
template <int HEIGHT>
KB_FN void add_outliers(const int8_product_params &p, int64_t row, int rows, int64_t column,
                        tile_memory<HEIGHT> &shared) {
    const int outliers = p.outlier_count ? (int)*p.outlier_count : 0;
    const int warp = warp_id();
    KB_NO_UNROLL
    for (int first = 0; first < outliers; first += WARP) {
        const int count = min(outliers - first, WARP);
        const int64_t k = p.indices[first + min(lane_id(), count - 1)];
        constexpr int TURNS = IMMA_WIDTH / IMMA_FEWEST_WARPS;
        uint32_t x[TURNS] = {};
        int w[TURNS] = {};
        KB_UNROLL
        for (int turn = 0; turn < TURNS; turn++) {
            const int i = warp + turn * warp_count();
            const int64_t at = (row + i) * p.ld_x + k;
            if (i < IMMA_WIDTH)
                w[turn] = p.w[min_i64(column + i, p.n - 1) * p.ld_w + k];
            if (i < rows)
                x[turn] =
                    p.dtype == GPU_F32 ? ((const uint32_t *)p.x)[at] : ((const uint16_t *)p.x)[at];
        }
        __syncthreads();
        KB_UNROLL
        for (int turn = 0; turn < TURNS; turn++) {
            const int i = warp + turn * warp_count();
            if (i < IMMA_WIDTH)
                shared.w[i][lane_id()] = w[turn];
            if (i < rows)
                shared.x[i][lane_id()] =
                    p.dtype == GPU_F32 ? f32_from_bits(x[turn]) : widen(p.dtype, x[turn]);
        }
        __syncthreads();
        KB_NO_UNROLL
        for (int r = warp; r < rows; r += warp_count()) {
            float value = shared.totals[r][lane_id()].value;
            KB_UNROLL_4
            for (int i = 0; i < count; i++)
                value = f32_fma(shared.x[r][i], shared.w[lane_id()][i], value);
            shared.totals[r][lane_id()].value = value;
        }
    }
}

template <int HEIGHT>
KB_FN void store_tile(const int8_product_params &p, int64_t row, int64_t column,
                      tile_memory<HEIGHT> &shared) {
    const int rows = valid_part(p.m - row, HEIGHT);
    const int64_t own = column + lane_id();
    if (p.product) {
        for (int r = warp_id(); r < rows && own < p.n; r += warp_count())
            p.product[(row + r) * p.ld_product + own] = shared.totals[r][lane_id()].sum;
        return;
    }
    const int8_column scaling = int8_column_of(&p, min_i64(own, p.n - 1));
    for (int r = warp_id(); r < rows; r += warp_count()) {
        auto &total = shared.totals[r][lane_id()];
        total.value = int8_row_scaled(total.sum, p.x_absmax[row + r]);
    }
    add_outliers(p, row, rows, column, shared);
    for (int r = warp_id(); r < rows && own < p.n; r += warp_count())
        store_value(p.dtype, p.y, (row + r) * p.ld_y + own,
                    int8_output(scaling, shared.totals[r][lane_id()].value));
}

template <int HEIGHT>
__global__ void __launch_bounds__(IMMA_MOST_WARPS *WARP, 1)
    imma_gemv(const __grid_constant__ int8_product_params p) {
    __shared__ tile_memory<HEIGHT> shared;
    for (int r = warp_id(); r < HEIGHT; r += warp_count())
        shared.totals[r][lane_id()].sum = 0;
    __syncthreads();
    /* Neighbouring blocks take the same weights, so that all but one find them in the cache. */
    const uint32_t row_tiles = (uint32_t)divide_up(p.m, HEIGHT);
    const int64_t row = (int64_t)(blockIdx.x % row_tiles) * HEIGHT;
    const int64_t column = (int64_t)(blockIdx.x / row_tiles) * IMMA_WIDTH;
    wait_for_inputs();

    int2 sums[HEIGHT / OCTET][COLUMN_OCTETS] = {};
    multiply(p, row, column, sums);
    /* Integers add up to the same in any order. */
    KB_UNROLL
    for (int i = 0; i < HEIGHT / OCTET * COLUMN_OCTETS; i++) {
        const int r = i / COLUMN_OCTETS, c = i % COLUMN_OCTETS;
        const auto totals = &shared.totals[r * OCTET + 2 * lane_in_quad()];
        atomicAdd(&totals[0][c * OCTET + quad_id()].sum, sums[r][c].x);
        atomicAdd(&totals[1][c * OCTET + quad_id()].sum, sums[r][c].y);
    }
    __syncthreads();
    store_tile(p, row, column, shared);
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
