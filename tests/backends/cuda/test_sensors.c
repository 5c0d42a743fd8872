#include <stdio.h>

#include "backends/cuda/device.h"
#include "tests/backends/cuda/fake_nvml.h"
#include "tests/unit.h"

/* `missing` is the figures that must stay unknown. */
static void expect_figures(const char *bus_id, unsigned missing) {
    static cuda_device device;
    snprintf(device.bus_id, sizeof device.bus_id, "%s", bus_id);
    kbit_device_usage usage = {sizeof usage, -1, -1, -1, -1, -1};
    cuda_read_sensors(&device, &usage);
    assert_int_equal(usage.memory_free, missing & FAIL_MEMORY ? -1 : 70000000000);
    assert_int_equal(usage.load_percent, missing & FAIL_LOAD ? -1 : 37);
    assert_int_equal(usage.temperature_millicelsius, missing & FAIL_TEMPERATURE ? -1 : 54000);
    assert_int_equal(usage.power_milliwatts, missing & FAIL_POWER ? -1 : 85000);
    assert_int_equal(fake_nvml_sessions, 0);
}

static void each_figure_fails_alone(void **state) {
    (void)state;
    for (fake_nvml_failures = 0; fake_nvml_failures < FAIL_INIT; fake_nvml_failures++)
        expect_figures(FAKE_NVML_BUS_ID, fake_nvml_failures);
}

static void no_session_or_no_such_gpu_gives_nothing(void **state) {
    (void)state;
    fake_nvml_failures = FAIL_INIT;
    expect_figures(FAKE_NVML_BUS_ID, ~0U);
    fake_nvml_failures = 0;
    expect_figures("0000:05:00.0", ~0U);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_figure_fails_alone),
        cmocka_unit_test(no_session_or_no_such_gpu_gives_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
