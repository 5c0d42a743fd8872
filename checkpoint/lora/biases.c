#include "checkpoint/lora/biases.h"

#include "checkpoint/lora/change.h"
#include "checkpoint/model/derived.h"
#include "checkpoint/model/path_template.h"

typedef struct {
    const char *key, *layers, *model_types;
} bias_setting;

/* Other types have these keys too, for other sets of layers. */
static const bias_setting settings[] = {
    {"attention_bias", "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj",
     "llama qwen3 qwen3_moe gemma gemma2 gemma3_text granite smollm3 olmo2 olmo3 cohere"},
    {"mlp_bias", "mlp.gate_proj mlp.up_proj mlp.down_proj", "llama granite smollm3"},
};

static int path_length(const stored_tensor *weight) {
    return (int)length_without(weight->name, WEIGHT_SUFFIX);
}

static bool lacks_bias(const kbit_checkpoint *model, const stored_tensor *weight) {
    return !model_tensor_beside(model, weight->name, path_length(weight), BIAS_SUFFIX);
}

/* The index of the setting that would give the layer a bias, or -1. */
static int setting_for(const kbit_checkpoint *model, const stored_tensor *weight) {
    const text_span path = {weight->name, weight->name + path_length(weight)};
    for (int i = 0; weight->rank == 2 && weight->dtype && i < (int)COUNT_OF(settings); i++)
        if (lists_path(settings[i].model_types, json_text_of(model->config, "model_type")) &&
            ending_fit(settings[i].layers, path))
            return i;
    return -1;
}

typedef struct {
    derivation reader; /* first, so that it leads back here */
    stored_tensor tensor;
} zero_vector;

static kbit_status read_zeros(const derivation *reader, int64_t first, int64_t rows,
                              kbit_dtype dtype, void *dst) {
    (void)first;
    memset(dst, 0, rows * ((const zero_vector *)reader)->tensor.count * kbit_dtype_size(dtype));
    return KBIT_OK;
}

static kbit_status add_bias(lora_merge *merge, const stored_tensor *weight, lora_entry *factors) {
    const bool is_trained = factors && factors->b_bias;
    lora_addition *added;
    TRY(lora_add_tensor(merge, weight->name, path_length(weight), BIAS_SUFFIX, &added));
    zero_vector *zeros = added->memory = malloc(sizeof *zeros);
    if (!zeros)
        return OUT_OF_MEMORY();
    *zeros = (zero_vector){
        {read_zeros},
        derived_tensor(weight, added->name, weight->dtype, weight->shape, 1, &zeros->reader)};
    added->origin = added->values = &zeros->tensor;
    added->change = (lora_change){.factors = is_trained ? factors : NULL, .is_bias = is_trained};
    return KBIT_OK;
}

static kbit_status refuse_bias(const lora_adapter *adapter, const lora_entry *entry) {
    return CANNOT_MERGE(
        adapter->tensors->path,
        "lora_bias: module '%s' has no bias, and no setting of this model gives it one",
        entry->path);
}

kbit_status lora_add_biases(lora_merge *merge) {
    const kbit_checkpoint *model = merge->model;
    bool needed[COUNT_OF(settings)] = {false};
    for (size_t i = 0; i < model->tensor_count; i++) {
        const stored_tensor *weight = &model->tensors[i];
        const lora_change *change = &merge->changes[i];
        if (!change->factors || change->is_bias || !change->factors->b_bias ||
            !lacks_bias(model, weight))
            continue;
        const int setting = setting_for(model, weight);
        if (setting < 0)
            return refuse_bias(&merge->adapter, change->factors);
        needed[setting] = true;
        if (json_object_set(merge->config_changes, settings[setting].key, json_true()) != 0)
            return OUT_OF_MEMORY();
    }
    for (size_t i = 0; i < merge->addition_count; i++) {
        const lora_entry *head = merge->additions[i].change.factors;
        if (head && head->b_bias)
            return refuse_bias(&merge->adapter, head);
    }
    for (size_t i = 0; i < model->tensor_count; i++) {
        const int setting = setting_for(model, &model->tensors[i]);
        if (setting >= 0 && needed[setting] && lacks_bias(model, &model->tensors[i]))
            TRY(add_bias(merge, &model->tensors[i], merge->changes[i].factors));
    }
    return KBIT_OK;
}
