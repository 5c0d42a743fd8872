/* Finding and reading a checkpoint's tensors. */
#include "checkpoint/model/model.h"

#include <stdio.h>

#include "checkpoint/model/derived.h"

static const char *const torch_names[] = {
    [KBIT_F32] = "float32", [KBIT_F16] = "float16", [KBIT_BF16] = "bfloat16"};

kbit_dtype dtype_from_torch_name(const char *name) {
    for (kbit_dtype dtype = KBIT_F32; dtype <= KBIT_BF16; dtype++)
        if (same_text(name, torch_names[dtype]))
            return dtype;
    return 0;
}

const char *dtype_torch_name(kbit_dtype dtype) {
    return torch_names[dtype];
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const stored_tensor *)a)->name, ((const stored_tensor *)b)->name);
}

kbit_status model_sort_tensors(kbit_checkpoint *model) {
    if (model->tensor_count)
        qsort(model->tensors, model->tensor_count, sizeof *model->tensors, compare_names);
    for (size_t i = 1; i < model->tensor_count; i++) {
        const stored_tensor *pair = &model->tensors[i - 1];
        if (compare_names(&pair[0], &pair[1]) == 0)
            return MALFORMED("tensor '%s' is stored twice: in %s and in %s", pair->name,
                             model->shards[pair[0].shard].path, model->shards[pair[1].shard].path);
    }
    return KBIT_OK;
}

const stored_tensor *model_tensor(const kbit_checkpoint *model, const char *name) {
    if (model->tensor_count == 0)
        return NULL;
    return bsearch(&(stored_tensor){.name = name}, model->tensors, model->tensor_count,
                   sizeof *model->tensors, compare_names);
}

const stored_tensor *model_tensor_beside(const kbit_checkpoint *model, const char *stem,
                                         size_t length, const char *suffix) {
    char name[MAX_NAME_BYTES + 1];
    const int needed = snprintf(name, sizeof name, "%.*s%s", (int)length, stem, suffix);
    return needed <= MAX_NAME_BYTES ? model_tensor(model, name) : NULL;
}

/* Shards are opened for each read, since a model may have more than a process may keep open. */
kbit_status model_read(const kbit_checkpoint *model, const stored_tensor *tensor, uint64_t offset,
                       size_t bytes, void *dst) {
    if (tensor->derived) {
        const size_t size = kbit_dtype_size(tensor->dtype);
        return derived_read_values(tensor, (int64_t)(offset / size), (int64_t)(bytes / size),
                                   tensor->dtype, dst);
    }
    const shard_file *shard = &model->shards[tensor->shard];
    open_file file;
    TRY(file_open(shard->path, &file));
    const kbit_status status = memcmp(&file.stamp, &shard->stamp, sizeof file.stamp) == 0
                                   ? file_read(&file, tensor->offset + offset, bytes, dst)
                                   : FAIL(KBIT_ERROR_IO, "%s changed while in use", shard->path);
    file_close(&file);
    return status;
}

kbit_status model_read_values(const kbit_checkpoint *model, const stored_tensor *tensor,
                              int64_t first, int64_t count, kbit_dtype dtype, void *dst) {
    if (tensor->derived)
        return derived_read_values(tensor, first, count, dtype, dst);
    const size_t size = kbit_dtype_size(tensor->dtype);
    if (dtype == tensor->dtype || count == 0)
        return model_read(model, tensor, first * size, count * size, dst);
    void *stored = malloc(count * size);
    if (!stored)
        return OUT_OF_MEMORY();
    kbit_status status = model_read(model, tensor, first * size, count * size, stored);
    if (status == KBIT_OK)
        status = kbit_convert(dst, dtype, stored, tensor->dtype, count);
    free(stored);
    return status;
}

kbit_status model_check_readable(const kbit_checkpoint *model) {
    return model->refusal ? kbit_set_error(model->refusal_status, "%s", model->refusal) : KBIT_OK;
}

stored_tensor model_as_dense(const kbit_checkpoint *model, const stored_tensor *tensor) {
    stored_tensor dense = *tensor;
    if (tensor->module >= 0)
        dense.name = model->modules[tensor->module].dense_name;
    return dense;
}

const char *model_class_name(const kbit_checkpoint *model) {
    const json_t *classes = json_object_get(model->config, "architectures");
    const char *name = json_string_value(json_array_get(classes, 0));
    return name ? name : "";
}

const char *model_quant_method(const kbit_checkpoint *model) {
    const json_t *settings = json_object_get(model->config, QUANTIZATION_KEY);
    const char *method = json_text_of(settings, "quant_method");
    if (*method && !same_text(method, "bitsandbytes"))
        return method;
    if (model->module_count)
        return "bitsandbytes";
    return *method || json_object_size(settings) == 0 ? "" : "unnamed";
}

