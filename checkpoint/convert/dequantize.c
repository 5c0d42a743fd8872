/* Writes a model's dense view, with an adapter merged into it. */
#include "checkpoint/convert/dense_view.h"
#include "checkpoint/convert/dense_writer.h"
#include "checkpoint/model/expert_checks.h"
#include "checkpoint/schemes/config.h"

typedef struct {
    kbit_dequantize_options options;
    dense_view view;
    lora_merge merge;
    dense_writer writer;
} dequantizer;

static dense_request request_for(const conversion *job, const stored_tensor *tensor) {
    static const lora_change unchanged;
    const dequantizer *settings = job->state;
    const lora_change *changes = settings->merge.changes;
    return (dense_request){.tensor = tensor,
                           .change = changes ? &changes[tensor - job->source->tensors] : &unchanged,
                           .dtype =
                               settings->options.dtype ? settings->options.dtype : tensor->dtype};
}

static dense_request request_for_addition(const conversion *job, const lora_addition *added) {
    const dequantizer *settings = job->state;
    const kbit_dtype own = added->origin ? added->origin->dtype : job->source->dtype;
    return (dense_request){.tensor = added->values,
                           .change = &added->change,
                           .dtype = settings->options.dtype ? settings->options.dtype : own,
                           .is_added = true};
}

/* Training changes no integers, so the model's own serve for an adapter's. */
static bool is_copied(const dense_request *request) {
    const stored_tensor *tensor = request->tensor;
    const bool is_changed = request->change->factors || request->change->replacement;
    return !tensor->dtype || (!is_changed && !tensor->derived && request->dtype == tensor->dtype);
}

static kbit_status declare_dense(conversion *job, const char *name, const dense_request *request) {
    const stored_tensor *like =
        request->change->replacement ? request->change->replacement : request->tensor;
    return shard_writer_declare(&job->writer, name, strlen(name), "",
                                safetensors_type_of(request->dtype), like->shape, like->rank);
}

/* They go into the shard of the tensor that is first by name. */
static size_t additions_before(const conversion *job, const stored_tensor *tensor) {
    const dequantizer *settings = job->state;
    return tensor == job->source->tensors ? settings->merge.addition_count : 0;
}

static kbit_status declare_tensor(conversion *job, const stored_tensor *tensor) {
    const dequantizer *settings = job->state;
    for (size_t i = 0; i < additions_before(job, tensor); i++) {
        const lora_addition *added = &settings->merge.additions[i];
        const dense_request request = request_for_addition(job, added);
        TRY(declare_dense(job, added->name, &request));
    }
    const dense_request request = request_for(job, tensor);
    return is_copied(&request) ? shard_writer_declare_copy(&job->writer, tensor)
                               : declare_dense(job, tensor->name, &request);
}

static kbit_status write_tensor(conversion *job, const stored_tensor *tensor) {
    dequantizer *settings = job->state;
    for (size_t i = 0; i < additions_before(job, tensor); i++) {
        const dense_request request = request_for_addition(job, &settings->merge.additions[i]);
        TRY(write_dense(&settings->writer, job, &request));
    }
    const dense_request request = request_for(job, tensor);
    return is_copied(&request) ? conversion_copy_tensor(job, tensor)
                               : write_dense(&settings->writer, job, &request);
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

static kbit_status plan(conversion *job, dequantizer *settings) {
    const kbit_dequantize_options *options = &settings->options;
    TRY(check_optional_dtype(options->dtype));
    if (options->reserved)
        return FAIL(KBIT_ERROR_ARGUMENT, "`reserved` in kbit_dequantize_options must be 0");
    TRY(check_experts(job->source));
    TRY(dense_view_open(&settings->view, job->source, job->device));
    job->source = &settings->view.model;
    if (!job->source->is_unpacked && !options->lora_adapter)
        return MALFORMED("%s is not quantized: it has no 4-bit or int8 module", job->source->path);
    job->config_changes = make_config_changes(job->source, options->dtype);
    if (!job->config_changes)
        return OUT_OF_MEMORY();
    if (!options->lora_adapter)
        return KBIT_OK;
    lora_merge *merge = &settings->merge;
    TRY(lora_merge_plan(merge, options->lora_adapter, job->source, job->config_changes));
    job->adapter = merge->adapter.tensors;
    job->tokenizer_folder = merge->has_own_vocabulary ? merge->adapter.folder : NULL;
    return KBIT_OK;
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
    kbit_status status = plan(&job, &settings);
    if (status == KBIT_OK)
        status = conversion_run(&job, destination);
    if (status == KBIT_OK && settings.options.merged_count)
        *settings.options.merged_count = settings.merge.merged_count;
    json_decref(job.config_changes);
    lora_merge_free(&settings.merge);
    dense_writer_free(&settings.writer);
    dense_view_close(&settings.view);
    return status;
}
