#include "checkpoint/model/architecture.h"

#include <ctype.h>
#include <stdio.h>

#include "checkpoint/model/path_template.h"

/* For the matrices that no description has. */
#define EMBEDDINGS                                                                                 \
    "embed_tokens embed_positions embed_in wte wpe shared word_embeddings position_embeddings "    \
    "position_embedding token_type_embeddings tok_embeddings tokens_embed positions_embed "        \
    "relative_attention_bias rel_embeddings"
#define HEADS "lm_head embed_out score"
#define ROUTERS "gate router"
#define CONV1D_LAYERS "c_attn q_attn c_proj c_fc"
#define LIKELY_HEADS "lm_head lm_head.decoder predictions.decoder proj_out output_projection"

static text_span module_path(const stored_tensor *weight) {
    return (text_span){weight->name, weight->name + length_without(weight->name, WEIGHT_SUFFIX)};
}

static bool is_weight_of(const char *endings, const stored_tensor *tensor) {
    return ends_with(tensor->name, WEIGHT_SUFFIX) && ending_fit(endings, module_path(tensor));
}

static const stored_tensor *bias_of(const kbit_checkpoint *model, const stored_tensor *weight) {
    return model_tensor_beside(model, weight->name, length_without(weight->name, WEIGHT_SUFFIX),
                               BIAS_SUFFIX);
}

/* Whether the module's bias, if it has one, could belong to outputs along that axis. */
static bool bias_fits(const kbit_checkpoint *model, const stored_tensor *weight, int axis) {
    const stored_tensor *bias = bias_of(model, weight);
    return !bias || (bias->dtype && bias->count == weight->shape[axis]);
}

static bool has_conv1d(const kbit_checkpoint *model) {
    const architecture *known = model->architecture;
    if (known) {
        bool found = json_object_get(known->kinds, "conv1d");
        for (size_t i = 0; i < known->inner_count; i++)
            found = found || json_object_get(json_object_get(known->inner[i], "kinds"), "conv1d");
        return found;
    }
    for (size_t i = 0; i < model->tensor_count; i++) {
        const stored_tensor *tensor = &model->tensors[i];
        if (tensor->rank == 2 && is_weight_of(CONV1D_LAYERS, tensor) &&
            !bias_fits(model, tensor, 0) && bias_fits(model, tensor, 1))
            return true;
    }
    return json_object_get(model->metadata, CONV1D_METADATA_KEY) != NULL;
}

kbit_status model_identify_architecture(kbit_checkpoint *model) {
    TRY(model_look_up_architecture(model));
    model->has_conv1d = has_conv1d(model);
    return KBIT_OK;
}

kbit_status kbit_checkpoint_describe(kbit_checkpoint *checkpoint, const char *description) {
    REQUIRE(checkpoint);
    REQUIRE(description);
    const json_text text = {.label = "the description", .all = span_of(description)};
    json_t *decoded;
    TRY(json_text_decode(&text, text.all, &decoded));
    if (!json_is_object(json_object_get(decoded, "kinds"))) {
        json_decref(decoded);
        return MALFORMED("the description of %s has no kinds", checkpoint->path);
    }
    TRY(model_set_description(checkpoint, decoded));
    checkpoint->has_conv1d = has_conv1d(checkpoint);
    return KBIT_OK;
}

kbit_status kbit_checkpoint_count_guesses(const kbit_checkpoint *checkpoint, int64_t *count) {
    REQUIRE(checkpoint);
    REQUIRE(count);
    const architecture *known = checkpoint->architecture;
    const bool is_other_class = known && names_a_class(checkpoint) && !known->is_for_class;
    *count = 0;
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        const stored_tensor *tensor = &checkpoint->tensors[i];
        *count += is_other_class ? tensor->rank == 2 : is_undescribed(checkpoint, tensor);
    }
    return KBIT_OK;
}

const char *model_head_paths(const kbit_checkpoint *model) {
    if (model->architecture)
        return model->architecture->usual_heads;
    return is_diffusers_model(model) ? "" : LIKELY_HEADS;
}

