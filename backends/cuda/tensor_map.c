/* Describing operands to TMA, Hopper's tensor memory accelerator. */
#include "backends/cuda/device.h"

kbit_status cuda_map_boxes(const cuda_device *device, const cuda_boxes *boxes, CUtensorMap *map) {
    const cuuint32_t unit_strides[] = {1, 1, 1};
    const CUtensorMapSwizzle swizzle = boxes->box[0] == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                       : boxes->box[0] == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                             : CU_TENSOR_MAP_SWIZZLE_32B;
    CUcontext previous = cuda_enter(device);
    const CUresult result = device->driver.encode_tensor_map(
        map, CU_TENSOR_MAP_DATA_TYPE_UINT8, boxes->box[2] ? 3 : 2, (void *)boxes->base,
        boxes->extent, boxes->pitch, boxes->box, unit_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    cuda_leave(device, previous);
    return cuda_check(device, result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue,
                      "describe a matrix to TMA");
}
