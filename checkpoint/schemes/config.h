#ifndef KBIT_CHECKPOINT_CONFIG_H
#define KBIT_CHECKPOINT_CONFIG_H

#include "checkpoint/json/text_buffer.h"
#include "checkpoint/model/model.h"

/* Writes the model's config.json with the keys of `changes` replaced, added, or removed where the
 * value is null. Every other value keeps its spelling, NaN and huge integers included. Under
 * TEXT_CONFIG_KEY are the changes for that object, if config.json has it. */
kbit_status config_rewrite(const kbit_checkpoint *model, json_t *changes, text_buffer *text);

/* Notes a new value, which it takes over, for a setting that model_config_value reads. */
kbit_status config_change(const kbit_checkpoint *model, json_t *changes, const char *key,
                          json_t *value);

#endif
