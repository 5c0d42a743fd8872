/* The planners of the tuned kernels, on described devices. This file stands in for the functions
 * that would reach the driver, and holds each launch to the device's limits. */
#include <string.h>

#include "backends/gpu/plan.h"
#include "common/numerics/codebooks.h"
#include "tests/backends/cuda/coverage.h"
#include "tests/unit.h"

enum {
    MOST_THREADS = 1024,
    MOST_CLUSTER = 8,
    MOST_BOX = 256,
    UNASKED_SHARED_BYTES = 48 << 10,
    MOST_KERNELS = 512,
    MOST_GROUPS = 3000,
    PRODUCTS = 1500, /* for each device */
};
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define PICK(array) (array)[test_random(&seed) % COUNT_OF(array)]

typedef struct {
    const char *name;
    int architecture, multiprocessors, shared_kilobytes;
} model;

static const model models[] = {
    {"T4", 75, 40, 64},         {"GTX 1650", 75, 14, 64}, {"A100", 80, 108, 163},
    {"RTX 3050", 86, 16, 99},   {"RTX 3090", 86, 82, 99}, {"Orin Nano", 87, 4, 163},
    {"RTX 4090", 89, 128, 99},  {"H100", 90, 132, 227},   {"H100 PCIe", 90, 114, 227},
    {"H100 MIG", 90, 16, 227},  {"B200", 100, 148, 227},  {"Thor", 110, 20, 227},
    {"RTX 5090", 120, 170, 99},
};

static cuda_device device;
static coverage covered;
static uint64_t seed;
static int launches;
static struct {
    const void *function;
    int shared_bytes;
} loaded[MOST_KERNELS];

kbit_status cuda_load_kernel(const cuda_device *on, const void *function, int shared_bytes) {
    assert_true(shared_bytes <= on->shared_bytes);
    int i = 0;
    while (loaded[i].function)
        assert_true(++i < MOST_KERNELS);
    loaded[i].function = function;
    loaded[i].shared_bytes = shared_bytes ? shared_bytes : UNASKED_SHARED_BYTES;
    return KBIT_OK;
}

int cuda_resident_clusters(const cuda_grid *grid) {
    const int each = (device.shared_bytes + 1024) / ((int)grid->shared_bytes + 1024);
    return device.gpu.compute_units * each / (int)grid->cluster;
}

kbit_status cuda_map_boxes(const cuda_device *on, const cuda_boxes *boxes, CUtensorMap *map) {
    (void)map;
    assert_int_equal(on->architecture, 90);
    assert_true(gpu_is_aligned(boxes->base, 16) && boxes->box[0] % 16 == 0);
    for (int i = 0; i < (boxes->box[2] ? 3 : 2); i++) {
        assert_in_range(boxes->box[i], 1, MOST_BOX);
        assert_in_range(boxes->extent[i], 1, UINT32_MAX);
        assert_true(i == 0 || boxes->pitch[i - 1] % 16 == 0);
    }
    return KBIT_OK;
}

kbit_status cuda_launch(const cuda_device *on, const cuda_grid *grid, const void *params,
                        kbit_stream stream) {
    (void)stream;
    int i = 0;
    while (loaded[i].function != grid->function)
        assert_true(++i < MOST_KERNELS);
    assert_true(grid->shared_bytes <= (uint32_t)loaded[i].shared_bytes);
    assert_in_range(grid->blocks, 1, INT32_MAX);
    assert_in_range(grid->threads, 1, MOST_THREADS);
    if (grid->cluster > 1)
        assert_true(on->architecture == 90 && grid->cluster <= MOST_CLUSTER &&
                    grid->blocks % grid->cluster == 0);
    coverage_add(&covered, grid, params);
    launches++;
    return KBIT_OK;
}

static void ignore_log(const kbit_host *host, kbit_log_level level, const char *format, ...) {
    (void)host, (void)level, (void)format;
}

