/* Writes dense tensors a panel of rows at a time, adding an adapter's product on the way. */
#include <math.h>

#include "checkpoint/convert/conversion.h"
#include "checkpoint/convert/dense_view.h"
#include "checkpoint/convert/lora.h"
#include "checkpoint/convert/row_reader.h"
#include "checkpoint/convert/transpose.h"
#include "checkpoint/model/architecture.h"
#include "checkpoint/schemes/config.h"

/* The least magnitude that rounds to infinity in f16. */
static const float F16_OVERFLOW = 65520.0F;

typedef struct {
    kbit_dequantize_options options;
    lora_adapter adapter;
} dequantizer;

/* What one source tensor becomes, and the buffers on its way there. */
typedef struct {
    const stored_tensor *tensor;
    const stored_module *module; /* or NULL */
    const lora_update *update;   /* or NULL */
    kbit_dtype stored_dtype, dtype;
    bool to_conv1d;

    row_reader reader;
    float *values, *scratch; /* a panel each */
    char *whole;             /* for to_conv1d */
    device_pool pool;
    const float *left, *right; /* on the device: the update is left[rows, r] * right[r, columns] */
    float *product;
} dense_tensor;

typedef enum { TENSOR_DROPPED, TENSOR_COPIED, TENSOR_COMPUTED } tensor_fate;

static tensor_fate fate_of(const conversion *job, const stored_tensor *tensor,
                           dense_tensor *dense) {
    const dequantizer *settings = job->state;
    *dense = (dense_tensor){.tensor = tensor, .pool = {.device = job->device}};
    if (tensor->module >= 0) {
        dense->module = &job->source->modules[tensor->module];
        if (dense->module->codes != tensor)
            return TENSOR_DROPPED;
        dense->to_conv1d = is_conv1d(job->source, tensor);
    }
    const size_t number = tensor - job->source->tensors;
    if (settings->adapter.updates && settings->adapter.updates[number].a)
        dense->update = &settings->adapter.updates[number];
    dense->stored_dtype = dense->module ? dense->module->dtype : tensor->dtype;
    dense->dtype = settings->options.dtype ? settings->options.dtype : dense->stored_dtype;
    const bool converted = dense->stored_dtype && dense->dtype != dense->stored_dtype;
    return dense->module || dense->update || converted ? TENSOR_COMPUTED : TENSOR_COPIED;
}

static kbit_status declare_tensor(conversion *job, const stored_tensor *tensor) {
    dense_tensor dense;
    const tensor_fate fate = fate_of(job, tensor, &dense);
    if (fate != TENSOR_COMPUTED)
        return fate == TENSOR_COPIED ? shard_writer_declare_copy(&job->writer, tensor) : KBIT_OK;
    const stored_module *module = dense.module;
    const int64_t swapped[] = {module ? module->k : 0, module ? module->n : 0};
    const int64_t *shape = module ? module->shape : tensor->shape;
    return shard_writer_declare(&job->writer, tensor->name, strlen(tensor->name), "",
                                safetensors_type_of(dense.dtype), dense.to_conv1d ? swapped : shape,
                                module ? module->rank : tensor->rank);
}

static kbit_status load_factor(const conversion *job, dense_tensor *dense,
                               const stored_tensor *factor, const float **loaded) {
    const size_t bytes = factor->count * sizeof(float);
    void *values = NULL;
    kbit_status status;
    if (dense->update->transposed) {
        status = read_transposed(job->adapter, factor, KBIT_F32, &values);
    } else {
        values = malloc(bytes);
        status = values
                     ? model_read_values(job->adapter, factor, 0, factor->count, KBIT_F32, values)
                     : OUT_OF_MEMORY();
    }
    if (status == KBIT_OK)
        status = device_pool_upload(&dense->pool, values, bytes, loaded);
    free(values);
    return status;
}

