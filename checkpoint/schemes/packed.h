/* Other libraries' packed formats, which kbit only reads. config.json names the method. Each has a
 * file here, and a row in packed.c. */
#ifndef KBIT_CHECKPOINT_PACKED_H
#define KBIT_CHECKPOINT_PACKED_H

#include "checkpoint/schemes/scheme.h"

/* These follow the name of a module in that of its codes, as does WEIGHT_SUFFIX. */
#define COMPRESSED_SUFFIX ".weight_packed"
#define QWEIGHT_SUFFIX ".qweight"
#define BLOCKS_SUFFIX "_blocks"

enum { NVFP4_GROUP = 16, MXFP4_GROUP = 32, MOST_PACKED_PARTS = 12 };

/* A module's parts in host memory. */
typedef struct {
    uint8_t *codes;  /* [n, k] as in a kbit_weight4; NULL while the file has them so */
    void *scales;    /* [packed_scale_rows, packed_groups], in their stored type at first */
    uint8_t *zeros;  /* the same, or NULL */
    int32_t *groups; /* the group of each input, or NULL if they are in order */
} packed_values;

typedef struct packed_module {
    const kbit_checkpoint *model;
    const stored_tensor *codes; /* NULL if there is no module */
    const char *codes_suffix;
    const stored_tensor *scales, *zeros, *groups, *factor;
    const stored_tensor *parts[MOST_PACKED_PARTS]; /* all but the codes, used or not */
    int part_count;

    kbit_format format;
    int64_t n, k, group, block_rows;
    int64_t experts;    /* if not 0, the dense tensor is [experts, n / experts, k] */
    bool is_transposed; /* or else [experts, k, n / experts] */
    bool divides;       /* by `factor`, a scalar that otherwise multiplies the scales */
    bool is_asymmetric, is_act_order;
    /* Gets the scales as they are stored, and makes the values what they are described as above.
     * NULL if there is nothing to do. */
    kbit_status (*load)(const struct packed_module *module, packed_values *values);
} packed_module;

/* `settings` is the model's quantization_config. */
typedef struct {
    const char *name; /* its quant_method */
    /* Optional: refuses the settings that kbit does not read. */
    kbit_status (*check)(const kbit_checkpoint *model, const json_t *settings);
    /* Sets `codes` and what follows it, if `tensor` holds a module's codes. */
    kbit_status (*recognise)(packed_module *module, const stored_tensor *tensor,
                             const json_t *settings);
} packed_method;

extern const packed_method awq_method, compressed_method, fp8_method, gptq_method, modelopt_method,
    mxfp4_method;

/* Adds all of the model's packed modules. If kbit cannot read one, it adds none and keeps the
 * reason in the model, whose tensors can still be listed. */
kbit_status model_find_packed_modules(kbit_checkpoint *model);

/* Whether a file of that name repeats a packed model's quantization_config. */
bool is_packed_settings_name(const char *name);

kbit_status load_packed_weight(const kbit_checkpoint *model, const stored_module *module,
                               loaded_layer *loaded);

/* ---- For the methods ---- */

#define NOT_READ(model, format, ...)                                                               \
    FAIL(KBIT_ERROR_UNSUPPORTED,                                                                   \
         "%s is quantized with '%s', but kbit does not read " format                               \
         ". Start from the original model",                                                        \
         (model)->path, model_quant_method(model), __VA_ARGS__)

/* Whether a failure is the model's, and not the machine's. */
static inline bool is_refusal(kbit_status status) {
    return status == KBIT_ERROR_UNSUPPORTED || status == KBIT_ERROR_FORMAT;
}

/* Refuses that setting, unless it is absent, null, false or empty. `what` is what it stands for. */
kbit_status refuse_setting(const kbit_checkpoint *model, const json_t *settings, const char *key,
                           const char *what);

/* Makes `tensor` the module's codes if it is a matrix of that type, with a name that ends so. */
bool packed_start(packed_module *module, const stored_tensor *tensor, const char *suffix,
                  const char *type);

/* The module's tensor with that suffix, or NULL. */
const stored_tensor *packed_find(const packed_module *module, const char *suffix);

/* The same, and the tensor becomes one of the module's parts. */
const stored_tensor *packed_optional_part(packed_module *module, const char *suffix);

/* The same for one that must be [rows, columns]. With `type` NULL it is F32, F16 or BF16. */
kbit_status packed_part(packed_module *module, const char *suffix, const char *type, int64_t rows,
                        int64_t columns, const stored_tensor **part);

/* Takes in the tensors that serve only to quantize activations. */
void packed_skip_activations(packed_module *module);

/* Takes `group` from the settings: -1 for a whole row, or a size that divides k, unless the last
 * group may be short. */
kbit_status packed_set_group(packed_module *module, const json_t *size, bool may_be_short);

/* Takes the scales that have that suffix: one for each block if `block` is an array, or else for
 * each group of a row, or else for each matrix. `type` is as for packed_part. */
kbit_status packed_claim_scales(packed_module *module, const char *suffix, const char *type,
                                const json_t *block);

/* Reads a tensor into a new buffer. `bytes` is the address of a pointer of any type. */
kbit_status packed_read(const packed_module *module, const stored_tensor *part, void *bytes);

static inline int64_t packed_groups(const packed_module *module) {
    return ceil_div(module->k, module->group);
}

static inline int64_t packed_matrices(const packed_module *module) {
    return module->experts ? module->experts : 1;
}

static inline int64_t packed_height(const packed_module *module) {
    return module->n / packed_matrices(module);
}

/* Each matrix of a stack starts a new block. */
static inline int64_t packed_scale_row(const packed_module *module, int64_t row) {
    const int64_t height = packed_height(module);
    return row / height * ceil_div(height, module->block_rows) + row % height / module->block_rows;
}

static inline int64_t packed_scale_rows(const packed_module *module) {
    return packed_scale_row(module, module->n);
}

static inline uint8_t nibble(uint32_t word, int64_t place) {
    return word >> 4 * place & 15;
}

#endif
