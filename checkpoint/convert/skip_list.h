/* How config.json tells the loader which linear layers are dense. */
#ifndef KBIT_CHECKPOINT_SKIP_LIST_H
#define KBIT_CHECKPOINT_SKIP_LIST_H

#include "checkpoint/model/model.h"

/* The value of llm_int8_skip_modules: null where the loader's defaults give these choices. */
kbit_status make_skip_list(const kbit_checkpoint *model, const kbit_quantize_options *options,
                           const kbit_choice *choices, json_t **list);

#endif
