/* Launches of the slab kernels. One launch takes `count` products that share x. */
#include "backends/cuda/groups/plan.h"
#include "backends/cuda/device.h"
#include "backends/cuda/extents.h"
#include "backends/cuda/slab/params.h"

enum {
    HALF_SHARED_BYTES = 113 << 10,
    SLOT_ALIGNMENT = 1024, /* the period of the swizzle */
    MOST_BLOCKS = 1 << 30,
    /* With more rows, reading x for each slab outweighs the tiles' slower start in a long run. */
    ROWS_AT_ANY_LENGTH = 16,
    /* With groups, tiles are faster past these rows in the average one. A block takes one slab, so
     * with a shorter K its start outweighs its run, and the GEMV is faster. */
    MOST_GROUP_ROWS = 6,
    LEAST_GROUPED_K = 1280,
};
static const double LONG_RUN_CYCLES = 50000;
_Static_assert((int)SLAB_MOST_PARTS >= KBIT_MOST_PRODUCTS, "a launch takes any matmul4_multi");

typedef struct {
    const matmul_params *products;
    int count;
    scale_layout scales[SLAB_MOST_PARTS];
} slab_problem;

typedef struct {
    const slab_kernel *kernel; /* NULL: none fits */
    int64_t slabs, splits;
    double cycles;
} slab_choice;

/* A block's shared memory. */
typedef struct {
    int64_t slots, slot_bytes, buffer_bytes;
    int64_t scales_at, controls_at, bytes;
} slab_memory;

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

static int64_t stage_k(const slab_kernel *kernel) {
    return (int64_t)1 << SLAB_STAGE_SHIFT(kernel->traits);
}

static int64_t fewest_slabs(const slab_kernel *kernel, const matmul_params *product) {
    return gpu_divide_up(product->width, (int64_t)kernel->units * SLAB_UNIT);
}

static bool read_problem(const matmul_params *products, int count, slab_problem *problem) {
    *problem = (slab_problem){.products = products, .count = count};
    const uint32_t quarter_shift = SLAB_STAGE_SHIFT(products->weight.traits) - 2;
    for (int i = 0; i < count; i++) {
        scale_layout *scales = &problem->scales[i];
        if (products[i].transposed || products[i].k % SLAB_STEP_K ||
            !cuda_counts_in_ints(&products[i]))
            return false;
        /* One load must fetch the scales of a quarter of a stage. */
        *scales = cuda_cut_layout(cuda_scale_layout(&products[i]), quarter_shift, quarter_shift);
        if (scales->span_shift + scales->run_shift < quarter_shift)
            return false;
    }
    return true;
}

static bool takes(const slab_kernel *kernel, const slab_problem *problem) {
    const matmul_params *first = problem->products;
    bool fits = kernel->dtype == first->dtype && kernel->is_grouped == (first->offsets != NULL);
    if (SLAB_HAS_WINDOWS(kernel->traits) && (problem->count > 1 || problem->scales->run_shift))
        return false;
    for (int i = 0; i < problem->count; i++)
        fits = fits && cuda_takes_traits(kernel->traits, &problem->products[i]) &&
               /* Without its table, a kernel takes 4-bit codes for integers. */
               !(kernel->traits & ~problem->products[i].weight.traits & TRAIT_ZERO_POINTS);
    return fits;
}

/* The ring gets what the other parts leave of half a multiprocessor's shared memory. */
static slab_memory lay_out(const slab_problem *problem, const slab_kernel *kernel, int64_t splits) {
    slab_memory memory = {0};
    const int64_t table_bytes = SLAB_TABLE_BYTES(kernel->traits);
    const int64_t products = (int64_t)kernel->batches * kernel->units;
    const int64_t x_rows = x_box_rows(kernel, problem->products);
    /* Lanes read whole batches of x. */
    const int64_t x_room =
        x_rows * stage_k(kernel) * 2 + (rows_taken(kernel) - x_rows) * SLAB_BOX_BYTES;
    memory.slot_bytes = (int64_t)kernel->units * SLAB_UNIT * SLAB_BOX_BYTES +
                        gpu_divide_up(x_room, SLOT_ALIGNMENT) * SLOT_ALIGNMENT;
    for (int i = 0; i < problem->count; i++)
        memory.buffer_bytes =
            gpu_max(memory.buffer_bytes, (int64_t)SLAB_SPAN_BYTES(kernel->traits, kernel->units)
                                             << problem->scales[i].run_shift);
    const int64_t inbox_sums = splits > 1 ? gpu_divide_up(products, splits) * splits : 0;
    const int64_t tail_bytes = SLAB_CONTROL_BYTES + inbox_sums * SLAB_SUM_BYTES +
                               (kernel->is_grouped ? SLAB_DIRECTORY_BYTES : 0);
    const int64_t scale_bytes =
        SLAB_HAS_WINDOWS(kernel->traits) ? SLAB_WINDOWS_BYTES : SLAB_DECODERS * memory.buffer_bytes;
    memory.slots =
        gpu_min((HALF_SHARED_BYTES - table_bytes - scale_bytes - tail_bytes) / memory.slot_bytes,
                SLAB_MOST_SLOTS);
    memory.scales_at = table_bytes + memory.slots * memory.slot_bytes;
    memory.controls_at =
        gpu_max(memory.scales_at + scale_bytes, products * SLAB_WARPS * SLAB_SUM_BYTES);
    memory.bytes = memory.controls_at + tail_bytes;
    return memory;
}

