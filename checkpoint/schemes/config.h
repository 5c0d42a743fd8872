#ifndef KBIT_CHECKPOINT_CONFIG_H
#define KBIT_CHECKPOINT_CONFIG_H

#include "checkpoint/json/text_buffer.h"
#include "checkpoint/model/model.h"

#define QUANTIZATION_KEY "quantization_config"

/* Writes the model's config.json with the keys of `changes` replaced, added, or removed where the
 * value is null. Every other value keeps its spelling, NaN and huge integers included. */
kbit_status config_rewrite(const kbit_checkpoint *model, json_t *changes, text_buffer *text);

#endif
