/* Ops that a plugin lacks are composed from its others, or staged through the CPU plugin. */
#include <stdlib.h>
#include <string.h>

#include "check/check.h"
#include "tests/core/fixture.h"

#define PARTS4 (OP_BIT(DEQUANTIZE4) | OP_BIT(MATMUL))
#define PRODUCTS4 "matmul4,matmul4_backward,matmul4_grouped,matmul4_grouped_backward"
#define PRODUCT4_BITS                                                                              \
    (OP_BIT(MATMUL4) | OP_BIT(MATMUL4_BACKWARD) | OP_BIT(MATMUL4_GROUPED) |                        \
     OP_BIT(MATMUL4_GROUPED_BACKWARD))
#define PARTS8 (OP_BIT(INT8_QUANTIZE) | OP_BIT(INT8_MATMUL) | OP_BIT(INT8_RESCALE))

enum { BLOCK = 64, WORKSPACE_LIMIT = 64000000 };

static void print_line(void *user, check_event event, const char *line) {
    (void)user;
    if (event == CHECK_FAILURE)
        print_error("%s\n", line);
}

/* The harness guards every gap, and every row that must not be written. Returns the ops whose
 * kernel's name holds `kernel`. */
static uint32_t run_harness(const char *ops, const char *kernel) {
    const check_options options = {.context = OPTIONS(.backend = "fake", .log_level = KBIT_LOG_OFF),
                                   .ops = ops,
                                   .set = CHECK_QUICK,
                                   .listen = print_line};
    check_report report;
    assert_ok(check_run(&options, &report));
    uint32_t seen = 0;
    for (int i = 0; i < report.row_count; i++)
        if (report.rows[i].passed > 0 && strstr(report.rows[i].kernel, kernel))
            seen |= 1U << report.rows[i].op;
    const int64_t failed = report.failed;
    check_report_free(&report);
    assert_int_equal(failed, 0);
    return seen;
}

static void every_op_can_be_staged(void **state) {
    (void)state;
    fake_settings *fake = add_fake();
    assert_int_equal(run_harness(NULL, ""), (1U << KBIT_OP_COUNT) - 1);
    assert_int_equal(fake->runs, 0);
    assert_int_equal(fake->codebooks, 0);
}

static void composed_ops_match_the_reference(void **state) {
    (void)state;
    fake_settings *fake = add_fake();
    fake->ops = PARTS4 | PARTS8;
    assert_int_equal(run_harness(PRODUCTS4 ",int8_linear", "+"),
                     PRODUCT4_BITS | OP_BIT(INT8_LINEAR));
    assert_false(fake->saw_dirty_padding);
}

/* A dense product of 1.0 takes no offsets, so the core must read them, or else stage the call. */
static void groups_are_composed_from_an_older_plugin(void **state) {
    (void)state;
    fake_settings *fake = add_fake();
    fake->ops = PARTS4;
    fake->understood_minor = 0;
    assert_int_equal(run_harness("matmul4_grouped", "+"), 0);
    fake->host_memory = true;
    assert_int_equal(run_harness("matmul4_grouped", "+"), OP_BIT(MATMUL4_GROUPED));
}

/* y = [1, 2, 3] · [1, -1, 1] + 10 */
typedef struct {
    kbit_device *device;
    kbit_weight4 weight;
    kbit_matmul4_args args;
    kbit_exec exec;
    kbit_plan plan;
} small_product;

static void start_product(small_product *product, kbit_context_options options) {
    kbit_device *device = product->device = open_device(new_context(options), "fake");
    product->weight = *KBIT_ARGS(kbit_weight4, .type = KBIT_NF4, .block_size = BLOCK,
                                 .codes = on_device(device, "\xf0\xf7", 2),
                                 .absmax = on_device(device, &(float){1}, sizeof(float)));
    product->args =
        *KBIT_ARGS(kbit_matmul4_args, .dtype = KBIT_F32, .m = 1, .n = 1, .k = 3,
                   .x = on_device(device, (float[]){1, 2, 3}, 3 * sizeof(float)),
                   .bias = on_device(device, &(float){10}, sizeof(float)),
                   .weight = &product->weight, .y = on_device(device, NULL, sizeof(float)));
    product->exec = *KBIT_ARGS(kbit_exec, NULL);
    product->plan = *KBIT_ARGS(kbit_plan, NULL);
}