/* Every multiprocessor gets the same number of blocks, even if they are not full: the next kernel
 * would put two of its own on an idle one. The cycles were fitted on an H100. */
static slab_choice with_kernel(const cuda_device *device, const slab_problem *problem,
                               const slab_kernel *kernel, int64_t splits) {
    const matmul_params *first = problem->products;
    const int64_t wave =
        splits > 1 ? device->resident_clusters[0][splits] : device->gpu.compute_units;
    const int64_t all_stages = gpu_divide_up(first->k, stage_k(kernel));
    const int64_t slots = lay_out(problem, kernel, splits).slots;
    if (wave == 0 || splits > all_stages || slots < 2)
        return (slab_choice){0};
    int64_t fewest = 0;
    for (int i = 0; i < problem->count; i++)
        fewest += fewest_slabs(kernel, &problem->products[i]);
    const int64_t waves = gpu_divide_up(fewest, wave);
    const double stages = (double)gpu_divide_up(all_stages, splits);
    const double stage = fmax(500, 60 + 125.0 * kernel->units + 14.0 * (double)first->m);
    const double ends = 1000 + 60.0 * kernel->units * kernel->batches + (splits > 1 ? 700 : 0);
    return (slab_choice){.kernel = kernel,
                         .slabs = waves * wave,
                         .splits = splits,
                         .cycles = (double)waves * (stages * stage + ends)};
}

static slab_choice choose(const cuda_device *device, const slab_problem *problem) {
    slab_choice best = {0};
    for (const slab_kernel *kernel = slab_kernels; kernel->function; kernel++) {
        if (best.kernel &&
            (best.kernel->traits != kernel->traits || best.kernel->batches < kernel->batches))
            break;
        if (!takes(kernel, problem) || rows_taken(kernel) < problem->products->m)
            continue;
        for (int64_t splits = 1; splits <= SLAB_MOST_SPLITS; splits *= 2) {
            const slab_choice choice = with_kernel(device, problem, kernel, splits);
            if (choice.kernel && (!best.kernel || choice.cycles < best.cycles))
                best = choice;
        }
    }
    const bool is_long = problem->products->m > ROWS_AT_ANY_LENGTH && best.cycles > LONG_RUN_CYCLES;
    return is_long ? (slab_choice){0} : best;
}

static int64_t most_row_tiles(const matmul_params *product) {
    return product->offsets ? groups_most_row_tiles(product->m, product->groups, SLAB_BATCH) : 1;
}

/* No kernel unless the likely row tiles give every multiprocessor a block. */
static slab_choice choose_for_groups(const cuda_device *device, const slab_problem *problem) {
    const matmul_params *product = problem->products;
    const slab_kernel *kernel = slab_kernels;
    while (kernel->function && !takes(kernel, problem))
        kernel++;
    if (!kernel->function || product->m > MOST_GROUP_ROWS * product->groups ||
        product->k < LEAST_GROUPED_K || lay_out(problem, kernel, 1).slots < 2)
        return (slab_choice){0};
    const int64_t slabs = fewest_slabs(kernel, product);
    const int64_t launches = gpu_divide_up(product->groups, RANGE_MOST_GROUPS);
    const int64_t row_tiles = groups_likely_row_tiles(product->m, product->groups, SLAB_BATCH);
    if (row_tiles * slabs < launches * device->gpu.compute_units ||
        most_row_tiles(product) > RANGE_MOST_ROW_TILES ||
        most_row_tiles(product) * slabs > MOST_BLOCKS)
        return (slab_choice){0};
    return (slab_choice){.kernel = kernel, .slabs = slabs, .splits = 1};
}

