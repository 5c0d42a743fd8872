/* What an adapter does to the two ends of a model, where config.json may have to follow. */
#ifndef KBIT_CHECKPOINT_LORA_HEADS_H
#define KBIT_CHECKPOINT_LORA_HEADS_H

#include "checkpoint/lora/merge.h"

/* Once each tensor has its change: adds the head of another task, parts a tied head from
 * embeddings that no longer equal it, and checks the shapes of replacements, which may change the
 * vocabulary or the number of labels. */
kbit_status lora_plan_heads(lora_merge *merge);

#endif
