/* The slots of the op table. */
#ifndef KBIT_CPU_OPS_H
#define KBIT_CPU_OPS_H

#include "backends/cpu/threads/run.h"

#define CPU_DECLARE_OP(constant, name)                                                             \
    kbit_status cpu_##name(void *device, const kbit_##name##_args *args, kbit_call *call);
KBIT_OPS(CPU_DECLARE_OP)
#undef CPU_DECLARE_OP

cpu_weight4 cpu_weight4_from(const kbit_weight4 *weight);

#endif
