#include "checkpoint/convert/selection.h"

#include "checkpoint/model/expert_checks.h"
#include "checkpoint/model/expert_matrices.h"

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
        [KBIT_CHOICE_DOUBTFUL] = "doubtful",
        [KBIT_CHOICE_EXPERT_LINEAR] = "expert-linear",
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

static bool is_named(const kbit_checkpoint *model, const stored_tensor *tensor, const char *parts) {
    module_paths paths;
    module_paths_of(model, tensor, &paths);
    return has_parts(paths.forms[0], parts) || has_parts(paths.forms[1], parts);
}

bool names_a_module(const kbit_checkpoint *model, const char *parts) {
    for (size_t i = 0; i < model->tensor_count; i++)
        if (is_named(model, &model->tensors[i], parts))
            return true;
    return same_text(model_head_paths(model), parts) || same_text("lm_head", parts);
}

static kbit_status check_named(const kbit_checkpoint *model, const char *parts, const char *verb) {
    REQUIRE(parts);
    if (names_a_module(model, parts))
        return KBIT_OK;
    return FAIL(KBIT_ERROR_ARGUMENT,
                "%s has no module '%s' to %s: give whole parts of a path, such as "
                "model.layers.1 or down_proj",
                model->path, parts, verb);
}

static kbit_status apply_skip(const kbit_checkpoint *model, const char *skip,
                              kbit_choice *choices) {
    TRY(check_named(model, skip, "skip"));
    for (size_t i = 0; i < model->tensor_count; i++)
        if ((is_quantized_choice(choices[i]) || choices[i] == KBIT_CHOICE_DOUBTFUL) &&
            is_named(model, &model->tensors[i], skip))
            choices[i] = KBIT_CHOICE_SKIPPED;
    return KBIT_OK;
}

static kbit_status apply_include(const kbit_checkpoint *model, const char *include,
                                 kbit_choice *choices) {
    TRY(check_named(model, include, "include"));
    bool any = false;
    for (size_t i = 0; i < model->tensor_count; i++) {
        if (!is_named(model, &model->tensors[i], include))
            continue;
        if (choices[i] == KBIT_CHOICE_DOUBTFUL)
            choices[i] = KBIT_CHOICE_LINEAR;
        any = any || is_quantized_choice(choices[i]);
    }
    return any ? KBIT_OK
               : FAIL(KBIT_ERROR_ARGUMENT,
                      "%s: '%s' cannot be included, since it is no layer in doubt; --head "
                      "quantizes the head, and --experts the experts",
                      model->path, include);
}

static bool fits_4bit_experts(const kbit_checkpoint *model, const stored_tensor *tensor,
                              int64_t block_size) {
    char path[MODULE_PATH_BYTES];
    stack_layout stack;
    if (!*experts_layout(model) || !experts_path(tensor, path))
        return false;
    if (tensor->rank == 2)
        return tensor->dtype && tensor->count > 0 && tensor->count % block_size == 0;
    return stack_layout_of(model, tensor, &stack) && stack.n * stack.k % block_size == 0;
}

static kbit_choice first_choice(const kbit_checkpoint *model, const kbit_quantize_options *options,
                                const stored_tensor *tensor) {
    const kbit_choice choice = default_choice(model, tensor);
    if (choice == KBIT_CHOICE_EXPERTS && has_linear_experts(model))
        return fits_4bit_experts(model, tensor, 1) ? KBIT_CHOICE_LINEAR : choice;
    if (choice == KBIT_CHOICE_EXPERTS && options->flags & KBIT_QUANTIZE_EXPERTS)
        return fits_4bit_experts(model, tensor, options->block_size) ? KBIT_CHOICE_EXPERT_LINEAR
                                                                     : choice;
    if (choice == KBIT_CHOICE_HEAD && options->flags & KBIT_QUANTIZE_HEAD)
        return is_output_head(model, tensor) ? KBIT_CHOICE_LINEAR : choice;
    if (!is_quantized_choice(choice) || options->format != KBIT_FORMAT_INT8 || !model->architecture)
        return choice;
    module_paths paths;
    module_paths_of(model, tensor, &paths);
    return is_module_listed(model->architecture->dense_in_int8, &paths) ? KBIT_CHOICE_OTHER
                                                                        : choice;
}

/* Gives `choice` to the quantized matrices of the layer whose experts are at `path`. They lie
 * about tensor `number`, since the tensors are sorted. */
static void leave_experts_dense(const kbit_checkpoint *model, const char *path, size_t number,
                                kbit_choice *choices) {
    const size_t stem = length_without(path, "experts");
    size_t i = number;
    while (i > 0 && strncmp(model->tensors[i - 1].name, path, stem) == 0)
        i--;
    char own[MODULE_PATH_BYTES];
    for (; i < model->tensor_count && strncmp(model->tensors[i].name, path, stem) == 0; i++)
        if (is_quantized_choice(choices[i]) && experts_path(&model->tensors[i], own))
            choices[i] = choices[number];
}

