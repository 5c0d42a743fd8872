/* Launches of the slab kernels. */
#include "backends/cuda/groups/plan.h"
#include "backends/cuda/device.h"
#include "backends/cuda/extents.h"
#include "backends/cuda/slab/params.h"

enum {
    HALF_SHARED_BYTES = 113 << 10,
    SLOT_ALIGNMENT = 1024, /* the period of the swizzle */
    MOST_EXTENT = 1 << 22, /* the kernel counts a slab's weights in an int */
    MOST_BLOCKS = 1 << 30,
    /* With more rows, reading x for each slab outweighs the tiles' slower start in a long run. */
    ROWS_AT_ANY_LENGTH = 16,
    /* With groups, tiles are faster past these rows in the average one. A block takes one slab, so
     * with a shorter K its start outweighs its run, and the GEMV is faster. */
    MOST_GROUP_ROWS = 6,
    LEAST_GROUPED_K = 1280,
};
static const double LONG_RUN_CYCLES = 50000;

typedef struct {
    const slab_kernel *kernel; /* NULL: none fits */
    int64_t slabs, splits;
    double cycles;
} slab_choice;

#ifndef CUDA_HAS_WGMMA
const slab_kernel slab_kernels[] = {{0}};
#endif

kbit_status slab_prepare(cuda_device *device) {
    kbit_status status = KBIT_OK;
    for (const slab_kernel *kernel = slab_kernels; kernel->function && !status; kernel++)
        status = cuda_load_kernel(device, kernel->function, HALF_SHARED_BYTES);
    return status;
}

static int64_t rows_taken(const slab_kernel *kernel) {
    return (int64_t)kernel->batches * SLAB_BATCH;
}

static int64_t x_box_rows(const slab_kernel *kernel, const matmul_params *product) {
    return gpu_min(product->m, rows_taken(kernel));
}

static int64_t stage_count(const matmul_params *product) {
    return gpu_divide_up(product->k, SLAB_STAGE_K);
}

/* Every multiprocessor gets the same number of blocks, even if they are not full: the next kernel
 * would put two of its own on an idle one. The cycles were fitted on an H100. */
static slab_choice with_kernel(const cuda_device *device, const matmul_params *product,
                               const slab_kernel *kernel, int64_t splits) {
    const int64_t wave =
        splits > 1 ? device->resident_clusters[0][splits] : device->gpu.compute_units;
    if (wave == 0 || splits > stage_count(product))
        return (slab_choice){0};
    const int64_t waves = gpu_divide_up(product->width, wave * kernel->units * SLAB_UNIT);
    const double stages = (double)gpu_divide_up(stage_count(product), splits);
    const double stage = fmax(500, 60 + 125.0 * kernel->units + 14.0 * (double)product->m);
    const double ends = 1000 + 60.0 * kernel->units * kernel->batches + (splits > 1 ? 700 : 0);
    return (slab_choice){
        .kernel = kernel,
        .slabs = gpu_min(waves * wave, gpu_divide_up(product->width, SLAB_UNIT)),
        .splits = splits,
        .cycles = (double)waves * (stages * stage + ends),
    };
}

static slab_choice choose(const cuda_device *device, const matmul_params *product) {
    slab_choice best = {0};
    for (const slab_kernel *kernel = slab_kernels; kernel->function; kernel++) {
        if (kernel->is_grouped || kernel->dtype != product->dtype ||
            rows_taken(kernel) < product->m ||
            (best.kernel && best.kernel->batches < kernel->batches))
            continue;
        for (int64_t splits = 1; splits <= SLAB_MOST_SPLITS; splits *= 2) {
            const slab_choice choice = with_kernel(device, product, kernel, splits);
            if (choice.kernel && (!best.kernel || choice.cycles < best.cycles))
                best = choice;
        }
    }
    return best;
}

/* Gives the ring what the other parts leave of half a multiprocessor's shared memory, and returns
 * the total. */
static uint32_t lay_out(const slab_choice *choice, int64_t box_rows, slab_params *params) {
    const slab_kernel *kernel = choice->kernel;
    const int64_t products = (int64_t)kernel->batches * kernel->units;
    const int64_t x_rows = x_box_rows(kernel, &params->product);
    const int64_t x_bytes = x_rows * SLAB_STAGE_K * 2;
    /* Lanes read whole batches of x. */
    const int64_t x_room = x_bytes + (rows_taken(kernel) - x_rows) * SLAB_BOX_BYTES;
    const int64_t slot_bytes = (int64_t)kernel->units * SLAB_UNIT * SLAB_BOX_BYTES +
                               gpu_divide_up(x_room, SLOT_ALIGNMENT) * SLOT_ALIGNMENT;
    const int64_t inbox_sums =
        choice->splits > 1 ? gpu_divide_up(products, choice->splits) * choice->splits : 0;
    const int64_t tail_bytes = SLAB_CONTROL_BYTES + inbox_sums * SLAB_SUM_BYTES +
                               (kernel->is_grouped ? SLAB_DIRECTORY_BYTES : 0);
    const int64_t slots =
        gpu_min((HALF_SHARED_BYTES - SLAB_TABLE_BYTES - tail_bytes) / slot_bytes, SLAB_MOST_SLOTS);
    params->slots = (uint32_t)slots;
    params->slot_bytes = (uint32_t)slot_bytes;
    params->copy_bytes = (uint32_t)(box_rows * SLAB_BOX_BYTES + x_bytes);
    params->controls_at = (uint32_t)gpu_max(SLAB_TABLE_BYTES + slots * slot_bytes,
                                            products * SLAB_WARPS * SLAB_SUM_BYTES);
    return params->controls_at + (uint32_t)tail_bytes;
}

