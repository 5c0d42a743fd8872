/* Which tensors to quantize, and how config.json tells transformers the same. */
#ifndef KBIT_CHECKPOINT_SELECTION_H
#define KBIT_CHECKPOINT_SELECTION_H

#include "checkpoint/model/model.h"

static inline bool is_quantized_choice(kbit_choice choice) {
    return choice == KBIT_CHOICE_LINEAR || choice == KBIT_CHOICE_CONV1D;
}

/* Fills in a choice for each tensor, 0 for those of fewer than two dimensions, and reports them. */
kbit_status choose_tensors(const kbit_checkpoint *model, const kbit_quantize_options *options,
                           kbit_choice *choices);

/* The value of llm_int8_skip_modules: null where transformers' defaults give these choices. */
kbit_status make_skip_list(const kbit_checkpoint *model, const kbit_choice *choices, json_t **list);

#endif
