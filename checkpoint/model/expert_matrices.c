#include "checkpoint/model/expert_matrices.h"

#include <stdio.h>

#include "checkpoint/model/path_template.h"

#define SEPARATE_MATRICES                                                                          \
    "experts.#.gate_proj experts.#.up_proj experts.#.down_proj experts.#.gate_up_proj "            \
    "experts.#.w1 experts.#.w2 experts.#.w3"

typedef struct {
    const char *ending; /* in place of "experts" at the end of P */
    const char *down;   /* the same for the layer's second stack, or NULL if this is it */
    bool is_gated;
} stack_name;

static const stack_name stack_names[] = {
    {"experts.gate_up_proj", "experts.down_proj", true},
    {"experts.up_proj", "experts.down_proj", false},
    {"experts.down_proj", NULL, false},
    {"input_linear.weight", "output_linear.weight", true},
    {"output_linear.weight", NULL, false},
};

const char *experts_layout(const kbit_checkpoint *model) {
    const architecture *known = model->architecture;
    const char *layout = known ? known->experts : "";
    for (size_t i = 0; known && !*layout && i < known->inner_count; i++)
        layout = json_text_of(known->inner[i], "experts");
    return same_text(layout, "dense") ? "" : layout;
}

static const stack_name *stack_name_of(const stored_tensor *tensor) {
    for (size_t i = 0; tensor->rank == 3 && i < COUNT_OF(stack_names); i++)
        if (ending_fit(stack_names[i].ending, span_of(tensor->name)))
            return &stack_names[i];
    return NULL;
}

bool experts_path(const stored_tensor *tensor, char *path) {
    const stack_name *stacked = stack_name_of(tensor);
    const char *name = tensor->name;
    if (stacked)
        return snprintf(path, MODULE_PATH_BYTES, "%.*sexperts",
                        (int)length_without(name, stacked->ending), name) > 0;
    const text_span module = {name, name + length_without(name, WEIGHT_SUFFIX)};
    if (!*module.end || !ending_fit(SEPARATE_MATRICES, module))
        return false;
    snprintf(path, MODULE_PATH_BYTES, "%.*s", (int)(module.end - name), name);
    *strrchr(path, '.') = '\0';
    *strrchr(path, '.') = '\0';
    return true;
}

static bool is_stack(const stored_tensor *tensor) {
    return tensor && tensor->rank == 3 && tensor->count > 0;
}

/* A layer's two stacks tell each other's layout, unless the experts are square and have no gate. */
bool find_stack_layout(const kbit_checkpoint *model, const stored_tensor *tensor,
                       bool *transposed) {
    const stack_name *own = stack_name_of(tensor);
    if (!own)
        return false;
    const size_t stem = length_without(tensor->name, own->ending);
    for (const stack_name *name = stack_names; name < stack_names + COUNT_OF(stack_names); name++) {
        if (!name->down || (name != own && !same_text(name->down, own->ending)))
            continue;
        const stored_tensor *up = model_tensor_beside(model, tensor->name, stem, name->ending);
        const stored_tensor *down = model_tensor_beside(model, tensor->name, stem, name->down);
        if (!is_stack(up) || !is_stack(down) || up->shape[0] != down->shape[0])
            continue;
        const int parts = name->is_gated ? 2 : 1;
        const int64_t *a = up->shape + 1;
        const int64_t *b = down->shape + 1;
        const bool upright = a[0] % parts == 0 && a[0] / parts == b[1] && a[1] == b[0];
        const bool turned = a[1] % parts == 0 && a[1] / parts == b[0] && a[0] == b[1];
        *transposed = !upright || same_text(experts_layout(model), "transposed");
        return *transposed ? turned : upright;
    }
    return false;
}

bool stack_layout_of(const kbit_checkpoint *model, const stored_tensor *tensor,
                     stack_layout *stack) {
    const stack_name *name = stack_name_of(tensor);
    *stack = (stack_layout){.tensor = tensor, .per_expert = 1};
    if (!name || !tensor->dtype || !find_stack_layout(model, tensor, &stack->transposed))
        return false;
    if (!name->is_gated) {
        stack->names[0] = name->down ? "up_proj" : "down_proj";
    } else if (same_text(experts_layout(model), "transposed")) {
        stack->names[0] = "gate_up_proj"; /* whose rows take turns */
    } else {
        stack->names[0] = "gate_proj";
        stack->names[1] = "up_proj";
        stack->per_expert = 2;
    }
    stack->count = tensor->shape[0] * stack->per_expert;
    stack->n = tensor->shape[stack->transposed ? 2 : 1] / stack->per_expert;
    stack->k = tensor->shape[stack->transposed ? 1 : 2];
    return true;
}

static kbit_status read_matrix_rows(const derivation *reader, int64_t first, int64_t rows,
                                    kbit_dtype dtype, void *dst) {
    const expert_matrix *matrix = (const expert_matrix *)reader;
    const stack_layout *stack = &matrix->stack;
    if (!stack->transposed)
        return model_read_values(matrix->model, stack->tensor,
                                 (matrix->index * stack->n + first) * stack->k, rows * stack->k,
                                 dtype, dst);
    const int64_t columns = stack->per_expert * stack->n;
    const size_t size = kbit_dtype_size(dtype);
    char *expert = malloc(stack->k * columns * size);
    if (!expert)
        return OUT_OF_MEMORY();
    const kbit_status status = model_read_values(
        matrix->model, stack->tensor, matrix->index / stack->per_expert * stack->k * columns,
        stack->k * columns, dtype, expert);
    const int64_t column = matrix->index % stack->per_expert * stack->n + first;
    if (status == KBIT_OK)
        transpose_window(dst, stack->k, expert + column * size, columns, stack->k, rows, size);
    free(expert);
    return status;
}

void expert_matrix_at(const kbit_checkpoint *model, const stack_layout *stack, int64_t index,
                      expert_matrix *matrix) {
    matrix->reader.read_rows = read_matrix_rows;
    matrix->model = model;
    matrix->stack = *stack;
    matrix->index = index;
    matrix->shape[0] = stack->n;
    matrix->shape[1] = stack->k;
    experts_path(stack->tensor, matrix->name);
    const size_t length = strlen(matrix->name);
    snprintf(matrix->name + length, sizeof matrix->name - length, ".%lld.%s" WEIGHT_SUFFIX,
             (long long)(index / stack->per_expert), stack->names[index % stack->per_expert]);
    matrix->tensor = derived_tensor(stack->tensor, matrix->name, stack->tensor->dtype,
                                    matrix->shape, 2, &matrix->reader);
}

bool find_expert_matrix(const kbit_checkpoint *model, const stored_tensor *weight,
                        expert_matrix *matrix) {
    char path[MODULE_PATH_BYTES];
    if (stack_name_of(weight) || !experts_path(weight, path))
        return false;
    const long long expert = strtoll(weight->name + strlen(path) + 1, NULL, 10);
    for (size_t i = 0; i < COUNT_OF(stack_names); i++) {
        const stored_tensor *tensor = model_tensor_beside(
            model, path, length_without(path, "experts"), stack_names[i].ending);
        stack_layout stack;
        if (!tensor || !stack_layout_of(model, tensor, &stack) || expert >= tensor->shape[0])
            continue;
        for (int part = 0; part < stack.per_expert; part++) {
            expert_matrix_at(model, &stack, expert * stack.per_expert + part, matrix);
            if (same_text(matrix->name, weight->name))
                return true;
        }
    }
    return false;
}
