#ifndef KBIT_PYTHON_FIELDS_H
#define KBIT_PYTHON_FIELDS_H

#include "python/native/native.h"

/* An enum counts as FIELD_INT32. */
typedef enum {
    FIELD_INT32,
    FIELD_INT64,
    FIELD_UINT64,
    FIELD_FLOAT,
    FIELD_DOUBLE,
    FIELD_ADDRESS,
} field_kind;

/* `key` is the interned name, so that a keyword is found by comparing pointers. */
typedef struct {
    const char *name;
    PyObject *key;
    size_t offset;
    field_kind kind;
} field;

typedef struct {
    const char *name;
    PyObject *key;
    size_t size;
    field *fields;
    size_t field_count;
} struct_layout;

extern struct_layout op_layouts[KBIT_OP_COUNT], weight4_layout;

#endif
