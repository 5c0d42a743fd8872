#include "checkpoint/convert/skip_list.h"

#include <stdio.h>

#include "checkpoint/convert/selection.h"
#include "checkpoint/model/expert_matrices.h"
#include "checkpoint/model/path_template.h"

#define REGEX_OPERATORS "\\^$*+?()[]{}|"

typedef struct {
    const kbit_checkpoint *model;
    const kbit_quantize_options *options;
    const kbit_choice *choices;
    /* The keys are dense modules. A value is false for a plain path, true once it needs anchoring,
     * and null for a pattern. */
    json_t *paths;
} skip_list;

static bool is_weight_matrix(const stored_tensor *tensor) {
    return tensor->rank == 2 && ends_with(tensor->name, WEIGHT_SUFFIX);
}

/* Whether the loader would quantize this dense module, or might, unless told otherwise. */
static bool departs_from_defaults(const skip_list *list, size_t number) {
    const stored_tensor *tensor = &list->model->tensors[number];
    const kbit_choice choice = list->choices[number];
    if (!is_weight_matrix(tensor) || is_quantized_choice(choice))
        return false;
    if (!list->model->architecture || choice == KBIT_CHOICE_SKIPPED ||
        choice == KBIT_CHOICE_DOUBTFUL)
        return true;
    if (choice == KBIT_CHOICE_ROUTER ||
        (choice == KBIT_CHOICE_EXPERTS && !*experts_layout(list->model)))
        return is_undescribed(list->model, tensor);
    return choice == KBIT_CHOICE_OTHER && (!tensor->dtype || tensor->count == 0);
}

static const char *dense_in_format(const skip_list *list) {
    return list->options->format == KBIT_FORMAT_INT8 ? list->model->architecture->dense_in_int8
                                                     : "";
}

static bool is_needed(const skip_list *list) {
    const kbit_checkpoint *model = list->model;
    const architecture *known = model->architecture;
    if (!known || known->is_explicit || *known->dense || *dense_in_format(list) ||
        list->options->flags & KBIT_QUANTIZE_HEAD)
        return true;
    /* A layer that the description lacks may be the model's last. */
    const bool spares_last = spared_last_layer(model) != NULL;
    const bool last_is_open = spares_last || (names_a_class(model) && !known->is_for_class);
    for (size_t i = 0; i < model->tensor_count; i++)
        if (list->choices[i] == KBIT_CHOICE_SKIPPED || departs_from_defaults(list, i) ||
            (last_is_open && is_undescribed(model, &model->tensors[i])))
            return true;
    return spares_last && strchr(known->last, '#');
}

static kbit_status add_key(json_t *paths, const char *key, json_t *value) {
    return !*key || json_object_set(paths, key, value) == 0 ? KBIT_OK : OUT_OF_MEMORY();
}

static kbit_status add_path(json_t *paths, const char *path) {
    return add_key(paths, path, json_boolean(strpbrk(path, REGEX_OPERATORS)));
}

/* Tied modules, and those that are cut from another's weights, are in no file. */
static kbit_status add_templates(json_t *paths, const char *templates) {
    for (text_span word; next_word(&templates, &word);) {
        char pattern[MODULE_PATH_BYTES];
        size_t length = 0;
        for (const char *at = word.start; at < word.end && length + 5 < sizeof pattern; at++)
            length += *at == '#' ? sprintf(pattern + length, "\\d+")
                                 : sprintf(pattern + length, "%c", *at);
        const bool is_pattern = strchr(pattern, '\\');
        if (is_pattern)
            sprintf(pattern + length, "$");
        TRY(is_pattern ? add_key(paths, pattern, json_null()) : add_path(paths, pattern));
    }
    return KBIT_OK;
}

/* A loader that kbit does not know may rename modules, but seldom their last part. */
static kbit_status add_last_part(json_t *paths, const char *path) {
    const char *part = strrchr(path, '.');
    if (!part || strpbrk(part, REGEX_OPERATORS) || (part[1] >= '0' && part[1] <= '9'))
        return KBIT_OK;
    char pattern[MODULE_PATH_BYTES + 8];
    snprintf(pattern, sizeof pattern, ".*\\%s$", part);
    return add_key(paths, pattern, json_null());
}

