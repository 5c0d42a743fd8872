/* Recognises a model's quantized modules by their tensors, in every scheme. */
#ifndef KBIT_CHECKPOINT_MODULES_H
#define KBIT_CHECKPOINT_MODULES_H

#include "checkpoint/model/model.h"

kbit_status model_find_modules(kbit_checkpoint *model);

/* The module of that name, or NULL. */
const stored_module *model_module(const kbit_checkpoint *model, const char *name);

#endif
