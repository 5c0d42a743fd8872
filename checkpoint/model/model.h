/* An open checkpoint, as the rest of the library sees it. */
#ifndef KBIT_CHECKPOINT_MODEL_H
#define KBIT_CHECKPOINT_MODEL_H

#include "checkpoint/json/json_text.h"
#include "checkpoint/os/files.h"

#define CONFIG_NAME "config.json"
#define SINGLE_FILE_NAME "model.safetensors"
#define INDEX_NAME "model.safetensors.index.json"
#define PIPELINE_INDEX_NAME "model_index.json"
#define ADAPTER_CONFIG_NAME "adapter_config.json"
#define ADAPTER_STEM "adapter_model."
#define WEIGHTS_NAME_KEY                                                                           \
    "transformers_weights" /* in config.json: the file or the index to load                        \
                            */
#define QUANTIZATION_KEY "quantization_config"
#define TEXT_CONFIG_KEY "text_config"
#define WEIGHT_SUFFIX ".weight"
#define BIAS_SUFFIX ".bias"

typedef struct {
    char *path;
    file_stamp stamp;
} shard_file;

typedef struct {
    int64_t *shape; /* owns the two strings as well */
    const char *name;
    const char *type;
    int64_t count;
    uint64_t offset, bytes; /* in the file */
    kbit_dtype dtype;
    int rank;
    int shard;
    int module;                       /* or -1 */
    const struct derivation *derived; /* NULL if a file holds it */
} stored_tensor;

typedef struct {
    char *name;
    char *dense_name; /* of its weights in a dense model */
    int64_t *shape;
    int rank;
    const struct scheme *scheme;
    struct packed_module *packed; /* NULL for bitsandbytes' formats */
    kbit_format format;
    kbit_dtype dtype;
    float nested_offset;
    bool is_transposed; /* a stack whose dense form is [experts, k, n] */
    int64_t n, k, block_size;
    uint64_t bytes;
    const stored_tensor *codes, *absmax, *codebook, *nested_absmax, *nested_codebook, *bias;
} stored_module;

typedef struct {
    const char *key, *value;
} metadata_entry;

struct kbit_checkpoint {
    char *path;
    bool is_folder;
    char *index_path;  /* NULL unless it is sharded */
    char *config_path; /* NULL if there is none, and then the next two are empty */
    json_text config_text;
    json_t *config;
    json_t *metadata; /* of the first shard */
    metadata_entry *metadata_entries;
    shard_file *shards;
    stored_tensor *tensors; /* sorted by name */
    stored_module *modules;
    size_t shard_count, tensor_count, module_count;
    size_t packed_count;        /* the last of the modules */
    char *refusal;              /* why its packed modules are not read, or NULL */
    kbit_status refusal_status; /* the same */
    kbit_dtype dtype;
    struct architecture *architecture; /* NULL if it is unknown */
    json_t *vocabulary; /* the last parts of paths that are "trusted" as linear, or "doubtful" */
    bool is_unpacked;   /* it is the dense view of a quantized model */
    bool has_conv1d;
    size_t name_bytes;
    uint64_t stored_bytes; /* of a dense view: the `bytes` of the model behind it; otherwise 0 */
    uint64_t bytes;
};

kbit_status model_sort_tensors(kbit_checkpoint *model);

const stored_tensor *model_tensor(const kbit_checkpoint *model, const char *name);

/* The tensor named by the first `length` bytes of `stem` and then `suffix`, or NULL. */
const stored_tensor *model_tensor_beside(const kbit_checkpoint *model, const char *stem,
                                         size_t length, const char *suffix);

kbit_status model_read(const kbit_checkpoint *model, const stored_tensor *tensor, uint64_t offset,
                       size_t bytes, void *dst);

/* Reads values [first, first + count) of a floating-point tensor as `dtype`. */
kbit_status model_read_values(const kbit_checkpoint *model, const stored_tensor *tensor,
                              int64_t first, int64_t count, kbit_dtype dtype, void *dst);

/* Fails as the search for packed modules did, if it did. */
kbit_status model_check_readable(const kbit_checkpoint *model);

/* A module's codes under the name of its dense weights, which is how architectures know them. Any
 * other tensor stays as it is. */
stored_tensor model_as_dense(const kbit_checkpoint *model, const stored_tensor *tensor);

/* Whether the caller's info struct has that field of 1.2, and so may be told of packed modules. */
#define KNOWS_PACKED(info, type, field) ((info)->struct_size > offsetof(type, field))

/* The first of config.json's `architectures`, or "". */
const char *model_class_name(const kbit_checkpoint *model);

/* As in kbit_checkpoint_info. */
const char *model_quant_method(const kbit_checkpoint *model);

/* The setting of the text model, where config.json has a part for that, or else its own; or NULL.
 */
const json_t *model_config_value(const kbit_checkpoint *model, const char *key);

/* The same as a size, or 0. */
int64_t model_config_size(const kbit_checkpoint *model, const char *key);

/* Between kbit's types and "bfloat16" and the like; 0 for any other name. */
kbit_dtype dtype_from_torch_name(const char *name);
const char *dtype_torch_name(kbit_dtype dtype);

#endif