static kbit_status prepare(const conversion *job, dense_tensor *dense) {
    row_reader *reader = &dense->reader;
    TRY(row_reader_open(reader, job->source, dense->tensor, false, job->device));
    dense->values = row_reader_new_buffer(reader);
    dense->scratch = row_reader_new_buffer(reader);
    if (dense->to_conv1d)
        dense->whole = malloc(reader->rows * reader->columns * kbit_dtype_size(dense->dtype) + 1);
    if (!dense->values || !dense->scratch || (dense->to_conv1d && !dense->whole))
        return OUT_OF_MEMORY();
    const lora_update *update = dense->update;
    if (!update)
        return KBIT_OK;
    TRY(load_factor(job, dense, update->transposed ? update->a : update->b, &dense->left));
    TRY(load_factor(job, dense, update->transposed ? update->b : update->a, &dense->right));
    return device_pool_alloc(&dense->pool, reader->step * reader->columns * sizeof(float),
                             &dense->product);
}

static kbit_status add_update(const conversion *job, dense_tensor *dense, int64_t first) {
    const int64_t rows = row_reader_count(&dense->reader, first);
    const int64_t columns = dense->reader.columns;
    const int64_t rank = dense->update->a->shape[0];
    TRY(device_run(job->device, KBIT_OP_MATMUL,
                   KBIT_ARGS(kbit_matmul_args, .dtype = KBIT_F32, .layout = KBIT_LAYOUT_KN,
                             .m = rows, .n = columns, .k = rank, .x = dense->left + first * rank,
                             .w = dense->right, .y = dense->product)));
    TRY(kbit_download(job->device, dense->scratch, dense->product, rows * columns * sizeof(float),
                      NULL));
    bool finite = true;
    for (int64_t i = 0; i < rows * columns; i++) {
        dense->values[i] += dense->scratch[i] * dense->update->scale;
        finite &= isfinite(dense->values[i]) != 0;
    }
    return finite ? KBIT_OK
                  : MALFORMED("%s: merging module '%s' gives a NaN or an infinity",
                              job->adapter->path, dense->update->path);
}

static kbit_status check_f16_range(const conversion *job, const dense_tensor *dense,
                                   int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (fabsf(dense->values[i]) >= F16_OVERFLOW && isfinite(dense->values[i]))
            return MALFORMED("%s: tensor '%s' holds a value too large for f16: use bf16 or f32",
                             job->source->path, dense->tensor->name);
    return KBIT_OK;
}

/* Leaves the panel in `scratch`, rounded once. */
static kbit_status compute_panel(const conversion *job, dense_tensor *dense, int64_t first) {
    const bool to_f16 = dense->dtype == KBIT_F16;
    if (!dense->update && (!to_f16 || dense->stored_dtype == KBIT_F16))
        return row_reader_read(&dense->reader, first, dense->dtype, dense->scratch);
    const int64_t count = row_reader_count(&dense->reader, first) * dense->reader.columns;
    TRY(row_reader_read(&dense->reader, first, KBIT_F32, dense->values));
    if (dense->update)
        TRY(add_update(job, dense, first));
    if (to_f16)
        TRY(check_f16_range(job, dense, count));
    return kbit_convert(dense->scratch, dense->dtype, dense->values, KBIT_F32, count);
}

static kbit_status write_panels(conversion *job, dense_tensor *dense) {
    TRY(prepare(job, dense));
    const row_reader *reader = &dense->reader;
    const size_t size = kbit_dtype_size(dense->dtype);
    for (int64_t first = 0; first < reader->rows; first += reader->step) {
        const int64_t rows = row_reader_count(reader, first);
        TRY(compute_panel(job, dense, first));
        if (dense->to_conv1d)
            transpose_values(dense->whole + first * size, reader->rows, dense->scratch, rows,
                             reader->columns, dense->dtype);
        else
            TRY(shard_writer_append(&job->writer, dense->scratch, rows * reader->columns * size));
        TRY(conversion_progress(job, dense->tensor->name,
                                dense->tensor->bytes / reader->rows * (first + rows)));
    }
    if (!dense->to_conv1d)
        return KBIT_OK;
    return shard_writer_append(&job->writer, dense->whole, reader->rows * reader->columns * size);
}

