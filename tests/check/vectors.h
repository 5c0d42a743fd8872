/* One case of a file in tests/data: tensors named "case/part", and parameters as JSON. */
#ifndef KBIT_TESTS_CHECK_VECTORS_H
#define KBIT_TESTS_CHECK_VECTORS_H

#include <jansson.h>
#include <stdbool.h>

#include "kbit/checkpoint.h"
#include "tests/check/fixture.h"

typedef struct {
    const kbit_checkpoint *file;
    const char *name;
    json_t *parameters;
} vector_case;

typedef struct {
    element_type type;
    int64_t count;
    const int64_t *shape;
    void *memory;   /* a copy on the device; NULL if the case has no such part */
    double *values; /* on the host */
} part;

part part_of(const vector_case *c, const char *name);

/* 0 if the case lacks it. */
double parameter_of(const vector_case *c, const char *key);

/* The device memory holds the part's values. */
void assert_holds(const void *memory, part want);

void optimizer_vector(void **state);

#endif