static kbit_status add_dense_tensor(const skip_list *list, size_t number) {
    const kbit_checkpoint *model = list->model;
    const kbit_choice choice = list->choices[number];
    stored_tensor module = model->tensors[number];
    /* The loader of 4-bit experts takes a layer's experts as one module. */
    char experts[MODULE_PATH_BYTES];
    const bool are_skipped_experts =
        choice == KBIT_CHOICE_SKIPPED && *experts_layout(model) && experts_path(&module, experts);
    if (are_skipped_experts)
        module.name = experts;
    const bool departs = are_skipped_experts || departs_from_defaults(list, number);
    if (!departs && choice != KBIT_CHOICE_HEAD && choice != KBIT_CHOICE_FULL_PRECISION)
        return KBIT_OK;
    module_paths paths;
    module_paths_of(model, &module, &paths);
    TRY(add_path(list->paths, paths.forms[0]));
    if (departs || (paths.is_renamed && choice == KBIT_CHOICE_HEAD))
        TRY(add_path(list->paths, paths.forms[1]));
    if (!model->architecture && names_a_class(model) && !is_diffusers_model(model) &&
        (choice == KBIT_CHOICE_DOUBTFUL || choice == KBIT_CHOICE_ROUTER))
        TRY(add_last_part(list->paths, paths.forms[0]));
    return KBIT_OK;
}

static void anchor(json_t *paths, const char *path) {
    if (json_is_false(json_object_get(paths, path)))
        json_object_iter_set(paths, json_object_iter_at(paths, path), json_true());
}

/* transformers also applies an entry to every module whose path starts or ends with it. */
static void avoid_quantized_path(json_t *paths, char *quantized) {
    for (char *at = quantized; *at; at++) {
        anchor(paths, at);
        const char kept = *at;
        *at = '\0';
        anchor(paths, quantized);
        *at = kept;
    }
    const char *part = strrchr(quantized, '.');
    char pattern[MODULE_PATH_BYTES + 8];
    snprintf(pattern, sizeof pattern, ".*\\%s$", part ? part : "");
    json_object_del(paths, pattern);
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

static void drop_path(json_t *paths, char *quantized) {
    json_object_del(paths, quantized);
}

static void each_quantized_path(const skip_list *list, void (*visit)(json_t *, char *)) {
    for (size_t i = 0; i < list->model->tensor_count; i++) {
        if (!is_quantized_choice(list->choices[i]))
            continue;
        module_paths module;
        module_paths_of(list->model, &list->model->tensors[i], &module);
        for (int form = 0; form < MODULE_PATH_FORMS; form++)
            visit(list->paths, module.forms[form]);
    }
}

static kbit_status collect_paths(const skip_list *list) {
    const architecture *known = list->model->architecture;
    TRY(add_templates(list->paths, model_head_paths(list->model)));
    if (known) {
        TRY(add_templates(list->paths, known->heads));
        TRY(add_templates(list->paths, known->dense));
        TRY(add_templates(list->paths, dense_in_format(list)));
    }
    each_quantized_path(list, drop_path);
    for (size_t i = 0; i < list->model->tensor_count; i++)
        TRY(add_dense_tensor(list, i));
    each_quantized_path(list, avoid_quantized_path);
    return KBIT_OK;
}

static kbit_status fill_array(const skip_list *list, json_t *array) {
    TRY(collect_paths(list));
    const char *path;
    json_t *form;
    json_object_foreach(list->paths, path, form) {
        /* diffusers takes no patterns. */
        const bool anchored = json_is_true(form) && !is_diffusers_model(list->model);
        if (json_array_append_new(array, anchored ? anchored_pattern(path) : json_string(path)) !=
            0)
            return OUT_OF_MEMORY();
    }
    return KBIT_OK;
}

kbit_status make_skip_list(const kbit_checkpoint *model, const kbit_quantize_options *options,
                           const kbit_choice *choices, json_t **list) {
    skip_list plan = {.model = model, .options = options, .choices = choices};
    *list = json_null();
    if (!is_needed(&plan))
        return KBIT_OK;
    *list = json_array();
    plan.paths = json_object();
    const kbit_status status = plan.paths && *list ? fill_array(&plan, *list) : OUT_OF_MEMORY();
    json_decref(plan.paths);
    return status;
}
