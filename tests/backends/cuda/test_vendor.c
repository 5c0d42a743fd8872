/* The vendor route of the cuda plugin, on vendor_plugin.c and fake_cublaslt.c. The stand-in has
 * panels of 48 kB, so that small products take several. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "check/check.h"
#include "tests/backends/cuda/fake_cublaslt.h"
#include "tests/core/fixture.h"

#define PROFILE "library-routes-cuda-sm-75-stand-in-r-gpu.txt"
#define HEADING "kbit " KBIT_VERSION " routes\n"
#define VENDOR "dequantize4+cublas"

enum { SIDE = 2048, SMALL = 32, THREADS = 4, WORKSPACE_BYTES = 5 << 20 };

static kbit_device *device;

static int setup(void **state) {
    const int status = fixture_setup(state);
    unsetenv("KBIT_TEST_FUSED_KERNEL");
    return status || symlink(VENDOR_PLUGIN_PATH, in_folder("kbit-vendor.so"));
}

/* Once a library of that name is in the process, the plugin's dlopen finds it first. */
static fake_lt_settings *load_library(void) {
    fake_lt_settings *fake = dlsym(dlopen(FAKE_LIBRARY_PATH, RTLD_NOW), "fake_lt");
    assert_non_null(fake);
    new_context(OPTIONS());
    memset(fake, 0, sizeof *fake);
    return fake;
}

static void start(uint64_t flags) {
    device = open_device(
        new_context(OPTIONS(.flags = flags, .log_level = KBIT_LOG_INFO, .cache_folder = folder())),
        "vendor");
}

/* A query touches no data, so the addresses need only lie apart. */
static void *somewhere(int index) {
    return (void *)((uintptr_t)index << 36); // NOLINT(performance-no-int-to-ptr)
}

static const char *route_of(kbit_op op, kbit_dtype dtype, int64_t m, int64_t groups,
                            uint32_t flags) {
    const kbit_weight4 *weight =
        KBIT_ARGS(kbit_weight4, KBIT_NF4, .block_size = 64, somewhere(1), somewhere(2));
    const void *x = somewhere(3);
    void *y = somewhere(4);
    const void *args[] = {
        [KBIT_OP_MATMUL4] =
            KBIT_ARGS(kbit_matmul4_args, dtype, .m = m, SIDE, SIDE, x, .weight = weight, .y = y),
        [KBIT_OP_MATMUL4_BACKWARD] = KBIT_ARGS(kbit_matmul4_backward_args, dtype, .m = m, SIDE,
                                               SIDE, x, .weight = weight, y),
        [KBIT_OP_MATMUL4_GROUPED] =
            KBIT_ARGS(kbit_matmul4_grouped_args, dtype, .m = m, SIDE, SIDE / 4, groups,
                      somewhere(5), x, .weight = weight, .y = y),
        [KBIT_OP_INT8_LINEAR] =
            KBIT_ARGS(kbit_int8_linear_args, dtype, .m = m, SIDE / 4, SIDE, .x = x,
                      .w = somewhere(1), .w_absmax = somewhere(2), .y = y)};
    kbit_exec exec = {sizeof exec, .flags = flags};
    kbit_plan plan = {.struct_size = sizeof plan};
    assert_ok(kbit_query(device, op, args[op], &exec, &plan));
    assert_null(strstr(plan.kernel, "cublas"));
    exec.workspace = somewhere(6);
    exec.workspace_bytes = plan.workspace_bytes;
    assert_ok(kbit_query(device, op, args[op], &exec, &plan));
    return plan.kernel;
}

static bool leaves(const char *kernel, kbit_op op, kbit_dtype dtype, int64_t m, int64_t groups) {
    setenv("KBIT_TEST_FUSED_KERNEL", kernel, 1);
    return strstr(route_of(op, dtype, m, groups, 0), "cublas");
}

#define expect_crossover(kernel, op, rows)                                                         \
    assert_true(!leaves(kernel, op, KBIT_F16, rows, 1) &&                                          \
                leaves(kernel, op, KBIT_F16, (rows) + 1, 1))

