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
    int64_t module_count;       /* quantized modules */
    int64_t metadata_count;     /* entries in the first shard's metadata */
    uint64_t bytes;             /* of all tensors */
    int32_t known_architecture; /* 1 if kbit knows which modules transformers would quantize */
    uint32_t reserved;
    const char *quant_method;  /* "bitsandbytes", "fp8", "gptq", ...; "" if the model is dense */
    int64_t experts_per_token; /* in a mixture of experts; 0 if config.json does not say */
} kbit_checkpoint_info;

KBIT_CHECKPOINT_API kbit_status kbit_checkpoint_get_info(const kbit_checkpoint *checkpoint,
                                                         kbit_checkpoint_info *info);

/* How many matrices kbit would judge by their names, since its table of architectures lacks them.
 */
KBIT_CHECKPOINT_API kbit_status kbit_checkpoint_count_guesses(const kbit_checkpoint *checkpoint,
                                                              int64_t *count);

/* Puts in the table's place what `python -m kbit._architectures FOLDER` prints, from the same
 * version of kbit. This alone changes a checkpoint: call it before any other thread has it. */
KBIT_CHECKPOINT_API kbit_status kbit_checkpoint_describe(kbit_checkpoint *checkpoint,
                                                         const char *description);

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

/* The tensor's number, or -1 with the name in kbit_last_error(). A call that is given that -1 fails
 * with the same message. */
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
    int64_t codes_tensor;
} kbit_module_info;

/* The module's number, or -1 as for a tensor. */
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

/* ---- Conversion. Host memory stays below 256 MB plus twice the largest tensor. ---- */

/* Gets the source bytes done so far and the tensor or file in hand, on the calling thread. A
 * non-zero result ends the conversion with KBIT_ERROR_CANCELLED. */
typedef int (*kbit_progress_fn)(void *user, uint64_t done, uint64_t total, const char *item);

/* Gets the name, inside the source folder, of a file or folder that is not copied: other weights,
 * or something that is no regular file. */
typedef void (*kbit_left_out_fn)(void *user, const char *name);

enum {
    /* Replaces a model or an empty folder at the path, once the new model is complete. Anything
     * else there is refused. A link is followed, and the old permissions stay. */
    KBIT_DESTINATION_REPLACE = 1 << 0,
};

/* A folder becomes a folder with the same shards and side files, and a file becomes a file. It
 * appears whole or not at all. The source is never changed. */
typedef struct kbit_destination {
    size_t struct_size;
    const char *path;
    uint64_t flags;
    kbit_progress_fn progress; /* optional */
    kbit_left_out_fn left_out; /* optional */
    void *user;
} kbit_destination;

/* What becomes of a tensor of two or more dimensions. Later versions may add reasons to keep one.
 */
typedef enum kbit_choice {
    KBIT_CHOICE_LINEAR = 1, /* quantized */
    KBIT_CHOICE_CONV1D = 2, /* transposed to [n, k], and quantized */
    KBIT_CHOICE_EMBEDDING = 3,
    KBIT_CHOICE_HEAD = 4,
    KBIT_CHOICE_FULL_PRECISION = 5, /* the architecture asks for that, as T5 does for `wo` */
    KBIT_CHOICE_EXPERTS = 6,        /* left dense, as plain transformers needs them */
    KBIT_CHOICE_ROUTER = 7,
    KBIT_CHOICE_SKIPPED = 8, /* named in `skip` */
    KBIT_CHOICE_OTHER = 9,   /* not the f32, f16 or bf16 weights of a linear layer */
    KBIT_CHOICE_DOUBTFUL =
        10, /* perhaps no linear layer, so left dense unless named in `include` */
    KBIT_CHOICE_EXPERT_LINEAR = 11, /* quantized, as one module for each matrix of each expert */
} kbit_choice;

/* "linear", "conv1d", "embedding", "head", "full-precision", ...; NULL past the last. */
KBIT_CHECKPOINT_API const char *kbit_choice_name(kbit_choice choice);

