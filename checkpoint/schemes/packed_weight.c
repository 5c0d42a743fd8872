/* Makes a kbit_weight4 of a packed module. The codes keep their size, and the scales their type. */
#include <math.h>

#include "checkpoint/schemes/packed.h"
#include "common/numerics/formats.h"

enum { E4M3_NAN = 0x7F, E4M3_SIGN = 0x80 };

/* A module on its way, as it is after the steps so far. */
typedef struct {
    const packed_module *module;
    packed_values values;
    kbit_type4 type;
    kbit_dtype scale_dtype; /* 0 while the scales are bytes */
    float factor;           /* of those bytes */
    int64_t block_size;
    int32_t *order; /* act-order: k inputs by their groups, and then the inverse */
} host_weight;

static size_t scale_size(const host_weight *weight) {
    return weight->scale_dtype ? kbit_dtype_size(weight->scale_dtype) : 1;
}

static int64_t row_blocks(const host_weight *weight) {
    return ceil_div(weight->module->k, weight->block_size);
}

static kbit_status need_codes(host_weight *weight) {
    const packed_module *module = weight->module;
    return weight->values.codes ? KBIT_OK
                                : packed_read(module, module->codes, &weight->values.codes);
}

static kbit_status widen_scales(host_weight *weight) {
    const packed_module *module = weight->module;
    const float *table = kbit_codebook_values(
        module->format == KBIT_FORMAT_NVFP4 ? KBIT_CODEBOOK_E4M3 : KBIT_CODEBOOK_E8M0, NULL);
    uint8_t *bytes = weight->values.scales;
    float *scales = malloc(module->scales->count * sizeof *scales);
    if (!scales)
        return OUT_OF_MEMORY();
    for (int64_t i = 0; i < module->scales->count; i++)
        scales[i] =
            module->divides ? table[bytes[i]] / weight->factor : table[bytes[i]] * weight->factor;
    free(bytes);
    weight->values.scales = scales;
    weight->scale_dtype = KBIT_F32;
    return KBIT_OK;
}

/* E4M3 has every value of E2M1, and KBIT_FP8 takes any blocks and scales. */
static kbit_status widen_codes(host_weight *weight) {
    static const uint8_t as_e4m3[CODES4] = {0x00, 0x30, 0x38, 0x3C, 0x40, 0x44, 0x48, 0x4C,
                                            0x80, 0xB0, 0xB8, 0xBC, 0xC0, 0xC4, 0xC8, 0xCC};
    const stored_tensor *stored = weight->module->codes;
    const size_t count = stored->bytes;
    uint8_t *codes = weight->values.codes = malloc(2 * count);
    if (!codes)
        return OUT_OF_MEMORY();
    /* The nibbles wait at the end of the bytes that they become. */
    TRY(model_read(weight->module->model, stored, 0, count, codes + count));
    for (size_t i = 0; i < count; i++) {
        const uint8_t pair = codes[count + i];
        codes[2 * i] = as_e4m3[nibble(pair, 0)];
        codes[2 * i + 1] = as_e4m3[nibble(pair, 1)];
    }
    weight->type = KBIT_FP8;
    return KBIT_OK;
}

static int64_t greatest_common_divisor(int64_t a, int64_t b) {
    return b ? greatest_common_divisor(b, a % b) : a;
}

/* A stable sort by counting. If the groups are unequal, blocks shrink until none spans two. */
static kbit_status find_order(host_weight *weight, int64_t *starts) {
    const packed_module *module = weight->module;
    const int32_t *groups = weight->values.groups;
    const int64_t count = packed_groups(module);
    for (int64_t i = 0; i < module->k; i++) {
        if (groups[i] < 0 || groups[i] >= count)
            return MALFORMED("%s: tensor '%s' names group %d, which does not exist",
                             module->model->path, module->groups->name, groups[i]);
        starts[groups[i] + 1]++;
    }
    for (int64_t group = 1; group < count; group++) {
        starts[group] += starts[group - 1];
        if (starts[group] < module->k)
            weight->block_size = greatest_common_divisor(weight->block_size, starts[group]);
    }
    for (int32_t i = 0; i < module->k; i++) {
        const int32_t place = (int32_t)starts[groups[i]]++;
        weight->order[place] = i;
        weight->order[module->k + i] = place;
    }
    return KBIT_OK;
}

