/* A sentence-transformers model keeps the weights of its later stages in sub-folders. */
#ifndef KBIT_CHECKPOINT_STAGES_H
#define KBIT_CHECKPOINT_STAGES_H

#include "checkpoint/support/support.h"

/* Whether the sub-folder `name` of a model's folder is one, as 2_Dense is and 4_bit is not. */
kbit_status is_model_stage(const char *folder, const char *name, bool *is_stage);

#endif