static void describe(const model *m) {
    static const kbit_host host = {.log = ignore_log};
    int top = m->architecture < 80 ? CUDA_TIER_TURING : CUDA_TIER_MMA;
#ifdef CUDA_HAS_WGMMA
    if (m->architecture == 90)
        top = CUDA_TIER_WGMMA;
#endif
    device = (cuda_device){.gpu = {.host = &host, .compute_units = m->multiprocessors},
                           .architecture = m->architecture,
                           .tier_count = top + 1,
                           .shared_bytes = m->shared_kilobytes << 10};
    for (int tier = 0; tier <= top; tier++)
        device.is_usable[tier] = true;
    memset(loaded, 0, sizeof loaded);
    assert_int_equal(cuda_load_tuned_kernels(&device), KBIT_OK);
    seed = (uint64_t)m->multiprocessors;
}

/* The planners never read an operand, so any aligned address will do. */
static _Alignas(KBIT_WORKSPACE_ALIGNMENT) char operand[1];

static int64_t random_rows(void) {
    static const int64_t limits[] = {4, 16, 40, 300, 300, 1100, 9000};
    const int64_t limit = PICK(limits);
    return 1 + test_random(&seed) % limit;
}

static int64_t random_side(int64_t unit) {
    static const int64_t usual[] = {576, 768, 2048, 2880, 4096, 11008, 14336, 28672, 151936};
    static const int64_t limits[] = {64, 700, 20000};
    const int64_t limit = PICK(limits);
    return test_random(&seed) % 2 ? PICK(usual) : (test_random(&seed) % limit / unit + 1) * unit;
}

/* Some groups are empty and some long, and rows may be left out at both ends. */
static const int64_t *random_offsets(int64_t groups, int64_t m) {
    static int64_t offsets[MOST_GROUPS + 1];
    offsets[0] = test_random(&seed) % 4 ? 0 : m / 5;
    for (int64_t g = 1; g <= groups; g++) {
        const int64_t most = test_random(&seed) % groups ? 2 * m / groups + 1 : m;
        offsets[g] = gpu_min(m, offsets[g - 1] + test_random(&seed) % (most + 1));
    }
    return offsets;
}

static weight_params random_weight(int64_t k) {
    static const kbit_type4 types[] = {KBIT_NF4,  KBIT_NF4,   KBIT_NF4, KBIT_MXFP4,
                                       KBIT_INT4, KBIT_NVFP4, KBIT_FP8, KBIT_INT8};
    static const int64_t flat_blocks[] = {32, 64, 64, 64, 128, 4096};
    static const int64_t row_blocks[] = {32, 96, 128, 128, 1 << 20};
    static const code_table table = {0};
    static const codebook_params state = {.table = &table};
    static const kbit_codebook codebook = {.values = nf4_values, .state = (void *)&state};
    kbit_weight4 weight = {.type = PICK(types),
                           .codes = (uint8_t *)operand,
                           .codebook = &codebook,
                           .nested_codebook = &codebook};
    const weight_format *format = format_of(weight.type);
    const bool has_option = test_random(&seed) % 3 == 0;
    weight.row_length = format->traits & TRAIT_ROW_BLOCKS ? k : 0;
    if (format->traits & TRAIT_HALF_SCALES) {
        weight.block_size = gpu_min(PICK(row_blocks), k);
        weight.scales = operand;
        weight.scale_dtype = test_random(&seed) % 2 ? KBIT_F32 : KBIT_BF16;
        weight.zero_points = has_option && weight.type == KBIT_INT4 ? (uint8_t *)operand : NULL;
    } else {
        weight.block_size = weight.type == KBIT_NF4 ? PICK(flat_blocks) : format->smallest_block;
        weight.scale_codes = (uint8_t *)operand;
        weight.nested_offsets = has_option && weight.type == KBIT_NF4 ? (float *)operand : NULL;
    }
    return gpu_weight_params(&weight, k);
}

