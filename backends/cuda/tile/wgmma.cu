/* Hopper's tiles for the usual 4-bit formats, and for int8. */
#include "backends/cuda/tile/hopper.cuh"
#include "backends/cuda/tile/op_4bit.cuh"
#include "backends/cuda/tile/op_int8.cuh"

/* TMA takes some 2.5 cycles for each row of a box, however short. Two steps a stage
 * halve that for the weights, wherever enough such stages fit. */
extern "C" const tile_kernel wgmma_tile_kernels[] = {
    TILE_4BIT_KERNELS("wgmma_tile16", tile_shape<hopper, 16, 2, 5, 2>),
    TILE_4BIT_KERNELS("wgmma_tile32", tile_shape<hopper, 32, 2, 4, 2>),
    TILE_FORWARD_KERNELS("wgmma_tile48", tile_shape<hopper, 48, 2, 8, 1>),
    TILE_4BIT_KERNELS("wgmma_tile64", tile_shape<hopper, 64, 2, 7, 1>),
    TILE_FORWARD_KERNELS("wgmma_tile80", tile_shape<hopper, 80, 2, 6, 1>),
    TILE_FORWARD_KERNELS("wgmma_tile96", tile_shape<hopper, 96, 2, 5, 1>),
    TILE_FORWARD_KERNELS("wgmma_tile112", tile_shape<hopper, 112, 2, 5, 1>),
    TILE_4BIT_KERNELS("wgmma_tile128", tile_shape<hopper, 128, 2, 4, 1>),
    TILE_FORWARD_KERNELS("wgmma_tile160", tile_shape<hopper, 160, 1, 7, 1>),
    TILE_FORWARD_KERNELS("wgmma_tile176", tile_shape<hopper, 176, 1, 7, 1>),
    TILE_4BIT_KERNELS("wgmma_tile192", tile_shape<hopper, 192, 1, 6, 1>),
    TILE_FORWARD_KERNELS("wgmma_tile224", tile_shape<hopper, 224, 1, 5, 1>),
    TILE_4BIT_KERNELS("wgmma_tile256", tile_shape<hopper, 256, 1, 5, 1>),
    TILE_F32_KERNELS("wgmma_tile32_f32", tile_shape<hopper, 32, 1, 8, 1>),
    TILE_F32_KERNELS("wgmma_tile128_f32", tile_shape<hopper, 128, 1, 3, 1>),
    TILE_KERNEL("wgmma_tile16", tile_int8<tile_shape<hopper, 16, 1, 5, 2>>),
    TILE_KERNEL("wgmma_tile64", tile_int8<tile_shape<hopper, 64, 1, 4, 2>>),
    TILE_KERNEL("wgmma_tile128", tile_int8<tile_shape<hopper, 128, 1, 6, 1>>),
    TILE_KERNEL("wgmma_tile256", tile_int8<tile_shape<hopper, 256, 1, 4, 1>>),
    {},
};
