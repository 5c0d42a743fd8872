/* safetensors files and model folders, as transformers stores bitsandbytes models. Link with
 * -lkbit-checkpoint -lkbit. Paths are UTF-8. Names and messages hold text from the files: escape it
 * before it reaches a terminal. docs/checkpoints.md has the layout. */
#ifndef KBIT_CHECKPOINT_H
#define KBIT_CHECKPOINT_H

#include "kbit/kbit.h"

#if defined(KBIT_BUILDING_CHECKPOINT) || !defined(_WIN32)
#define KBIT_CHECKPOINT_API KBIT_EXPORT
#else
#define KBIT_CHECKPOINT_API __declspec(dllimport)
#endif

KBIT_BEGIN_DECLS

/* The headers of one model, checked and in memory; tensors are read only on request. Immutable, so
 * safe to share between threads. Every string and array that it gives lives until it is closed. */
typedef struct kbit_checkpoint kbit_checkpoint;

/* `path` is a model folder, sharded or not, or one safetensors file. */
KBIT_CHECKPOINT_API kbit_status kbit_checkpoint_open(const char *path,
                                                     kbit_checkpoint **checkpoint);

/* NULL is ignored. */
KBIT_CHECKPOINT_API void kbit_checkpoint_close(kbit_checkpoint *checkpoint);

typedef struct kbit_checkpoint_info {
    size_t struct_size;
    const char *model_type;   /* from config.json, such as "llama"; "" if it has none */
    const char *architecture; /* such as "LlamaForCausalLM"; "" if it has none */
    int64_t shard_count;
    int64_t tensor_count;
    int64_t module_count;   /* quantized modules */
    int64_t metadata_count; /* entries in the first shard's metadata */
    uint64_t bytes;         /* of all tensors */
} kbit_checkpoint_info;

KBIT_CHECKPOINT_API kbit_status kbit_checkpoint_get_info(const kbit_checkpoint *checkpoint,
                                                         kbit_checkpoint_info *info);

/* Entry `index` of the metadata, in the file's order. */
KBIT_CHECKPOINT_API kbit_status kbit_checkpoint_get_metadata(const kbit_checkpoint *checkpoint,
                                                             int64_t index, const char **key,
                                                             const char **value);

/* The value of that key in the metadata, or NULL. */
KBIT_CHECKPOINT_API const char *kbit_checkpoint_find_metadata(const kbit_checkpoint *checkpoint,
                                                              const char *key);

/* ---- Tensors, as they are stored. They are numbered from 0 in the order of their names. ---- */

typedef struct kbit_tensor_info {
    size_t struct_size;
    const char *name;
    const char *type; /* as safetensors spells it: "BF16", "U8", "I64", ... */
    const char *file; /* the shard's name */
    kbit_dtype dtype; /* 0 unless the type is F32, F16 or BF16 */
    int32_t rank;     /* 0 for a scalar */
    const int64_t *shape;
    int64_t count; /* values */
    uint64_t bytes;
    int64_t module; /* the quantized module whose codes or state this is, or -1 */
} kbit_tensor_info;

/* The tensor's number, or -1. */
KBIT_CHECKPOINT_API int64_t kbit_checkpoint_find_tensor(const kbit_checkpoint *checkpoint,
                                                        const char *name);

KBIT_CHECKPOINT_API kbit_status kbit_checkpoint_get_tensor(const kbit_checkpoint *checkpoint,
                                                           int64_t tensor, kbit_tensor_info *info);

/* Reads bytes [offset, offset + bytes) of a tensor into host memory. */
KBIT_CHECKPOINT_API kbit_status kbit_checkpoint_read_tensor(const kbit_checkpoint *checkpoint,
                                                            int64_t tensor, uint64_t offset,
                                                            size_t bytes, void *dst);

/* ---- Quantized modules, recognised by their tensors and numbered in the same order. ---- */

typedef enum kbit_format {
    KBIT_FORMAT_NF4 = 1,
    KBIT_FORMAT_FP4 = 2,
    KBIT_FORMAT_INT8 = 3,
} kbit_format;

/* "nf4", "fp4" or "int8"; NULL for anything else. */
KBIT_CHECKPOINT_API const char *kbit_format_name(kbit_format format);

typedef struct kbit_module_info {
    size_t struct_size;
    const char *name; /* such as "model.layers.0.mlp.up_proj" */
    kbit_format format;
    kbit_dtype dtype;   /* of the original weights; for int8, which records none, the model's */
    int64_t n, k;       /* outputs and inputs: the weights are [n, k] */
    int64_t block_size; /* 0 for int8 */
    int32_t nested;     /* 1 if the scales are nested */
    int32_t rank;       /* above 2 for stacked experts, whose leading sizes multiply to n */
    const int64_t *shape;
    uint64_t bytes;      /* of its codes, scales and state; not of the bias */
    int64_t bias_tensor; /* or -1 */
} kbit_module_info;

/* The module's number, or -1. */
KBIT_CHECKPOINT_API int64_t kbit_checkpoint_find_module(const kbit_checkpoint *checkpoint,
                                                        const char *name);

KBIT_CHECKPOINT_API kbit_status kbit_checkpoint_get_module(const kbit_checkpoint *checkpoint,
                                                           int64_t module, kbit_module_info *info);

/* A module in a device's memory, ready for kbit_matmul4 or kbit_int8_linear. The library makes this
 * struct, and it does not depend on the checkpoint staying open. */
typedef struct kbit_layer {
    size_t struct_size;
    kbit_format format;
    kbit_dtype dtype; /* of the bias */
    int64_t n, k;
    const kbit_weight4 *weight4; /* NULL for int8. It carries the file's own codebooks */
    const int8_t *int8_codes;    /* [n, k]; NULL for 4-bit */
    const float *int8_absmax;    /* n */
    const void *bias;            /* n, or NULL */
} kbit_layer;

/* `dtype` is that of your activations, to which the bias is converted; 0 is the module's own. The
 * layer may be used on any stream when the call returns. */
KBIT_CHECKPOINT_API kbit_status kbit_layer_load(const kbit_checkpoint *checkpoint, int64_t module,
                                                kbit_device *device, kbit_dtype dtype,
                                                const kbit_layer **layer);

/* Call it before the device's context is destroyed. NULL is ignored. */
KBIT_CHECKPOINT_API void kbit_layer_destroy(const kbit_layer *layer);

KBIT_END_DECLS

#endif