static kbit_status sort_codes(host_weight *weight) {
    TRY(need_codes(weight));
    const int64_t k = weight->module->k;
    const int32_t *order = weight->order;
    uint8_t *loose = malloc(k);
    if (!loose)
        return OUT_OF_MEMORY();
    for (int64_t row = 0; row < weight->module->n; row++) {
        uint8_t *codes = weight->values.codes + row * (k / 2);
        for (int64_t i = 0; i < k / 2; i++) {
            loose[2 * i] = nibble(codes[i], 0);
            loose[2 * i + 1] = nibble(codes[i], 1);
        }
        for (int64_t i = 0; i < k / 2; i++)
            codes[i] = loose[order[2 * i]] | loose[order[2 * i + 1]] << 4;
    }
    free(loose);
    return KBIT_OK;
}

/* Leaves `order` NULL if the inputs are in order already. */
static kbit_status sort_inputs(host_weight *weight) {
    const int64_t k = weight->module->k;
    int64_t *starts = calloc(packed_groups(weight->module) + 1, sizeof *starts);
    weight->order = calloc(2 * k, sizeof *weight->order);
    const kbit_status status =
        starts && weight->order ? find_order(weight, starts) : OUT_OF_MEMORY();
    free(starts);
    TRY(status);
    for (int64_t i = 0; i < k; i++)
        if (weight->order[i] != i)
            return sort_codes(weight);
    free(weight->order);
    weight->order = NULL;
    return KBIT_OK;
}

static int64_t group_of_block(const host_weight *weight, int64_t block) {
    const int64_t column = block * weight->block_size;
    const int32_t *groups = weight->values.groups;
    return groups ? groups[weight->order ? weight->order[column] : column]
                  : column / weight->module->group;
}

/* Gives each block of each row its own item. `items` is the address of the array's pointer. */
static kbit_status spread(const host_weight *weight, void *items, size_t size) {
    const packed_module *module = weight->module;
    const int64_t blocks = row_blocks(weight);
    bool is_spread = module->block_rows == 1 && blocks == packed_groups(module);
    for (int64_t block = 0; is_spread && block < blocks; block++)
        is_spread = group_of_block(weight, block) == block;
    char *stored;
    memcpy((void *)&stored, items, sizeof stored);
    if (is_spread || !stored)
        return KBIT_OK;
    char *own = malloc(module->n * blocks * size);
    if (!own)
        return OUT_OF_MEMORY();
    for (int64_t row = 0; row < module->n; row++) {
        const char *shared = stored + packed_scale_row(module, row) * packed_groups(module) * size;
        for (int64_t block = 0; block < blocks; block++)
            memcpy(own + (row * blocks + block) * size,
                   shared + group_of_block(weight, block) * size, size);
    }
    free(stored);
    memcpy(items, (void *)&own, sizeof own);
    return KBIT_OK;
}

static bool has_nan(const uint8_t *codes, int64_t count) {
    return memchr(codes, E4M3_NAN, count) || memchr(codes, E4M3_SIGN | E4M3_NAN, count);
}

/* A kernel may take a NaN code for a number, so the scale of its block becomes the NaN. */
static kbit_status mark_nans(host_weight *weight) {
    const int64_t k = weight->module->k;
    for (int64_t i = 0; i < weight->module->n * k; i++) {
        if ((weight->values.codes[i] & E4M3_NAN) != E4M3_NAN)
            continue;
        const int64_t block = i / k * row_blocks(weight) + i % k / weight->block_size;
        TRY(kbit_convert((char *)weight->values.scales + block * scale_size(weight),
                         weight->scale_dtype, &(float){NAN}, KBIT_F32, 1));
    }
    return KBIT_OK;
}

/* Symmetric GPTQ files store them too, and kernels are faster without. */
static void drop_plain_zeros(host_weight *weight) {
    const uint8_t *zeros = weight->values.zeros;
    for (int64_t i = 0, count = weight->module->n * row_blocks(weight); i < count; i++)
        if (zeros[i] != INT4_ZERO)
            return;
    free(weight->values.zeros);
    weight->values.zeros = NULL;
}

/* A kbit_weight4 multiplies by its factor, and the reciprocal of a divisor is rounded. */
static bool keeps_byte_scales(const host_weight *weight, bool is_exact) {
    const packed_module *module = weight->module;
    if (weight->type == KBIT_NVFP4)
        return module->group == NVFP4_GROUP &&
               (!module->divides || (!is_exact && isnormal(1 / weight->factor)));
    return weight->type == KBIT_MXFP4 && module->group == MXFP4_GROUP;
}

