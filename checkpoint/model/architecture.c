/* These facts are transformers 5's. tests/interop checks every model type here against it. */
#include "checkpoint/model/architecture.h"

#include <ctype.h>
#include <stdio.h>

#define EMBEDDINGS                                                                                 \
    "embed_tokens embed_positions embed_in wte wpe shared word_embeddings position_embeddings "    \
    "position_embedding token_type_embeddings tok_embeddings tokens_embed positions_embed "        \
    "relative_attention_bias rel_embeddings"
#define HEADS "lm_head embed_out score"
#define ROUTERS "gate router"
#define CONV1D_LAYERS "c_attn q_attn c_proj c_fc"

/* torch's own attention layer, which transformers does not replace. */
#define BUILT_IN_LAYERS "head.attention.out_proj"

/* Only where the architecture is unknown. Leaving a linear layer dense by mistake does no harm. */
#define LIKELY_HEADS "lm_head lm_head.decoder predictions.decoder proj_out output_projection"

static const prefix_change llava_renames[] = {
    {"language_model.model.", "model.language_model."},
    {"vision_tower.vision_model.", "model.vision_tower."},
    {0},
};

static const prefix_change qwen_vl_renames[] = {{"model.layers.", "model.language_model.layers."},
                                                {0}};

static const architecture architectures[] = {
    {.model_types = "llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 "
                    "gemma3_text phi phi3 olmo2 olmo3 olmoe granite cohere starcoder2 stablelm "
                    "smollm3 deepseek_v3 gpt_oss glm4 opt bart mbart marian",
     .base_prefix = "model."},
    {.model_types = "gemma3 llava", .base_prefix = "model.", .renames = llava_renames},
    {.model_types = "qwen2_vl qwen2_5_vl", .base_prefix = "model.", .renames = qwen_vl_renames},
    {.model_types = "gpt2 openai-gpt", .base_prefix = "transformer.", .has_conv1d = true},
    {.model_types = "gpt_bigcode gpt_neo gptj bloom mpt", .base_prefix = "transformer."},
    {.model_types = "gpt_neox", .base_prefix = "gpt_neox."},
    {.model_types = "t5 mt5 umt5", .base_prefix = "transformer.", .full_precision = "wo"},
    {.model_types = "whisper", .base_prefix = "model.", .head = "proj_out"},
    {.model_types = "bert", .base_prefix = "bert.", .head = "cls.predictions.decoder"},
    {.model_types = "deberta-v2", .base_prefix = "deberta.", .head = "cls.predictions.decoder"},
    {.model_types = "roberta xlm-roberta", .base_prefix = "roberta.", .head = "lm_head.decoder"},
    {.model_types = "mpnet", .base_prefix = "mpnet.", .head = "lm_head.decoder"},
    {.model_types = "distilbert", .base_prefix = "distilbert.", .head = "vocab_projector"},
    {.model_types = "electra", .base_prefix = "electra.", .head = "generator_lm_head"},
    {.model_types = "modernbert", .base_prefix = "model.", .head = "decoder"},
};

/* Whether the first `length` bytes of `path` end with whole parts that are one of the words. */
static bool is_listed(const char *words, const char *path, size_t length) {
    while (words && *words) {
        const size_t size = strcspn(words, " ");
        if (size <= length && memcmp(words, path + length - size, size) == 0 &&
            (size == length || path[length - size - 1] == '.'))
            return true;
        words += size + (words[size] == ' ');
    }
    return false;
}

static bool is_weight_of(const char *words, const stored_tensor *tensor) {
    return ends_with(tensor->name, WEIGHT_SUFFIX) &&
           is_listed(words, tensor->name, length_without(tensor->name, WEIGHT_SUFFIX));
}

/* Whether the module's bias, if it has one, could belong to outputs along that axis. */
static bool bias_fits(const kbit_checkpoint *model, const stored_tensor *weight, int axis) {
    const stored_tensor *bias = model_tensor_beside(
        model, weight->name, length_without(weight->name, WEIGHT_SUFFIX), BIAS_SUFFIX);
    return !bias || (bias->dtype && bias->count == weight->shape[axis]);
}

