/* A backend with three ops, on host memory. The core composes the 4-bit products from the first
 * two, and stages every other op through the cpu plugin. docs/plugin-guide.md walks through it. */
#include <stdlib.h>

#include <kbit/plugin.h>

/* The instance and its only device. */
typedef struct {
    const kbit_host *host;
} example;

static kbit_status create(const kbit_host *host, void **instance, int32_t *device_count) {
    example *self = malloc(sizeof *self);
    if (!self)
        return host->fail(KBIT_ERROR_MEMORY, "out of host memory");
    self->host = host;
    *instance = self;
    *device_count = 1;
    return KBIT_OK;
}

static kbit_status get_device(void *instance, int32_t index, void **device,
                              kbit_device_info *info) {
    (void)index;
    *device = instance;
    info->name = "Example device";
    info->arch = "c11";
    info->kind = KBIT_DEVICE_CPU;
    info->compute_units = 1;
    return KBIT_OK;
}

static kbit_status decline(const example *self, kbit_dtype dtype) {
    return self->host->fail(KBIT_ERROR_UNSUPPORTED, "the example has no kernel for %s",
                            dtype == KBIT_F16 ? "f16" : "bf16");
}

static float scale_of(const kbit_weight4 *weight, int64_t block) {
    if (weight->absmax)
        return weight->absmax[block];
    const float offset =
        weight->device_nested_offset ? *weight->device_nested_offset : weight->nested_offset;
    const float code = weight->nested_codebook->values[weight->scale_codes[block]];
    return code * weight->nested_absmax[block / KBIT_NESTED_BLOCK] + offset;
}

static kbit_status dequantize4(void *device, const kbit_dequantize4_args *args, kbit_call *call) {
    if (args->dtype != KBIT_F32)
        return decline(device, args->dtype);
    call->kernel = "example_decode";
    if (call->query)
        return KBIT_OK;
    const kbit_weight4 *weight = args->weight;
    float *output = args->output;
    for (int64_t i = 0; i < args->count; i++) {
        const int64_t at = args->first + i;
        const int code = at % 2 ? weight->codes[at / 2] & 15 : weight->codes[at / 2] >> 4;
        output[i] = weight->codebook->values[code] * scale_of(weight, at / weight->block_size);
    }
    return KBIT_OK;
}

static kbit_status matmul(void *device, const kbit_matmul_args *args, kbit_call *call) {
    if (args->dtype != KBIT_F32)
        return decline(device, args->dtype);
    call->kernel = "example_dense";
    if (call->query)
        return KBIT_OK;
    const float *x = args->x, *w = args->w, *bias = args->bias;
    float *y = args->y;
    const int64_t n_step = args->layout == KBIT_LAYOUT_NK ? args->ld_w : 1;
    const int64_t k_step = args->layout == KBIT_LAYOUT_NK ? 1 : args->ld_w;
    for (int64_t i = 0; i < args->m; i++)
        for (int64_t j = 0; j < args->n; j++) {
            float sum = 0;
            for (int64_t p = 0; p < args->k; p++)
                sum += x[i * args->ld_x + p] * w[j * n_step + p * k_step];
            y[i * args->ld_y + j] = bias ? sum + bias[j] : sum;
        }
    return KBIT_OK;
}

static kbit_status int8_matmul(void *device, const kbit_int8_matmul_args *args, kbit_call *call) {
    (void)device;
    call->kernel = "example_int8";
    if (call->query)
        return KBIT_OK;
    for (int64_t i = 0; i < args->m; i++)
        for (int64_t j = 0; j < args->n; j++) {
            int32_t sum = 0;
            for (int64_t p = 0; p < args->k; p++)
                sum += args->x[i * args->ld_x + p] * args->w[j * args->ld_w + p];
            args->product[i * args->ld_product + j] = sum;
        }
    return KBIT_OK;
}

const kbit_plugin *kbit_plugin_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const kbit_op_table ops = {
        .struct_size = sizeof ops,
        .dequantize4 = dequantize4,
        .matmul = matmul,
        .int8_matmul = int8_matmul,
    };
    static const kbit_plugin plugin = {
        .struct_size = sizeof plugin,
        .abi_major = KBIT_ABI_MAJOR,
        .abi_minor = KBIT_ABI_MINOR,
        .version = "1.0",
        .create = create,
        .destroy = free,
        .get_device = get_device,
        .ops = &ops,
    };
    (void)abi_major;
    (void)abi_minor;
    return &plugin;
}
