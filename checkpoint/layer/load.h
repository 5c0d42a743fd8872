#ifndef KBIT_CHECKPOINT_LAYER_LOAD_H
#define KBIT_CHECKPOINT_LAYER_LOAD_H

#include "checkpoint/model/model.h"

/* For conversions: a layer that decodes to the very bits that the format's own library gives,
 * though it may be larger than the module. It has no bias. */
kbit_status layer_load_exactly(const kbit_checkpoint *model, const stored_module *module,
                               kbit_device *device, const kbit_layer **layer);

#endif
