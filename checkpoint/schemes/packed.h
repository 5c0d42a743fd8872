/* Other libraries' packed formats, which kbit only reads. In each, a weight is
 * (table[code] - zero) * scale. Each format has a file here, and a row in packed.c. */
#ifndef KBIT_CHECKPOINT_PACKED_H
#define KBIT_CHECKPOINT_PACKED_H

#include "checkpoint/model/model.h"

typedef enum { CODES_INTEGER, CODES_E2M1, CODES_E4M3 } code_meaning;

/* A module's parts in memory. Codes run along k, the first of two in the low nibble. */
typedef struct {
    uint8_t *codes;
    float *scales;   /* [ceil(n / block_rows), ceil(k / group)] */
    uint8_t *zeros;  /* the same; NULL if `zero` serves all */
    int32_t *groups; /* the group of each input, or NULL if they are in order */
    float table[256];
} packed_values;

typedef struct packed_module {
    const kbit_checkpoint *model;
    bool *claimed; /* for each tensor of the model */
    const char *stem;
    int stem_length; /* of the module's name in `stem` */

    const stored_tensor *codes; /* NULL if there is no module */
    const stored_tensor *scales, *zeros, *groups, *factor;
    code_meaning meaning;
    int bits, zero;
    int64_t n, k, group, block_rows;
    int64_t
        experts;  /* if not 0, the dense tensor has no ".weight" and is [experts, k, n / experts] */
    bool divides; /* by `factor`, a scalar that otherwise multiplies the scales */
    /* Fills in `codes`, `zeros` and `groups`. NULL if the codes are all that is, in that order. */
    kbit_status (*load)(const struct packed_module *module, packed_values *values);
} packed_module;

/* Sets `codes` and what follows it, if `tensor` holds a module's codes. `settings` is the model's
 * quantization_config. */
typedef kbit_status packed_recogniser(packed_module *module, const stored_tensor *tensor,
                                      const json_t *settings);

packed_recogniser recognise_block_fp8, recognise_compressed, recognise_modelopt, recognise_mxfp4,
    recognise_gptq, recognise_awq;

/* Leaves *recognise NULL if the model is dense or bitsandbytes'. Refuses any other method. */
kbit_status packed_recogniser_for(const kbit_checkpoint *model, packed_recogniser **recognise);

/* For a model that should be dense: refuses a tensor that is named or typed as part of a packed
 * module, since no loader would use it. A lone file has no loader. */
kbit_status refuse_stray_parts(const kbit_checkpoint *model);

/* Whether a file of that name repeats a packed model's quantization_config. */
bool is_packed_settings_name(const char *name);

/* Call packed_values_free whatever the result. */
kbit_status packed_load(const packed_module *module, packed_values *values);
void packed_values_free(packed_values *values);

/* Decodes weights [first, first + count) of output `row`, which lie `stride` apart in dst. */
void packed_decode(const packed_module *module, const packed_values *values, int64_t row,
                   int64_t first, int64_t count, float *dst, int64_t stride);

/* ---- For the recognisers ---- */

#define NOT_READ(module, format, ...)                                                              \
    FAIL(KBIT_ERROR_UNSUPPORTED,                                                                   \
         "%s is quantized with '%s', but kbit does not read " format                               \
         ". Start from the original model",                                                        \
         (module)->model->path, model_quant_method((module)->model), __VA_ARGS__)

/* Makes `tensor` the module's codes if it is a matrix of that type, with a name that ends so. */
bool packed_start(packed_module *module, const stored_tensor *tensor, const char *suffix,
                  const char *type);

/* Claims the module's tensor with that suffix, if there is one. */
const stored_tensor *packed_optional_part(const packed_module *module, const char *suffix);

/* The same for one that must be [rows, columns]. With `type` NULL it is F32, F16 or BF16. */
kbit_status packed_part(const packed_module *module, const char *suffix, const char *type,
                        int64_t rows, int64_t columns, const stored_tensor **part);

/* Takes a positive whole number from the settings that divides k, as the module's `group`. */
kbit_status packed_set_group(packed_module *module, const json_t *size);

/* A positive whole number, or 0. */
int64_t packed_size_from(const json_t *value);

/* Reads a tensor into a new buffer. `bytes` is the address of a pointer of any type. */
kbit_status packed_read(const packed_module *module, const stored_tensor *part, void *bytes);

/* Claims the scales of FP8 codes: one for each block, row, or module. */
kbit_status fp8_claim_scales(packed_module *module, const char *suffix, const json_t *block);

#endif