/* The strings and the shape in `tensor` are the checkpoint's, so they outlive the call,
 * unless the source is quantized already or its head is untied. */
typedef void (*kbit_choice_fn)(void *user, const kbit_tensor_info *tensor, kbit_choice choice);

enum {
    KBIT_QUANTIZE_PLAIN_SCALES = 1 << 0,
    /* 4-bit only. transformers loads the result after kbit.transformers.enable(). */
    KBIT_QUANTIZE_EXPERTS = 1 << 1,
    /* A tied head becomes a quantized copy of the embeddings. */
    KBIT_QUANTIZE_HEAD = 1 << 2,
};

/* Zeros mean NF4 in blocks of 64 with nested scales. */
typedef struct kbit_quantize_options {
    size_t struct_size;
    kbit_format format;
    uint32_t flags;
    int64_t block_size; /* 4-bit only */
    /* Modules to leave dense besides the usual ones. Each is one or more whole parts of a path,
     * such as "model.layers.1" or "down_proj". One that matches nothing is refused. */
    const char *const *skip;
    int64_t skip_count;
    kbit_choice_fn choice; /* optional: called for each such tensor before anything is written */
    void *user;
    const char *const *include; /* doubtful modules to quantize, named as in `skip` */
    int64_t include_count;
} kbit_quantize_options;

/* Quantizes the modules that transformers or diffusers would, and refuses a NaN or an infinity in
 * one of them. A quantized source is decoded first. `options` may be NULL. */
KBIT_CHECKPOINT_API kbit_status kbit_checkpoint_quantize(const kbit_checkpoint *source,
                                                         kbit_device *device,
                                                         const kbit_destination *destination,
                                                         const kbit_quantize_options *options);

typedef void (*kbit_part_fn)(void *user, const char *name);

/* Names each sub-folder of a diffusers pipeline that holds a model; none, for any other path. */
KBIT_CHECKPOINT_API kbit_status kbit_pipeline_find_parts(const char *folder, kbit_part_fn found,
                                                         void *user);

/* Converts the folder of a diffusers pipeline. `parts` are opened from its sub-folders, and are
 * quantized in that order; the rest is copied. An entry of `skip` or `include` must match in one.
 */
KBIT_CHECKPOINT_API kbit_status kbit_pipeline_quantize(const char *folder,
                                                       const kbit_checkpoint *const *parts,
                                                       int64_t part_count, kbit_device *device,
                                                       const kbit_destination *destination,
                                                       const kbit_quantize_options *options);

typedef struct kbit_dequantize_options {
    size_t struct_size;
    kbit_dtype dtype; /* for every f32, f16 and bf16 tensor; 0 gives each its original type */
    uint32_t reserved;
    const char *lora_adapter; /* optional: the folder of a peft adapter, which is merged in f32 */
    int64_t *merged_count;    /* optional: set to the number of modules that the adapter changes */
} kbit_dequantize_options;

/* Writes a dense model. With an adapter, the source may be dense already. `options` may be NULL. */
KBIT_CHECKPOINT_API kbit_status kbit_checkpoint_dequantize(const kbit_checkpoint *source,
                                                           kbit_device *device,
                                                           const kbit_destination *destination,
                                                           const kbit_dequantize_options *options);

/* The relative error is sqrt(error_squares / original_squares). */
typedef struct kbit_comparison {
    size_t struct_size;
    double error_squares;    /* the sum of (value - original)^2 */
    double original_squares; /* the sum of original^2 */
    double max_error;        /* the largest |value - original| */
} kbit_comparison;

/* Compares a floating-point tensor, or the weights that a module's codes_tensor stands for, with
 * the same weights in `original`. The base model's prefix and Conv1D's layout are allowed for. */
KBIT_CHECKPOINT_API kbit_status kbit_checkpoint_compare(const kbit_checkpoint *checkpoint,
                                                        int64_t tensor,
                                                        const kbit_checkpoint *original,
                                                        kbit_device *device,
                                                        kbit_comparison *comparison);

KBIT_END_DECLS

#endif
