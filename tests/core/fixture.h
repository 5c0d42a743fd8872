/* Each test gets an empty folder for plugins, no kbit variables, and a log that it can read. */
#ifndef KBIT_TESTS_CORE_FIXTURE_H
#define KBIT_TESTS_CORE_FIXTURE_H

#include "tests/core/plugins/fake.h"
#include "tests/unit.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define FIXTURE_TEST(function)                                                                     \
    cmocka_unit_test_setup_teardown(function, fixture_setup, fixture_teardown)
#define OPTIONS(...)                                                                               \
    ((kbit_context_options){.struct_size = sizeof(kbit_context_options), __VA_ARGS__})

#define assert_ok(call) assert_status(call, KBIT_OK, "")
#define assert_refused(call, text) assert_status(call, KBIT_ERROR_ARGUMENT, text)
#define assert_status(call, status, text) check_status(call, status, text, __FILE__, __LINE__)
#define assert_contains(text, part) check_contains(text, part, __FILE__, __LINE__)
void check_status(kbit_status got, kbit_status wanted, const char *text, const char *file,
                  int line);
void check_contains(const char *text, const char *part, const char *file, int line);

int fixture_setup(void **state);
int fixture_teardown(void **state);

/* A path in the test's folder, valid until the next call. */
const char *in_folder(const char *name);
const char *folder(void);

/* The file that meson built in plugins/, valid until the next call. */
const char *built_plugin(const char *name);

/* Links that file into the folder as `file`. */
void add_plugin(const char *file, const char *built);

/* Replaces the test's context. KBIT_PLUGIN_PATH holds the folder. */
kbit_context *new_context(kbit_context_options options);
kbit_device *open_device(kbit_context *context, const char *spec);
kbit_plugin_info plugin_named(kbit_context *context, const char *file);

/* Adds the fake plugin, and resets its controls. */
fake_settings *add_fake(void);

/* Device memory that is freed with the context, holding `contents` or else zeros. */
void *on_device(kbit_device *device, const void *contents, size_t bytes);

/* The lines since the context was made, and how many times `part` is in them. */
const char *logged(void);
int times_logged(const char *part);

#endif
