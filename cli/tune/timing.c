/* Times one product on both routes, on the weights of a model of 8 billion parameters. */
#include <string.h>

#include "cli/tune/tune.h"

enum { CALLS = 4 };

const tuned_product tuned_products[TUNED_PRODUCTS] = {
    {KBIT_OP_MATMUL4, KBIT_BF16},
    {KBIT_OP_MATMUL4, KBIT_F16},
    {KBIT_OP_MATMUL4, KBIT_F32},
    {KBIT_OP_MATMUL4_BACKWARD, KBIT_BF16},
    {KBIT_OP_MATMUL4_BACKWARD, KBIT_F16},
    {KBIT_OP_MATMUL4_BACKWARD, KBIT_F32},
    {KBIT_OP_INT8_LINEAR, 0},
};

static const int64_t shapes[TUNED_SHAPES][2] = {{4096, 4096}, {14336, 4096}, {4096, 14336}};

/* Its kernel is the one that runs with all the workspace that it wants. */
static const char *kernel_with(kbit_device *device, uint32_t flag) {
    enum { BYTES = 256 };
    _Alignas(BYTES) static char memory[3][BYTES]; /* a query touches none of it */
    const kbit_matmul_args *args =
        KBIT_ARGS(kbit_matmul_args, .dtype = KBIT_F16, .m = 8, .n = 8, .k = 8, .x = memory[0],
                  .w = memory[1], .y = memory[2]);
    const kbit_exec *exec =
        KBIT_ARGS(kbit_exec, .workspace = memory, .workspace_bytes = INT32_MAX,
                  .flags = flag | KBIT_EXEC_TRUST_POINTERS | KBIT_EXEC_NO_STAGING);
    kbit_plan plan = {.struct_size = sizeof plan};
    return kbit_matmul_query(device, args, exec, &plan) == KBIT_OK ? plan.kernel : "";
}

const char *tune_vendor_kernel(kbit_device *device) {
    kbit_device_info info = {.struct_size = sizeof info};
    /* The xpu plugin has one route, and would compile a whole module to say so. */
    if (kbit_device_get_info(device, &info) != KBIT_OK || strcmp(info.backend, "xpu") == 0)
        return NULL;
    const char *kernel = kernel_with(device, KBIT_EXEC_PREFER_VENDOR);
    return strcmp(kernel, kernel_with(device, KBIT_EXEC_NO_VENDOR)) != 0 ? kernel : NULL;
}

const char *tune_cache_folder(kbit_device *device) {
    kbit_context_options options = {.struct_size = sizeof options};
    kbit_context_get_options(kbit_device_context(device), &options);
    return options.cache_folder;
}

/* "mma_gemm128" is of the family "mma_gemm": the sizes of a kernel win and lose together. */
static void name_family(char family[ROUTE_NAME_SIZE], const char *kernel) {
    const size_t stem = strcspn(kernel, "_ \n");
    snprintf(family, ROUTE_NAME_SIZE, "%.*s", (int)(stem + strcspn(kernel + stem, "0123456789 \n")),
             kernel);
}

/* Appends one if the kernel is the first of its family. */
static route_timing *timing_of_family(route_timing *timings, int *count, const char *kernel) {
    route_timing fresh = {0};
    name_family(fresh.kernel, kernel);
    for (int i = 0; i < *count; i++)
        if (strcmp(timings[i].kernel, fresh.kernel) == 0)
            return &timings[i];
    timings[*count] = fresh;
    return &timings[(*count)++];
}

static kbit_status time_route(bench *b, const bench_workload *work, uint32_t flag,
                              bench_result *result) {
    b->exec.flags = KBIT_EXEC_CONSTANT_WEIGHTS | flag;
    return bench_time(b, bench_product_step, work, CALLS, true, result);
}

kbit_status tune_time_rows(bench *b, tuned_product product, int64_t rows,
                           route_timing timings[TUNED_SHAPES], int *count) {
    *count = 0;
    for (int i = 0; i < TUNED_SHAPES; i++) {
        const bench_workload work = {product.op, rows, shapes[i][0], shapes[i][1], NULL};
        const int64_t widest = work.n > work.k ? work.n : work.k;
        if ((size_t)(rows * widest) * kbit_dtype_size(b->dtype) > b->pool_bytes)
            continue;
        bench_result fused, vendor;
        TRY(time_route(b, &work, KBIT_EXEC_NO_VENDOR, &fused));
        TRY(time_route(b, &work, KBIT_EXEC_PREFER_VENDOR, &vendor));
        if (strcmp(fused.kernel, vendor.kernel) == 0)
            continue;
        route_timing *timing = timing_of_family(timings, count, fused.kernel);
        timing->weights++;
        timing->fused += fused.seconds;
        timing->vendor += vendor.seconds;
    }
    return KBIT_OK;
}