void module_paths_of(const kbit_checkpoint *model, const stored_tensor *weight,
                     module_paths *paths) {
    const architecture *known = model->architecture;
    char *stored = paths->forms[0];
    char *other = paths->forms[1];
    snprintf(stored, MODULE_PATH_BYTES, "%.*s", (int)length_without(weight->name, WEIGHT_SUFFIX),
             weight->name);
    paths->is_renamed = known && rename_path(known->renames, stored, other, MODULE_PATH_BYTES) &&
                        !same_text(stored, other);
    if (paths->is_renamed)
        return;
    const int length = (int)strlen(stored);
    const int prefix = known ? (int)strlen(known->prefix) : 0;
    if (prefix == 0)
        *other = '\0';
    else if (starts_with(stored, known->prefix) && stored[prefix] == '.')
        snprintf(other, MODULE_PATH_BYTES, "%.*s", length - prefix - 1, weight->name + prefix + 1);
    else
        snprintf(other, MODULE_PATH_BYTES, "%s.%.*s", known->prefix, length, weight->name);
}

bool is_module_listed(const char *list, const module_paths *paths) {
    return lists_path(list, paths->forms[1]) ||
           (!paths->is_renamed && lists_path(list, paths->forms[0]));
}

static kbit_choice kind_in(const json_t *kinds, text_span path) {
    static const struct {
        const char *kind;
        kbit_choice choice;
    } choices[] = {
        {"linear", KBIT_CHOICE_LINEAR},       {"conv1d", KBIT_CHOICE_CONV1D},
        {"embedding", KBIT_CHOICE_EMBEDDING}, {"float32", KBIT_CHOICE_FULL_PRECISION},
        {"experts", KBIT_CHOICE_EXPERTS},     {"router", KBIT_CHOICE_ROUTER},
        {"other", KBIT_CHOICE_OTHER},
    };
    kbit_choice choice = 0;
    size_t best = 0;
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        const size_t fit = ending_fit(json_text_of(kinds, choices[i].kind), path);
        if (fit > best) {
            best = fit;
            choice = choices[i].choice;
        }
    }
    return choice;
}

/* 0 if no description has the matrix. */
static kbit_choice described_choice(const kbit_checkpoint *model, const stored_tensor *weight) {
    const architecture *known = model->architecture;
    if (!known || !ends_with(weight->name, WEIGHT_SUFFIX))
        return 0;
    module_paths paths;
    module_paths_of(model, weight, &paths);
    if (is_module_listed(known->heads, &paths) || is_module_listed(known->usual_heads, &paths))
        return KBIT_CHOICE_HEAD;
    if (is_module_listed(known->dense, &paths))
        return KBIT_CHOICE_OTHER;
    const text_span path = span_of(paths.forms[paths.is_renamed]);
    kbit_choice choice = kind_in(known->kinds, path);
    for (size_t i = 0; !choice && i < known->inner_count; i++)
        choice = kind_in(json_object_get(known->inner[i], "kinds"), path);
    return choice;
}

bool is_conv1d(const kbit_checkpoint *model, const stored_tensor *weight) {
    const int rank = weight->module >= 0 ? model->modules[weight->module].rank : weight->rank;
    if (!model->has_conv1d || rank != 2)
        return false;
    const kbit_choice described = described_choice(model, weight);
    return described ? described == KBIT_CHOICE_CONV1D : is_weight_of(CONV1D_LAYERS, weight);
}

static bool is_named_as_expert(const stored_tensor *tensor) {
    if (tensor->rank == 3)
        return strstr(tensor->name, "expert") || strstr(tensor->name, "moe");
    const char *experts = strstr(tensor->name, "experts.");
    return experts && isdigit((unsigned char)experts[strlen("experts.")]);
}

static bool is_float_matrix(const stored_tensor *tensor) {
    return tensor->rank == 2 && tensor->dtype && tensor->count > 0 &&
           ends_with(tensor->name, WEIGHT_SUFFIX);
}

bool is_undescribed(const kbit_checkpoint *model, const stored_tensor *tensor) {
    return tensor->rank == 2 && ends_with(tensor->name, WEIGHT_SUFFIX) &&
           !described_choice(model, tensor);
}

bool is_output_head(const kbit_checkpoint *model, const stored_tensor *weight) {
    module_paths paths;
    module_paths_of(model, weight, &paths);
    return is_float_matrix(weight) &&
           is_module_listed(model->architecture ? model->architecture->heads : "lm_head", &paths);
}

const stored_tensor *tied_embeddings(const kbit_checkpoint *model) {
    for (size_t i = 0; model->architecture && i < model->tensor_count; i++) {
        module_paths paths;
        module_paths_of(model, &model->tensors[i], &paths);
        if (is_float_matrix(&model->tensors[i]) &&
            is_module_listed(model->architecture->tied_to, &paths))
            return &model->tensors[i];
    }
    return NULL;
}

