/* Launches of the slab kernels. */
#include "backends/cuda/device.h"
#include "backends/cuda/slab/params.h"

enum {
    HALF_SHARED_BYTES = 113 << 10,
    SLOT_ALIGNMENT = 1024, /* the period of the swizzle */
    MOST_EXTENT = 1 << 22, /* the kernel counts a slab's weights in an int */
    STEP_SHIFT = 6,
    /* With more rows, reading x for each slab outweighs the tiles' slower start in a long run. */
    ROWS_AT_ANY_LENGTH = 16,
};
static const double LONG_RUN_CYCLES = 50000;
static const double MOST_WEIGHTS = 0x1p36;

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
        if (kernel->dtype != product->dtype || rows_taken(kernel) < product->m ||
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
    const int64_t x_bytes = params->product.m * SLAB_STAGE_K * 2;
    /* Lanes read whole batches of x. */
    const int64_t x_room = x_bytes + (rows_taken(kernel) - params->product.m) * SLAB_BOX_BYTES;
    const int64_t slot_bytes = (int64_t)kernel->units * SLAB_UNIT * SLAB_BOX_BYTES +
                               gpu_divide_up(x_room, SLOT_ALIGNMENT) * SLOT_ALIGNMENT;
    const int64_t inbox_sums =
        choice->splits > 1 ? gpu_divide_up(products, choice->splits) * choice->splits : 0;
    const int64_t tail_bytes = SLAB_CONTROL_BYTES + inbox_sums * SLAB_SUM_BYTES;
    const int64_t slots =
        gpu_min((HALF_SHARED_BYTES - SLAB_TABLE_BYTES - tail_bytes) / slot_bytes, SLAB_MOST_SLOTS);
    params->slots = (uint32_t)slots;
    params->slot_bytes = (uint32_t)slot_bytes;
    params->copy_bytes = (uint32_t)(box_rows * SLAB_BOX_BYTES + x_bytes);
    params->controls_at = (uint32_t)gpu_max(SLAB_TABLE_BYTES + slots * slot_bytes,
                                            products * SLAB_WARPS * SLAB_SUM_BYTES);
    return params->controls_at + (uint32_t)tail_bytes;
}

static kbit_status map_operands(const cuda_device *device, uint32_t box_rows, slab_params *params) {
    const matmul_params *product = &params->product;
    const uint64_t row_bytes = (uint64_t)product->k / 2;
    const cuda_boxes w = {.base = product->weight.codes,
                          .extent = {row_bytes, (uint64_t)product->width},
                          .pitch = {row_bytes},
                          .box = {SLAB_BOX_BYTES, box_rows}};
    const cuda_boxes x = {
        .base = product->x,
        .extent = {SLAB_BOX_BYTES, (uint64_t)product->m, (uint64_t)product->k / SLAB_STEP_K},
        .pitch = {2 * (uint64_t)product->ld_x, SLAB_BOX_BYTES},
        .box = {SLAB_BOX_BYTES, (uint32_t)product->m, SLAB_STAGE_K / SLAB_STEP_K}};
    const kbit_status status = cuda_map_boxes(device, &w, &params->w);
    return status == KBIT_OK ? cuda_map_boxes(device, &x, &params->x) : status;
}

kbit_status slab_matmul4(cuda_device *device, const matmul_params *product, kbit_call *call) {
    if (product->weight.traits & ~(uint32_t)SLAB_TRAITS || product->transposed ||
        product->offsets || product->k % SLAB_STEP_K || product->weight.block_shift < STEP_SHIFT ||
        product->k > MOST_EXTENT || product->ld_x > INT32_MAX ||
        (double)product->width * (double)product->k > MOST_WEIGHTS)
        return KBIT_ERROR_UNSUPPORTED;
    const slab_choice choice = choose(device, product);
    if (!choice.kernel || (product->m > ROWS_AT_ANY_LENGTH && choice.cycles > LONG_RUN_CYCLES))
        return KBIT_ERROR_UNSUPPORTED;
    call->kernel = choice.splits > 1 ? choice.kernel->split_name : choice.kernel->name;
    if (call->query)
        return KBIT_OK;

    const int64_t box_rows = gpu_divide_up(product->width, choice.slabs);
    slab_params params = {
        .product = *product,
        .least_rows = (uint32_t)(product->width / choice.slabs),
        .longer_slabs = (uint32_t)(product->width % choice.slabs),
        .splits = (uint32_t)choice.splits,
        .stages = (uint32_t)stage_count(product),
        .constant_weights = (call->flags & KBIT_EXEC_CONSTANT_WEIGHTS) != 0,
    };
    const cuda_grid grid = {
        .function = choice.kernel->function,
        .blocks = (uint32_t)(choice.slabs * choice.splits),
        .threads = SLAB_THREADS,
        .shared_bytes = lay_out(&choice, box_rows, &params),
        .cluster = (uint32_t)choice.splits,
    };
    const kbit_status status = map_operands(device, (uint32_t)box_rows, &params);
    return status == KBIT_OK ? cuda_launch(device, &grid, &params, call->stream) : status;
}
