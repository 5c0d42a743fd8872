/* wgmma for each tile height. PTX wants every register spelled out, so macros do the spelling. The
 * inputs come first, as in-out operands, so that their numbers are the same at every height. */
#ifndef KBIT_CUDA_ISA_WGMMA_CUH
#define KBIT_CUDA_ISA_WGMMA_CUH

#include "backends/cuda/isa/ptx.cuh"

#define KB_SUM_NAMES_16 "%6, %7, %8, %9, %10, %11, %12, %13"
#define KB_SUM_NAMES_32 KB_SUM_NAMES_16 ", %14, %15, %16, %17, %18, %19, %20, %21"
#define KB_SUM_NAMES_48 KB_SUM_NAMES_32 ", %22, %23, %24, %25, %26, %27, %28, %29"
#define KB_SUM_NAMES_64 KB_SUM_NAMES_48 ", %30, %31, %32, %33, %34, %35, %36, %37"
#define KB_SUM_NAMES_80 KB_SUM_NAMES_64 ", %38, %39, %40, %41, %42, %43, %44, %45"
#define KB_SUM_NAMES_96 KB_SUM_NAMES_80 ", %46, %47, %48, %49, %50, %51, %52, %53"
#define KB_SUM_NAMES_112 KB_SUM_NAMES_96 ", %54, %55, %56, %57, %58, %59, %60, %61"
#define KB_SUM_NAMES_128 KB_SUM_NAMES_112 ", %62, %63, %64, %65, %66, %67, %68, %69"
#define KB_SUM_NAMES_144 KB_SUM_NAMES_128 ", %70, %71, %72, %73, %74, %75, %76, %77"
#define KB_SUM_NAMES_160 KB_SUM_NAMES_144 ", %78, %79, %80, %81, %82, %83, %84, %85"
#define KB_SUM_NAMES_176 KB_SUM_NAMES_160 ", %86, %87, %88, %89, %90, %91, %92, %93"
#define KB_SUM_NAMES_192 KB_SUM_NAMES_176 ", %94, %95, %96, %97, %98, %99, %100, %101"
#define KB_SUM_NAMES_208 KB_SUM_NAMES_192 ", %102, %103, %104, %105, %106, %107, %108, %109"
#define KB_SUM_NAMES_224 KB_SUM_NAMES_208 ", %110, %111, %112, %113, %114, %115, %116, %117"
#define KB_SUM_NAMES_240 KB_SUM_NAMES_224 ", %118, %119, %120, %121, %122, %123, %124, %125"
#define KB_SUM_NAMES_256 KB_SUM_NAMES_240 ", %126, %127, %128, %129, %130, %131, %132, %133"

#define KB_EIGHT_SUMS(c, i)                                                                        \
    c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]),         \
        c(d[i + 7])
#define KB_SUMS_16(c) KB_EIGHT_SUMS(c, 0)
#define KB_SUMS_32(c) KB_SUMS_16(c), KB_EIGHT_SUMS(c, 8)
#define KB_SUMS_48(c) KB_SUMS_32(c), KB_EIGHT_SUMS(c, 16)
#define KB_SUMS_64(c) KB_SUMS_48(c), KB_EIGHT_SUMS(c, 24)
#define KB_SUMS_80(c) KB_SUMS_64(c), KB_EIGHT_SUMS(c, 32)
#define KB_SUMS_96(c) KB_SUMS_80(c), KB_EIGHT_SUMS(c, 40)
#define KB_SUMS_112(c) KB_SUMS_96(c), KB_EIGHT_SUMS(c, 48)
#define KB_SUMS_128(c) KB_SUMS_112(c), KB_EIGHT_SUMS(c, 56)
#define KB_SUMS_144(c) KB_SUMS_128(c), KB_EIGHT_SUMS(c, 64)
#define KB_SUMS_160(c) KB_SUMS_144(c), KB_EIGHT_SUMS(c, 72)
#define KB_SUMS_176(c) KB_SUMS_160(c), KB_EIGHT_SUMS(c, 80)
#define KB_SUMS_192(c) KB_SUMS_176(c), KB_EIGHT_SUMS(c, 88)
#define KB_SUMS_208(c) KB_SUMS_192(c), KB_EIGHT_SUMS(c, 96)
#define KB_SUMS_224(c) KB_SUMS_208(c), KB_EIGHT_SUMS(c, 104)
#define KB_SUMS_240(c) KB_SUMS_224(c), KB_EIGHT_SUMS(c, 112)
#define KB_SUMS_256(c) KB_SUMS_240(c), KB_EIGHT_SUMS(c, 120)

#define KB_WGMMA(height, shape_and_types, operands, constraint)                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #height shape_and_types                       \
                 " {" KB_SUM_NAMES_##height "}, " operands ";"                                     \
                 : "+r"(a0), "+r"(a1), "+r"(a2), "+r"(a3), "+l"(a_matrix), "+l"(b_matrix),         \
                   KB_SUMS_##height(constraint))

/* d[64 x height] += a[64 x 32 bytes] · b[height x 32 bytes]ᵀ, by four warps. 16-bit weights come
 * from registers; a `matrix` is the descriptor of one in shared memory. */
#define KB_DEFINE_WGMMA(height)                                                                    \
    template <int DTYPE>                                                                           \
    KB_FN void wgmma(float(&d)[height / 2], const uint32_t *a, uint64_t b_matrix) {                \
        uint32_t a0 = a[0], a1 = a[1], a2 = a[2], a3 = a[3];                                       \
        uint64_t a_matrix = 0;                                                                     \
        if constexpr (DTYPE == GPU_F16)                                                            \
            KB_WGMMA(height, "k16.f32.f16.f16", "{%0, %1, %2, %3}, %5, 1, 1, 1, 0", "+f");         \
        else                                                                                       \
            KB_WGMMA(height, "k16.f32.bf16.bf16", "{%0, %1, %2, %3}, %5, 1, 1, 1, 0", "+f");       \
    }                                                                                              \
    KB_FN void wgmma(int32_t(&d)[height / 2], uint64_t a_matrix, uint64_t b_matrix) {              \
        uint32_t a0 = 0, a1 = 0, a2 = 0, a3 = 0;                                                   \
        KB_WGMMA(height, "k32.s32.s8.s8", "%4, %5, 1", "+r");                                      \
    }

KB_DEFINE_WGMMA(16)
KB_DEFINE_WGMMA(32)
KB_DEFINE_WGMMA(48)
KB_DEFINE_WGMMA(64)
KB_DEFINE_WGMMA(80)
KB_DEFINE_WGMMA(96)
KB_DEFINE_WGMMA(112)
KB_DEFINE_WGMMA(128)
KB_DEFINE_WGMMA(160)
KB_DEFINE_WGMMA(176)
KB_DEFINE_WGMMA(192)
KB_DEFINE_WGMMA(224)
KB_DEFINE_WGMMA(256)

#endif
