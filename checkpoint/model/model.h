/* An open checkpoint, as the rest of the library sees it. */
#ifndef KBIT_CHECKPOINT_MODEL_H
#define KBIT_CHECKPOINT_MODEL_H

#include "checkpoint/json/json_text.h"
#include "checkpoint/os/files.h"

#define CONFIG_NAME "config.json"
#define SINGLE_FILE_NAME "model.safetensors"
#define INDEX_NAME "model.safetensors.index.json"
#define METADATA_KEY "__metadata__"
#define WEIGHT_SUFFIX ".weight"
#define BIAS_SUFFIX ".bias"

/* These follow the name of the codes. */
#define ABSMAX_SUFFIX ".absmax"
#define CODEBOOK_SUFFIX ".quant_map"
#define NESTED_ABSMAX_SUFFIX ".nested_absmax"
#define NESTED_CODEBOOK_SUFFIX ".nested_quant_map"
#define STATE_INFIX ".quant_state.bitsandbytes__"

/* These follow the name of the module. */
#define INT8_ABSMAX_SUFFIX ".SCB"
#define INT8_LAYOUT_SUFFIX ".weight_format"

enum { CODEBOOK4_SIZE = 16, CODEBOOK8_SIZE = 256, HEADER_LENGTH_BYTES = 8 };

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
    int module; /* or -1 */
} stored_tensor;

typedef struct {
    char *name;
    int64_t *shape;
    int rank;
    kbit_format format;
    kbit_dtype dtype;
    float nested_offset;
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
    kbit_dtype dtype;
    const struct architecture *architecture; /* NULL if it is unknown */
    bool has_conv1d;
    size_t name_bytes;
    uint64_t bytes;
};

/* Adds the shard at `path`, which it takes over, and its tensors, unsorted. */
kbit_status safetensors_add_shard(kbit_checkpoint *model, char *path);

typedef struct {
    const char *label; /* the model, for messages */
    uint64_t header_bytes;
    size_t tensors;
} shard_totals;

/* Adds a shard to the totals, and refuses them past the limits. It decodes no entry and keeps
 * nothing, so it is several times cheaper than adding the shard. */
kbit_status safetensors_survey(const char *path, shard_totals *totals);

/* Bytes per value; 0 for a type that kbit does not know. */
size_t safetensors_type_size(const char *type);
const char *safetensors_type_of(kbit_dtype dtype);

/* Adds the shards of a folder, and sorts the tensors. */
kbit_status model_read_folder(kbit_checkpoint *model);
kbit_status model_sort_tensors(kbit_checkpoint *model);
kbit_status model_find_modules(kbit_checkpoint *model);

const stored_tensor *model_tensor(const kbit_checkpoint *model, const char *name);

/* The tensor named by the first `length` bytes of `stem` and then `suffix`, or NULL. */
const stored_tensor *model_tensor_beside(const kbit_checkpoint *model, const char *stem,
                                         size_t length, const char *suffix);

kbit_status model_read(const kbit_checkpoint *model, const stored_tensor *tensor, uint64_t offset,
                       size_t bytes, void *dst);

/* Reads values [first, first + count) of a floating-point tensor as `dtype`. */
kbit_status model_read_values(const kbit_checkpoint *model, const stored_tensor *tensor,
                              int64_t first, int64_t count, kbit_dtype dtype, void *dst);

/* The first of config.json's `architectures`, or "". */
const char *model_class_name(const kbit_checkpoint *model);

/* Between kbit's types and "bfloat16" and the like; 0 for any other name. */
kbit_dtype dtype_from_torch_name(const char *name);
const char *dtype_torch_name(kbit_dtype dtype);

#endif