static void without_the_library_nothing_changes(void **state) {
    (void)state;
    start(0);
    assert_string_equal(route_of(KBIT_OP_MATMUL4, KBIT_F16, 512, 1, KBIT_EXEC_PREFER_VENDOR),
                        "fused");
    assert_int_equal(times_logged("runs every product on kbit's own kernels"), 1);
    assert_int_equal(times_logged("warning"), 0);
}

static void the_library_starts_when_a_call_would_use_it(void **state) {
    (void)state;
    const fake_lt_settings *fake = load_library();
    start(KBIT_CONTEXT_NO_VENDOR);
    assert_string_equal(route_of(KBIT_OP_MATMUL4, KBIT_F16, 512, 1, 0), "fused");
    assert_string_equal(route_of(KBIT_OP_MATMUL4, KBIT_F16, 512, 1, KBIT_EXEC_PREFER_VENDOR),
                        "fused");
    start(0);
    assert_string_equal(route_of(KBIT_OP_MATMUL4, KBIT_F16, 512, 1, KBIT_EXEC_NO_VENDOR), "fused");
    assert_string_equal(route_of(KBIT_OP_MATMUL4, KBIT_F16, 16, 1, 0), "fused");
    assert_int_equal(fake->starts, 0);
    assert_string_equal(route_of(KBIT_OP_MATMUL4, KBIT_F16, 17, 1, 0), VENDOR);
    assert_string_equal(route_of(KBIT_OP_MATMUL4, KBIT_F16, 1, 1, KBIT_EXEC_PREFER_VENDOR), VENDOR);
    assert_int_equal(fake->starts, 1);
    start(0);
    assert_int_equal(fake->handles, 0);
}

static void a_library_that_cannot_start_is_passed_over(void **state) {
    (void)state;
    fake_lt_settings *fake = load_library();
    fake->fails_to_start = true;
    start(0);
    assert_false(leaves("matmul_tile", KBIT_OP_MATMUL4, KBIT_F16, 512, 1));
    assert_int_equal(times_logged("warning: cuda:0 cannot start"), 1);
    assert_int_equal(fake->starts, 1);
}

static void each_kernel_has_its_crossover(void **state) {
    (void)state;
    load_library();
    start(0);
    expect_crossover("mma_gemm128", KBIT_OP_MATMUL4, 256);
    expect_crossover("turing_gemm32", KBIT_OP_MATMUL4, 128);
    expect_crossover("gemv4_batch", KBIT_OP_MATMUL4, 4);
    expect_crossover("matmul_tile_packed", KBIT_OP_MATMUL4_BACKWARD, 3); /* by its work */
    expect_crossover("mma_tile64", KBIT_OP_INT8_LINEAR, 256);
    expect_crossover("mma_tile32_stream_k", KBIT_OP_MATMUL4_BACKWARD, 128);
    assert_false(leaves("wgmma_tile256", KBIT_OP_MATMUL4_BACKWARD, KBIT_F16, 1 << 16, 1));
    assert_false(leaves("rounded_tile", KBIT_OP_MATMUL4, KBIT_F16, 1 << 16, 1));
}

static void only_few_groups_leave_the_portable_tile(void **state) {
    (void)state;
    load_library();
    start(0);
    assert_true(leaves("matmul_tile", KBIT_OP_MATMUL4_GROUPED, KBIT_F16, 512, 8));
    assert_false(leaves("matmul_tile", KBIT_OP_MATMUL4_GROUPED, KBIT_F16, 512, 9));
    assert_false(leaves("matmul_tile", KBIT_OP_MATMUL4_GROUPED, KBIT_BF16, 512, 8)); /* Turing */
    assert_false(leaves("mma_gemm128", KBIT_OP_MATMUL4_GROUPED, KBIT_F16, 1024, 2));
}