static kbit_status prepare(host_weight *weight, bool is_exact) {
    const packed_module *module = weight->module;
    packed_values *values = &weight->values;
    TRY(packed_read(module, module->scales, &values->scales));
    if (module->factor)
        TRY(model_read_values(module->model, module->factor, 0, 1, KBIT_F32, &weight->factor));
    TRY(module->load ? module->load(module, values) : KBIT_OK);
    if (!weight->scale_dtype && !keeps_byte_scales(weight, is_exact)) {
        TRY(widen_scales(weight));
        TRY(weight->type == KBIT_FP8 ? KBIT_OK : widen_codes(weight));
    }
    TRY(values->groups ? sort_inputs(weight) : KBIT_OK);
    const bool is_fp8 = module->format == KBIT_FORMAT_FP8;
    TRY(is_fp8 ? need_codes(weight) : KBIT_OK);
    const bool has_nans = is_fp8 && has_nan(values->codes, module->codes->count);
    if (has_nans && is_exact)
        weight->block_size = 1;
    TRY(spread(weight, (void *)&values->scales, scale_size(weight)));
    TRY(spread(weight, (void *)&values->zeros, 1));
    if (values->zeros)
        drop_plain_zeros(weight);
    return has_nans ? mark_nans(weight) : KBIT_OK;
}

static kbit_status upload(const host_weight *host, loaded_layer *loaded) {
    const packed_module *module = host->module;
    const packed_values *values = &host->values;
    const size_t blocks = module->n * row_blocks(host);
    const bool has_bytes = host->type == KBIT_FP8 || host->type == KBIT_INT8;
    device_pool *pool = &loaded->pool;
    kbit_weight4 *weight = &loaded->weight;
    *weight = (kbit_weight4){.struct_size = sizeof *weight,
                             .type = host->type,
                             .block_size = host->block_size,
                             .row_length = host->type == KBIT_MXFP4 ? 0 : module->k,
                             .scale_dtype = host->scale_dtype};
    TRY(values->codes
            ? device_pool_upload(pool, values->codes, module->n * module->k / (has_bytes ? 1 : 2),
                                 &weight->codes)
            : device_pool_load(pool, module->model, module->codes, &weight->codes));
    TRY(device_pool_upload(pool, values->scales, blocks * scale_size(host),
                           host->scale_dtype ? (void *)&weight->scales
                                             : (void *)&weight->scale_codes));
    if (values->zeros)
        TRY(device_pool_upload(pool, values->zeros, blocks, &weight->zero_points));
    const float factor = module->divides ? 1 / host->factor : host->factor;
    if (host->type == KBIT_NVFP4)
        TRY(device_pool_upload(pool, &factor, sizeof factor, &weight->factors));
    kbit_layer *layer = &loaded->layer;
    if (!host->order) {
        layer->weight4 = weight;
        return KBIT_OK;
    }
    const size_t order_bytes = module->k * sizeof *host->order;
    layer->sorted_weight4 = weight;
    TRY(device_pool_upload(pool, host->order, order_bytes, &layer->order));
    return device_pool_upload(pool, host->order + module->k, order_bytes, &layer->inverse_order);
}

kbit_status load_packed_weight(const kbit_checkpoint *model, const stored_module *module,
                               loaded_layer *loaded) {
    static const kbit_type4 types[] = {[KBIT_FORMAT_MXFP4] = KBIT_MXFP4,
                                       [KBIT_FORMAT_INT4] = KBIT_INT4,
                                       [KBIT_FORMAT_NVFP4] = KBIT_NVFP4,
                                       [KBIT_FORMAT_FP8] = KBIT_FP8,
                                       [KBIT_FORMAT_INT8_WEIGHTS] = KBIT_INT8};
    if (module->k > INT32_MAX)
        return NOT_READ(model, "rows as long as those of '%s'", module->name);
    host_weight weight = {.module = module->packed,
                          .type = types[module->format],
                          .scale_dtype = module->packed->scales->dtype,
                          .factor = 1,
                          .block_size = module->block_size};
    kbit_status status = prepare(&weight, loaded->is_exact);
    if (status == KBIT_OK)
        status = upload(&weight, loaded);
    free(weight.values.codes);
    free(weight.values.scales);
    free(weight.values.zeros);
    free(weight.values.groups);
    free(weight.order);
    return status;
}