static kbit_status map_operands(const cuda_device *device, const slab_kernel *kernel,
                                uint32_t box_rows, slab_params *params) {
    const matmul_params *product = &params->product;
    const uint64_t row_bytes = (uint64_t)product->k / 2;
    const cuda_boxes w = {.base = product->weight.codes,
                          .extent = {row_bytes, (uint64_t)(product->groups * product->width)},
                          .pitch = {row_bytes},
                          .box = {SLAB_BOX_BYTES, box_rows}};
    const cuda_boxes x = {
        .base = product->x,
        .extent = {SLAB_BOX_BYTES, (uint64_t)product->m, (uint64_t)product->k / SLAB_STEP_K},
        .pitch = {2 * (uint64_t)product->ld_x, SLAB_BOX_BYTES},
        .box = {SLAB_BOX_BYTES, (uint32_t)x_box_rows(kernel, product), SLAB_STAGE_K / SLAB_STEP_K}};
    const kbit_status status = cuda_map_boxes(device, &w, &params->w);
    return status == KBIT_OK ? cuda_map_boxes(device, &x, &params->x) : status;
}

static bool takes(const matmul_params *product, uint32_t traits) {
    return !(product->weight.traits & ~traits) && !product->transposed &&
           !cuda_has_fine_scales(product) && product->k <= MOST_EXTENT &&
           cuda_counts_in_ints(product);
}

static kbit_status set_up(const cuda_device *device, const matmul_params *product,
                          const slab_choice *choice, slab_params *params, cuda_grid *grid) {
    const int64_t box_rows = gpu_divide_up(product->width, choice->slabs);
    *params = (slab_params){
        .product = *product,
        .least_rows = (uint32_t)(product->width / choice->slabs),
        .longer_slabs = (uint32_t)(product->width % choice->slabs),
        .splits = (uint32_t)choice->splits,
        .stages = (uint32_t)stage_count(product),
        .slabs = (uint32_t)choice->slabs,
    };
    *grid = (cuda_grid){
        .function = choice->kernel->function,
        .blocks = (uint32_t)(choice->slabs * choice->splits),
        .threads = SLAB_THREADS,
        .shared_bytes = lay_out(choice, box_rows, params),
        .cluster = (uint32_t)choice->splits,
    };
    return map_operands(device, choice->kernel, (uint32_t)box_rows, params);
}

static kbit_status plain(const cuda_device *device, const matmul_params *product, kbit_call *call) {
    if (!takes(product, SLAB_TRAITS))
        return KBIT_ERROR_UNSUPPORTED;
    const slab_choice choice = choose(device, product);
    if (!choice.kernel || (product->m > ROWS_AT_ANY_LENGTH && choice.cycles > LONG_RUN_CYCLES))
        return KBIT_ERROR_UNSUPPORTED;
    call->kernel = choice.splits > 1 ? choice.kernel->split_name : choice.kernel->name;
    if (call->query)
        return KBIT_OK;

    slab_params params;
    cuda_grid grid;
    const kbit_status status = set_up(device, product, &choice, &params, &grid);
    params.constant_weights = (call->flags & KBIT_EXEC_CONSTANT_WEIGHTS) != 0;
    return status == KBIT_OK ? cuda_launch(device, &grid, &params, call->stream) : status;
}

/* No kernel unless the likely row tiles give every multiprocessor a block. */
static slab_choice choose_for_groups(const cuda_device *device, const matmul_params *product) {
    const slab_kernel *kernel = slab_kernels;
    while (kernel->function && !(kernel->is_grouped && kernel->dtype == product->dtype))
        kernel++;
    if (!kernel->function || product->m > MOST_GROUP_ROWS * product->groups ||
        product->k < LEAST_GROUPED_K)
        return (slab_choice){0};
    const int64_t slabs = gpu_divide_up(product->width, (int64_t)kernel->units * SLAB_UNIT);
    const int64_t launches = gpu_divide_up(product->groups, RANGE_MOST_GROUPS);
    const int64_t row_tiles = groups_likely_row_tiles(product->m, product->groups, SLAB_BATCH);
    if (row_tiles * slabs < launches * device->gpu.compute_units)
        return (slab_choice){0};
    return (slab_choice){.kernel = kernel, .slabs = slabs, .splits = 1};
}

static kbit_status grouped(const cuda_device *device, const matmul_params *product,
                           kbit_call *call) {
    if (!takes(product, SLAB_GROUPED_TRAITS))
        return KBIT_ERROR_UNSUPPORTED;
    const slab_choice choice = choose_for_groups(device, product);
    const int64_t row_tiles = groups_most_row_tiles(product->m, product->groups, SLAB_BATCH);
    if (!choice.kernel || row_tiles > RANGE_MOST_ROW_TILES ||
        row_tiles * choice.slabs > MOST_BLOCKS)
        return KBIT_ERROR_UNSUPPORTED;
    call->kernel = choice.kernel->name;
    if (call->query)
        return KBIT_OK;

    slab_params params;
    cuda_grid grid;
    kbit_status status = set_up(device, product, &choice, &params, &grid);
    grid.blocks *= (uint32_t)row_tiles;
    for (int64_t first = 0; first < product->groups && !status; first += RANGE_MOST_GROUPS) {
        params.range = groups_range(product->offsets, product->m, product->groups, first);
        status = cuda_launch(device, &grid, &params, call->stream);
    }
    return status;
}

kbit_status slab_matmul4(cuda_device *device, const matmul_params *product, kbit_call *call) {
    return product->offsets ? grouped(device, product, call) : plain(device, product, call);
}
