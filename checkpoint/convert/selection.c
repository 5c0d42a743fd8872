#include "checkpoint/convert/selection.h"

#include <stdio.h>

#include "checkpoint/model/architecture.h"

#define REGEX_OPERATORS "\\^$*+?()[]{}|"

const char *kbit_choice_name(kbit_choice choice) {
    static const char *const names[] = {
        [KBIT_CHOICE_LINEAR] = "linear",
        [KBIT_CHOICE_CONV1D] = "conv1d",
        [KBIT_CHOICE_EMBEDDING] = "embedding",
        [KBIT_CHOICE_HEAD] = "head",
        [KBIT_CHOICE_FULL_PRECISION] = "full-precision",
        [KBIT_CHOICE_EXPERTS] = "experts",
        [KBIT_CHOICE_ROUTER] = "router",
        [KBIT_CHOICE_SKIPPED] = "skipped",
        [KBIT_CHOICE_OTHER] = "other",
    };
    return (size_t)choice < COUNT_OF(names) ? names[choice] : NULL;
}

/* Whether `parts` stands in `path` between dots. A tensor's name or a final dot is allowed for. */
static bool has_parts(const char *path, const char *parts) {
    const size_t length = length_without(parts, ends_with(parts, ".") ? "." : WEIGHT_SUFFIX);
    for (const char *at = path; length > 0; at++) {
        if (strncmp(at, parts, length) == 0 && (at[length] == '.' || at[length] == '\0'))
            return true;
        at = strchr(at, '.');
        if (!at)
            break;
    }
    return false;
}

static kbit_status apply_skip(const kbit_checkpoint *model, const char *skip,
                              kbit_choice *choices) {
    REQUIRE(skip);
    bool matched = same_text(model_head_paths(model), skip) || same_text("lm_head", skip);
    for (size_t i = 0; i < model->tensor_count; i++) {
        module_paths paths;
        module_paths_of(model, &model->tensors[i], &paths);
        if (!has_parts(paths.forms[0], skip) && !has_parts(paths.forms[1], skip))
            continue;
        matched = true;
        if (is_quantized_choice(choices[i]))
            choices[i] = KBIT_CHOICE_SKIPPED;
    }
    if (matched)
        return KBIT_OK;
    return FAIL(KBIT_ERROR_ARGUMENT,
                "%s has no module '%s' to skip: give whole parts of a path, such as "
                "model.layers.1 or down_proj",
                model->path, skip);
}

kbit_status choose_tensors(const kbit_checkpoint *model, const kbit_quantize_options *options,
                           kbit_choice *choices) {
    for (size_t i = 0; i < model->tensor_count; i++)
        choices[i] = model->tensors[i].rank < 2 ? 0 : default_choice(model, &model->tensors[i]);
    for (int64_t i = 0; i < options->skip_count; i++)
        TRY(apply_skip(model, options->skip[i], choices));
    bool any = false;
    for (size_t i = 0; i < model->tensor_count; i++) {
        any = any || is_quantized_choice(choices[i]);
        if (!choices[i] || !options->choice)
            continue;
        kbit_tensor_info info = {.struct_size = sizeof info};
        TRY(kbit_checkpoint_get_tensor(model, (int64_t)i, &info));
        options->choice(options->user, &info, choices[i]);
    }
    if (any)
        return KBIT_OK;
    return MALFORMED("%s has nothing to quantize: no f32, f16 or bf16 matrix named *" WEIGHT_SUFFIX
                     " is left that could be a linear layer",
                     model->path);
}

/* Whether transformers would quantize this dense module, or might, unless told otherwise. */
static bool departs_from_defaults(const kbit_checkpoint *model, const stored_tensor *tensor,
                                  kbit_choice choice) {
    if (tensor->rank != 2 || !ends_with(tensor->name, WEIGHT_SUFFIX) || is_quantized_choice(choice))
        return false;
    return !model->architecture || choice == KBIT_CHOICE_SKIPPED ||
           (choice == KBIT_CHOICE_OTHER && (!tensor->dtype || tensor->count == 0));
}

/* The paths are keys; a value is true once the path is known to need anchoring. */
static kbit_status add_path(json_t *paths, const char *path) {
    if (!*path)
        return KBIT_OK;
    const int result = json_object_set(paths, path, json_boolean(strpbrk(path, REGEX_OPERATORS)));
    return result == 0 ? KBIT_OK : OUT_OF_MEMORY();
}

/* A tied head is in no file, but an explicit list must still name it. */
static kbit_status add_head_paths(json_t *paths, const kbit_checkpoint *model) {
    for (const char *word = model_head_paths(model); *word;) {
        const int length = (int)strcspn(word, " ");
        char path[MODULE_PATH_BYTES];
        snprintf(path, sizeof path, "%.*s", length, word);
        TRY(add_path(paths, path));
        word += length + (word[length] == ' ');
    }
    return KBIT_OK;
}

/* transformers also applies an entry to every module whose path starts or ends with it. */
static void mark_overlaps(json_t *paths, char *quantized) {
    for (char *at = quantized; *at; at++) {
        void *suffix = json_object_iter_at(paths, at);
        const char kept = *at;
        *at = '\0';
        void *prefix = json_object_iter_at(paths, quantized);
        *at = kept;
        json_object_iter_set(paths, suffix, json_true());
        json_object_iter_set(paths, prefix, json_true());
    }
}

static json_t *anchored_pattern(const char *path) {
    char pattern[2 * MODULE_PATH_BYTES];
    char *at = pattern;
    for (; *path; path++) {
        if (strchr(REGEX_OPERATORS, *path))
            *at++ = '\\';
        *at++ = *path;
    }
    *at++ = '$';
    return json_stringn(pattern, at - pattern);
}

static kbit_status list_dense_paths(const kbit_checkpoint *model, const kbit_choice *choices,
                                    json_t *paths, json_t *list) {
    TRY(add_head_paths(paths, model));
    module_paths module;
    for (size_t i = 0; i < model->tensor_count; i++) {
        module_paths_of(model, &model->tensors[i], &module);
        const bool departs = departs_from_defaults(model, &model->tensors[i], choices[i]);
        if (departs || choices[i] == KBIT_CHOICE_HEAD || choices[i] == KBIT_CHOICE_FULL_PRECISION)
            TRY(add_path(paths, module.forms[0]));
        if (departs)
            TRY(add_path(paths, module.forms[1]));
    }
    for (size_t i = 0; i < model->tensor_count; i++) {
        module_paths_of(model, &model->tensors[i], &module);
        for (int form = 0; is_quantized_choice(choices[i]) && form < MODULE_PATH_FORMS; form++)
            mark_overlaps(paths, module.forms[form]);
    }
    const char *path;
    json_t *anchor;
    json_object_foreach(paths, path, anchor) {
        if (json_array_append_new(list, json_is_true(anchor) ? anchored_pattern(path)
                                                             : json_string(path)) != 0)
            return OUT_OF_MEMORY();
    }
    return KBIT_OK;
}

kbit_status make_skip_list(const kbit_checkpoint *model, const kbit_choice *choices,
                           json_t **list) {
    bool needed = !model->architecture;
    for (size_t i = 0; i < model->tensor_count; i++)
        needed = needed || departs_from_defaults(model, &model->tensors[i], choices[i]);
    *list = needed ? json_array() : json_null();
    if (!needed)
        return KBIT_OK;
    json_t *paths = json_object();
    const kbit_status status =
        paths && *list ? list_dense_paths(model, choices, paths, *list) : OUT_OF_MEMORY();
    json_decref(paths);
    return status;
}