/* In layers.9 and layers.10, the longer name is the later. */
static bool comes_later(const stored_tensor *a, const stored_tensor *b) {
    return !b || strlen(a->name) >= strlen(b->name);
}

const stored_tensor *spared_last_layer(const kbit_checkpoint *model) {
    const architecture *known = model->architecture;
    if (!known)
        return NULL;
    const char *last = known->is_for_class ? known->last : "score";
    const stored_tensor *found = NULL;
    for (size_t i = 0; *last && i < model->tensor_count; i++) {
        const stored_tensor *tensor = &model->tensors[i];
        if (!is_float_matrix(tensor))
            continue;
        module_paths paths;
        module_paths_of(model, tensor, &paths);
        if (is_module_listed(last, &paths) && comes_later(tensor, found))
            found = tensor;
    }
    return found && !bias_of(model, found) ? found : NULL;
}

static const char *last_part(const stored_tensor *weight) {
    const char *part = module_path(weight).end;
    while (part > weight->name && part[-1] != '.')
        part--;
    return part;
}

/* torch's own attention layer uses the weights of its out_proj directly. */
static bool is_in_torch_attention(const kbit_checkpoint *model, const stored_tensor *weight) {
    return is_weight_of("out_proj", weight) &&
           model_tensor_beside(model, weight->name, last_part(weight) - weight->name,
                               "in_proj_weight");
}

static bool looks_like_embedding(const kbit_checkpoint *model, const stored_tensor *weight) {
    return !bias_of(model, weight) && !strstr(last_part(weight), "proj") &&
           (strstr(last_part(weight), "emb") || strstr(weight->name, "embeddings."));
}

/* A numbered block, like those of Flux, may have a proj_out that is no head. */
static bool looks_like_head(const kbit_checkpoint *model, const stored_tensor *weight) {
    if (model->architecture)
        return is_weight_of(HEADS, weight);
    return is_weight_of(HEADS, weight) ||
           (is_weight_of(model_head_paths(model), weight) && !is_weight_of("#.proj_out", weight));
}

/* A loader can be told to leave a linear layer dense, but not to quantize anything else. So where
 * there is a loader, a layer of an unknown model needs a name that is known to be safe. */
static bool is_doubtful(const kbit_checkpoint *model, const stored_tensor *weight) {
    if (!names_a_class(model))
        return false;
    if (is_weight_of(json_text_of(model->vocabulary, "doubtful"), weight))
        return true;
    return model->architecture ? looks_like_embedding(model, weight)
                               : !is_weight_of(json_text_of(model->vocabulary, "trusted"), weight);
}

static kbit_choice guessed_choice(const kbit_checkpoint *model, const stored_tensor *weight) {
    if (is_named_as_expert(weight))
        return KBIT_CHOICE_EXPERTS;
    if (is_in_torch_attention(model, weight))
        return KBIT_CHOICE_OTHER;
    if (looks_like_head(model, weight))
        return KBIT_CHOICE_HEAD;
    if (is_weight_of(EMBEDDINGS, weight) ||
        (!model->architecture && looks_like_embedding(model, weight)))
        return KBIT_CHOICE_EMBEDDING;
    if (is_weight_of(ROUTERS, weight))
        return KBIT_CHOICE_ROUTER;
    if (is_conv1d(model, weight))
        return KBIT_CHOICE_CONV1D;
    return is_doubtful(model, weight) ? KBIT_CHOICE_DOUBTFUL : KBIT_CHOICE_LINEAR;
}

kbit_choice default_choice(const kbit_checkpoint *model, const stored_tensor *tensor) {
    if (!is_float_matrix(tensor))
        return is_named_as_expert(tensor) ? KBIT_CHOICE_EXPERTS : KBIT_CHOICE_OTHER;
    const kbit_choice described = described_choice(model, tensor);
    const kbit_choice choice = described ? described : guessed_choice(model, tensor);
    const bool conv1d = choice == KBIT_CHOICE_CONV1D;
    const bool is_layer = conv1d || choice == KBIT_CHOICE_LINEAR || choice == KBIT_CHOICE_DOUBTFUL;
    return is_layer && !bias_fits(model, tensor, conv1d) ? KBIT_CHOICE_OTHER : choice;
}
