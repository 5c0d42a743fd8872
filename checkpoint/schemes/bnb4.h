/* bitsandbytes' NF4 and FP4: codes, plain or nested scales, codebooks and a JSON state. */
#ifndef KBIT_CHECKPOINT_BNB4_H
#define KBIT_CHECKPOINT_BNB4_H

#include "checkpoint/schemes/scheme.h"
#include "common/numerics/formats.h"

/* These follow the name of the codes. */
#define ABSMAX_SUFFIX ".absmax"
#define CODEBOOK_SUFFIX ".quant_map"
#define NESTED_ABSMAX_SUFFIX ".nested_absmax"
#define NESTED_CODEBOOK_SUFFIX ".nested_quant_map"
#define STATE_INFIX ".quant_state.bitsandbytes__"

enum { CODEBOOK4_SIZE = 16, CODEBOOK8_SIZE = 256 };

/* `format` is one of the 4-bit ones. */
const weight_format *bnb4_weight_format(kbit_format format);
const char *bnb4_state_suffix(kbit_format format);

extern const scheme bnb4_scheme;

/* A module without codebooks gets the standard ones. */
kbit_status load_weight4(const kbit_checkpoint *model, const stored_module *module,
                         loaded_layer *loaded);

#endif
