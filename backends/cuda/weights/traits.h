#ifndef KBIT_CUDA_WEIGHTS_TRAITS_H
#define KBIT_CUDA_WEIGHTS_TRAITS_H

#include "common/numerics/formats.h"

/* What the table of pairs and the decoder of scales know. */
enum { CUDA_TRAITS = TRAIT_LOW_NIBBLE_FIRST | TRAIT_BYTE_SCALES | TRAIT_NESTED_OFFSETS };

#endif