static void expect_route(small_product *product, kbit_route route) {
    kbit_device *device = product->device;
    float y = 0;
    assert_ok(kbit_upload(device, product->args.y, &y, sizeof y, NULL));
    assert_ok(kbit_matmul4_query(device, &product->args, &product->exec, &product->plan));
    assert_int_equal(product->plan.route, route);
    assert_ok(kbit_matmul4(device, &product->args, &product->exec));
    assert_ok(kbit_download(device, &y, product->args.y, sizeof y, NULL));
    assert_true(y == 12);
}

static void expect_unsupported(small_product *product, const char *text) {
    assert_status(
        kbit_matmul4_query(product->device, &product->args, &product->exec, &product->plan),
        KBIT_ERROR_UNSUPPORTED, text);
    assert_status(kbit_matmul4(product->device, &product->args, &product->exec),
                  KBIT_ERROR_UNSUPPORTED, text);
}

static void lend(kbit_device *device, kbit_exec *exec, size_t bytes) {
    exec->workspace = (char *)on_device(device, NULL, bytes + 1) + 1;
    exec->workspace_bytes = bytes;
}

static void staging_warns_once_and_can_be_forbidden(void **state) {
    (void)state;
    fake_settings *fake = add_fake();
    small_product product;
    start_product(&product, OPTIONS(.log_level = KBIT_LOG_TRACE));
    expect_route(&product, KBIT_ROUTE_STAGED);
    expect_route(&product, KBIT_ROUTE_STAGED);
    assert_int_equal(times_logged("warning: matmul4 on fake:0 is staged through the CPU"), 1);
    assert_contains(logged(), "the fake plugin lacks matmul4");
    assert_int_equal(times_logged("route=staged"), 2);

    const int copies = fake->copies;
    fake->capturing = true;
    expect_unsupported(&product, "during a graph capture");
    fake->capturing = false;
    product.exec.flags = KBIT_EXEC_NO_STAGING;
    expect_unsupported(&product, "lacks matmul4, and KBIT_EXEC_NO_STAGING forbids");
    assert_int_equal(fake->copies, copies);
}

static void an_older_plugin_never_sees_a_newer_field(void **state) {
    (void)state;
    fake_settings *fake = add_fake();
    fake->ops = PARTS4 | OP_BIT(MATMUL4);
    for (uint32_t minor = 0; minor <= 1; minor++) {
        fake->understood_minor = minor;
        small_product product;
        start_product(&product, OPTIONS());
        product.weight.absmax = NULL;
        product.weight.scale_codes = on_device(product.device, NULL, 1);
        product.weight.nested_absmax = on_device(product.device, NULL, sizeof(float));
        product.weight.nested_offsets = on_device(product.device, &(float){1}, sizeof(float));
        expect_route(&product, minor ? KBIT_ROUTE_NATIVE : KBIT_ROUTE_STAGED);
        assert_int_equal(fake->runs, minor);
        assert_int_equal(times_logged("weight.nested_offsets needs ABI 1.1, and the fake plugin"),
                         !minor);
    }
}

static void a_silent_refusal_is_not_given_an_old_reason(void **state) {
    (void)state;
    fake_settings *fake = add_fake();
    fake->ops = OP_BIT(MATMUL4);
    fake->declines_silently = true;
    small_product product;
    start_product(&product, OPTIONS());
    kbit_set_error(KBIT_ERROR_DEVICE, "an old reason");
    expect_route(&product, KBIT_ROUTE_STAGED);
    assert_contains(logged(), "the fake plugin declined the call, and gave no reason");
}

static void staging_needs_the_cpu_plugin(void **state) {
    (void)state;
    add_fake();
    small_product product;
    start_product(&product, OPTIONS(.flags = KBIT_CONTEXT_NO_INSTALLED_PLUGINS));
    expect_unsupported(&product, "there is no kbit-cpu.so");

    add_plugin("kbit-cpu.so", "discrete");
    product.device = open_device(new_context(OPTIONS()), "cpu");
    product.weight = *KBIT_ARGS(kbit_weight4, .type = KBIT_NF4, .block_size = BLOCK);
    product.args = *KBIT_ARGS(kbit_matmul4_args, .dtype = KBIT_F32, .m = 1, .n = 1,
                              .weight = &product.weight, .y = &(float){0});
    expect_unsupported(&product, "no other plugin");
}

