/* The hooks by which this plugin takes int8 activations. */
#ifndef KBIT_CUDA_ROUNDED_PLAN_H
#define KBIT_CUDA_ROUNDED_PLAN_H

#include "backends/cuda/device.h"

kbit_status rounded_prepare(cuda_device *device);
bool cuda_gains_from_rounding(gpu_device *gpu, const matmul_params *product, const kbit_call *call);
kbit_status cuda_round_lines(gpu_device *gpu, const rounding_params *params, kbit_call *call);

#endif
