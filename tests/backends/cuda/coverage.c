#include "tests/backends/cuda/coverage.h"

#include "backends/cuda/direct/params.h"
#include "backends/cuda/gemv/params.h"
#include "backends/cuda/imma/params.h"
#include "backends/cuda/slab/params.h"
#include "backends/cuda/tile/choice.h"
#include "tests/unit.h"

typedef struct {
    int64_t first, end;
} span;

/* The weights of the cells up to `at` on one axis. */
static uint64_t running_weight(uint64_t axis, int64_t at) {
    uint64_t bits = ((uint64_t)at * 3 + axis) * 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 31) * 0xd6e8feb86659fd93U;
    return bits ^ bits >> 29;
}

static uint64_t weight_of(uint64_t axis, span s) {
    return s.end > s.first ? running_weight(axis, s.end) - running_weight(axis, s.first) : 0;
}

/* Kernels clip their columns and K to the matrix. */
static uint64_t box(const coverage *c, span rows, span columns, span k) {
    return weight_of(0, rows) *
           weight_of(1, (span){columns.first, gpu_min(columns.end, c->width)}) *
           weight_of(2, (span){k.first, gpu_min(k.end, c->k)});
}

uint64_t coverage_of_rows(const coverage *c, int64_t first_row, int64_t end_row) {
    return box(c, (span){first_row, end_row}, (span){0, c->width}, (span){0, c->k});
}

static span nth(int64_t index, int64_t size) {
    return (span){index * size, (index + 1) * size};
}

static span clipped(span s, int64_t end) {
    return (span){s.first, gpu_min(s.end, end)};
}

/* No part may be empty: its block would wait for a stage that never comes. */
static span part_of_k(int64_t stages, int64_t stage_k, int64_t part, int64_t parts) {
    const span k = {stages * part / parts * stage_k, stages * (part + 1) / parts * stage_k};
    assert_true(k.end > k.first);
    return k;
}

/* As groups/directory.cuh numbers them. Returns how many there are. */
static int64_t list_row_tiles(const group_range *range, int height, int64_t most_rows,
                              span *tiles) {
    int64_t count = 0;
    assert_in_range(range->count, 1, RANGE_MOST_GROUPS);
    for (int64_t group = range->first; group < range->first + range->count; group++) {
        const span rows = range->offsets ? (span){range->offsets[group], range->offsets[group + 1]}
                                         : (span){0, range->m};
        for (int64_t i = 0; i * height < rows.end - rows.first; i++) {
            assert_true(count < RANGE_MOST_ROW_TILES);
            const int64_t first = rows.first + i * most_rows;
            tiles[count++] = clipped((span){first, first + most_rows}, rows.end);
        }
    }
    return count;
}

static span row_tiles[RANGE_MOST_ROW_TILES];

static void add_gemv(coverage *c, const cuda_grid *grid, const gemv_kernel *kernel,
                     const gemv_params *p) {
    const matmul_params *product = &p->product;
    const int64_t scale_bytes = product->dtype == KBIT_F32 ? 4 : 2;
    for (uint32_t block = 0; block < grid->blocks; block++) {
        const span columns = clipped(nth(block, (int64_t)p->units_per_block * GEMV_UNIT), c->width);
        assert_true(columns.end > columns.first);
        c->sum += box(c, (span){0, gpu_min(kernel->x_rows, product->m)}, columns, (span){0, c->k});
        const uint32_t shift = product->weight.block_shift;
        const int64_t first_run = (columns.first * c->k >> shift) / GEMV_SCALE_RUN;
        const int64_t last_run = ((columns.end * c->k - 1) >> shift) / GEMV_SCALE_RUN;
        const int64_t last = (last_run - first_run + 1) * GEMV_SCALE_RUN - 1;
        assert_true(p->scales_at + (GEMV_SCALE_POSITION(last) + 1) * scale_bytes <=
                    grid->shared_bytes);
    }
}

