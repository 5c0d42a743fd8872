/* What ABI 1.2 added never reaches an older plugin, and the core runs a low-rank term or several
 * products in steps for a plugin that does not fuse them. */
#include <string.h>

#include "check/check.h"
#include "tests/core/fixture.h"

#define EVERY_OP ((1U << KBIT_OP_COUNT) - 1)

enum { WANTED = 1000, SLACK = KBIT_WORKSPACE_ALIGNMENT - 1 };

static kbit_device *device;
static fake_settings *fake;

/* x = [1, 2], and the rows of the weight are [1, -1] and [1, 1]. */
static const float x[] = {1, 2}, one = 1, low[] = {10}, factor[] = {1, 2};
static const kbit_weight4 nf4 = {sizeof nf4, KBIT_NF4, .block_size = 64,
                                 .codes = (const uint8_t *)"\xf0\xff", .absmax = &one};
static float y[4];

static void start(uint32_t ops, uint32_t understood_minor) {
    fake->ops = ops;
    fake->understood_minor = understood_minor;
    fake->host_memory = true;
    fake->runs = 0;
    device = open_device(new_context(OPTIONS()), "fake");
    memset(y, 0, sizeof y);
}

static int setup(void **state) {
    const int status = fixture_setup(state);
    fake = add_fake();
    return status;
}

static kbit_matmul4_args product(const kbit_weight4 *weight, float *output) {
    return (kbit_matmul4_args){
        sizeof(kbit_matmul4_args), KBIT_F32,   .m = 1, .n = 2, .k = 2, .x = x,
        .weight = weight,          .y = output};
}

static kbit_matmul4_args with_term(kbit_matmul4_args args) {
    args.rank = 1;
    args.low = low;
    args.up = factor;
    return args;
}

static kbit_plan run(kbit_op op, const void *args, uint32_t flags) {
    const kbit_exec *exec = KBIT_ARGS(kbit_exec, .flags = flags);
    kbit_plan plan = {.struct_size = sizeof plan};
    const int runs = fake->runs;
    assert_ok(kbit_query(device, op, args, exec, &plan));
    assert_int_equal(fake->runs, runs);
    assert_ok(kbit_run(device, op, args, exec));
    return plan;
}

#define MULTI(...) KBIT_ARGS(kbit_matmul4_multi_args, 2, (const kbit_matmul4_args *[]){__VA_ARGS__})

static void expect_y(float first, float second) {
    assert_true(y[0] == first && y[1] == second);
}

static void row_formats_pass_over_older_plugins(void **state) {
    (void)state;
    static const float scales[] = {1, 1};
    const kbit_weight4 weights[] = {
        {sizeof nf4, KBIT_INT4, .block_size = 2, (const uint8_t *)"\x79\x99", .row_length = 2,
         scales, KBIT_F32},
        {sizeof nf4, KBIT_NVFP4, .block_size = 16, (const uint8_t *)"\xa2\x22",
         .scale_codes = (const uint8_t *)"\x38\x38", .row_length = 2},
        {sizeof nf4, KBIT_FP8, .block_size = 128, (const uint8_t *)"\x38\xb8\x38\x38",
         .row_length = 2, scales, KBIT_F32},
        {sizeof nf4, KBIT_INT8, .block_size = INT64_MAX, (const uint8_t *)"\x81\x7f\x81\x81",
         .row_length = 2, scales, KBIT_F32}};
    for (uint32_t minor = 0; minor <= 2; minor++) {
        for (size_t i = 0; i < COUNT_OF(weights); i++) {
            start(EVERY_OP, minor);
            const kbit_matmul4_args args = product(&weights[i], y);
            assert_int_equal(run(KBIT_OP_MATMUL4, &args, 0).route,
                             minor == 2 ? KBIT_ROUTE_NATIVE : KBIT_ROUTE_STAGED);
            expect_y(-1, 3);
            assert_int_equal(fake->runs, minor == 2);
            assert_int_equal(times_logged("needs ABI 1.2, and the fake plugin"), minor < 2);
        }
    }
}

static void new_ops_and_flags_pass_over_older_plugins(void **state) {
    (void)state;
    for (uint32_t minor = 0; minor <= 2; minor++) {
        start(EVERY_OP, minor);
        run(KBIT_OP_GATHER_COLUMNS,
            KBIT_ARGS(kbit_gather_columns_args, KBIT_F32, .m = 1, 2, x, .order = (int32_t[]){1, 0},
                      y),
            0);
        expect_y(2, 1);
        run(KBIT_OP_MATMUL,
            KBIT_ARGS(kbit_matmul_args, KBIT_F32, .m = 1, 2, 1, low, .w = factor, .y = y,
                      .flags = KBIT_MATMUL_ACCUMULATE),
            0);
        expect_y(12, 21);
        assert_int_equal(fake->runs, minor == 2 ? 2 : 0);
    }
}

/* The plugin still gets the plain products, which it understands. */
static void an_older_plugin_gets_only_the_plain_steps(void **state) {
    (void)state;
    const kbit_matmul4_args adapted = with_term(product(&nf4, y));
    const kbit_matmul4_args plain = product(&nf4, y + 2);
    for (uint32_t minor = 0; minor <= 1; minor++) {
        start(EVERY_OP, minor);
        assert_int_equal(run(KBIT_OP_MATMUL4, &adapted, 0).route, KBIT_ROUTE_STAGED);
        expect_y(9, 23);
        assert_int_equal(fake->runs, 1);

        start(EVERY_OP, minor);
        run(KBIT_OP_MATMUL4_BACKWARD,
            KBIT_ARGS(kbit_matmul4_backward_args, KBIT_F32, .m = 1, 2, 2, x, .weight = &nf4, y,
                      .rank = 1, low, .down = factor),
            0);
        expect_y(13, 21);
        assert_int_equal(fake->runs, 1);

        start(EVERY_OP, minor);
        const kbit_matmul4_args first = product(&nf4, y);
        assert_string_equal(run(KBIT_OP_MATMUL4_MULTI, MULTI(&first, &plain), 0).kernel,
                            "matmul4+matmul4");
        assert_memory_equal(y, ((float[]){-1, 3, -1, 3}), sizeof y);
        assert_int_equal(fake->runs, 2);
    }
}

