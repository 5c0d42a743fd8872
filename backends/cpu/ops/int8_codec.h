#ifndef KBIT_CPU_INT8_CODEC_H
#define KBIT_CPU_INT8_CODEC_H

#include "backends/cpu/threads/run.h"

/* The int8_quantize op, which needs no scratch. */
void cpu_int8_quantize_run(const cpu_run *run, const kbit_int8_quantize_args *args);

#endif
