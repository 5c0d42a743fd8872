/* A context's options: the caller's win, then the variables, then the defaults. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/os/os.h"
#include "core/runtime/context.h"

enum {
    KNOWN_FLAGS =
        KBIT_CONTEXT_IGNORE_ENVIRONMENT | KBIT_CONTEXT_NO_INSTALLED_PLUGINS | KBIT_CONTEXT_NO_VENDOR
};

static bool is_blank(const char *text) {
    char word[WORD_CAPACITY];
    return !text || !text_next_word(&text, word);
}

/* NULL if it is unset or blank. */
static const char *variable(const kbit_context_options *options, const char *name) {
    const char *value = options->flags & KBIT_CONTEXT_IGNORE_ENVIRONMENT ? NULL : os_variable(name);
    return is_blank(value) ? NULL : value;
}

static bool read_only_word(const char *text, char word[WORD_CAPACITY]) {
    return text_next_word(&text, word) && is_blank(text);
}

static kbit_status resolve_log_level(kbit_context_options *options) {
    static const struct {
        const char *name;
        kbit_log_level level;
    } levels[] = {
        {"off", KBIT_LOG_OFF},      {"error", KBIT_LOG_ERROR}, {"warn", KBIT_LOG_WARN},
        {"warning", KBIT_LOG_WARN}, {"info", KBIT_LOG_INFO},   {"debug", KBIT_LOG_DEBUG},
        {"trace", KBIT_LOG_TRACE},
    };
    if ((unsigned)options->log_level > KBIT_LOG_TRACE)
        return REFUSE("options.log_level is %d; use a KBIT_LOG_ constant", (int)options->log_level);
    if (options->log_level != KBIT_LOG_DEFAULT)
        return KBIT_OK;
    options->log_level = KBIT_LOG_WARN;
    const char *value = variable(options, "KBIT_LOG");
    if (!value)
        return KBIT_OK;
    char word[WORD_CAPACITY];
    for (size_t i = 0; read_only_word(value, word) && i < COUNT_OF(levels); i++) {
        if (strcmp(word, levels[i].name) == 0) {
            options->log_level = levels[i].level;
            return KBIT_OK;
        }
    }
    return REFUSE("KBIT_LOG is '%.64s'; use off, error, warn, info, debug or trace", value);
}

static kbit_status resolve_threads(kbit_context_options *options) {
    if (options->num_threads < 0 || options->num_threads > MOST_THREADS)
        return REFUSE("options.num_threads is %" PRId32 "; use 1 to %d, or 0 for the default",
                      options->num_threads, MOST_THREADS);
    const char *value = options->num_threads ? NULL : variable(options, "KBIT_NUM_THREADS");
    char word[WORD_CAPACITY];
    if (value &&
        !(read_only_word(value, word) && text_to_count(word, MOST_THREADS, &options->num_threads)))
        return REFUSE("KBIT_NUM_THREADS is '%.64s'; use 1 to %d, or 0 for the default", value,
                      MOST_THREADS);
    return KBIT_OK;
}

static kbit_status resolve_activations(kbit_context_options *options) {
    if ((unsigned)options->activations > KBIT_ACTIVATIONS_INT8)
        return REFUSE("options.activations is %d; use a KBIT_ACTIVATIONS_ constant",
                      (int)options->activations);
    if (options->activations != KBIT_ACTIVATIONS_DEFAULT)
        return KBIT_OK;
    const char *value = variable(options, "KBIT_ACTIVATIONS");
    char word[WORD_CAPACITY] = "float";
    const bool is_one_word = !value || read_only_word(value, word);
    if (is_one_word && strcmp(word, "float") == 0)
        options->activations = KBIT_ACTIVATIONS_FLOAT;
    else if (is_one_word && strcmp(word, "int8") == 0)
        options->activations = KBIT_ACTIVATIONS_INT8;
    else
        return REFUSE("KBIT_ACTIVATIONS is '%.64s'; use float or int8", value);
    return KBIT_OK;
}

static const char *choose_backend(const kbit_context_options *options, const char **source) {
    static const char *const variables[] = {"KBIT_BACKEND", "BNB_BACKEND"};
    *source = "backend";
    if (!is_blank(options->backend))
        return options->backend;
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        const char *value = variable(options, variables[i]);
        if (value) {
            *source = variables[i];
            return value;
        }
    }
    return "auto";
}

static char *copy_setting(const kbit_context_options *options, const char *given,
                          const char *name) {
    const char *value = given ? given : variable(options, name);
    return strdup(value ? value : "");
}

static char *choose_cache_folder(const kbit_context_options *options) {
    if (options->cache_folder)
        return strdup(options->cache_folder);
    return options->flags & KBIT_CONTEXT_IGNORE_ENVIRONMENT ? strdup("") : os_cache_folder();
}

kbit_status settings_resolve(kbit_context *context, const kbit_context_options *given) {
    kbit_context_options options = {.struct_size = sizeof options};
    if (given)
        TRY(struct_read(&options, sizeof options, given, "options"));
    if (options.flags & ~(uint64_t)KNOWN_FLAGS)
        return REFUSE("options.flags is 0x%" PRIx64
                      "; use only KBIT_CONTEXT_ flags that kbit %s has",
                      options.flags, KBIT_VERSION);
    if (options.reserved)
        return REFUSE("options.reserved is not 0; clear it, or use a newer libkbit");
    TRY(resolve_log_level(&options));
    TRY(resolve_activations(&options));
    TRY(resolve_threads(&options));
    options.backend = strdup(choose_backend(&options, &context->backend_source));
    options.plugin_path = copy_setting(&options, options.plugin_path, "KBIT_PLUGIN_PATH");
    options.kernels = copy_setting(&options, options.kernels, "KBIT_KERNELS");
    options.sysroot = copy_setting(&options, options.sysroot, "KBIT_SYSROOT");
    options.cache_folder = choose_cache_folder(&options);
    context->options = options;
    if (!options.backend || !options.plugin_path || !options.kernels || !options.sysroot ||
        !options.cache_folder)
        return OUT_OF_MEMORY();
    return KBIT_OK;
}

void settings_release(kbit_context *context) {
    free((char *)context->options.backend);
    free((char *)context->options.plugin_path);
    free((char *)context->options.kernels);
    free((char *)context->options.sysroot);
    free((char *)context->options.cache_folder);
}
