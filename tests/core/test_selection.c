/* KBIT_BACKEND and the other variables. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/core/fixture.h"

static void add_backends(void) {
    add_plugin("kbit-apu.so", "integrated");
    add_plugin("kbit-bad.so", "undefined-data");
    add_plugin("kbit-hip.so", "two-gpus");
    add_plugin("kbit-none.so", "no-device");
    add_plugin("kbit-zed.so", "discrete");
}

/* Without the installed plugins, so that a real GPU changes nothing. */
static kbit_context *own_context(void) {
    return new_context(OPTIONS(.flags = KBIT_CONTEXT_NO_INSTALLED_PLUGINS));
}

static const char *default_id(kbit_context *context) {
    return kbit_device_id(open_device(context, NULL));
}

static void forms_that_select(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"auto", "hip:1"},      {"", "hip:1"},        {" , ", "hip:1"},
        {" AUTO\r\n", "hip:1"}, {"apu", "apu:0"},     {"hip", "hip:1"},
        {"hip:0", "hip:0"},     {"HIP : 0", "hip:0"}, {"rocm", "hip:1"},
        {"ROCm:0", "hip:0"},    {"zed,hip", "zed:0"}, {"bad, none, absent, apu", "apu:0"},
        {"hip:2,zed", "zed:0"}, {",,zed,", "zed:0"},  {"\"zed\"", "zed:0"},
        {"none,auto", "hip:1"},
    };
    add_backends();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        setenv("KBIT_BACKEND", cases[i][0], 1);
        kbit_context *context = own_context();
        assert_string_equal(default_id(context), cases[i][1]);
        assert_ptr_equal(open_device(context, cases[i][0]), open_device(context, NULL));
        assert_string_equal(kbit_device_id(open_device(context, "apu")), "apu:0");
    }
}

static void any_gpu_comes_before_the_cpu(void **state) {
    (void)state;
    add_plugin("kbit-zed.so", "integrated");
    assert_string_not_equal(default_id(new_context(OPTIONS())), "cpu:0");
}

static void priority_comes_before_the_name(void **state) {
    (void)state;
    fake_settings *fake = add_fake();
    add_plugin("kbit-acme.so", "discrete");
    add_plugin("kbit-zed.so", "discrete");
    assert_string_equal(default_id(own_context()), "acme:0");
    fake->priority = 1;
    assert_string_equal(default_id(own_context()), "fake:0");
    fake->priority = -1;
    assert_string_equal(kbit_device_id(open_device(own_context(), "auto,fake")), "acme:0");
}

static void only_its_index_selects_an_unsupported_device(void **state) {
    (void)state;
    add_plugin("kbit-mixed.so", "one-unsupported");
    add_plugin("kbit-old.so", "unsupported");
    kbit_context *context = own_context();
    assert_string_equal(default_id(context), "mixed:1");
    assert_string_equal(kbit_device_id(open_device(context, "old,mixed")), "mixed:1");
    assert_string_equal(kbit_device_id(open_device(context, "mixed:0")), "mixed:0");
    kbit_device *device;
    assert_status(kbit_device_open(context, "old", &device), KBIT_ERROR_NO_DEVICE,
                  "[old:0: its plugin does not support chip0]");
}

static void plugin_paths_as_they_are_typed(void **state) {
    (void)state;
    static const char *const around[][2] = {
        {"", "/"}, {"", "\r"}, {"\"", "\"\r\n"}, {" '", "/' "}, {" : ", " : "},
    };
    add_plugin("kbit-zed.so", "discrete");
    for (size_t i = 0; i < COUNT_OF(around); i++) {
        char path[FILENAME_MAX];
        snprintf(path, sizeof path, "%s%s%s", around[i][0], folder(), around[i][1]);
        setenv("KBIT_PLUGIN_PATH", path, 1);
        assert_string_equal(default_id(own_context()), "zed:0");
        assert_string_equal(logged(), "");
    }
}

static void failure_gives_each_reason(void **state) {
    (void)state;
    add_backends();
    setenv("KBIT_BACKEND", "bad,none,hip:2,cdua", 1);
    kbit_device *device;
    assert_status(kbit_device_open(own_context(), NULL, &device), KBIT_ERROR_NO_DEVICE,
                  "KBIT_BACKEND='bad,none,hip:2,cdua'");
    assert_contains(kbit_last_error(), "undefined symbol: absent_table");
    assert_contains(kbit_last_error(), "[none: the bus is empty; plug one in]");
    assert_contains(kbit_last_error(), "[hip:2: there is no such device; the last is hip:1]");
    assert_contains(kbit_last_error(), "there is no kbit-cdua.so");
    assert_contains(kbit_last_error(), "apu, bad, hip, none, zed");
}

static void malformed_lists_are_refused(void **state) {
    (void)state;
    static char long_value[5001];
    memset(long_value, 'x', sizeof long_value - 1);
    const char *const cases[] = {"hip:",        "hip:x",           "hip:-1", "hip:1:2",
                                 ":0",          "hip:99999999999", "auto:0", "../hip",
                                 "zed,hip;cpu", long_value};
    add_backends();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        setenv("BNB_BACKEND", cases[i], 1);
        kbit_device *device;
        assert_refused(kbit_device_open(own_context(), NULL, &device), "BNB_BACKEND holds '");
    }
}

static void option_then_kbit_then_bnb(void **state) {
    (void)state;
    add_backends();
    setenv("BNB_BACKEND", "apu", 1);
    assert_string_equal(default_id(own_context()), "apu:0");
    setenv("KBIT_BACKEND", "", 1);
    assert_string_equal(default_id(own_context()), "apu:0");
    setenv("KBIT_BACKEND", "zed", 1);
    assert_string_equal(default_id(own_context()), "zed:0");
    assert_string_equal(default_id(new_context(OPTIONS(.backend = "cpu"))), "cpu:0");
}

