/* When the XMX kernels run. Each family is built and tested by the first call that suits it. */
#include "backends/gpu/plan.h"
#include "backends/gpu/self_test.h"
#include "backends/xpu/device.h"

enum {
    MOST_GEMV_ROWS = 16, /* so few rows fill too little of a tile, and of the device */
    RAGGED_ROWS = XMX_TILE_ROWS + 7,
};

static kbit_status launch_tiles(gpu_device *gpu, const kbit_call *call, int kernel,
                                int64_t row_tiles, int64_t columns, const void *params,
                                size_t params_size) {
    if (call->query)
        return KBIT_OK;
    const int64_t groups = gpu_min(row_tiles * gpu_divide_up(columns, XMX_TILE_COLUMNS),
                                   (int64_t)gpu->compute_units * GPU_ANY_RESIDENT);
    return xpu_launch((xpu_device *)gpu, kernel, groups ? (uint32_t)groups : 1, params, params_size,
                      call->stream);
}

/* NULL if the kernel suits the product. */
static const char *objection(const matmul_params *product) {
    if (product->dtype == KBIT_F32)
        return "it has no exact f32 product";
    if (!product->transposed && !product->offsets && product->m <= MOST_GEMV_ROWS)
        return "there are few rows";
    return NULL;
}

static kbit_status launch_4bit(gpu_device *gpu, const matmul_params *product, kbit_call *call) {
    if (objection(product))
        return KBIT_ERROR_UNSUPPORTED;
    const bool packed = IS_PACKED(product->weight);
    const int f16_kernel = packed ? XPU_KERNEL_xmx4_packed_f16 : XPU_KERNEL_xmx4_f16;
    call->kernel = packed ? "xmx4_packed" : "xmx4";
    return launch_tiles(gpu, call, f16_kernel + product->dtype - KBIT_F16,
                        ROW_TILE_SLOTS(product, XMX_TILE_ROWS), product->width, product,
                        sizeof *product);
}

static kbit_status launch_int8(gpu_device *gpu, const int8_product_params *product,
                               kbit_call *call) {
    call->kernel = "xmx_int8";
    return launch_tiles(gpu, call, XPU_KERNEL_xmx_int8, gpu_divide_up(product->m, XMX_TILE_ROWS),
                        product->n, product, sizeof *product);
}

static const gpu_family families[XMX_FAMILIES] = {
    [XMX_4BIT] = {"4-bit XMX", launch_4bit, NULL, XPU_TIER_XMX, {RAGGED_ROWS}},
    [XMX_INT8] = {"int8 XMX", NULL, launch_int8, XPU_TIER_XMX, {RAGGED_ROWS}},
};

/* A family that cannot be tried for want of memory gives way this time, and stays untried. */
static void try_family(xpu_device *device, xmx_family family) {
    bool usable = false;
    kbit_status status = xpu_need_module(device, XPU_MODULE_XMX);
    /* The test compares with the portable kernel, whose module a rounded product has not built. */
    if (status == KBIT_OK && family == XMX_INT8)
        status = xpu_need_module(device, XPU_MODULE_INT8);
    if (status == KBIT_OK)
        status = gpu_self_test(&device->gpu, device->id, &families[family], &usable);
    if (status == KBIT_OK || status == KBIT_ERROR_UNSUPPORTED)
        device->xmx[family] = usable ? XMX_USABLE : XMX_OFF;
}

static bool is_usable(gpu_device *gpu, xmx_family family) {
    xpu_device *device = (xpu_device *)gpu;
    if (device->xmx[family] == XMX_UNTRIED) {
        pthread_mutex_lock(&device->trial_lock);
        if (device->xmx[family] == XMX_UNTRIED)
            try_family(device, family);
        pthread_mutex_unlock(&device->trial_lock);
    }
    return device->xmx[family] == XMX_USABLE;
}

kbit_status xpu_matmul4(gpu_device *gpu, const matmul_params *product, kbit_call *call) {
    if (objection(product))
        return gpu_decline(gpu, "xmx4", objection(product));
    return is_usable(gpu, XMX_4BIT) ? launch_4bit(gpu, product, call)
                                    : gpu_decline(gpu, "xmx4", "it is switched off");
}

/* Every XMX engine multiplies int8 at twice the rate of f16. */
bool xpu_gains_from_rounding(gpu_device *gpu, const matmul_params *product, const kbit_call *call) {
    (void)gpu;
    (void)call;
    return gpu_outweighs_rounding(product);
}

kbit_status xpu_int8_product(gpu_device *gpu, const int8_product_params *product, kbit_call *call) {
    return is_usable(gpu, XMX_INT8) ? launch_int8(gpu, product, call)
                                    : gpu_decline(gpu, "xmx_int8", "it is switched off");
}