/* A layer's experts are multiplied as one, so they are all quantized or all dense. */
static void keep_experts_together(const kbit_checkpoint *model, kbit_choice *choices) {
    char done[MODULE_PATH_BYTES] = "";
    for (size_t i = 0; i < model->tensor_count; i++) {
        char path[MODULE_PATH_BYTES];
        if ((choices[i] != KBIT_CHOICE_EXPERTS && choices[i] != KBIT_CHOICE_SKIPPED) ||
            !*experts_layout(model) || !experts_path(&model->tensors[i], path) ||
            same_text(path, done))
            continue;
        leave_experts_dense(model, path, i, choices);
        memcpy(done, path, sizeof done);
    }
}

/* diffusers applies a listed path to every module of that name, and to all below such a one. */
static void follow_diffusers_list(const kbit_checkpoint *model, kbit_choice *choices) {
    for (size_t i = 0; i < model->tensor_count; i++) {
        const stored_tensor *dense = &model->tensors[i];
        const bool is_listed =
            choices[i] == KBIT_CHOICE_SKIPPED || choices[i] == KBIT_CHOICE_DOUBTFUL ||
            (!model->architecture && dense->rank == 2 && !is_quantized_choice(choices[i]));
        if (!is_listed || strpbrk(dense->name, "0123456789"))
            continue;
        module_paths paths;
        module_paths_of(model, dense, &paths);
        const char *entry = paths.forms[0];
        for (size_t j = 0; j < model->tensor_count; j++) {
            const char *name = model->tensors[j].name;
            const char *at = is_quantized_choice(choices[j]) && *entry ? strstr(name, entry) : NULL;
            for (; at; at = strstr(at + 1, entry)) {
                const char *rest = at + strlen(entry);
                const bool is_own_name = !strchr(entry, '.') && at > name && at[-1] == '.';
                if (same_text(rest, WEIGHT_SUFFIX) ? is_own_name : *rest == '.')
                    choices[j] = KBIT_CHOICE_SKIPPED;
            }
        }
    }
}

static kbit_status refuse_empty_choice(const kbit_checkpoint *model, const kbit_choice *choices) {
    for (size_t i = 0; i < model->tensor_count; i++)
        if (choices[i] == KBIT_CHOICE_DOUBTFUL)
            return MALFORMED(
                "%s has nothing that is known to be a linear layer; if '%s' and others "
                "are, name them with --include",
                model->path, model->tensors[i].name);
    return MALFORMED("%s has nothing to quantize: no f32, f16 or bf16 matrix named *" WEIGHT_SUFFIX
                     " is left that could be a linear layer",
                     model->path);
}

/* As Falcon has. transformers accepts such a model, and quantizes none of it. */
static bool has_only_custom_layers(const kbit_checkpoint *model) {
    bool any = false;
    for (size_t i = 0; model->architecture && i < model->tensor_count; i++) {
        const stored_tensor *tensor = &model->tensors[i];
        const kbit_choice choice = default_choice(model, tensor);
        if (is_quantized_choice(choice) || is_undescribed(model, tensor))
            return false;
        any = any || (choice == KBIT_CHOICE_OTHER && tensor->rank == 2 && tensor->dtype &&
                      ends_with(tensor->name, WEIGHT_SUFFIX));
    }
    return any;
}

static kbit_status report_choices(const kbit_checkpoint *model,
                                  const kbit_quantize_options *options,
                                  const kbit_choice *choices) {
    bool any = false;
    for (size_t i = 0; i < model->tensor_count; i++) {
        any = any || is_quantized_choice(choices[i]);
        if (!choices[i] || !options->choice)
            continue;
        kbit_tensor_info info = {.struct_size = sizeof info};
        TRY(kbit_checkpoint_get_tensor(model, (int64_t)i, &info));
        options->choice(options->user, &info, choices[i]);
    }
    return any || has_only_custom_layers(model) ? KBIT_OK : refuse_empty_choice(model, choices);
}

kbit_status choose_tensors(const kbit_checkpoint *model, const kbit_quantize_options *options,
                           kbit_choice *choices) {
    for (size_t i = 0; i < model->tensor_count; i++)
        choices[i] =
            model->tensors[i].rank < 2 ? 0 : first_choice(model, options, &model->tensors[i]);
    const stored_tensor *last = spared_last_layer(model);
    if (last)
        choices[last - model->tensors] = KBIT_CHOICE_HEAD;
    for (int64_t i = 0; i < options->include_count; i++)
        TRY(apply_include(model, options->include[i], choices));
    for (int64_t i = 0; i < options->skip_count; i++)
        TRY(apply_skip(model, options->skip[i], choices));
    if (options->flags & KBIT_QUANTIZE_EXPERTS || has_linear_experts(model))
        keep_experts_together(model, choices);
    if (is_diffusers_model(model))
        follow_diffusers_list(model, choices);
    for (size_t i = 0; i < model->tensor_count; i++)
        if (choices[i] == KBIT_CHOICE_EXPERT_LINEAR)
            TRY(check_expert(model, &model->tensors[i]));
    return report_choices(model, options, choices);
}
