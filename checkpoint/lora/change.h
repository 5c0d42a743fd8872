/* Matching one tensor of a model with the adapter's entries. */
#ifndef KBIT_CHECKPOINT_LORA_CHANGE_H
#define KBIT_CHECKPOINT_LORA_CHANGE_H

#include "checkpoint/lora/merge.h"

/* Appends an addition that has only its name: `length` bytes of `stem`, and then `suffix`. */
kbit_status lora_add_tensor(lora_merge *merge, const char *stem, int length, const char *suffix,
                            lora_addition **added);

/* Gives `change` whatever the entry has. `entry` may be NULL. */
kbit_status lora_take_entry(const lora_adapter *adapter, lora_entry *entry, lora_change *change);

kbit_status lora_find_change(const lora_merge *merge, const stored_tensor *tensor,
                             lora_change *change);

/* Once the ranks are known: checks that the factors fit, and sets the change's layout. */
kbit_status lora_fit_factors(const lora_merge *merge, const stored_tensor *tensor,
                             lora_change *change);

#endif
