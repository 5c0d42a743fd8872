/* lora_bias on a layer that has no bias, where config.json can give it one. */
#ifndef KBIT_CHECKPOINT_LORA_BIASES_H
#define KBIT_CHECKPOINT_LORA_BIASES_H

#include "checkpoint/lora/merge.h"

/* A setting gives a bias to every layer of its kind, so those without lora_bias get zeros. Where
 * there is no such setting, it names the layer. */
kbit_status lora_add_biases(lora_merge *merge);

#endif
