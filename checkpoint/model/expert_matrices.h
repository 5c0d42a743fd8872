/* The weights of a mixture's experts. In 4 bits each matrix of each expert is a module of its own,
 * P.<expert>.<name>. Dense, a layer's experts may also be stacked in tensors of three dimensions.
 */
#ifndef KBIT_CHECKPOINT_EXPERT_MATRICES_H
#define KBIT_CHECKPOINT_EXPERT_MATRICES_H

#include "checkpoint/model/architecture.h"
#include "checkpoint/model/derived.h"

/* How a stacked tensor divides into matrices of [n, k]. */
typedef struct {
    const stored_tensor *tensor;
    const char *names[2]; /* of an expert's matrices in it, which follow each other */
    int per_expert;
    bool transposed; /* each expert is stored as [k, per_expert * n] */
    int64_t count;   /* of matrices */
    int64_t n, k;
} stack_layout;

/* One of those matrices, as a derived tensor. Do not copy it. */
typedef struct {
    derivation reader; /* first, so that it leads back here */
    const kbit_checkpoint *model;
    stack_layout stack;
    int64_t index;
    int64_t shape[2];
    char name[MODULE_PATH_BYTES];
    stored_tensor tensor;
} expert_matrix;

/* The description's `experts`, or "" if the model's cannot be loaded in 4 bits. */
const char *experts_layout(const kbit_checkpoint *model);

/* Whether a quantized model has its experts as plain linear layers, though a dense one has them in
 * transposed stacks. Llama 4 does. */
static inline bool has_linear_experts(const kbit_checkpoint *model) {
    return same_text(experts_layout(model), "linear");
}

/* Writes P, in MODULE_PATH_BYTES, if the tensor is named as an expert's matrix or a stack. */
bool experts_path(const stored_tensor *tensor, char *path);

/* False unless the tensor is a stack in a known layout. Its type does not count. */
bool find_stack_layout(const kbit_checkpoint *model, const stored_tensor *tensor, bool *transposed);

/* The same for a stack of floats. */
bool stack_layout_of(const kbit_checkpoint *model, const stored_tensor *tensor,
                     stack_layout *stack);

void expert_matrix_at(const kbit_checkpoint *model, const stack_layout *stack, int64_t index,
                      expert_matrix *matrix);

/* Finds the part of a stack in `model` that another model stores as `weight`. */
bool find_expert_matrix(const kbit_checkpoint *model, const stored_tensor *weight,
                        expert_matrix *matrix);

#endif