static void host_memory_is_staged_in_place(void **state) {
    (void)state;
    add_fake()->host_memory = true;
    small_product product;
    start_product(&product, OPTIONS());
    expect_route(&product, KBIT_ROUTE_STAGED);
    assert_contains(logged(), "staged through the CPU plugin: the fake plugin lacks matmul4");
}

static void composition_needs_its_workspace(void **state) {
    (void)state;
    fake_settings *fake = add_fake();
    fake->ops = PARTS4 | OP_BIT(MATMUL4);
    small_product product;
    start_product(&product, OPTIONS(.log_level = KBIT_LOG_INFO));
    expect_route(&product, KBIT_ROUTE_NATIVE);

    fake->declines = OP_BIT(MATMUL4);
    expect_route(&product, KBIT_ROUTE_STAGED);
    assert_contains(logged(), "267 bytes of workspace would keep it on the device");
    lend(product.device, &product.exec, product.plan.workspace_bytes - 1);
    expect_route(&product, KBIT_ROUTE_STAGED);

    product.exec.flags = KBIT_EXEC_NO_STAGING | KBIT_EXEC_CONSTANT_WEIGHTS;
    product.plan.workspace_bytes = 0;
    expect_unsupported(&product, "267 bytes of workspace");
    lend(product.device, &product.exec, product.plan.workspace_bytes);
    product.exec.stream = &product;
    fake->capturing = true;
    expect_route(&product, KBIT_ROUTE_COMPOSED);
    assert_contains(logged(), "composed as dequantize4+matmul: the fake dislikes this shape");
    assert_ptr_equal(fake->last_call.stream, &product);
    assert_false(fake->last_call.flags & KBIT_EXEC_CONSTANT_WEIGHTS);

    /* When the second part would be declined, the first does not run. */
    const int runs = fake->runs;
    fake->declines |= OP_BIT(MATMUL);
    expect_unsupported(&product, "dislikes");
    assert_int_equal(fake->runs, runs);
}

/* The flag is a permission: a backend without such kernels still gives the exact product. */
static bool allows_int8(const fake_settings *fake, kbit_context_options options, uint32_t flags) {
    small_product product;
    start_product(&product, options);
    product.exec.flags = flags;
    expect_route(&product, KBIT_ROUTE_NATIVE);
    return fake->last_call.flags & KBIT_EXEC_INT8_ACTIVATIONS;
}

static void int8_activations_are_opt_in(void **state) {
    (void)state;
    fake_settings *fake = add_fake();
    fake->ops = OP_BIT(MATMUL4);
    assert_false(allows_int8(fake, OPTIONS(), 0));
    assert_true(allows_int8(fake, OPTIONS(), KBIT_EXEC_INT8_ACTIVATIONS));
    assert_true(allows_int8(fake, OPTIONS(.activations = KBIT_ACTIVATIONS_INT8), 0));
    setenv("KBIT_ACTIVATIONS", " Int8 ", 1);
    assert_true(allows_int8(fake, OPTIONS(), 0));
    assert_false(allows_int8(fake, OPTIONS(.activations = KBIT_ACTIVATIONS_FLOAT), 0));
    setenv("KBIT_ACTIVATIONS", "float", 1);
    assert_false(allows_int8(fake, OPTIONS(), 0));
    assert_true(allows_int8(fake, OPTIONS(), KBIT_EXEC_INT8_ACTIVATIONS));
}

