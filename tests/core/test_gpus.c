/* kbit_list_gpus, and the advised budget. tests/cli has whole machines. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "tests/core/fixture.h"

enum { LINE_CAPACITY = 1024 };

static void write_fact(const char *address, const char *name, const char *text) {
    char path[LINE_CAPACITY];
    snprintf(path, sizeof path, "%s/sys/bus/pci/devices/%s/%s", folder(), address, name);
    for (char *slash = path + strlen(folder()); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, S_IRWXU);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
}

static void add_card(const char *address, const char *vendor) {
    write_fact(address, "vendor", vendor);
    write_fact(address, "class", "0x030000");
    write_fact(address, "device", "0x1234");
}

static void describe(void *lines, const kbit_gpu_info *gpu) {
    const size_t used = strlen(lines);
    snprintf((char *)lines + used, LINE_CAPACITY - used, "%s %s %s %d %lld %lld %lld\n",
             gpu->bus_id, gpu->backend, gpu->pci_id, (int)gpu->kind, (long long)gpu->memory_total,
             (long long)gpu->advised_budget, (long long)gpu->usage->memory_free);
    const char *newer_field = (const char *)(gpu + 1);
    assert_int_equal(*newer_field, 0);
}

static void gpus_are_listed_by_address_without_a_plugin(void **state) {
    (void)state;
    add_plugin("kbit-hip.so", "two-gpus");
    kbit_context *context = new_context(OPTIONS(.sysroot = folder()));
    char lines[LINE_CAPACITY] = "";
    assert_ok(kbit_list_gpus(context, describe, lines));
    assert_string_equal(lines, "");

    add_card("0000:c5:00.0", "0x10de");
    add_card("0000:00:02.0", "0x8086");
    add_card("0000:01:00.0", "0x1a03");
    add_card("0000:03:00.0", "0x1002");
    write_fact("0000:03:00.0", "mem_info_vram_total", "1000");
    write_fact("0000:03:00.0", "mem_info_vram_used", "300");
    assert_ok(kbit_list_gpus(context, describe, lines));
    assert_string_equal(lines, "0000:00:02.0 xpu 8086:1234 2 -1 -1 -1\n"
                               "0000:03:00.0 hip 1002:1234 0 1000 900 700\n"
                               "0000:c5:00.0 cuda 10de:1234 0 -1 -1 -1\n");
    assert_int_equal(plugin_named(context, "kbit-hip.so").state, KBIT_PLUGIN_NOT_SELECTED);
    assert_refused(kbit_list_gpus(context, NULL, NULL), "visit");
    assert_refused(kbit_list_gpus(NULL, describe, lines), "context");
}

static void a_cpu_has_no_advised_budget(void **state) {
    (void)state;
    kbit_device_info info = {.struct_size = sizeof info};
    assert_ok(kbit_device_get_info(open_device(new_context(OPTIONS()), "cpu"), &info));
    assert_true(info.memory_total > 0 && info.advised_budget == -1);
}

static void the_preference_list_can_be_asked(void **state) {
    (void)state;
    kbit_context *context = new_context(OPTIONS(.backend = " ROCm : 1,'cpu'"));
    assert_true(kbit_context_lists(context, "hip", 1) && kbit_context_lists(context, "hip", -1));
    assert_true(kbit_context_lists(context, "cpu", 0));
    assert_false(kbit_context_lists(context, "hip", 0) || kbit_context_lists(context, "cuda", -1));
    assert_false(kbit_context_lists(context, NULL, 0) || kbit_context_lists(NULL, "cpu", 0));
    assert_true(kbit_context_lists(new_context(OPTIONS(.backend = "cpu,auto")), "cuda", 3));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(gpus_are_listed_by_address_without_a_plugin),
        FIXTURE_TEST(a_cpu_has_no_advised_budget),
        FIXTURE_TEST(the_preference_list_can_be_asked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
