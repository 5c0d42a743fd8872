/* For the targets that parse a part of a model: they write the other parts, and use the whole. */
#ifndef KBIT_TESTS_FUZZ_MODEL_H
#define KBIT_TESTS_FUZZ_MODEL_H

#include "kbit/checkpoint.h"
#include "tests/fuzz/target.h"

typedef struct {
    const char *name, *type;
    size_t value_bytes, rows, columns;
    const void *data; /* NULL for zeros */
} sample_tensor;

kbit_device *cpu_device(void);

/* A safetensors file in the scratch folder. A tensor without a name ends the list. */
void write_tensors(const char *name, const sample_tensor *tensors);

/* The header's length, the header and the data. */
void write_framed(const char *name, const char *header, const void *data, size_t size);

/* Quantizes a dense model without an adapter, and dequantizes any other. A refusal must leave no
 * output. */
bool convert_model(const kbit_checkpoint *model, const char *adapter);

/* Opens a model in the scratch folder, reads all of it and converts it. NULL if it does not open.
 */
kbit_checkpoint *use_model(const char *name);

#endif
