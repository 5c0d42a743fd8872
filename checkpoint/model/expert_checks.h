#ifndef KBIT_CHECKPOINT_EXPERT_CHECKS_H
#define KBIT_CHECKPOINT_EXPERT_CHECKS_H

#include "checkpoint/model/model.h"

/* In one layer; 0 if config.json does not say. */
int64_t model_expert_count(const kbit_checkpoint *model);

/* Names a quantized expert that is missing, or whose shape differs from the others'. */
kbit_status check_experts(const kbit_checkpoint *model);

#endif
