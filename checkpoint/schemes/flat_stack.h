/* A stack of experts as one flat 4-bit tensor, as the state dict has it after kbit's
 * quantize_experts. It records neither its shape nor its type. */
#ifndef KBIT_CHECKPOINT_FLAT_STACK_H
#define KBIT_CHECKPOINT_FLAT_STACK_H

#include "checkpoint/schemes/scheme.h"

#define CODES_SUFFIX ".codes"

extern const scheme flat_stack_scheme;

/* Such a stack is a module only if config.json gives its shape. This names one that is not. */
kbit_status refuse_unread_stacks(const kbit_checkpoint *model);

#endif
