/* What transformers or diffusers makes of a model's tensors, which the files do not say.
 *
 * A description is a JSON object with the members of `architecture` below. They hold for the model
 * type's usual class, and `classes` maps lists of class names to the members that differ for them.
 * architectures.inc has one for each type; python/kbit/_architectures makes them. Paths are those
 * of the loaded model, as the templates of path_template.h. */
#ifndef KBIT_CHECKPOINT_DESCRIPTION_H
#define KBIT_CHECKPOINT_DESCRIPTION_H

#include "checkpoint/model/model.h"

enum { MAX_INNER_MODELS = 8 };

typedef struct architecture {
    const char *prefix;  /* the base model's path in a class with a head */
    json_t *kinds;       /* for each kind of matrix, such as "linear", the endings of its paths */
    json_t *renames;     /* from the starts of stored paths to those of loaded ones */
    const char *heads;   /* often tied, and then in no file */
    const char *tied_to; /* the embeddings, if tying does no more than share them with the head */
    const char *last;    /* the layer that owns the last parameter, which transformers spares */
    const char *dense;   /* tied layers, and those that are cut or joined as they load */
    const char *dense_in_int8; /* layers whose int8 scales would not be renamed with them */
    const char *experts;       /* "separate", "stacked", "transposed", "linear" or "dense" */
    bool is_explicit;          /* "explicit": the loader's own choice depends on the config */

    const char *usual_heads;
    bool is_for_class; /* config.json names a class, and it is described */
    json_t *description;
    json_t *inner[MAX_INNER_MODELS]; /* descriptions of the types in config.json's sub-configs */
    size_t inner_count;
} architecture;

/* Sets the model's `architecture`, if the table has it, and `vocabulary`. */
kbit_status model_look_up_architecture(kbit_checkpoint *model);

/* Replaces the model's `architecture`. It takes `description` over. */
kbit_status model_set_description(kbit_checkpoint *model, json_t *description);

void architecture_free(architecture *known);

bool is_diffusers_model(const kbit_checkpoint *model);

/* Whether config.json names a class, whose loader must agree with what is quantized. */
bool names_a_class(const kbit_checkpoint *model);

#endif
