/* Weights that are not quantized, described as a module so that they load as one. */
#ifndef KBIT_CHECKPOINT_LAYER_DENSE_H
#define KBIT_CHECKPOINT_LAYER_DENSE_H

#include "checkpoint/schemes/scheme.h"

/* The module borrows everything, and has no name. Its `codes` are the weights. */
kbit_status find_dense_module(const kbit_checkpoint *model, const char *name,
                              stored_module *module);

#endif
