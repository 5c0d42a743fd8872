/* Hopper's tiles for zero points and other INT4 with row blocks, for 8-bit codes, and for blocks
 * of 16. They come in fewer heights than those of wgmma.cu. */
#include "backends/cuda/tile/hopper.cuh"
#include "backends/cuda/tile/op_4bit.cuh"

#define PACKED_KERNELS(name, backward, format, ...)                                                \
    TILE_KERNEL(name, tile_4bit<tile_shape<hopper, __VA_ARGS__>, GPU_F16, backward, format>),      \
        TILE_KERNEL(name, tile_4bit<tile_shape<hopper, __VA_ARGS__>, GPU_BF16, backward, format>)
#define BOTH_WAYS(name, ...)                                                                       \
    PACKED_KERNELS(name, false, __VA_ARGS__), PACKED_KERNELS(name, true, __VA_ARGS__)

using fine = tile_format<CUDA_NIBBLE_TRAITS & ~TRAIT_NESTED_OFFSETS, 4>;
using zeros = tile_format<CUDA_ZERO_POINT_TRAITS, 2>;
using bytes = tile_format<CUDA_BYTE_TRAITS, 2>;

extern "C" const tile_kernel wgmma_fine_tile_kernels[] = {
    BOTH_WAYS("wgmma_tile32_fine", fine, 32, 2, 4, 2),
    PACKED_KERNELS("wgmma_tile64_fine", false, fine, 64, 2, 7, 1),
    BOTH_WAYS("wgmma_tile128_fine", fine, 128, 2, 4, 1),
    BOTH_WAYS("wgmma_tile256_fine", fine, 256, 1, 5, 1),
    {},
};

extern "C" const tile_kernel wgmma_packed_tile_kernels[] = {
    BOTH_WAYS("wgmma_tile32_zeros", zeros, 32, 2, 4, 2),
    PACKED_KERNELS("wgmma_tile64_zeros", false, zeros, 64, 2, 7, 1),
    BOTH_WAYS("wgmma_tile128_zeros", zeros, 128, 2, 4, 1),
    BOTH_WAYS("wgmma_tile256_zeros", zeros, 256, 1, 5, 1),
    BOTH_WAYS("wgmma_tile32_bytes", bytes, 32, 2, 4, 2),
    PACKED_KERNELS("wgmma_tile64_bytes", false, bytes, 64, 2, 6, 1),
    BOTH_WAYS("wgmma_tile128_bytes", bytes, 128, 2, 4, 1),
    BOTH_WAYS("wgmma_tile256_bytes", bytes, 256, 1, 5, 1),
    {},
};