static void a_term_is_added_by_the_dense_product(void **state) {
    (void)state;
    const kbit_matmul4_args args = with_term(product(&nf4, y));
    fake->declines_terms = true;
    start(OP_BIT(MATMUL4) | OP_BIT(MATMUL), 2);
    const kbit_plan plan = run(KBIT_OP_MATMUL4, &args, KBIT_EXEC_CONSTANT_WEIGHTS);
    assert_int_equal(plan.route, KBIT_ROUTE_COMPOSED);
    assert_string_equal(plan.kernel, "matmul4+matmul");
    expect_y(9, 23);
    assert_int_equal(fake->runs, 2);
    /* The promise covers the packed weight, and an adapter is trained. */
    assert_false(fake->last_call.flags & KBIT_EXEC_CONSTANT_WEIGHTS);
}

static void a_refused_step_leaves_every_output_alone(void **state) {
    (void)state;
    const kbit_exec *exec = KBIT_ARGS(kbit_exec, .flags = KBIT_EXEC_NO_STAGING);
    const kbit_matmul4_args plain = product(&nf4, y);
    const kbit_matmul4_args adapted = with_term(product(&nf4, y + 2));
    fake->declines_terms = true;
    start(OP_BIT(MATMUL4), 2);
    assert_status(kbit_matmul4(device, &adapted, exec), KBIT_ERROR_UNSUPPORTED, "NO_STAGING");
    assert_status(kbit_matmul4_multi(device, MULTI(&plain, &adapted), exec), KBIT_ERROR_UNSUPPORTED,
                  "NO_STAGING");
    assert_int_equal(fake->runs, 0);
    assert_memory_equal(y, (float[4]){0}, sizeof y);
}

static void the_plan_asks_for_the_largest_workspace_of_any_step(void **state) {
    (void)state;
    kbit_matmul4_args narrow = product(&nf4, y);
    const kbit_matmul4_args wide = product(&nf4, y + 2);
    kbit_exec exec = {sizeof exec, .flags = KBIT_EXEC_NO_STAGING};
    kbit_plan plan = {.struct_size = sizeof plan};
    char workspace[WANTED];
    narrow.n = 1;
    start(OP_BIT(DEQUANTIZE4) | OP_BIT(MATMUL), 2);
    assert_status(kbit_matmul4_multi_query(device, MULTI(&narrow, &wide), &exec, &plan),
                  KBIT_ERROR_UNSUPPORTED, "workspace");
    assert_int_equal(plan.workspace_bytes, 4 * sizeof(float) + SLACK);
    exec.workspace = workspace;
    exec.workspace_bytes = plan.workspace_bytes;
    assert_ok(kbit_matmul4_multi(device, MULTI(&narrow, &wide), &exec));
    assert_memory_equal(y, ((float[]){-1, 0, -1, 3}), sizeof y);
}

static void empty_products_do_not_reach_the_plugin(void **state) {
    (void)state;
    kbit_matmul4_args empty = product(&nf4, NULL);
    empty.n = 0;
    start(EVERY_OP, 2);
    assert_string_equal(run(KBIT_OP_MATMUL4_MULTI, MULTI(&empty, &empty), 0).kernel, "none");
    assert_string_equal(run(KBIT_OP_MATMUL4_MULTI, KBIT_ARGS(kbit_matmul4_multi_args, 0), 0).kernel,
                        "none");
    assert_int_equal(fake->runs, 0);
}

static void steps_match_the_reference(void **state) {
    (void)state;
    fake->ops = OP_BIT(MATMUL4) | OP_BIT(MATMUL4_BACKWARD) | OP_BIT(MATMUL);
    fake->host_memory = fake->declines_terms = true;
    const check_options options = {.context = OPTIONS(.backend = "fake", .log_level = KBIT_LOG_OFF),
                                   .ops = "matmul4,matmul4_backward,matmul4_multi",
                                   .set = CHECK_SPARSE,
                                   .formats = "nf4,int4"};
    check_report report;
    uint32_t composed = 0;
    assert_ok(check_run(&options, &report));
    for (int i = 0; i < report.row_count; i++)
        if (strstr(report.rows[i].kernel, "+matmul"))
            composed |= 1U << report.rows[i].op;
    const int64_t failed = report.failed;
    check_report_free(&report);
    assert_int_equal(failed, 0);
    assert_int_equal(composed, OP_BIT(MATMUL4) | OP_BIT(MATMUL4_BACKWARD) | OP_BIT(MATMUL4_MULTI));
}

#define STEP_TEST(function) cmocka_unit_test_setup_teardown(function, setup, fixture_teardown)

int main(void) {
    const struct CMUnitTest tests[] = {
        STEP_TEST(row_formats_pass_over_older_plugins),
        STEP_TEST(new_ops_and_flags_pass_over_older_plugins),
        STEP_TEST(an_older_plugin_gets_only_the_plain_steps),
        STEP_TEST(a_term_is_added_by_the_dense_product),
        STEP_TEST(a_refused_step_leaves_every_output_alone),
        STEP_TEST(the_plan_asks_for_the_largest_workspace_of_any_step),
        STEP_TEST(empty_products_do_not_reach_the_plugin),
        STEP_TEST(steps_match_the_reference),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
