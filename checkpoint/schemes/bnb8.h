/* bitsandbytes' LLM.int8: codes, and a scale for each row. */
#ifndef KBIT_CHECKPOINT_BNB8_H
#define KBIT_CHECKPOINT_BNB8_H

#include "checkpoint/schemes/scheme.h"

/* These follow the name of the module. */
#define INT8_ABSMAX_SUFFIX ".SCB"
#define INT8_LAYOUT_SUFFIX ".weight_format"

/* The default of transformers. */
#define INT8_OUTLIER_THRESHOLD 6.0

extern const scheme bnb8_scheme;

#endif
