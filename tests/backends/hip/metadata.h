/* What a real code object says of itself. */
#ifndef KBIT_TESTS_HIP_METADATA_H
#define KBIT_TESTS_HIP_METADATA_H

#include <stdbool.h>
#include <stdint.h>

enum { METADATA_NAME_SIZE = 64, MOST_KERNELS = 128 };

typedef struct {
    char name[METADATA_NAME_SIZE];
    /* Of the arguments that the caller passes; the runtime adds the hidden ones. */
    uint64_t arguments, argument_offset, argument_bytes;
    bool by_value;
    uint64_t segment_bytes, shared_bytes, scratch_bytes, spilled_vgprs;
    uint64_t wave_size, most_threads;
    bool has_dynamic_stack;
} kernel_metadata;

typedef struct {
    char target[METADATA_NAME_SIZE];
    int version;
    int undefined_symbols;
    int kernel_count;
    kernel_metadata kernels[MOST_KERNELS];
} object_metadata;

/* False unless the image is an AMD code object with metadata. */
bool metadata_read(const void *image, object_metadata *object);

/* NULL if there is no such kernel. */
const kernel_metadata *metadata_find(const object_metadata *object, const char *name);

#endif
