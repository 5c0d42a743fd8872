/* Which tensors to quantize. */
#ifndef KBIT_CHECKPOINT_SELECTION_H
#define KBIT_CHECKPOINT_SELECTION_H

#include "checkpoint/model/model.h"

static inline bool is_quantized_choice(kbit_choice choice) {
    return choice == KBIT_CHOICE_LINEAR || choice == KBIT_CHOICE_CONV1D ||
           choice == KBIT_CHOICE_EXPERT_LINEAR;
}

/* Whether an entry of `skip` or `include` stands for any of the model's modules. */
bool names_a_module(const kbit_checkpoint *model, const char *parts);

/* Fills in a choice for each tensor, 0 for those of fewer than two dimensions, and reports them. */
kbit_status choose_tensors(const kbit_checkpoint *model, const kbit_quantize_options *options,
                           kbit_choice *choices);

#endif