static matmul_params random_product(void) {
    static const int dtypes[] = {KBIT_F32, KBIT_F16, KBIT_F16, KBIT_BF16};
    static const int64_t group_counts[] = {0, 0, 0, 0, 0, 0, 1, 8, 128, 512, 513, MOST_GROUPS};
    const int64_t groups = PICK(group_counts);
    int64_t n = random_side(1), k = random_side(32);
    if (groups) {
        n = gpu_min(n, 2880);
        k = gpu_min(k, 4096);
    }
    matmul_params p = {.weight = random_weight(k), .x = operand, .y = operand};
    p.dtype = PICK(dtypes);
    p.transposed = test_random(&seed) % 4 == 0;
    p.m = random_rows();
    p.groups = gpu_max(groups, 1);
    p.offsets = groups ? random_offsets(groups, p.m) : NULL;
    p.width = p.ld_y = p.transposed ? k : n;
    p.k = p.transposed ? n : k;
    p.ld_x = gpu_divide_up(p.k, 8) * 8;
    p.ld_w = k;
    return p;
}

static kbit_call random_call(int lowest_tier) {
    const int tier = lowest_tier + (int)(test_random(&seed) % (device.tier_count - lowest_tier));
    const bool has_workspace = test_random(&seed) % 4;
    return (kbit_call){.tier = tier,
                       .workspace = has_workspace ? operand : NULL,
                       .workspace_bytes = has_workspace ? SIZE_MAX : 0};
}

static void start_coverage(int64_t width, int64_t k, int64_t value_bytes) {
    covered = (coverage){.width = width,
                         .k = k,
                         .y = operand,
                         .workspace = operand,
                         .y_row_bytes = width * value_bytes};
    launches = 0;
}

static bool has_few_f32_rows(const matmul_params *p) {
    return p->dtype == KBIT_F32 && !p->transposed && !p->offsets && p->m <= 8;
}

/* Any other product would take many times as long, on a portable kernel. */
static bool must_be_taken(const matmul_params *p, const kbit_call *call) {
    if (call->tier == CUDA_TIER_TURING)
        return p->dtype == KBIT_F16 && !p->transposed;
    if (!cuda_takes_traits(FLAT_TRAITS, p))
        return p->dtype != KBIT_F32 &&
               (!p->transposed || (call->tier == CUDA_TIER_WGMMA && p->ld_w % 64 == 0));
    /* The GEMV takes two rows if their scales fit its shared memory. The portable kernel is next.
     */
    if (has_few_f32_rows(p))
        return p->m <= 2 && p->k >> p->weight.block_shift <= 14336 / 64;
    return p->dtype != KBIT_F32 || (call->workspace && !p->offsets);
}

static void plan_4bit_product(void) {
    const matmul_params p = random_product();
    kbit_call call = random_call(CUDA_TIER_TURING), query = call;
    query.query = 1;
    start_coverage(p.width, p.k, p.dtype == KBIT_F32 ? 4 : 2);
    const kbit_status status = cuda_matmul4(&device.gpu, &p, &query);
    assert_int_equal(launches, 0);
    assert_int_equal(cuda_matmul4(&device.gpu, &p, &call), status);
    /* bitsandbytes needs none there. */
    assert_false(has_few_f32_rows(&p) && query.workspace_wanted);
    if (status != KBIT_OK) {
        assert_true(status == KBIT_ERROR_UNSUPPORTED && !launches && !must_be_taken(&p, &call));
        return;
    }
    assert_string_equal(call.kernel, query.kernel);
    kbit_call unlent = {.tier = call.tier, .query = 1};
    (void)cuda_matmul4(&device.gpu, &p, &unlent);
    assert_int_equal(unlent.workspace_wanted, query.workspace_wanted);
    assert_true(covered.workspace_end <= (call.workspace ? (int64_t)query.workspace_wanted : 0));
    const int64_t first = p.offsets ? p.offsets[0] : 0, end = p.offsets ? p.offsets[p.groups] : p.m;
    if (covered.sum != coverage_of_rows(&covered, first, end))
        fail_msg("%s does not cover %lld x %lld x %lld in %lld groups exactly once", call.kernel,
                 (long long)p.m, (long long)p.width, (long long)p.k, (long long)p.groups);
}

