/* What a model's description, or else the names and shapes, say about each of its tensors. */
#ifndef KBIT_CHECKPOINT_ARCHITECTURE_H
#define KBIT_CHECKPOINT_ARCHITECTURE_H

#include "checkpoint/model/description.h"

/* In the metadata of a quantized model whose config.json would not reveal its Conv1D layers. */
#define CONV1D_METADATA_KEY "kbit_conv1d"

/* A module's path in the file, and the other that it may have once loaded, or "". */
enum { MODULE_PATH_FORMS = 2, MODULE_PATH_BYTES = MAX_NAME_BYTES + 128 };
typedef struct {
    char forms[MODULE_PATH_FORMS][MODULE_PATH_BYTES];
    bool is_renamed; /* the second is then its only one; otherwise the base prefix is all they
                        differ in */
} module_paths;

/* Sets the model's `architecture`, `vocabulary` and `has_conv1d`. */
kbit_status model_identify_architecture(kbit_checkpoint *model);

/* The usual class's heads, or the paths that a head may have if the architecture is unknown. */
const char *model_head_paths(const kbit_checkpoint *model);

void module_paths_of(const kbit_checkpoint *model, const stored_tensor *weight,
                     module_paths *paths);

/* Whether one of the list's templates is the module's path once it is loaded. */
bool is_module_listed(const char *list, const module_paths *paths);

/* Whether that module's dense weights are [k, n]. */
bool is_conv1d(const kbit_checkpoint *model, const stored_tensor *weight);

/* Whether it is a matrix that no description has, and that is judged by its name. */
bool is_undescribed(const kbit_checkpoint *model, const stored_tensor *tensor);

/* Whether it is the matrix that gives the logits of the vocabulary. */
bool is_output_head(const kbit_checkpoint *model, const stored_tensor *weight);

/* The embeddings that the head shares if it is tied, or NULL. */
const stored_tensor *tied_embeddings(const kbit_checkpoint *model);

/* The weights of the layer that transformers leaves dense for being the last, or NULL. */
const stored_tensor *spared_last_layer(const kbit_checkpoint *model);

/* For a tensor of two or more dimensions in a dense model. It ignores spared_last_layer. */
kbit_choice default_choice(const kbit_checkpoint *model, const stored_tensor *tensor);

#endif
