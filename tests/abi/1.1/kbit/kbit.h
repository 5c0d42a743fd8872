/* kbit: low-bit kernels behind one op table. Applications include this header and link -lkbit. */
#ifndef KBIT_KBIT_H
#define KBIT_KBIT_H

#include "kbit/adopt.h"
#include "kbit/base.h"
#include "kbit/context.h"
#include "kbit/gpus.h"
#include "kbit/memory.h"
#include "kbit/ops.h"

#endif
