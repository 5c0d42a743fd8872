/* A scheme is one way of storing a quantized module. Each has a file here, and a row in modules.c.
 */
#ifndef KBIT_CHECKPOINT_SCHEME_H
#define KBIT_CHECKPOINT_SCHEME_H

#include "checkpoint/model/device.h"

typedef struct {
    kbit_layer layer; /* first, so that the caller's pointer leads back here */
    kbit_weight4 weight;
    device_pool pool;
    bool is_exact; /* it must decode to its library's very bits, at whatever size */
} loaded_layer;

typedef struct scheme {
    /* Adds a module to the model if `codes` are the codes of one. */
    kbit_status (*recognise)(kbit_checkpoint *model, const stored_tensor *codes);
    /* Whether a tensor of that name is meaningless outside a module. */
    bool (*is_part_name)(const char *name);
    /* Puts all but the bias on the pool's device. */
    kbit_status (*load)(const kbit_checkpoint *model, const stored_module *module,
                        loaded_layer *loaded);
} scheme;

#define STACK_BIAS_SUFFIX "_bias"

#define BAD_MODULE(format, ...)                                                                    \
    MALFORMED("%s: module '%s' " format, model->path, module->name, __VA_ARGS__)

/* Appends a module, with its names, codes and bias. Its name is that of the codes without `suffix`.
 * Dense, its weights are named as the module and then `dense_suffix`. */
kbit_status module_add(kbit_checkpoint *model, const scheme *stored_as, const stored_tensor *codes,
                       const char *suffix, const char *dense_suffix, stored_module **added);

/* Frees the modules from that number on, and releases their tensors. */
void model_drop_modules(kbit_checkpoint *model, size_t first);

/* Marks a tensor as part of the newest module. */
kbit_status module_claim(kbit_checkpoint *model, stored_module *module, const stored_tensor *part);

/* The same for the tensor named `stem` and `suffix`, which must have `count` values of `type`. */
kbit_status module_claim_part(kbit_checkpoint *model, stored_module *module, const char *stem,
                              const char *suffix, const char *type, int64_t count,
                              const stored_tensor **part);

kbit_status module_set_shape(const kbit_checkpoint *model, stored_module *module,
                             const int64_t *shape, int rank);

#endif