static bool looks_like_conv1d_model(const kbit_checkpoint *model) {
    for (size_t i = 0; i < model->tensor_count; i++) {
        const stored_tensor *tensor = &model->tensors[i];
        if (tensor->rank == 2 && is_weight_of(CONV1D_LAYERS, tensor) &&
            !bias_fits(model, tensor, 0) && bias_fits(model, tensor, 1))
            return true;
    }
    return json_object_get(model->metadata, CONV1D_METADATA_KEY) != NULL;
}

void model_identify_architecture(kbit_checkpoint *model) {
    const char *type = json_text_of(model->config, "model_type");
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        if (is_listed(architectures[i].model_types, type, strlen(type)))
            model->architecture = &architectures[i];
    model->has_conv1d =
        model->architecture ? model->architecture->has_conv1d : looks_like_conv1d_model(model);
}

const char *model_head_paths(const kbit_checkpoint *model) {
    if (!model->architecture)
        return LIKELY_HEADS;
    return model->architecture->head ? model->architecture->head : "lm_head";
}

static prefix_change change_for(const architecture *known, const char *path) {
    for (const prefix_change *change = known->renames; change && change->stored; change++)
        if (starts_with(path, change->stored))
            return *change;
    return starts_with(path, known->base_prefix) ? (prefix_change){known->base_prefix, ""}
                                                 : (prefix_change){"", known->base_prefix};
}

void module_paths_of(const kbit_checkpoint *model, const stored_tensor *weight,
                     module_paths *paths) {
    const int length = (int)length_without(weight->name, WEIGHT_SUFFIX);
    snprintf(paths->forms[0], MODULE_PATH_BYTES, "%.*s", length, weight->name);
    paths->forms[1][0] = '\0';
    if (!model->architecture)
        return;
    const prefix_change change = change_for(model->architecture, paths->forms[0]);
    const int dropped = (int)strlen(change.stored);
    snprintf(paths->forms[1], MODULE_PATH_BYTES, "%s%.*s", change.loaded, length - dropped,
             weight->name + dropped);
}

bool is_conv1d(const kbit_checkpoint *model, const stored_tensor *weight) {
    const int rank = weight->module >= 0 ? model->modules[weight->module].rank : weight->rank;
    return model->has_conv1d && rank == 2 && is_weight_of(CONV1D_LAYERS, weight);
}

static bool is_expert(const stored_tensor *tensor) {
    if (tensor->rank == 3)
        return strstr(tensor->name, "expert") || strstr(tensor->name, "moe");
    const char *experts = strstr(tensor->name, "experts.");
    return experts && isdigit((unsigned char)experts[strlen("experts.")]);
}

static bool looks_like_embedding(const stored_tensor *weight) {
    const char *last_part = weight->name + length_without(weight->name, WEIGHT_SUFFIX);
    while (last_part > weight->name && last_part[-1] != '.')
        last_part--;
    return strstr(last_part, "emb") || strstr(weight->name, "embeddings.");
}

kbit_choice default_choice(const kbit_checkpoint *model, const stored_tensor *tensor) {
    const architecture *known = model->architecture;
    if (is_expert(tensor))
        return KBIT_CHOICE_EXPERTS;
    if (tensor->rank != 2 || !tensor->dtype || tensor->count == 0 ||
        !ends_with(tensor->name, WEIGHT_SUFFIX) || is_weight_of(BUILT_IN_LAYERS, tensor))
        return KBIT_CHOICE_OTHER;
    if (is_weight_of(HEADS, tensor) || is_weight_of(model_head_paths(model), tensor))
        return KBIT_CHOICE_HEAD;
    if (is_weight_of(EMBEDDINGS, tensor) || (!known && looks_like_embedding(tensor)))
        return KBIT_CHOICE_EMBEDDING;
    if (is_weight_of(ROUTERS, tensor))
        return KBIT_CHOICE_ROUTER;
    if (known && is_weight_of(known->full_precision, tensor))
        return KBIT_CHOICE_FULL_PRECISION;
    const bool conv1d = is_conv1d(model, tensor);
    if (!bias_fits(model, tensor, conv1d ? 1 : 0))
        return KBIT_CHOICE_OTHER;
    return conv1d ? KBIT_CHOICE_CONV1D : KBIT_CHOICE_LINEAR;
}
