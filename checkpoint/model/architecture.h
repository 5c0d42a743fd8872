/* What transformers makes of a model's tensors, which the files themselves do not say. */
#ifndef KBIT_CHECKPOINT_ARCHITECTURE_H
#define KBIT_CHECKPOINT_ARCHITECTURE_H

#include "checkpoint/model/model.h"

/* In the metadata of a quantized model whose config.json would not reveal its Conv1D layers. */
#define CONV1D_METADATA_KEY "kbit_conv1d"

typedef struct {
    const char *stored, *loaded;
} prefix_change;

/* Lists are words between spaces. A word names a module by the end of its path. */
typedef struct architecture {
    const char *model_types;
    const char *base_prefix; /* what a class with a head puts before the base model's modules */
    const char *head;        /* often tied to the embeddings, and then in no file */
    const char *full_precision;
    bool has_conv1d;
    const prefix_change *renames; /* what transformers changes as it loads; ends with {0} */
} architecture;

/* A module's path in the file, and the other that it may have once loaded, or "". */
enum { MODULE_PATH_FORMS = 2, MODULE_PATH_BYTES = MAX_NAME_BYTES + 64 };
typedef struct {
    char forms[MODULE_PATH_FORMS][MODULE_PATH_BYTES];
} module_paths;

/* Sets the model's `architecture` and `has_conv1d`. */
void model_identify_architecture(kbit_checkpoint *model);

/* The head's path, or the paths that it may have if the architecture is unknown. */
const char *model_head_paths(const kbit_checkpoint *model);

void module_paths_of(const kbit_checkpoint *model, const stored_tensor *weight,
                     module_paths *paths);

/* Whether that module's dense weights are [k, n]. */
bool is_conv1d(const kbit_checkpoint *model, const stored_tensor *weight);

/* For a tensor of two or more dimensions in a dense model. */
kbit_choice default_choice(const kbit_checkpoint *model, const stored_tensor *tensor);

#endif