/* Small whole numbers keep every sum exact, so each route must give the same bits. */
static void *random_numbers(kbit_device *device, int64_t count, uint64_t *seed) {
    float *values = on_device(device, NULL, (size_t)count * sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = (float)(test_random(seed) % 7) + 1;
    return values;
}

static void expect_same_in_panels(kbit_device *device, kbit_op op, const void *args, void *output,
                                  size_t bytes, const fake_settings *fake, int parts) {
    kbit_exec exec = {.struct_size = sizeof exec};
    kbit_plan plan = {.struct_size = sizeof plan};
    assert_ok(kbit_query(device, op, args, &exec, &plan));
    assert_in_range(plan.workspace_bytes, WORKSPACE_LIMIT / 2, WORKSPACE_LIMIT);
    assert_ok(kbit_run(device, op, args, &exec));
    const void *staged = on_device(device, output, bytes);
    memset(output, 0, bytes);
    lend(device, &exec, plan.workspace_bytes);
    exec.flags = KBIT_EXEC_NO_STAGING;
    const int runs = fake->runs;
    assert_ok(kbit_run(device, op, args, &exec));
    assert_true(fake->runs - runs > parts);
    assert_int_equal(memcmp(output, staged, bytes), 0);
}

static void large_weights_take_several_panels(void **state) {
    (void)state;
    const int64_t m = 2, n = 4001, k = 4003, ld = k + 5;
    fake_settings *fake = add_fake();
    fake->ops = PARTS4;
    fake->host_memory = true;
    kbit_device *device = open_device(new_context(OPTIONS()), "fake");
    uint64_t seed = 2;
    uint8_t *codes = on_device(device, NULL, (size_t)(n * k + 1) / 2);
    for (int64_t i = 0; i < (n * k + 1) / 2; i++)
        codes[i] =
            (uint8_t) "\x00\x0f\x07\xf0\xff\xf7\x70\x7f"[test_random(&seed) % 8]; /* -1, 0, 1 */
    const kbit_weight4 *weight =
        KBIT_ARGS(kbit_weight4, .type = KBIT_NF4, .block_size = BLOCK, .codes = codes,
                  .absmax = random_numbers(device, n * k / BLOCK + 1, &seed));
    const void *input = random_numbers(device, m * ld, &seed);
    const size_t bytes = (size_t)(m * ld) * sizeof(float);
    void *y = on_device(device, NULL, bytes);
    expect_same_in_panels(device, KBIT_OP_MATMUL4,
                          KBIT_ARGS(kbit_matmul4_args, .dtype = KBIT_F32, .m = m, .n = n, .k = k,
                                    .x = input, .ld_x = ld, .weight = weight,
                                    .bias = random_numbers(device, n, &seed), .y = y, .ld_y = ld),
                          y, bytes, fake, 2);
    expect_same_in_panels(device, KBIT_OP_MATMUL4_BACKWARD,
                          KBIT_ARGS(kbit_matmul4_backward_args, .dtype = KBIT_F32, .m = m, .n = n,
                                    .k = k, .dy = input, .ld_dy = ld, .weight = weight, .dx = y,
                                    .ld_dx = ld),
                          y, bytes, fake, 2);
}

static void many_rows_take_several_panels(void **state) {
    (void)state;
    const int64_t m = 4001, n = 4003, k = 3;
    fake_settings *fake = add_fake();
    fake->ops = PARTS8;
    fake->host_memory = true;
    kbit_device *device = open_device(new_context(OPTIONS()), "fake");
    uint64_t seed = 3;
    const size_t bytes = (size_t)(m * n) * sizeof(float);
    void *y = on_device(device, NULL, bytes);
    expect_same_in_panels(device, KBIT_OP_INT8_LINEAR,
                          KBIT_ARGS(kbit_int8_linear_args, .dtype = KBIT_F32, .m = m, .n = n,
                                    .k = k, .x = random_numbers(device, m * (k + 1), &seed),
                                    .ld_x = k + 1, .w = random_numbers(device, n, &seed),
                                    .w_absmax = random_numbers(device, n, &seed), .y = y),
                          y, bytes, fake, 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(every_op_can_be_staged),
        FIXTURE_TEST(composed_ops_match_the_reference),
        FIXTURE_TEST(groups_are_composed_from_an_older_plugin),
        FIXTURE_TEST(an_older_plugin_never_sees_a_newer_field),
        FIXTURE_TEST(a_silent_refusal_is_not_given_an_old_reason),
        FIXTURE_TEST(staging_warns_once_and_can_be_forbidden),
        FIXTURE_TEST(staging_needs_the_cpu_plugin),
        FIXTURE_TEST(host_memory_is_staged_in_place),
        FIXTURE_TEST(composition_needs_its_workspace),
        FIXTURE_TEST(int8_activations_are_opt_in),
        FIXTURE_TEST(large_weights_take_several_panels),
        FIXTURE_TEST(many_rows_take_several_panels),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
