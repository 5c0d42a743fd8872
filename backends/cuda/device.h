/* One NVIDIA device, and what the files of this plugin share. */
#ifndef KBIT_CUDA_DEVICE_H
#define KBIT_CUDA_DEVICE_H

#include <cuda_runtime_api.h>

#include "backends/cuda/tile/params.h"
#include "backends/gpu/gpu.h"

KBIT_BEGIN_DECLS

enum { CUDA_TIER_PORTABLE, CUDA_TIER_TURING, CUDA_TIER_MMA, CUDA_TIER_WGMMA, CUDA_TIERS };
enum { BATCH_ROWS = 8 }; /* of x, in one mma */

/* The few driver functions that the runtime has no form of. */
typedef struct {
    __typeof__(cuCtxGetCurrent) *get_context;
    __typeof__(cuCtxSetCurrent) *set_context;
    __typeof__(cuStreamIsCapturing) *is_capturing;
    __typeof__(cuTensorMapEncodeTiled) *encode_tensor_map;
} cuda_driver;

typedef struct {
    gpu_device gpu;
    int ordinal;
    int architecture; /* 90 for sm_90 */
    int tier_count;
    bool is_usable[CUDA_TIERS]; /* the tier passed its self-test */
    int shared_bytes;           /* the most that one block can have */
    bool overlaps_kernels; /* the loaded kernels call wait_for_inputs, so they may start early */
    cuda_driver driver;
    CUcontext context;          /* the primary one, from `prepare` on */
    kbit_stream default_stream; /* stands for NULL; a private one during `prepare` */
    /* How many clusters of each size run at once, with one and with two blocks per multiprocessor.
     */
    int resident_clusters[2][TILE_MOST_SPLITS + 1];
    char id[16], name[256], arch[16], bus_id[16];
} cuda_device;

extern const kbit_runtime_table cuda_runtime;

static inline cudaStream_t cuda_stream(const cuda_device *device, kbit_stream stream) {
    return (cudaStream_t)(stream ? stream : device->default_stream);
}

/* KBIT_OK, or a failure that says what was being done. */
kbit_status cuda_check(const cuda_device *device, cudaError_t error, const char *action);

/* Makes the device current, and gives what cuda_leave needs to restore the caller's. */
CUcontext cuda_enter(const cuda_device *device);
void cuda_leave(const cuda_device *device, CUcontext previous);

typedef struct {
    const void *function;
    uint32_t blocks, threads, shared_bytes;
    uint32_t cluster; /* blocks per cluster; 0 or 1 for none */
} cuda_grid;

/* Starts a kernel whose one parameter is *params. */
kbit_status cuda_launch(const cuda_device *device, const cuda_grid *grid, const void *params,
                        kbit_stream stream);

/* How many such clusters can run at once; 0 if none can. */
int cuda_resident_clusters(const cuda_grid *grid);

/* Loads a kernel now, so that its first launch can be captured, and raises its shared memory. */
kbit_status cuda_load_kernel(const cuda_device *device, const void *function, int shared_bytes);

/* An operand of two or three dimensions, innermost first, as TMA reads it. */
typedef struct {
    const void *base;
    cuuint64_t extent[3], pitch[2];
    cuuint32_t box[3]; /* the last is 0 in two dimensions */
} cuda_boxes;

kbit_status cuda_map_boxes(const cuda_device *device, const cuda_boxes *boxes, CUtensorMap *map);

/* Adds what NVML can read of the device, if that library is installed. */
void cuda_read_sensors(const cuda_device *device, kbit_device_usage *usage);

/* The tuned kernels as a whole. The first two belong to `prepare`, the others to gpu_backend. */
kbit_status cuda_load_tuned_kernels(cuda_device *device);
kbit_status cuda_self_test(cuda_device *device);
kbit_status cuda_matmul4(gpu_device *gpu, const matmul_params *product, kbit_call *call);
kbit_status cuda_matmul4_low_rank(gpu_device *gpu, const matmul_params *product, kbit_call *call);
kbit_status cuda_matmul4_multi(gpu_device *gpu, const matmul_params *products, int count,
                               kbit_call *call);
kbit_status cuda_int8_product(gpu_device *gpu, const int8_product_params *product, kbit_call *call);

/* The tuned families. Each loads its kernels in `prepare`, and takes a call or declines it. */
kbit_status direct_prepare(cuda_device *device);
kbit_status direct_gemv(cuda_device *device, const matmul_params *product, kbit_call *call);
/* With `only_at_best`, it declines if it lacks the workspace that it wants. */
kbit_status direct_gemm(cuda_device *device, const matmul_params *product, bool only_at_best,
                        kbit_call *call);
kbit_status gemv_prepare(cuda_device *device);
kbit_status gemv_matmul4(cuda_device *device, const matmul_params *product, kbit_call *call);
kbit_status imma_prepare(cuda_device *device);
kbit_status imma_int8(cuda_device *device, const int8_product_params *product, kbit_call *call);
kbit_status slab_prepare(cuda_device *device); /* after tile_prepare, which counts the clusters */
kbit_status slab_matmul4(cuda_device *device, const matmul_params *products, int count,
                         kbit_call *call);
kbit_status tile_prepare(cuda_device *device);
kbit_status tile_matmul4(cuda_device *device, const matmul_params *product, kbit_call *call);
kbit_status tile_int8(cuda_device *device, const int8_product_params *product, kbit_call *call);

KBIT_END_DECLS

#endif
