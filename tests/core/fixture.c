#include "tests/core/fixture.h"

#include <dlfcn.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LOG_CAPACITY = 1 << 16, MOST_BUFFERS = 64, OPEN_DIRECTORIES = 8 };

static char test_folder[PATH_MAX / 2];
static char log_text[LOG_CAPACITY];
static kbit_context *current;
static struct {
    kbit_device *device;
    void *pointer;
} buffers[MOST_BUFFERS];
static int buffer_count;

void check_contains(const char *text, const char *part, const char *file, int line) {
    if (strstr(text, part))
        return;
    print_error("'%s' is not in '%s'\n", part, text);
    _fail(file, line);
}

void check_status(kbit_status got, kbit_status wanted, const char *text, const char *file,
                  int line) {
    if (got != wanted) {
        print_error("status %s, not %s (%s); last error: %s\n", kbit_status_name(got),
                    kbit_status_name(wanted), text, kbit_last_error());
        _fail(file, line);
    }
    check_contains(kbit_last_error(), text, file, line);
}

int fixture_setup(void **state) {
    (void)state;
    static const char *const variables[] = {"KBIT_BACKEND",    "BNB_BACKEND",      "KBIT_KERNELS",
                                            "KBIT_LOG",        "KBIT_NUM_THREADS", "KBIT_SYSROOT",
                                            "KBIT_ACTIVATIONS"};
    for (size_t i = 0; i < COUNT_OF(variables); i++)
        unsetenv(variables[i]);
    char pattern[] = "/tmp/kbit test é.XXXXXX";
    if (!mkdtemp(pattern))
        return -1;
    snprintf(test_folder, sizeof test_folder, "%s", pattern);
    return setenv("KBIT_PLUGIN_PATH", test_folder, 1);
}

static void destroy_context(void) {
    for (; buffer_count > 0; buffer_count--)
        assert_ok(kbit_free(buffers[buffer_count - 1].device, buffers[buffer_count - 1].pointer));
    kbit_context_destroy(current);
    current = NULL;
    log_text[0] = '\0';
}

static int remove_entry(const char *path, const struct stat *facts, int type, struct FTW *walk) {
    (void)facts, (void)type, (void)walk;
    return remove(path);
}

int fixture_teardown(void **state) {
    (void)state;
    destroy_context();
    return nftw(test_folder, remove_entry, OPEN_DIRECTORIES, FTW_DEPTH | FTW_PHYS);
}

const char *folder(void) {
    return test_folder;
}

const char *in_folder(const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", test_folder, name);
    return path;
}

const char *built_plugin(const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, TEST_PLUGIN_DIR "/%s.so", name);
    return path;
}

void add_plugin(const char *file, const char *built) {
    assert_int_equal(symlink(built_plugin(built), in_folder(file)), 0);
}

static void keep_line(void *user, kbit_log_level level, const char *message) {
    (void)user;
    const size_t used = strlen(log_text);
    snprintf(log_text + used, sizeof log_text - used, "%s%s\n",
             level == KBIT_LOG_WARN ? "warning: " : "", message);
}

kbit_context *new_context(kbit_context_options options) {
    destroy_context();
    options.log = keep_line;
    assert_ok(kbit_context_create(&options, &current));
    return current;
}

kbit_device *open_device(kbit_context *context, const char *spec) {
    kbit_device *device;
    assert_ok(kbit_device_open(context, spec, &device));
    return device;
}

kbit_plugin_info plugin_named(kbit_context *context, const char *file) {
    kbit_plugin_info info = {.struct_size = sizeof info};
    for (int i = 0; i < kbit_plugin_count(context); i++) {
        assert_ok(kbit_plugin_get_info(context, i, &info));
        if (strcmp(info.path, in_folder(file)) == 0)
            return info;
    }
    fail_msg("%s was not found", file);
    return info;
}

fake_settings *add_fake(void) {
    add_plugin("kbit-fake.so", "fake");
    void *module = dlopen(built_plugin("fake"), RTLD_NOW);
    assert_non_null(module);
    fake_settings *controls = dlsym(module, "fake_controls");
    assert_non_null(controls);
    *controls = (fake_settings){.understood_minor = KBIT_ABI_MINOR};
    return controls;
}

void *on_device(kbit_device *device, const void *contents, size_t bytes) {
    void *pointer;
    assert_true(buffer_count < MOST_BUFFERS);
    assert_ok(kbit_alloc(device, KBIT_MEMORY_DEVICE, bytes, &pointer));
    buffers[buffer_count].device = device;
    buffers[buffer_count++].pointer = pointer;
    assert_ok(contents ? kbit_upload(device, pointer, contents, bytes, NULL)
                       : kbit_fill(device, pointer, 0, bytes, NULL));
    return pointer;
}

const char *logged(void) {
    return log_text;
}

int times_logged(const char *part) {
    int times = 0;
    for (const char *rest = log_text; (rest = strstr(rest, part)); rest++)
        times++;
    return times;
}
