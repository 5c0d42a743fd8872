/* What adapter_config.json says. */
#ifndef KBIT_CHECKPOINT_LORA_SETTINGS_H
#define KBIT_CHECKPOINT_LORA_SETTINGS_H

#include "checkpoint/lora/adapter.h"

/* Refuses, by name, any setting that a merge would not honour. */
kbit_status lora_read_settings(lora_adapter *adapter);

/* Whether Python would take the setting for true. */
bool lora_is_set(const lora_adapter *adapter, const char *key);

/* Whether target_parameters names the parameter. */
bool lora_targets_parameter(const lora_adapter *adapter, const char *name);

/* Whether the tensor is in modules_to_save, so that it is a copy which nothing is tied to. */
bool lora_saves_module_of(const lora_adapter *adapter, const char *name);

/* Sets the rank, alpha and scale of every entry that has a path. */
kbit_status lora_work_out_scales(lora_adapter *adapter);

#endif
