/* What kbit reads of DLPack's ABI. */
#ifndef KBIT_PYTHON_DLPACK_H
#define KBIT_PYTHON_DLPACK_H

#include "python/native/native.h"

enum { DLPACK_MAJOR = 1 };

typedef struct {
    char *data;
    int32_t device_type, device_index;
    int32_t rank;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

/* The start of the C exchange API, a table that a tensor's type may have. */
typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *to_managed, *from_managed;
    /* Optional. The shape and the strides are lent until Python runs again. */
    int (*describe)(void *object, dl_tensor *tensor);
} dl_exchange;

#endif
