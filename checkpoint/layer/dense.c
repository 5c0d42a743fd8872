#include "checkpoint/layer/dense.h"

#include "checkpoint/model/expert_matrices.h"

static kbit_status load(const kbit_checkpoint *model, const stored_module *module,
                        loaded_layer *loaded) {
    return device_pool_load_values(&loaded->pool, model, module->codes, loaded->layer.dtype,
                                   module->is_transposed, &loaded->layer.dense);
}

static const scheme dense_scheme = {.load = load};

static bool is_tied_head(const kbit_checkpoint *model, const char *name) {
    const architecture *known = model->architecture;
    module_paths paths;
    module_paths_of(model, &(stored_tensor){.name = name}, &paths);
    return known && is_module_listed(known->heads, &paths) &&
           !json_is_false(json_object_get(model->config, "tie_word_embeddings"));
}

static const stored_tensor *find_weights(const kbit_checkpoint *model, const char *name) {
    const stored_tensor *found = model_tensor_beside(model, name, strlen(name), WEIGHT_SUFFIX);
    if (found)
        return found;
    found = model_tensor(model, name);
    if (found)
        return found->rank == 3 ? found : NULL;
    return is_tied_head(model, name) ? tied_embeddings(model) : NULL;
}

kbit_status find_dense_module(const kbit_checkpoint *model, const char *name,
                              stored_module *module) {
    const stored_tensor *weights = strlen(name) > MAX_NAME_BYTES ? NULL : find_weights(model, name);
    if (!weights)
        return FAIL(KBIT_ERROR_ARGUMENT, "the checkpoint has no layer named '%s'%s", name,
                    model_tensor(model, name) ? ": that is the name of a tensor" : "");
    stack_layout stack;
    const bool is_stack = stack_layout_of(model, weights, &stack);
    if (!weights->dtype || (weights->rank != 2 && !is_stack))
        return FAIL(KBIT_ERROR_ARGUMENT,
                    "tensor '%s' is neither a matrix of f32, f16 or bf16, nor a stack of experts",
                    weights->name);
    const bool is_transposed = is_stack ? stack.transposed : is_conv1d(model, weights);
    const int64_t *matrix = weights->shape + weights->rank - 2;
    const char *bias_suffix = same_text(weights->name, name) ? STACK_BIAS_SUFFIX : BIAS_SUFFIX;
    *module = (stored_module){.scheme = &dense_scheme,
                              .format = KBIT_FORMAT_DENSE,
                              .dtype = weights->dtype,
                              .shape = weights->shape,
                              .rank = weights->rank,
                              .is_transposed = is_transposed,
                              .n = (is_stack ? weights->shape[0] : 1) * matrix[is_transposed],
                              .k = matrix[!is_transposed],
                              .codes = weights,
                              .bias = model_tensor_beside(model, name, strlen(name), bias_suffix)};
    const stored_tensor *bias = module->bias;
    if (bias && (!bias->dtype || bias->count != module->n))
        return MALFORMED("%s: layer '%s' has %lld outputs, but a bias of %lld values of %s",
                         model->path, name, (long long)module->n, (long long)bias->count,
                         bias->type);
    return KBIT_OK;
}