static void expect_options(kbit_context_options given, kbit_context_options wanted) {
    kbit_context_options options = OPTIONS();
    assert_ok(kbit_context_get_options(new_context(given), &options));
    assert_string_equal(options.backend, wanted.backend);
    assert_string_equal(options.kernels, wanted.kernels);
    assert_string_equal(options.sysroot, wanted.sysroot);
    assert_string_equal(options.plugin_path, wanted.plugin_path);
    assert_int_equal(options.num_threads, wanted.num_threads);
    assert_int_equal(options.log_level, wanted.log_level);
}

static void options_win_over_variables(void **state) {
    (void)state;
    setenv("KBIT_BACKEND", "a", 1);
    setenv("KBIT_KERNELS", "b", 1);
    setenv("KBIT_SYSROOT", "/c", 1);
    setenv("KBIT_NUM_THREADS", " 3 ", 1);
    setenv("KBIT_LOG", "Debug", 1);
    expect_options(OPTIONS(), OPTIONS("a", folder(), "b", "/c", 3, KBIT_LOG_DEBUG));
    const kbit_context_options given = OPTIONS("d", "", "e", "/f", 5, KBIT_LOG_OFF);
    expect_options(given, given);
    expect_options(OPTIONS(.flags = KBIT_CONTEXT_IGNORE_ENVIRONMENT),
                   OPTIONS("auto", "", "", "", 0, KBIT_LOG_WARN));
}

static void bad_settings_are_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"KBIT_LOG", "loud"},         {"KBIT_LOG", "info,debug"},
        {"KBIT_NUM_THREADS", "-1"},   {"KBIT_NUM_THREADS", "2.5"},
        {"KBIT_NUM_THREADS", "4,2"},  {"KBIT_NUM_THREADS", "4294967297"},
        {"KBIT_ACTIVATIONS", "int4"}, {"KBIT_ACTIVATIONS", "int8,float"},
    };
    kbit_context *context;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        setenv(cases[i][0], cases[i][1], 1);
        assert_refused(kbit_context_create(NULL, &context), cases[i][0]);
        assert_contains(kbit_last_error(), cases[i][1]);
        assert_null(context);
        unsetenv(cases[i][0]);
    }
    assert_refused(kbit_context_create(&OPTIONS(.flags = 64), &context), "options.flags is 0x40");
    assert_refused(kbit_context_create(&OPTIONS(.num_threads = -2), &context), "num_threads is -2");
    assert_refused(kbit_context_create(&OPTIONS(.log_level = 9), &context), "log_level is 9");
    assert_refused(kbit_context_create(&OPTIONS(.activations = 3), &context), "activations is 3");
    assert_refused(kbit_context_create(&OPTIONS(.reserved = 1), &context), "options.reserved");
}

static void kernels_cap_the_tier(void **state) {
    (void)state;
    static const struct {
        const char *kernels;
        int tiers, warnings;
    } cases[] = {
        {"", 3, 0},
        {"auto", 3, 0},
        {"portable", 1, 0},
        {" WIDE ", 2, 0},
        {"widest", 3, 0},
        {"avx2,wide,portable", 2, 0},
        {"cpu:portable", 3, 0},
        {"cpu:portable,zed:wide", 2, 0},
        {"avx2", 3, 1},
        {"zed:narrow", 3, 1},
    };
    add_backends();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        setenv("KBIT_KERNELS", cases[i].kernels, 1);
        kbit_device_info info = {.struct_size = sizeof info};
        assert_ok(kbit_device_get_info(open_device(own_context(), "zed"), &info));
        assert_int_equal(info.tier_count, cases[i].tiers);
        assert_int_equal(times_logged("does not cap zed, whose tiers are portable, wide"),
                         cases[i].warnings);
    }
}

static void trace_has_a_line_per_op(void **state) {
    (void)state;
    add_fake()->ops = OP_BIT(INT8_MATMUL);
    for (kbit_log_level level = KBIT_LOG_DEBUG; level <= KBIT_LOG_TRACE; level++) {
        kbit_device *device = open_device(new_context(OPTIONS(.log_level = level)), "fake");
        const kbit_int8_matmul_args *args =
            KBIT_ARGS(kbit_int8_matmul_args, .m = 1, .n = 1, .product = on_device(device, NULL, 4));
        assert_ok(kbit_int8_matmul(device, args, NULL));
        assert_ok(kbit_int8_matmul_query(device, args, NULL, KBIT_ARGS(kbit_plan, NULL)));
        assert_int_equal(times_logged("\nop=int8_matmul device=fake:0 kernel=fake\n"),
                         level == KBIT_LOG_TRACE);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(forms_that_select),
        FIXTURE_TEST(any_gpu_comes_before_the_cpu),
        FIXTURE_TEST(priority_comes_before_the_name),
        FIXTURE_TEST(failure_gives_each_reason),
        FIXTURE_TEST(malformed_lists_are_refused),
        FIXTURE_TEST(option_then_kbit_then_bnb),
        FIXTURE_TEST(options_win_over_variables),
        FIXTURE_TEST(bad_settings_are_named),
        FIXTURE_TEST(kernels_cap_the_tier),
        FIXTURE_TEST(trace_has_a_line_per_op),
        FIXTURE_TEST(only_its_index_selects_an_unsupported_device),
        FIXTURE_TEST(plugin_paths_as_they_are_typed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
