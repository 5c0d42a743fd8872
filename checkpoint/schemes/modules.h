/* Recognises a model's quantized modules by their tensors, in every scheme. */
#ifndef KBIT_CHECKPOINT_MODULES_H
#define KBIT_CHECKPOINT_MODULES_H

#include "checkpoint/model/model.h"

kbit_status model_find_modules(kbit_checkpoint *model);

#endif