static void start_with_profile(const char *text) {
    FILE *file = fopen(in_folder(PROFILE), "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
    start(0);
}

static void a_profile_overrules_the_defaults(void **state) {
    (void)state;
    load_library();
    start_with_profile(HEADING
                       "matmul4 f16 mma 20\nmatmul4 f16 mma_gemm 700\n"
                       "matmul4 f16 matmul_tile any\nint8_linear int8 wgmma_tile 48\nend\n");
    expect_crossover("mma_gemm128", KBIT_OP_MATMUL4, 700);
    expect_crossover("mma_stream16", KBIT_OP_MATMUL4, 20);
    expect_crossover("mma_gemm128", KBIT_OP_MATMUL4_BACKWARD, 256);
    expect_crossover("wgmma_tile64", KBIT_OP_INT8_LINEAR, 48);
    assert_false(leaves("matmul_tile", KBIT_OP_MATMUL4, KBIT_F16, 1 << 16, 1));
    assert_true(leaves("matmul_tile", KBIT_OP_MATMUL4, KBIT_BF16, 1 << 16, 1));
    assert_int_equal(times_logged("cuda:0 follows"), 1);
}

static void a_damaged_or_stale_profile_is_ignored(void **state) {
    (void)state;
#define GOOD "matmul4 f16 mma_gemm 700\n"
    static const char *const files[][2] = {
        {"kbit 0.0.0 routes\n" GOOD "end\n", "was measured with another version"},
        {"", "is damaged"},
        {"{\"most_rows\": {}}\n", "is damaged"},
        {HEADING GOOD, "is damaged"},
        {HEADING GOOD "end\nmore", "is damaged"},
        {HEADING GOOD "matmul4 f16 x -1\nend\n", "is damaged"},
        {HEADING GOOD "matmul4 f16 x 99999999999999999999\nend\n", "is damaged"},
        {HEADING GOOD "matmul4 f8 x 1\nend\n", "is damaged"},
        {HEADING GOOD "matmul5 f16 x 1\nend\n", "is damaged"},
        {HEADING GOOD "matmul4 f16 x 1 2\nend\n", "is damaged"}};
    load_library();
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        start_with_profile(files[i][0]);
        expect_crossover("mma_gemm128", KBIT_OP_MATMUL4, 256);
        assert_int_equal(times_logged(files[i][1]), 1);
        assert_int_equal(times_logged("warning"), 1);
    }
    assert_int_equal(remove(in_folder(PROFILE)) || mkfifo(in_folder(PROFILE), S_IRWXU), 0);
    start(0);
    expect_crossover("mma_gemm128", KBIT_OP_MATMUL4, 256);
}

typedef struct {
    int64_t rank;
    float y[SMALL * SMALL];
    kbit_status status;
} small_product;

/* All the weights and all the inputs are 1. */
static void *multiply(void *argument) {
    small_product *p = argument;
    float ones[SMALL * SMALL];
    uint8_t codes[SMALL * SMALL / 2];
    for (size_t i = 0; i < COUNT_OF(ones); i++)
        ones[i] = 1;
    memset(codes, 0xff, sizeof codes);
    const float *factor = p->rank ? ones : NULL;
    void *workspace = malloc(WORKSPACE_BYTES);
    p->status = kbit_matmul4(
        device,
        KBIT_ARGS(kbit_matmul4_args, KBIT_F32, .m = SMALL, SMALL, SMALL, ones,
                  .weight = KBIT_ARGS(kbit_weight4, KBIT_NF4, .block_size = 64, codes, ones),
                  .y = p->y, .rank = p->rank, factor, .up = factor),
        KBIT_ARGS(kbit_exec, .workspace = workspace, WORKSPACE_BYTES, 1, KBIT_EXEC_PREFER_VENDOR));
    free(workspace);
    return NULL;
}

static void threads_share_one_handle(void **state) {
    (void)state;
    const fake_lt_settings *fake = load_library();
    small_product products[THREADS] = {0};
    pthread_t threads[THREADS];
    start(0);
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, multiply, &products[i]), 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < THREADS; i++)
        assert_true(products[i].status == KBIT_OK && products[i].y[SMALL] == SMALL);
    assert_int_equal(fake->starts, 1);
    assert_int_equal(fake->products, THREADS);
}