static kbit_status write_tensor(conversion *job, const stored_tensor *tensor) {
    dense_tensor dense;
    const tensor_fate fate = fate_of(job, tensor, &dense);
    if (fate != TENSOR_COMPUTED)
        return fate == TENSOR_COPIED ? conversion_copy_tensor(job, tensor) : KBIT_OK;
    const kbit_status status = write_panels(job, &dense);
    device_pool_release(&dense.pool);
    row_reader_close(&dense.reader);
    free(dense.values);
    free(dense.scratch);
    free(dense.whole);
    return status;
}

/* transformers 4 reads `torch_dtype`, and 5 prefers `dtype`. json_pack's "s*" would do, but it
 * drops the key when memory runs out. */
static json_t *make_config_changes(const kbit_checkpoint *source, kbit_dtype dtype) {
    json_t *changes = json_pack("{s:n, s:n}", QUANTIZATION_KEY, "_pre_quantization_dtype");
    if (!dtype)
        return changes;
    const char *name = dtype_torch_name(dtype);
    const bool has_old_key = json_object_get(source->config, "torch_dtype");
    const bool wants_new_key = !has_old_key || json_object_get(source->config, "dtype");
    if ((!wants_new_key || json_object_set_new(changes, "dtype", json_string(name)) == 0) &&
        (!has_old_key || json_object_set_new(changes, "torch_dtype", json_string(name)) == 0))
        return changes;
    json_decref(changes);
    return NULL;
}

/* Other libraries' formats are decoded on the way in. */
static kbit_status unpack_source(conversion *job, dense_view *view) {
    const char *method = model_quant_method(job->source);
    if (!*method || same_text(method, "bitsandbytes"))
        return KBIT_OK;
    TRY(dense_view_open(view, job->source, job->device));
    job->source = &view->model;
    return KBIT_OK;
}

static kbit_status check_source(const kbit_checkpoint *source, bool merging) {
    if (source->module_count || source->is_unpacked || merging)
        return KBIT_OK;
    return MALFORMED("%s is not quantized: it has no 4-bit or int8 module", source->path);
}

static kbit_status plan(conversion *job, dequantizer *settings) {
    const kbit_dequantize_options *options = &settings->options;
    TRY(check_optional_dtype(options->dtype));
    if (options->reserved)
        return FAIL(KBIT_ERROR_ARGUMENT, "`reserved` in kbit_dequantize_options must be 0");
    TRY(check_source(job->source, options->lora_adapter));
    if (options->lora_adapter)
        TRY(lora_open(&settings->adapter, options->lora_adapter, job->source));
    job->adapter = settings->adapter.tensors;
    job->config_changes = make_config_changes(job->source, options->dtype);
    return job->config_changes ? KBIT_OK : OUT_OF_MEMORY();
}

kbit_status kbit_checkpoint_dequantize(const kbit_checkpoint *source, kbit_device *device,
                                       const kbit_destination *destination,
                                       const kbit_dequantize_options *options) {
    REQUIRE(source);
    REQUIRE(device);
    dequantizer settings = {0};
    if (options)
        TRY(struct_read(&settings.options, sizeof settings.options, options,
                        "kbit_dequantize_options"));
    conversion job = {.source = source,
                      .device = device,
                      .declare = declare_tensor,
                      .write = write_tensor,
                      .state = &settings};
    dense_view view = {0};
    kbit_status status = unpack_source(&job, &view);
    if (status == KBIT_OK)
        status = plan(&job, &settings);
    if (status == KBIT_OK)
        status = conversion_run(&job, destination);
    if (status == KBIT_OK && settings.options.merged_count)
        *settings.options.merged_count = settings.adapter.merged_count;
    dense_view_close(&view);
    json_decref(job.config_changes);
    lora_close(&settings.adapter);
    return status;
}
