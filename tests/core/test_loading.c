/* Broken plugins are skipped, each with its true reason. */
#include <elf.h>
#include <ltdl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/core/fixture.h"

#define BROKEN "kbit-gpu.so"

static unsigned char image[1 << 20];

static size_t read_image(void) {
    FILE *file = fopen(built_plugin("discrete"), "rb");
    assert_non_null(file);
    const size_t size = fread(image, 1, sizeof image, file);
    fclose(file);
    assert_in_range(size, sizeof(Elf64_Ehdr), sizeof image - 1);
    return size;
}

static void write_plugin(const void *bytes, size_t size) {
    FILE *file = fopen(in_folder(BROKEN), "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(bytes, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
}

/* Checks the plugin in the folder, then removes it. */
static void expect_skipped(const char *reason, const char *remedy) {
    kbit_context *context = new_context(OPTIONS(.backend = "gpu,cpu"));
    assert_string_equal(kbit_device_id(open_device(context, NULL)), "cpu:0");
    kbit_device *device;
    assert_status(kbit_device_open(context, "gpu,absent", &device), KBIT_ERROR_NO_DEVICE, reason);
    assert_null(device);
    assert_status(kbit_plugin_load(context, 0), KBIT_ERROR_PLUGIN, reason);

    const kbit_plugin_info info = plugin_named(context, BROKEN);
    assert_int_equal(info.state, KBIT_PLUGIN_FAILED);
    assert_contains(info.reason, reason);
    assert_contains(info.reason, in_folder(BROKEN));
    assert_contains(info.remedy, remedy);
    assert_int_equal(times_logged("warning: skipping a gpu plugin"), 1);
    assert_contains(logged(), reason);
    assert_null(strchr(logged(), '\033'));
    assert_int_equal(remove(in_folder(BROKEN)), 0);
}

static void faults_in_code(void **state) {
    static const char *const cases[][3] = {
        {"undefined-function", "undefined symbol: _Z36__device_stub__kOptimizer32bit1State",
         "rebuild"},
        {"undefined-data", "undefined symbol: absent_table", "rebuild"},
        {"hole-in-dependency", "dependency.so: undefined symbol: function_that_nothing_defines",
         "libof-hole-in-dependency.so, which the plugin needs"},
        {"missing-library", "libkbit-absent.so.1: cannot open shared object file",
         "install the package that provides libkbit-absent.so.1"},
        {"newer-glibc", "version `GLIBC_99.0' not found", "built for a newer system"},
        {"other-abi", "was built for ABI 2.0, and this libkbit has ABI 1.",
         "for kbit " KBIT_VERSION},
        {"no-entry", "does not export kbit_plugin_entry", "remove"},
        {"short-table", "lacks create or get_device", "remove"},
        {"failing-init", "did not start: the driver said 999", "reload the driver"},
        {"silent-init", "did not start: it gave no reason", "update the plugin"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        /* A path that has once loaded stays loaded, so each case has a folder of its own. */
        assert_int_equal(fixture_teardown(state) | fixture_setup(state), 0);
        add_plugin(BROKEN, cases[i][0]);
        expect_skipped(cases[i][1], cases[i][2]);
    }
}

static void files_that_are_no_shared_objects(void **state) {
    (void)state;
    static const char text[] = "version https://git-lfs.github.com/spec/v1\n";
    write_plugin(text, 0);
    expect_skipped("is empty", "remove");
    write_plugin(text, strlen(text));
    expect_skipped("is a text file", "remove");
    write_plugin("MZ\x90\0", 4);
    expect_skipped("is a Windows file", "remove");
    write_plugin("\1\2\3\4", 4);
    expect_skipped("is not an ELF shared object", "remove");
    assert_int_equal(mkfifo(in_folder(BROKEN), S_IRWXU), 0);
    expect_skipped("is not a regular file", "remove");
    assert_int_equal(mkdir(in_folder(BROKEN), S_IRWXU), 0);
    expect_skipped("is not a regular file", "remove");
    add_plugin(BROKEN, "never-built");
    expect_skipped("is a link to a file that does not exist", "remove");
}

static void cut_short_anywhere(void **state) {
    (void)state;
    const size_t size = read_image();
    uint64_t seed = 1;
    const size_t edges[] = {1, SELFMAG, sizeof(Elf64_Ehdr) - 1, sizeof(Elf64_Ehdr), size - 1};
    for (size_t i = 0; i < 50; i++) {
        write_plugin(image, i < COUNT_OF(edges) ? edges[i] : 1 + test_random(&seed) % (size - 1));
        expect_skipped("is cut short", "remove");
    }
    /* Without section headers, only the segments show it. */
    memset(image + offsetof(Elf64_Ehdr, e_shnum), 0, sizeof(Elf64_Half));
    write_plugin(image, 5000);
    expect_skipped("is cut short", "remove");
}

static void other_architectures(void **state) {
    (void)state;
    size_t size = read_image();
    memcpy(image + offsetof(Elf64_Ehdr, e_machine), &(Elf64_Half){EM_RISCV}, sizeof(Elf64_Half));
    write_plugin(image, size);
    expect_skipped("is for another architecture: riscv", "for this machine");
    size = read_image();
    image[EI_CLASS] = ELFCLASS32;
    write_plugin(image, size);
    expect_skipped("is for another architecture: it is not 64-bit", "for this machine");
}

static void no_device_is_no_warning(void **state) {
    (void)state;
    add_plugin(BROKEN, "no-device");
    kbit_context *context = new_context(OPTIONS(.log_level = KBIT_LOG_INFO));
    assert_string_equal(kbit_device_id(open_device(context, "gpu,cpu")), "cpu:0");
    const kbit_plugin_info info = plugin_named(context, BROKEN);
    assert_int_equal(info.state, KBIT_PLUGIN_NO_DEVICE);
    assert_string_equal(info.reason, "the bus is empty");
    assert_string_equal(info.remedy, "plug one in");
    assert_string_equal(info.targets[1], "chip2");
    assert_contains(logged(), "the bus is empty");
    assert_int_equal(times_logged("warning"), 0);
    assert_status(kbit_plugin_load(context, 0), KBIT_ERROR_NO_DEVICE, "the bus is empty");
}

static void first_variant_with_a_device_serves(void **state) {
    (void)state;
    add_plugin("kbit-gpu-c.so", "crash");
    add_plugin("kbit-gpu-b.so", "discrete");
    add_plugin("kbit-gpu-a.so", "no-device");
    add_plugin("kbit-gpu.so", "undefined-data");
    kbit_context *context = new_context(OPTIONS(.flags = KBIT_CONTEXT_NO_INSTALLED_PLUGINS));
    kbit_device *device;
    assert_ok(kbit_plugin_device(context, 2, 0, &device));
    assert_ptr_equal(open_device(context, NULL), device);
    assert_int_equal(plugin_named(context, "kbit-gpu.so").state, KBIT_PLUGIN_FAILED);
    assert_int_equal(plugin_named(context, "kbit-gpu-a.so").state, KBIT_PLUGIN_NO_DEVICE);
    assert_int_equal(plugin_named(context, "kbit-gpu-b.so").state, KBIT_PLUGIN_READY);
    assert_int_equal(plugin_named(context, "kbit-gpu-c.so").state, KBIT_PLUGIN_SHADOWED);
    assert_contains(plugin_named(context, "kbit-gpu-c.so").reason, "kbit-gpu-b.so comes first");
    assert_refused(kbit_plugin_device(context, 2, 1, &device), "index is 1");
    assert_refused(kbit_plugin_load(context, 4), "plugin is 4");
}

static void only_wanted_plugins_are_opened(void **state) {
    (void)state;
    add_plugin(BROKEN, "crash");
    add_plugin("kbit-other.so", "discrete");
    kbit_context *context = new_context(OPTIONS(.flags = KBIT_CONTEXT_NO_INSTALLED_PLUGINS));
    open_device(context, "other,gpu");
    assert_int_equal(plugin_named(context, BROKEN).state, KBIT_PLUGIN_NOT_SELECTED);
    assert_ok(kbit_plugin_disable(context, 0, "it crashed before"));
    assert_string_equal(kbit_device_id(open_device(context, "auto")), "other:0");
    assert_string_equal(plugin_named(context, BROKEN).reason, "it crashed before");
    assert_refused(kbit_plugin_disable(context, 1, "too late"), "already loaded");
}

static void search_path(void **state) {
    (void)state;
    assert_int_equal(mkdir(in_folder("first"), S_IRWXU), 0);
    add_plugin("first/kbit-gpu-z.so", "two-gpus");
    add_plugin("kbit-gpu.so", "crash");
    static const char *const strangers[] = {"kbit-.so", "kbit-gpu.so.bak", "kbit-a.b.so", "gpu.so"};
    for (size_t i = 0; i < COUNT_OF(strangers); i++)
        add_plugin(strangers[i], "crash");
    char path[1024];
    snprintf(path, sizeof path, ":%s/first/::%s/absent:%s:%s/.", folder(), folder(), folder(),
             folder());
    kbit_context *context =
        new_context(OPTIONS(.plugin_path = path, .flags = KBIT_CONTEXT_NO_INSTALLED_PLUGINS));
    assert_int_equal(kbit_plugin_count(context), 2);
    assert_string_equal(kbit_device_id(open_device(context, NULL)), "gpu:1");
    assert_contains(logged(), "/absent' for plugins: No such file");

    assert_int_equal(chdir(folder()), 0);
    context = new_context(OPTIONS(.plugin_path = "::", .flags = KBIT_CONTEXT_NO_INSTALLED_PLUGINS));
    assert_int_equal(chdir("/"), 0);
    assert_int_equal(kbit_plugin_count(context), 0);
    kbit_device *device;
    assert_status(kbit_device_open(context, NULL, &device), KBIT_ERROR_NO_DEVICE, "no kbit-cpu.so");
}

static void a_host_that_uses_libltdl_is_unaffected(void **state) {
    (void)state;
    assert_int_equal(lt_dlinit(), 0);
    open_device(new_context(OPTIONS()), "cpu");
    lt_dlhandle lazily_bound = lt_dlopen(built_plugin("undefined-function"));
    assert_non_null(lazily_bound);
    assert_int_equal(lt_dlclose(lazily_bound) | lt_dlexit(), 0);
    add_plugin(BROKEN, "undefined-function");
    expect_skipped("undefined symbol", "rebuild");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(faults_in_code),
        FIXTURE_TEST(files_that_are_no_shared_objects),
        FIXTURE_TEST(cut_short_anywhere),
        FIXTURE_TEST(other_architectures),
        FIXTURE_TEST(no_device_is_no_warning),
        FIXTURE_TEST(first_variant_with_a_device_serves),
        FIXTURE_TEST(only_wanted_plugins_are_opened),
        FIXTURE_TEST(search_path),
        FIXTURE_TEST(a_host_that_uses_libltdl_is_unaffected),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