static void plan_low_rank_product(void) {
    matmul_params p = random_product();
    if (p.offsets || p.dtype == KBIT_F32 || p.ld_w % 64)
        return;
    p.rank = 1 + test_random(&seed) % 100;
    p.low = p.adapter = operand;
    p.ld_low = gpu_divide_up(p.rank, 8) * 8;
    p.ld_adapter = p.transposed ? p.width : p.ld_low;
    kbit_call call = random_call(CUDA_TIER_WGMMA);
    start_coverage(p.width, p.k, 2);
    assert_int_equal(cuda_matmul4_low_rank(&device.gpu, &p, &call), KBIT_OK);
    assert_int_equal(covered.sum, coverage_of_rows(&covered, 0, p.m));
}

static void plan_several_products(void) {
    matmul_params products[KBIT_MOST_PRODUCTS] = {random_product()};
    const matmul_params *first = products;
    if (first->offsets || first->transposed || first->dtype == KBIT_F32 || first->m > 16 ||
        first->k % 64 || first->weight.nested_offsets || first->weight.block_size == 96 ||
        (first->weight.absmax && first->weight.block_size == 32))
        return;
    const int count = 1 + (int)(test_random(&seed) % KBIT_MOST_PRODUCTS);
    int64_t width = first->width;
    for (int i = 1; i < count; i++) {
        products[i] = *first;
        width += products[i].width = products[i].ld_y = random_side(1);
    }
    kbit_call call = {.tier = CUDA_TIER_WGMMA};
    start_coverage(width, first->k, 2);
    assert_int_equal(cuda_matmul4_multi(&device.gpu, products, count, &call), KBIT_OK);
    assert_int_equal(launches, 1);
    assert_int_equal(covered.sum, coverage_of_rows(&covered, 0, first->m));
}

static void plan_int8_product(void) {
    int8_product_params p = {
        .x_codes = (int8_t *)operand, .w = (int8_t *)operand, .product = (int32_t *)operand};
    p.m = random_rows();
    p.n = p.ld_product = random_side(1);
    p.k = p.ld_codes = p.ld_w = random_side(16);
    kbit_call call = random_call(CUDA_TIER_TURING);
    p.rank = call.tier > CUDA_TIER_TURING && test_random(&seed) % 4 == 0;
    start_coverage(p.n, p.k, sizeof *p.product);
    assert_int_equal(cuda_int8_product(&device.gpu, &p, &call), KBIT_OK);
    /* Only the tiles add a low-rank term. */
    assert_true(!p.rank || strstr(call.kernel, "_tile"));
    assert_int_equal(covered.sum, coverage_of_rows(&covered, 0, p.m));
}

static void launches_fit_and_cover_the_product_once(void **state) {
    describe(*state);
    for (int i = 0; i < PRODUCTS; i++) {
        plan_4bit_product();
        if (i % 8 == 0)
            plan_int8_product();
        if (device.tier_count > CUDA_TIER_WGMMA) {
            plan_low_rank_product();
            plan_several_products();
        }
    }
}

static void a_tier_that_failed_its_self_test_gives_way(void **state) {
    (void)state;
    describe(&(model){"RTX 4090", 89, 128, 99});
    matmul_params p = random_product();
    while (p.dtype != KBIT_F16 || p.transposed)
        p = random_product();
    kbit_call call = {.tier = CUDA_TIER_MMA, .query = 1};
    assert_int_equal(cuda_matmul4(&device.gpu, &p, &call), KBIT_OK);
    assert_memory_equal(call.kernel, "mma_", 4);
    device.is_usable[CUDA_TIER_MMA] = false;
    assert_int_equal(cuda_matmul4(&device.gpu, &p, &call), KBIT_OK);
    assert_memory_equal(call.kernel, "turing_", 7);
    device.is_usable[CUDA_TIER_TURING] = false;
    assert_int_equal(cuda_matmul4(&device.gpu, &p, &call), KBIT_ERROR_UNSUPPORTED);
}

int main(void) {
    struct CMUnitTest tests[COUNT_OF(models) + 1] = {
        cmocka_unit_test(a_tier_that_failed_its_self_test_gives_way)};
    for (size_t i = 0; i < COUNT_OF(models); i++)
        tests[i + 1] = (struct CMUnitTest){.name = models[i].name,
                                           .test_func = launches_fit_and_cover_the_product_once,
                                           .initial_state = (void *)&models[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