const json_t *model_config_value(const kbit_checkpoint *model, const char *key) {
    const json_t *value = json_object_get(json_object_get(model->config, TEXT_CONFIG_KEY), key);
    return value ? value : json_object_get(model->config, key);
}

int64_t model_config_size(const kbit_checkpoint *model, const char *key) {
    const double size = json_number_value(model_config_value(model, key));
    return size >= 1 && size <= INT32_MAX ? (int64_t)size : 0;
}

static int64_t experts_per_token(const kbit_checkpoint *model) {
    static const char *const keys[] = {"num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk"};
    int64_t count = 0;
    for (size_t i = 0; !count && i < COUNT_OF(keys); i++)
        count = model_config_size(model, keys[i]);
    return count;
}

kbit_status kbit_checkpoint_get_info(const kbit_checkpoint *checkpoint,
                                     kbit_checkpoint_info *info) {
    REQUIRE(checkpoint);
    TRY(struct_check_size(info, "kbit_checkpoint_info"));
    const size_t hidden =
        KNOWS_PACKED(info, kbit_checkpoint_info, refusal) ? 0 : checkpoint->packed_count;
    const kbit_checkpoint_info ours = {
        .model_type = json_text_of(checkpoint->config, "model_type"),
        .architecture = model_class_name(checkpoint),
        .shard_count = (int64_t)checkpoint->shard_count,
        .tensor_count = (int64_t)checkpoint->tensor_count,
        .module_count = (int64_t)(checkpoint->module_count - hidden),
        .metadata_count = (int64_t)json_object_size(checkpoint->metadata),
        .bytes = checkpoint->bytes,
        .known_architecture = checkpoint->architecture != NULL,
        .quant_method = model_quant_method(checkpoint),
        .experts_per_token = experts_per_token(checkpoint),
        .refusal = checkpoint->refusal ? checkpoint->refusal : "",
    };
    return struct_write(info, &ours, sizeof ours, "kbit_checkpoint_info");
}

kbit_status kbit_checkpoint_get_metadata(const kbit_checkpoint *checkpoint, int64_t index,
                                         const char **key, const char **value) {
    REQUIRE(checkpoint);
    REQUIRE(key);
    REQUIRE(value);
    TRY(check_number("metadata entry", index, json_object_size(checkpoint->metadata)));
    *key = checkpoint->metadata_entries[index].key;
    *value = checkpoint->metadata_entries[index].value;
    return KBIT_OK;
}

const char *kbit_checkpoint_find_metadata(const kbit_checkpoint *checkpoint, const char *key) {
    return checkpoint && key ? json_string_value(json_object_get(checkpoint->metadata, key)) : NULL;
}

int64_t kbit_checkpoint_find_tensor(const kbit_checkpoint *checkpoint, const char *name) {
    const stored_tensor *tensor = checkpoint && name ? model_tensor(checkpoint, name) : NULL;
    return tensor ? tensor - checkpoint->tensors : not_found("tensor", name, "");
}

kbit_status kbit_checkpoint_get_tensor(const kbit_checkpoint *checkpoint, int64_t tensor,
                                       kbit_tensor_info *info) {
    REQUIRE(checkpoint);
    TRY(check_number("tensor", tensor, checkpoint->tensor_count));
    const stored_tensor *stored = &checkpoint->tensors[tensor];
    TRY(struct_check_size(info, "kbit_tensor_info"));
    const stored_module *module = stored->module >= 0 ? &checkpoint->modules[stored->module] : NULL;
    const bool is_hidden =
        module && module->packed && !KNOWS_PACKED(info, kbit_tensor_info, format);
    const kbit_tensor_info ours = {
        .name = stored->name,
        .type = stored->type,
        .file = path_name(checkpoint->shards[stored->shard].path),
        .dtype = stored->dtype,
        .rank = stored->rank,
        .shape = stored->shape,
        .count = stored->count,
        .bytes = stored->bytes,
        .module = is_hidden ? -1 : stored->module,
        .format = module ? module->format : 0,
    };
    return struct_write(info, &ours, sizeof ours, "kbit_tensor_info");
}

kbit_status kbit_checkpoint_read_tensor(const kbit_checkpoint *checkpoint, int64_t tensor,
                                        uint64_t offset, size_t bytes, void *dst) {
    REQUIRE(checkpoint);
    TRY(check_number("tensor", tensor, checkpoint->tensor_count));
    const stored_tensor *stored = &checkpoint->tensors[tensor];
    if (offset > stored->bytes || bytes > stored->bytes - offset)
        return FAIL(KBIT_ERROR_ARGUMENT, "%zu bytes from %llu pass the %llu bytes of tensor '%s'",
                    bytes, (unsigned long long)offset, (unsigned long long)stored->bytes,
                    stored->name);
    if (bytes == 0)
        return KBIT_OK;
    REQUIRE(dst);
    return model_read(checkpoint, stored, offset, bytes, dst);
}
