/* The few words in which the portable kernels are written, for CUDA and for OpenCL C (AMD and
 * SPIR-V). Every vendor difference lives in these headers.
 *
 * A kernel runs in one-dimensional groups of GPU_GROUP threads and takes one struct, `p`. It may
 * assume only that a wave holds at least GPU_TEAM consecutive threads, and every thread of a group
 * must reach each barrier and shuffle. */
#ifndef KBIT_GPU_DIALECT_H
#define KBIT_GPU_DIALECT_H

#define KB_DEVICE_CODE

#if defined(__CUDACC__)
#include "backends/gpu/dialect_cuda.h"
#elif defined(KB_DIALECT_HEADER) /* tests bring their own, to run the kernels on a CPU */
#include KB_DIALECT_HEADER
#else
#include "backends/gpu/dialect_opencl.h"
#endif

#if defined(__AMDGCN__)
#include "backends/gpu/dialect_amd.h"
#endif

/* The address of `p`, for a kernel that indexes an array in it. */
#ifndef KB_PARAMS
#define KB_PARAMS (&p)
#endif

/* An element of an array in `p`, at an index that is not constant. */
#ifndef KB_PARAM_AT
#define KB_PARAM_AT(type, array, index) (array)[index]
#endif

/* A kernel that needs many registers and never shuffles beyond eight threads, so its waves may be
 * smaller than a team.
 */
#ifndef KB_ROOMY_KERNEL
#define KB_ROOMY_KERNEL KB_KERNEL
#endif

#ifndef KB_BYTE
#define KB_BYTE(word, i) ((word) >> (8 * (i)) & 0xffU)
#endif

/* For kernels/adam8.h. The root and the quotient are correctly rounded, but only for the operands
 * that it calls ordinary. KB_ALIGNED tells the compiler that an address is a multiple of 16. */
#ifndef KB_ORDINARY_IS_FASTER
#define KB_ORDINARY_IS_FASTER 0
#define KB_WHOLE_WAVE(condition) ((void)(condition), false)
#define KB_ALIGNED(address) (address)
#define ordinary_sqrt(value) f32_sqrt(value)
#define ordinary_divide(top, bottom) ((top) / (bottom))
#endif

#ifndef KB_UNROLL
#define KB_UNROLL _Pragma("unroll")
#define KB_UNROLL_4 _Pragma("unroll 4")
#define KB_UNROLL_8 _Pragma("unroll 8")
#define KB_NO_UNROLL _Pragma("unroll 1")
#endif

#endif
