/* Lists the plugin files, without opening any. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/os/os.h"
#include "core/runtime/context.h"

#define PLUGIN_PREFIX "kbit-"
#define INSTALLED_DIRECTORY "kbit"

enum { LONGEST_NAME = 32 };

/* Finds NAME in kbit-NAME.so or kbit-NAME-VARIANT.so. */
static bool read_backend_name(const char *file, char name[WORD_CAPACITY]) {
    if (strncmp(file, PLUGIN_PREFIX, strlen(PLUGIN_PREFIX)) != 0)
        return false;
    const char *stem = file + strlen(PLUGIN_PREFIX);
    const char *suffix = strrchr(stem, '.');
    if (!suffix || strcmp(suffix, os_plugin_suffix) != 0)
        return false;
    const size_t length = strspn(stem, "abcdefghijklmnopqrstuvwxyz0123456789_");
    if (length == 0 || length > LONGEST_NAME || (stem + length != suffix && stem[length] != '-'))
        return false;
    snprintf(name, WORD_CAPACITY, "%.*s", (int)length, stem);
    return true;
}

/* A name that was meant for a plugin, such as the libkbit-x.so or kbit-x.so.1 that a build makes by
 * default. libkbit-1.dll and libkbit-checkpoint are kbit's own libraries. */
static bool is_misnamed_plugin(const char *file) {
    char lower[WORD_CAPACITY * 4] = "";
    for (size_t i = 0; file[i] && i + 1 < sizeof lower; i++)
        lower[i] = ascii_lower(file[i]);
    const char *stem = lower + (strncmp(lower, "lib", 3) == 0 ? 3 : 0);
    if (strncmp(stem, "kbit-", 5) != 0 && strncmp(stem, "kbit_", 5) != 0)
        return false;
    const char *name = stem + 5;
    const char *suffix = strstr(name, os_plugin_suffix);
    if (!suffix || (*name >= '0' && *name <= '9') || strncmp(name, "checkpoint", 10) == 0)
        return false;
    const char *version = suffix + strlen(os_plugin_suffix);
    return !version[strspn(version, ".0123456789")];
}

/* The suffix is left out, so that kbit-cuda.so comes before its variants. */
static int compare_files(const void *left, const void *right) {
    const char *first = ((const plugin_file *)left)->path;
    const char *second = ((const plugin_file *)right)->path;
    const size_t first_length = strlen(first) - strlen(os_plugin_suffix);
    const size_t second_length = strlen(second) - strlen(os_plugin_suffix);
    const int order =
        memcmp(first, second, first_length < second_length ? first_length : second_length);
    return order ? order : (first_length > second_length) - (first_length < second_length);
}

static char *join_path(const char *directory, const char *file) {
    char *path;
    return asprintf(&path, "%s%c%s", directory, os_directory_separator, file) < 0 ? NULL : path;
}

static bool is_listed(const kbit_context *context, const char *path) {
    for (int i = 0; i < context->plugin_count; i++)
        if (strcmp(context->plugins[i].path, path) == 0)
            return true;
    return false;
}

static kbit_status add_file(void *user, const char *directory, const char *file) {
    kbit_context *context = user;
    plugin_file plugin = {.context = context};
    if (!read_backend_name(file, plugin.name)) {
        if (is_misnamed_plugin(file))
            context_log(
                context, KBIT_LOG_WARN,
                "skipping %.1024s%c%.256s: a plugin is named kbit-NAME%s, with a NAME of up "
                "to %d lower-case letters, digits and underscores; rename it",
                directory, os_directory_separator, file, os_plugin_suffix, LONGEST_NAME);
        return KBIT_OK;
    }
    plugin_file *plugins =
        realloc(context->plugins, ((size_t)context->plugin_count + 1) * sizeof *plugins);
    if (!plugins)
        return OUT_OF_MEMORY();
    context->plugins = plugins;
    plugin.path = join_path(directory, file);
    if (!plugin.path)
        return OUT_OF_MEMORY();
    if (is_listed(context, plugin.path)) {
        free(plugin.path);
        return KBIT_OK;
    }
    context_log(context, KBIT_LOG_DEBUG, "found %s", plugin.path);
    plugins[context->plugin_count++] = plugin;
    return KBIT_OK;
}

/* A variable that comes from a file, or from cmd's `set`, keeps its quotes and its line end. */
static char *without_wrapping(char *path) {
    static const char wrapping[] = " \t\r\n\"'";
    path += strspn(path, wrapping);
    for (size_t end = strlen(path); end > 0 && strchr(wrapping, path[end - 1]); end--)
        path[end - 1] = '\0';
    return path;
}

static kbit_status search(kbit_context *context, char *given, kbit_log_level if_missing) {
    const int first = context->plugin_count;
    char reason[OS_REASON_CAPACITY] = "";
    TRY(os_each_file(given, add_file, context, reason));
    if (reason[0]) {
        given = without_wrapping(given);
        if (!*given)
            return KBIT_OK;
        reason[0] = '\0';
        TRY(os_each_file(given, add_file, context, reason));
    }
    text_append(context->searched, sizeof context->searched, "%s%s",
                context->searched[0] ? ", " : "", given);
    if (reason[0])
        context_log(context, if_missing, "cannot search '%.1024s' for plugins: %s", given, reason);
    if (context->plugin_count > first)
        qsort(context->plugins + first, (size_t)(context->plugin_count - first),
              sizeof *context->plugins, compare_files);
    return KBIT_OK;
}

static kbit_status search_plugin_path(kbit_context *context) {
    char *list = strdup(context->options.plugin_path);
    if (!list)
        return OUT_OF_MEMORY();
    kbit_status status = KBIT_OK;
    char *rest = list;
    for (char *entry; !status && (entry = os_next_path(&rest));)
        status = search(context, entry, KBIT_LOG_WARN);
    free(list);
    return status;
}

kbit_status discover_plugins(kbit_context *context) {
    TRY(search_plugin_path(context));
    if (context->options.flags & KBIT_CONTEXT_NO_INSTALLED_PLUGINS || !*os_library_directory())
        return KBIT_OK;
    char *installed = join_path(os_library_directory(), INSTALLED_DIRECTORY);
    const kbit_status status =
        installed ? search(context, installed, KBIT_LOG_INFO) : OUT_OF_MEMORY();
    free(installed);
    return status;
}
