/* A GEMV for each eight rows of each group: the experts of a model that decodes. reader.cuh has the
 * layout.
 *
 * An item is 32 output columns of one row tile. A team of p.splits warps takes consecutive items,
 * and its warps take turns along K, two
 * steps each. Teams never wait for each other, and a warp fetches the first
 * step of its next item before it multiplies the last of this one, so memory stays busy however
 * short the rows are. The few rows of x come through the L1 cache. */
#include "backends/cuda/direct/row_reader.cuh"
#include "backends/cuda/groups/directory.cuh"

namespace {

constexpr int UNITS = DIRECT_GEMV_WIDTH / 16;
constexpr int THREADS = DIRECT_GEMV_WARPS * WARP;
using directory = group_directory<DIRECT_GEMV_HEIGHT>;

using team_sums = float4[DIRECT_GEMV_WARPS][2][WARP];

template <uint32_t TRAITS> struct gemv_shared {
    table_for<TRAITS> table;
    team_sums partial;
    directory groups;
};

KB_FN int team_of(const direct_params &p, int warp) {
    return warp >> __popc(p.splits - 1);
}

/* A team's way through its items. */
struct item_cursor {
    const direct_params &p;
    const directory &groups;
    int left, row_tile, column;
    tile_rows rows;

    KB_MEMBER item_cursor(const direct_params &params, const directory &d, int team, int teams)
        : p(params), groups(d) {
        const uint32_t across = ((uint32_t)p.product.width - 1) / DIRECT_GEMV_WIDTH + 1;
        const uint32_t items = groups.row_tiles(p.range) * across;
        const uint32_t least = items / teams, longer = items % teams;
        const uint32_t first = team * least + min(team, longer);
        left = least + (team < longer);
        row_tile = first / across;
        column = first % across * DIRECT_GEMV_WIDTH;
        if (left)
            rows = groups.find(p.range, row_tile, DIRECT_GEMV_HEIGHT);
    }

    KB_MEMBER void advance() {
        column += DIRECT_GEMV_WIDTH;
        if (--left && column >= (int)p.product.width) {
            column = 0;
            rows = groups.find(p.range, ++row_tile, DIRECT_GEMV_HEIGHT);
        }
    }
};

/* The team's first warp adds the others' sums to its own, in their order. */
KB_FN void add_team(const direct_params &p, team_sums &partial, int warp, float4 (&runs)[2]) {
    const int part = warp & (p.splits - 1);
    const int barrier = 1 + team_of(p, warp);
    named_barrier(barrier, p.splits * WARP);
    KB_UNROLL
    for (int j = 0; j < 2 && part; j++)
        partial[warp][j][lane_id()] = runs[j];
    named_barrier(barrier, p.splits * WARP);
    KB_NO_UNROLL
    for (int other = 1; other < p.splits && !part; other++) {
        KB_UNROLL
        for (int j = 0; j < 2; j++)
            add_to(runs[j], partial[warp + other][j][lane_id()]);
    }
}

template <class Reader> KB_FN void gemv(const direct_params &p) {
    extern __shared__ __align__(128) uint8_t shared_bytes[];
    auto &shared = *(gemv_shared<Reader::TRAITS> *)shared_bytes;
    const matmul_params &product = p.product;
    const int warp = warp_id();
    shared.table.template build<Reader::DTYPE>(product.weight, THREADS);
    wait_for_inputs();
    if (warp == 0)
        shared.groups.count(p.range);
    __syncthreads();

    const int part = warp & (p.splits - 1);
    item_cursor item(p, shared.groups, team_of(p, warp) * gridDim.x + blockIdx.x,
                     team_of(p, DIRECT_GEMV_WARPS) * gridDim.x);
    if (!item.left)
        return;
    Reader reader(p, shared.table);
    const uint4 *x_row;
    uint32_t x_pieces; /* none for a quad past the tile's rows */
    uint4 x[2][4] = {};
    const auto seek = [&] {
        reader.seek(item.rows.group, item.column);
        x_row = (const uint4 *)((const uint16_t *)product.x +
                                (item.rows.first + quad_id()) * product.ld_x);
        x_pieces = quad_id() < item.rows.count ? reader.row_pieces : 0;
    };
    const auto fetch = [&](auto side, int step) {
        reader.template fetch<side>(step);
        const uint32_t piece = step * STEP_PIECES + lane_in_quad();
        const uint4 *chunks = x_row + (size_t)piece * 4;
        KB_UNROLL
        for (int i = 0; i < 4; i++)
            x[side][i] = piece < x_pieces ? chunks[i] : make_uint4(0, 0, 0, 0);
    };
    const auto take = [&](auto side) {
        reader.template take<side>(x[side][0].x | x[side][1].x | x[side][2].x | x[side][3].x);
    };
    seek();
    fetch(side<0>(), 2 * part);
    KB_NO_UNROLL
    while (item.left) {
        const tile_rows rows = item.rows;
        const int column = item.column + reader.own_column();
        float sums[UNITS][4] = {};
        const auto multiply = [&](auto side) {
            KB_UNROLL
            for (int word = 0; word < 4; word++)
                reader.template decode<side>(word).multiply(x[side][word], sums);
        };
        KB_NO_UNROLL
        for (int step = 2 * part; step < p.steps;) {
            take(side<0>());
            const bool has_second = step + 1 < p.steps;
            if (has_second)
                fetch(side<1>(), step + 1);
            multiply(side<0>());
            take(side<1>());
            step += 2 * p.splits;
            if (step >= p.steps) {
                item.advance();
                seek();
            }
            if (item.left)
                fetch(side<0>(), step < p.steps ? step : 2 * part);
            if (has_second)
                multiply(side<1>());
        }
        float4 runs[2] = {run_of(sums, 0, 0), run_of(sums, 0, 1)};
        if (p.splits > 1)
            add_team(p, shared.partial, warp, runs);
        const int row = 2 * lane_in_quad();
        if (part > 0 || row >= rows.count)
            continue;
        const output_run<Reader::DTYPE> output(product, rows.group, rows.first + row, column);
        output.store(0, runs[0]);
        if (row + 1 < rows.count)
            output.store(1, runs[1]);
    }
}

template <int DTYPE, bool TURING, uint32_t TRAITS>
__global__ void __launch_bounds__(THREADS, 1)
    direct_gemv_product(const __grid_constant__ direct_params params) {
    if constexpr (TURING || HAS_AMPERE)
        gemv<reader_for<DTYPE, TURING, UNITS, TRAITS>>(params);
}

} // namespace

#define GEMV_KERNEL(name, dtype, turing, traits)                                                   \
    {                                                                                              \
        (const void *)direct_gemv_product<dtype, turing, traits>, KERNEL_NAMES(name), dtype,       \
            traits, turing, DIRECT_GEMV_HEIGHT, DIRECT_GEMV_WIDTH, 1, THREADS,                     \
            sizeof(gemv_shared<traits>)                                                            \
    }
#define GEMV_KERNELS(suffix, traits)                                                               \
    GEMV_KERNEL("turing_gemv" suffix, GPU_F16, true, traits),                                      \
        GEMV_KERNEL("mma_gemv" suffix, GPU_F16, false, traits),                                    \
        GEMV_KERNEL("mma_gemv" suffix, GPU_BF16, false, traits)

extern "C" const direct_kernel direct_gemv_kernels[] = {
    GEMV_KERNELS("", FLAT_TRAITS),
    GEMV_KERNELS("_rows", DIRECT_ROW_TRAITS),
    GEMV_KERNELS("_bytes", CUDA_BYTE_TRAITS),
    {},
};
