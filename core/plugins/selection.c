/* From a preference list such as "cuda:1,cpu" to a device. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "core/os/os.h"
#include "core/runtime/device.h"

enum { BEST_DEVICE = -1 };

typedef struct {
    char backend[WORD_CAPACITY];
    int32_t index;
} preference;

typedef struct {
    kbit_context *context;
    char reasons[MESSAGE_CAPACITY];
} selection;

#define NOTE(search, ...) text_append((search)->reasons, sizeof(search)->reasons, __VA_ARGS__)

static bool is_auto(const preference *wanted) {
    return strcmp(wanted->backend, "auto") == 0;
}

static bool parse_preference(const char *word, preference *wanted) {
    const size_t length = strspn(word, "abcdefghijklmnopqrstuvwxyz0123456789_");
    snprintf(wanted->backend, sizeof wanted->backend, "%.*s", (int)length, word);
    if (strcmp(wanted->backend, "rocm") == 0)
        snprintf(wanted->backend, sizeof wanted->backend, "hip");
    wanted->index = BEST_DEVICE;
    if (length > 0 && word[length] == ':' && !is_auto(wanted))
        return text_to_count(word + length + 1, INT32_MAX, &wanted->index);
    return word[length] == '\0';
}

static kbit_status check_syntax(const char *source, const char *spec) {
    char word[WORD_CAPACITY];
    preference wanted;
    while (text_next_word(&spec, word))
        if (!parse_preference(word, &wanted))
            return REFUSE("%s holds '%s'; use auto, or names with commas between them, such as "
                          "hip,cpu or cuda:1",
                          source, word);
    return KBIT_OK;
}

static bool is_first_of_its_name(const plugin_file *plugin) {
    const plugin_file *first = plugin->context->plugins;
    while (strcmp(first->name, plugin->name) != 0)
        first++;
    return first == plugin;
}

static void note_missing_backend(selection *search, const char *backend) {
    const kbit_context *context = search->context;
    NOTE(search, " [%s: there is no kbit-%s%s in %s", backend, backend, os_plugin_suffix,
         context->searched[0] ? context->searched : "the plugin path, which is empty");
    for (int i = 0; i < context->plugin_count; i++)
        if (is_first_of_its_name(&context->plugins[i]))
            NOTE(search, "%s%s", i ? ", " : "; the backends there are ", context->plugins[i].name);
    NOTE(search, "; install it, or add its directory to KBIT_PLUGIN_PATH]");
}

/* The first file of that name with a device. Later ones are not opened. */
static plugin_file *start_backend(selection *search, const char *backend) {
    bool found = false;
    for (int i = 0; i < search->context->plugin_count; i++) {
        plugin_file *plugin = &search->context->plugins[i];
        if (strcmp(plugin->name, backend) != 0)
            continue;
        if (plugin_start(plugin))
            return plugin;
        found = true;
        NOTE(search, " [%s: %s%s%s]", backend, plugin->reason, plugin->remedy[0] ? "; " : "",
             plugin->remedy);
    }
    if (!found)
        note_missing_backend(search, backend);
    return NULL;
}

/* By kind, then by the plugin's priority, then by its name. Of equals, the first stays. */
static bool outranks(const kbit_device *device, const kbit_device *best) {
    if (device->info.kind != best->info.kind)
        return device->info.kind > best->info.kind;
    if (device->table->priority != best->table->priority)
        return device->table->priority > best->table->priority;
    return strcmp(device->info.backend, best->info.backend) < 0;
}

static kbit_device *best_device(selection *search, plugin_file *plugin, kbit_device *best) {
    for (int32_t i = 0; plugin && i < plugin->device_count; i++) {
        kbit_device *device = &plugin->devices[i];
        if (device->info.unsupported)
            NOTE(search, " [%s: its plugin does not support %.64s]", device->id, device->info.arch);
        else if (!best || outranks(device, best))
            best = device;
    }
    return best;
}

static kbit_device *choose_automatically(selection *search) {
    kbit_context *context = search->context;
    if (context->plugin_count == 0)
        note_missing_backend(search, "cpu");
    kbit_device *best = NULL;
    for (int i = 0; i < context->plugin_count; i++)
        if (is_first_of_its_name(&context->plugins[i]))
            best = best_device(search, start_backend(search, context->plugins[i].name), best);
    return best;
}

static kbit_device *choose(selection *search, const preference *wanted) {
    if (is_auto(wanted))
        return choose_automatically(search);
    plugin_file *plugin = start_backend(search, wanted->backend);
    if (!plugin || wanted->index == BEST_DEVICE)
        return best_device(search, plugin, NULL);
    if (wanted->index < plugin->device_count)
        return &plugin->devices[wanted->index];
    NOTE(search, " [%s:%" PRId32 ": there is no such device; the last is %s]", wanted->backend,
         wanted->index, plugin->devices[plugin->device_count - 1].id);
    return NULL;
}

kbit_status kbit_device_open(kbit_context *context, const char *spec, kbit_device **device) {
    REQUIRE(device);
    *device = NULL;
    REQUIRE(context);
    char word[WORD_CAPACITY];
    const char *source = "spec";
    const char *rest = spec;
    if (!spec || !text_next_word(&rest, word)) {
        spec = context->options.backend;
        source = context->backend_source;
    }
    TRY(check_syntax(source, spec));

    selection search = {.context = context};
    preference wanted;
    for (rest = spec; !*device && text_next_word(&rest, word) && parse_preference(word, &wanted);)
        *device = choose(&search, &wanted);
    if (!*device)
        return FAIL(KBIT_ERROR_NO_DEVICE, "no device works for %s='%.200s':%s", source, spec,
                    search.reasons);
    context_log(context, KBIT_LOG_INFO, "'%.200s' selects %s (%s)%s%s", spec, (*device)->id,
                (*device)->info.name, search.reasons[0] ? ", passing over" : "", search.reasons);
    return KBIT_OK;
}

int kbit_context_lists(kbit_context *context, const char *backend, int index) {
    if (!context || !backend)
        return 0;
    char word[WORD_CAPACITY];
    preference entry;
    for (const char *rest = context->options.backend; text_next_word(&rest, word);) {
        /* A bad index still names its backend, whose state helps to explain the error. */
        const bool any_index = !parse_preference(word, &entry) || entry.index == BEST_DEVICE;
        if (is_auto(&entry) || (strcmp(entry.backend, backend) == 0 &&
                                (any_index || index < 0 || entry.index == index)))
            return 1;
    }
    return 0;
}
