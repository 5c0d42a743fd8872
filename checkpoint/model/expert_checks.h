#ifndef KBIT_CHECKPOINT_EXPERT_CHECKS_H
#define KBIT_CHECKPOINT_EXPERT_CHECKS_H

#include "checkpoint/model/model.h"

/* In one layer; 0 if config.json does not say. */
int64_t model_expert_count(const kbit_checkpoint *model);

/* If the tensor is one expert's matrix, names a neighbour that is missing or of another shape. */
kbit_status check_expert(const kbit_checkpoint *model, const stored_tensor *weight);

/* The same for every quantized module. */
kbit_status check_experts(const kbit_checkpoint *model);

#endif