static void a_step_without_a_kernel_keeps_the_whole_call_fused(void **state) {
    (void)state;
    fake_lt_settings *fake = load_library();
    small_product product = {.rank = 2};
    fake->lacks_short_sums = true;
    start(0);
    multiply(&product);
    assert_ok(product.status);
    assert_true(product.y[0] == SMALL + 2);
    assert_int_equal(fake->products, 0);

    product.rank = 0;
    fake->fails_to_multiply = true;
    multiply(&product);
    assert_status(product.status, KBIT_ERROR_DEVICE, "cublasLtMatmul failed with status 13");
}

/* Row r is [r + 1, 100 + r, 0, 0], whose second value is an outlier, and all weights are 1. */
static void each_panel_of_rows_has_its_own_outliers(void **state) {
    (void)state;
    enum { M = 40, N = 512, K = 4 };
    static float x[M][K], scales[N], y[M][N];
    static int8_t w[N][K];
    const fake_lt_settings *fake = load_library();
    start(0);
    memset(w, INT8_MAX, sizeof w);
    for (int i = 0; i < N; i++)
        scales[i] = 1;
    for (int row = 0; row < M; row++) {
        x[row][0] = (float)(row + 1);
        x[row][1] = (float)(100 + row);
    }
    assert_ok(
        kbit_int8_linear(device,
                         KBIT_ARGS(kbit_int8_linear_args, KBIT_F32, .m = M, N, K, .threshold = 50,
                                   .x = x, .w = *w, .w_absmax = scales, .y = y),
                         KBIT_ARGS(kbit_exec, .workspace = on_device(device, NULL, WORKSPACE_BYTES),
                                   WORKSPACE_BYTES, 1, KBIT_EXEC_PREFER_VENDOR)));
    assert_int_equal(fake->products, 2);
    for (int row = 0; row < M; row++)
        assert_float_equal(y[row][N - 1], 101 + 2 * row, 1e-3);
}

static void print_line(void *user, check_event event, const char *line) {
    (void)user, (void)event;
    print_error("%s\n", line);
}

static void the_route_matches_the_reference(void **state) {
    (void)state;
    load_library();
    const check_options options = {
        .context = OPTIONS(.backend = "vendor", .num_threads = 1),
        .ops = "matmul,matmul4,matmul4_backward,matmul4_grouped,matmul4_grouped_backward,"
               "int8_matmul,int8_linear",
        .set = CHECK_QUICK,
        .listen = print_line};
    check_report report;
    int ops = 0;
    assert_ok(check_run(&options, &report));
    for (int i = 0; i < report.row_count; i++)
        ops += strstr(report.rows[i].kernel, "cublas") != NULL;
    const int64_t failed = report.failed;
    check_report_free(&report);
    assert_int_equal(failed, 0);
    assert_int_equal(ops, 7);
}

#define VENDOR_TEST(function) cmocka_unit_test_setup_teardown(function, setup, fixture_teardown)

int main(void) {
    const struct CMUnitTest tests[] = {
        VENDOR_TEST(without_the_library_nothing_changes), /* first, before the fake is loaded */
        VENDOR_TEST(the_library_starts_when_a_call_would_use_it),
        VENDOR_TEST(a_library_that_cannot_start_is_passed_over),
        VENDOR_TEST(each_kernel_has_its_crossover),
        VENDOR_TEST(only_few_groups_leave_the_portable_tile),
        VENDOR_TEST(a_profile_overrules_the_defaults),
        VENDOR_TEST(a_damaged_or_stale_profile_is_ignored),
        VENDOR_TEST(threads_share_one_handle),
        VENDOR_TEST(a_step_without_a_kernel_keeps_the_whole_call_fused),
        VENDOR_TEST(each_panel_of_rows_has_its_own_outliers),
        VENDOR_TEST(the_route_matches_the_reference),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