static kbit_status add_part(const cuda_device *device, const slab_kernel *kernel,
                            const matmul_params *product, int64_t slabs, slab_part *part) {
    const int64_t box_rows = gpu_divide_up(product->width, slabs);
    part->weight = product->weight;
    part->bias = product->bias;
    part->y = product->y;
    part->ld_y = product->ld_y;
    part->width = (uint32_t)product->width;
    part->least_rows = (uint32_t)(product->width / slabs);
    part->longer_slabs = (uint32_t)(product->width % slabs);
    part->copy_bytes =
        (uint32_t)(box_rows * SLAB_BOX_BYTES + x_box_rows(kernel, product) * stage_k(kernel) * 2);
    const uint64_t row_bytes = (uint64_t)cuda_row_bytes(product);
    const cuda_boxes w = {.base = product->weight.codes,
                          .extent = {row_bytes, (uint64_t)cuda_stored_rows(product)},
                          .pitch = {row_bytes},
                          .box = {SLAB_BOX_BYTES, (uint32_t)box_rows}};
    return cuda_map_boxes(device, &w, &part->w);
}

/* Each product gets the slabs that it needs, and a share of the spare ones by its width. */
static kbit_status add_parts(const cuda_device *device, const slab_problem *problem,
                             const slab_choice *choice, slab_params *params) {
    int64_t spare = choice->slabs, width = 0;
    for (int i = 0; i < problem->count; i++) {
        spare -= fewest_slabs(choice->kernel, &problem->products[i]);
        width += problem->products[i].width;
    }
    kbit_status status = KBIT_OK;
    for (int i = 0; i < SLAB_MOST_PARTS; i++)
        params->parts[i].first_slab = UINT32_MAX;
    for (int i = 0; i < problem->count && status == KBIT_OK; i++) {
        const matmul_params *product = &problem->products[i];
        const int64_t share = spare * product->width / width;
        const int64_t slabs = gpu_min(fewest_slabs(choice->kernel, product) + share,
                                      gpu_divide_up(product->width, SLAB_UNIT));
        spare -= share;
        width -= product->width;
        params->parts[i].first_slab = params->slabs;
        params->parts[i].scales = problem->scales[i];
        params->slabs += (uint32_t)slabs;
        status = add_part(device, choice->kernel, product, slabs, &params->parts[i]);
    }
    return status;
}

static kbit_status launch(const cuda_device *device, const slab_problem *problem,
                          const slab_choice *choice, const kbit_call *call) {
    const matmul_params *first = problem->products;
    const slab_kernel *kernel = choice->kernel;
    const slab_memory memory = lay_out(problem, kernel, choice->splits);
    slab_params params = {
        .m = (uint32_t)first->m,
        .k = (uint32_t)first->k,
        .splits = (uint32_t)choice->splits,
        .stages = (uint32_t)gpu_divide_up(first->k, stage_k(kernel)),
        .slots = (uint32_t)memory.slots,
        .slot_bytes = (uint32_t)memory.slot_bytes,
        .decoders = (uint32_t)gpu_min(memory.slots, SLAB_DECODERS),
        .scales_at = (uint32_t)memory.scales_at,
        .buffer_bytes = (uint32_t)memory.buffer_bytes,
        .controls_at = (uint32_t)memory.controls_at,
        .constant_weights = !first->offsets && call->flags & KBIT_EXEC_CONSTANT_WEIGHTS,
    };
    const cuda_boxes x = {
        .base = first->x,
        .extent = {SLAB_BOX_BYTES, (uint64_t)first->m, (uint64_t)first->k / SLAB_STEP_K},
        .pitch = {2 * (uint64_t)first->ld_x, SLAB_BOX_BYTES},
        .box = {SLAB_BOX_BYTES, (uint32_t)x_box_rows(kernel, first),
                (uint32_t)stage_k(kernel) / SLAB_STEP_K}};
    kbit_status status = cuda_map_boxes(device, &x, &params.x);
    if (status == KBIT_OK)
        status = add_parts(device, problem, choice, &params);
    const cuda_grid grid = {
        .function = kernel->function,
        .blocks = (uint32_t)(params.slabs * choice->splits * most_row_tiles(first)),
        .threads = SLAB_THREADS,
        .shared_bytes = (uint32_t)memory.bytes,
        .cluster = params.splits,
    };
    for (int64_t group = 0; group < first->groups && !status; group += RANGE_MOST_GROUPS) {
        params.range = groups_range(first->offsets, first->m, first->groups, group);
        status = cuda_launch(device, &grid, &params, call->stream);
    }
    return status;
}

kbit_status slab_matmul4(cuda_device *device, const matmul_params *products, int count,
                         kbit_call *call) {
    slab_problem problem;
    if (!read_problem(products, count, &problem))
        return KBIT_ERROR_UNSUPPORTED;
    const slab_choice choice =
        products->offsets ? choose_for_groups(device, &problem) : choose(device, &problem);
    if (!choice.kernel)
        return KBIT_ERROR_UNSUPPORTED;
    call->kernel = choice.splits > 1 ? choice.kernel->split_name : choice.kernel->name;
    return call->query ? KBIT_OK : launch(device, &problem, &choice, call);
}
