#ifndef KBIT_GPU_DIALECT_OPENCL_H
#define KBIT_GPU_DIALECT_OPENCL_H

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL FP_CONTRACT OFF

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long int64_t;
typedef unsigned long uint64_t;
typedef uint32_t u32x4 __attribute__((ext_vector_type(4)));

#define KB_FN static inline __attribute__((always_inline))
#define KB_GLOBAL __global
#define KB_LOCAL __local
#define KB_SHARED __local __attribute__((aligned(16)))
#define KB_KERNEL(name, params_type, resident)                                                     \
    __kernel __attribute__((reqd_work_group_size(GPU_GROUP, 1, 1))) void kbit_##name(              \
        const params_type p)

#if defined(__SPIRV__)
#include "backends/gpu/dialect_spirv.h"
#endif

#endif