/* The products of one launch are taken to lie side by side, in the order of their parts. */
static void add_slab(coverage *c, const cuda_grid *grid, const slab_kernel *kernel,
                     const slab_params *p) {
    const int height = kernel->batches * SLAB_BATCH;
    const int stage_shift = SLAB_STAGE_SHIFT(kernel->traits);
    int64_t count = 1;
    row_tiles[0] = (span){0, p->m};
    assert_int_equal(kernel->is_grouped, p->range.offsets != NULL);
    if (kernel->is_grouped)
        count = list_row_tiles(&p->range, height, height, row_tiles);
    assert_in_range(p->slots, 2, SLAB_MOST_SLOTS);
    assert_in_range(p->decoders, 2, gpu_min(p->slots, SLAB_DECODERS));
    const uint32_t table_bytes = SLAB_TABLE_BYTES(kernel->traits);
    assert_true(table_bytes + p->slots * p->slot_bytes <= p->scales_at);
    assert_true(p->scales_at + (SLAB_HAS_WINDOWS(kernel->traits)
                                    ? SLAB_WINDOWS_BYTES
                                    : SLAB_DECODERS * p->buffer_bytes) <=
                p->controls_at);
    const uint32_t directory_bytes = kernel->is_grouped ? SLAB_DIRECTORY_BYTES : 0;
    assert_true(p->controls_at + SLAB_CONTROL_BYTES + directory_bytes <= grid->shared_bytes);
    for (uint32_t block = 0; block < grid->blocks; block++) {
        const int64_t index = block / p->splits % p->slabs, tile = block / p->splits / p->slabs;
        if (tile >= count) {
            assert_true(kernel->is_grouped);
            break;
        }
        assert_in_range(row_tiles[tile].end - row_tiles[tile].first, 1, height);
        const slab_part *part = p->parts;
        int64_t first = 0;
        while (part + 1 < p->parts + SLAB_MOST_PARTS && index >= part[1].first_slab)
            first += part++->width;
        assert_int_equal(part->scales.span_shift + part->scales.run_shift, stage_shift - 2);
        assert_true((uint32_t)SLAB_SPAN_BYTES(kernel->traits, kernel->units)
                        << part->scales.run_shift <=
                    p->buffer_bytes);
        const int64_t slab = index - part->first_slab;
        first += slab * part->least_rows + gpu_min(slab, part->longer_slabs);
        const int64_t rows = part->least_rows + (slab < part->longer_slabs);
        assert_in_range(rows, 1, kernel->units * SLAB_UNIT);
        c->sum += box(c, row_tiles[tile], (span){first, first + rows},
                      part_of_k(p->stages, 1 << stage_shift, block % p->splits, p->splits));
    }
}

typedef struct {
    int64_t tile;
    span stages;
} tile_part;

static int64_t share_start(const stream_k_params *cut, int64_t blocks, int64_t block) {
    assert_true(block * cut->shared_stages <= UINT32_MAX);
    return block * cut->shared_stages / blocks;
}

/* A block's parts in turn, as stream_k/parts.cuh gives them. `taken` counts them from 0. */
static bool find_part(const stream_k_params *cut, const cuda_grid *grid, int64_t stages,
                      int64_t block, int64_t taken, tile_part *part) {
    const int64_t whole = gpu_divide_up(gpu_max(cut->whole_tiles - block, 0), grid->blocks);
    *part = (tile_part){block + taken * grid->blocks, {0, stages}};
    if (taken < whole || !cut->shared_stages)
        return taken < whole;
    const span share = {share_start(cut, grid->blocks, block),
                        share_start(cut, grid->blocks, block + 1)};
    /* The block after it would wait for its sums for ever. */
    assert_true(share.end > share.first);
    const int64_t tile = share.first / stages + taken - whole;
    const int64_t first = tile * stages;
    *part = (tile_part){cut->whole_tiles + tile,
                        {gpu_max(share.first - first, 0), gpu_min(share.end - first, stages)}};
    /* Each lane of a warp watches the mark of one earlier block. */
    assert_true(block < 32 || share_start(cut, grid->blocks, block - 32) <= first);
    return first < share.end;
}

static span scaled(span s, int64_t factor) {
    return (span){s.first * factor, s.end * factor};
}

static void add_relay(coverage *c, const cuda_grid *grid, const stream_k_params *cut,
                      int64_t splits, int64_t tile_sums) {
    assert_int_equal(cut->sums != NULL, cut->shared_stages && splits == 1);
    if (!cut->sums)
        return;
    assert_true((const char *)cut->sums >= c->workspace + c->terms_end);
    assert_true((const float *)cut->marks >= cut->sums + grid->blocks * tile_sums);
    c->workspace_end =
        (const char *)(cut->marks + (int64_t)grid->blocks * STREAM_K_MOST_WARPS) - c->workspace;
}

static void add_tile(coverage *c, const cuda_grid *grid, const tile_kernel *kernel,
                     const tile_params *p) {
    const char *y = kernel->op == TILE_INT8 ? (const char *)p->int8.product : p->product.y;
    const int64_t first_row = (y - c->y) / c->y_row_bytes;
    const int64_t count = list_row_tiles(&p->range, kernel->height, p->tile_rows, row_tiles);
    assert_in_range(p->tile_rows, 1, kernel->height);
    if (kernel->op != TILE_INT8) {
        assert_true(cuda_takes_traits(kernel->traits, &p->product));
        assert_in_range(p->fine_scales, 2 * kernel->takes_runs,
                        kernel->takes_runs ? 2 : 6 - kernel->least_span_shift);
        assert_int_equal(p->scales.run_shift, 2 * kernel->takes_runs);
        assert_true((uint32_t)p->term_stages * TILE_TERM_RANK >= p->product.rank);
    }
    /* A split block reuses its stages for the sums, so it can take only one tile. */
    if (p->splits > 1)
        assert_true(count * p->column_tiles * p->splits <= grid->blocks);
    assert_true((int64_t)(p->first_column_tile + p->column_tiles - 1) * TILE_WIDTH < c->width);
    add_relay(c, grid, &p->cut, p->splits, (int64_t)kernel->height * TILE_WIDTH);
    tile_part part;
    for (int64_t block = 0; count > 0 && block < grid->blocks; block++) {
        for (int64_t i = 0; find_part(&p->cut, grid, p->stages, block, i, &part) &&
                            part.tile < count * p->column_tiles;
             i++) {
            const span rows = row_tiles[part.tile % count];
            c->sum += box(c, (span){first_row + rows.first, first_row + rows.end},
                          nth(p->first_column_tile + part.tile / count, TILE_WIDTH),
                          scaled(part.stages, kernel->stage_k));
        }
    }
}

