#include "checkpoint/convert/restack.h"

#include <stdio.h>

#include "checkpoint/model/expert_matrices.h"

typedef struct {
    derivation reader; /* first, so that it leads back here */
    const kbit_checkpoint *model;
    const stored_tensor *parts; /* matrices of one shape, each expert's in turn */
    bool transposed;            /* an expert's parts then lie side by side */
    int per_expert;
    int64_t shape[3];
} expert_stack;

/* One layer's experts, on their way into stacks. */
typedef struct {
    dense_view *view;
    kbit_checkpoint loose; /* the view as it was */
    bool *is_stacked;      /* for each of its tensors */
    char path[MODULE_PATH_BYTES];
    int64_t experts;
} expert_layer;

static kbit_status read_part(const expert_stack *stack, const stored_tensor *part, int64_t first,
                             int64_t rows, kbit_dtype dtype, void *dst) {
    const int64_t n = part->shape[0];
    const int64_t k = part->shape[1];
    if (!stack->transposed)
        return model_read_values(stack->model, part, first * k, rows * k, dtype, dst);
    const size_t size = kbit_dtype_size(dtype);
    char *values = malloc(part->count * size);
    if (!values)
        return OUT_OF_MEMORY();
    const kbit_status status = model_read_values(stack->model, part, 0, part->count, dtype, values);
    if (status == KBIT_OK)
        transpose_window(dst, stack->shape[2], values + first * size, k, n, rows, size);
    free(values);
    return status;
}

static kbit_status read_rows(const derivation *reader, int64_t first, int64_t rows,
                             kbit_dtype dtype, void *dst) {
    const expert_stack *stack = (const expert_stack *)reader;
    const int64_t part_rows = stack->parts->shape[stack->transposed];
    const int abreast = stack->transposed ? stack->per_expert : 1;
    for (int64_t done = 0, count; done < rows; done += count) {
        const int64_t row = (first + done) % part_rows;
        count = (int64_t)smaller(rows - done, part_rows - row);
        const stored_tensor *parts = &stack->parts[(first + done) / part_rows * abreast];
        for (int i = 0; i < abreast; i++)
            TRY(read_part(stack, &parts[i], row, count, dtype,
                          (char *)dst + (done * stack->shape[2] + i * parts->shape[0]) *
                                            kbit_dtype_size(dtype)));
    }
    return KBIT_OK;
}

static const stored_tensor *find_part(const kbit_checkpoint *model, const char *path,
                                      int64_t expert, const char *name) {
    char suffix[64];
    snprintf(suffix, sizeof suffix, ".%lld.%s" WEIGHT_SUFFIX, (long long)expert, name);
    return model_tensor_beside(model, path, strlen(path), suffix);
}

static kbit_status gather_parts(const expert_layer *layer, const char *const *names, int per_expert,
                                stored_tensor *parts) {
    for (int64_t i = 0; i < layer->experts * per_expert; i++) {
        const char *name = names[i % per_expert];
        const stored_tensor *part = find_part(&layer->loose, layer->path, i / per_expert, name);
        if (!part || !part->dtype || part->rank != 2 || part->count == 0 ||
            (i > 0 && memcmp(part->shape, parts->shape, 2 * sizeof *part->shape) != 0))
            return MALFORMED(
                "%s: the expert '%s.%lld.%s' is missing, or is not shaped as the others are",
                layer->loose.path, layer->path, (long long)(i / per_expert), name);
        parts[i] = *part;
        layer->is_stacked[part - layer->loose.tensors] = true;
    }
    return KBIT_OK;
}

static kbit_status add_stack(const expert_layer *layer, const char *suffix,
                             const char *const *names, int per_expert) {
    dense_view *view = layer->view;
    expert_stack *stack = dense_view_alloc(view, sizeof *stack);
    stored_tensor *parts = dense_view_alloc(view, layer->experts * per_expert * sizeof *parts);
    const char *name = dense_view_name(view, layer->path, strlen(layer->path), suffix);
    if (!stack || !parts || !name)
        return OUT_OF_MEMORY();
    TRY(gather_parts(layer, names, per_expert, parts));
    const bool transposed =
        same_text(experts_layout(&view->model), "transposed") || has_linear_experts(&view->model);
    const int64_t n = parts->shape[0] * per_expert;
    const int64_t k = parts->shape[1];
    *stack = (expert_stack){{read_rows}, &view->model,
                            parts,       transposed,
                            per_expert,  {layer->experts, transposed ? k : n, transposed ? n : k}};
    return dense_view_add(
        view, derived_tensor(parts, name, parts->dtype, stack->shape, 3, &stack->reader));
}

static kbit_status stack_layer(expert_layer *layer) {
    const kbit_checkpoint *model = &layer->loose;
    for (layer->experts = 1; find_part(model, layer->path, layer->experts, "down_proj");)
        layer->experts++;
    TRY(add_stack(layer, ".down_proj", (const char *[]){"down_proj"}, 1));
    /* In a transposed stack the rows of gate and up take turns, so the two are one module. */
    if (find_part(model, layer->path, 0, "gate_up_proj") ||
        same_text(experts_layout(model), "transposed"))
        return add_stack(layer, ".gate_up_proj", (const char *[]){"gate_up_proj"}, 1);
    if (find_part(model, layer->path, 0, "gate_proj"))
        return add_stack(layer, ".gate_up_proj", (const char *[]){"gate_proj", "up_proj"}, 2);
    return add_stack(layer, ".up_proj", (const char *[]){"up_proj"}, 1);
}

/* Writes the path of its layer's experts. */
static bool needs_stacking(const kbit_checkpoint *model, const stored_tensor *tensor, char *path) {
    return tensor->rank == 2 && experts_path(tensor, path) &&
           (!same_text(experts_layout(model), "separate") ||
            find_part(model, path, 0, "gate_up_proj"));
}

static kbit_status stack_layers(expert_layer *layer) {
    const kbit_checkpoint *model = &layer->loose;
    for (size_t i = 0; i < model->tensor_count; i++) {
        const stored_tensor *tensor = &model->tensors[i];
        char path[MODULE_PATH_BYTES];
        if (!needs_stacking(model, tensor, path)) {
            TRY(dense_view_add(layer->view, *tensor));
            continue;
        }
        if (!same_text(path, layer->path)) {
            memcpy(layer->path, path, strlen(path) + 1);
            TRY(stack_layer(layer));
        }
        if (!layer->is_stacked[i])
            return MALFORMED(
                "%s: the expert '%s.%lld.down_proj' is missing, or '%s' is one too many",
                model->path, path, (long long)layer->experts, tensor->name);
    }
    return model_sort_tensors(&layer->view->model);
}

kbit_status restack_experts(dense_view *view) {
    kbit_checkpoint *model = &view->model;
    if (!model->is_unpacked || !*experts_layout(model))
        return KBIT_OK;
    expert_layer layer = {.view = view,
                          .loose = *model,
                          .is_stacked = dense_view_alloc(view, model->tensor_count + 1)};
    if (!layer.is_stacked)
        return OUT_OF_MEMORY();
    model->tensors = NULL;
    model->tensor_count = model->bytes = 0;
    const kbit_status status = stack_layers(&layer);
    free(layer.loose.tensors);
    return status;
}