static void add_direct_gemv(coverage *c, const direct_params *p) {
    const int64_t pair_k = 2 * (int64_t)DIRECT_STEP_K;
    /* Every warp of a team needs a pair of steps, to go on to the next item. */
    assert_true((p->splits - 1) * 2 < p->steps && DIRECT_GEMV_WARPS % p->splits == 0);
    const int64_t count =
        list_row_tiles(&p->range, DIRECT_GEMV_HEIGHT, DIRECT_GEMV_HEIGHT, row_tiles);
    for (int64_t i = 0; i < count; i++)
        c->sum += box(c, row_tiles[i], (span){0, c->width},
                      (span){0, gpu_divide_up(p->steps, 2) * pair_k});
}

/* As find_row_tile of the portable kernels does. */
static span rows_of_slot(const matmul_params *p, int64_t slot, int height) {
    if (!p->offsets)
        return clipped(nth(slot, height), p->m);
    int64_t group = p->groups - 1;
    while (group > 0 && p->offsets[group] / height + group > slot)
        group--;
    const int64_t within = slot - p->offsets[group] / height - group;
    const int64_t first = p->offsets[group] + within * height;
    return clipped((span){first, within < 0 ? first : first + height}, p->offsets[group + 1]);
}

static void add_direct_gemm(coverage *c, const cuda_grid *grid, const direct_kernel *kernel,
                            const direct_params *p) {
    static span slots[2 * RANGE_MOST_ROW_TILES];
    assert_true(p->row_tiles <= 2 * RANGE_MOST_ROW_TILES);
    for (int64_t slot = 0; slot < p->row_tiles; slot++)
        slots[slot] = rows_of_slot(&p->product, slot, kernel->height);
    add_relay(c, grid, &p->cut, 1, (int64_t)kernel->height * kernel->width);
    const int64_t stages = gpu_divide_up(p->steps, kernel->stage_steps);
    tile_part part;
    for (int64_t block = 0; block < grid->blocks; block++) {
        for (int64_t i = 0; find_part(&p->cut, grid, stages, block, i, &part); i++) {
            const span columns = nth(part.tile / p->row_tiles, kernel->width);
            assert_true(part.tile < p->tiles && columns.first < c->width);
            c->sum += box(c, slots[part.tile % p->row_tiles], columns,
                          scaled(part.stages, (int64_t)kernel->stage_steps * DIRECT_STEP_K));
        }
    }
}

static void add_imma(coverage *c, const cuda_grid *grid, const imma_kernel *kernel,
                     const int8_product_params *p) {
    const int64_t count = gpu_divide_up(p->m, kernel->height);
    assert_int_equal(grid->threads % 32, 0);
    assert_in_range(grid->threads / 32, IMMA_FEWEST_WARPS, IMMA_MOST_WARPS);
    for (int64_t block = 0; block < grid->blocks; block++) {
        const span columns = nth(block / count, IMMA_WIDTH);
        assert_true(columns.first < c->width);
        c->sum +=
            box(c, clipped(nth(block % count, kernel->height), p->m), columns, (span){0, c->k});
    }
}

/* Runs `statement` and returns, if the grid's function is in the list. */
#define IF_AMONG(type, list, statement)                                                            \
    for (const type *kernel = (list); kernel->function; kernel++) {                                \
        if (kernel->function == grid->function) {                                                  \
            statement;                                                                             \
            return;                                                                                \
        }                                                                                          \
    }

void coverage_add(coverage *c, const cuda_grid *grid, const void *params) {
    IF_AMONG(gemv_kernel, gemv_kernels, add_gemv(c, grid, kernel, params))
    IF_AMONG(imma_kernel, imma_kernels, add_imma(c, grid, kernel, params))
    IF_AMONG(slab_kernel, slab_kernels, add_slab(c, grid, kernel, params))
    IF_AMONG(direct_kernel, direct_gemv_kernels, add_direct_gemv(c, params))
    IF_AMONG(direct_kernel, direct_gemm_kernels, add_direct_gemm(c, grid, kernel, params))
    for (int tier = CUDA_TIER_MMA; tier < CUDA_TIERS; tier++)
        for (const tile_kernel *const *list = tile_lists_of(tier); *list; list++)
            IF_AMONG(tile_kernel, *list, add_tile(c, grid, kernel, params))
    assert_ptr_equal(grid->function, split_f32_kernel);
    const split_params *split = params;
    c->terms_end = split->rows * split->steps * TILE_F32_TERMS * TILE_ROW_BYTES;
    c->workspace_end = gpu_max(c->workspace_end, c->terms_end);
}
