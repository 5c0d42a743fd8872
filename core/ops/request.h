/* One call of an op: the core's own copy of its arguments, and the buffers that they name.
 *
 * Each op has a describe_ function, which checks the scalars, fills in the defaults and lists the
 * operands. Staging works from that same list. The first refusal is kept in `status`, and the
 * helpers do nothing after it, so a description needs no branch for errors. */
#ifndef KBIT_CORE_REQUEST_H
#define KBIT_CORE_REQUEST_H

#include <inttypes.h>

#include "common/numerics/formats.h"
#include "core/runtime/device.h"

/* No size, and no operand's span in bytes, is larger, so that index arithmetic has room. */
#define LARGEST_EXTENT ((int64_t)1 << (sizeof(size_t) == 8 ? 56 : 31))

enum { MOST_OPERANDS = 12, MOST_CODEBOOKS = 2 };

enum {
    OPERAND_IN = 1 << 0,
    OPERAND_OUT = 1 << 1,
    OPERAND_INOUT = OPERAND_IN | OPERAND_OUT, /* also an output that is written only in part */
    OPERAND_OPTIONAL = 1 << 2,
};

/* Rows of `row_bytes` that start `stride` bytes apart. One without gaps is a single row. */
typedef struct {
    const char *name;
    void *field; /* where its pointer is kept */
    char *data;
    size_t row_bytes, stride;
    size_t span; /* from its first byte to its last */
    unsigned access;
} operand;

#define OP_ARGS_MEMBER(constant, name) kbit_##name##_args name;
typedef union {
    unsigned char bytes[KBIT_STRUCT_CAPACITY];
    KBIT_OPS(OP_ARGS_MEMBER)
} op_args;
#undef OP_ARGS_MEMBER

typedef struct {
    kbit_device *device;
    kbit_op op;
    bool query;
    bool checks_reach;
    bool writes; /* false if the call has nothing to do */
    kbit_status status;
    uint32_t needed_minor; /* the oldest ABI minor version that has all that the call uses */
    const char *needed_for;
    kbit_exec exec; /* its workspace is aligned */
    int operand_count, codebook_count;
    operand operands[MOST_OPERANDS]; /* those that hold values */
    const kbit_codebook **codebooks[MOST_CODEBOOKS];
    op_args args;
    PADDED(kbit_weight4) weight;
} request;

#define DECLARE_DESCRIPTION(constant, name)                                                        \
    void describe_##name(request *call, kbit_##name##_args *args);
KBIT_OPS(DECLARE_DESCRIPTION)
#undef DECLARE_DESCRIPTION

/* Replaces the list of operands with those of one tensor of an optimizer step. */
void describe_optimizer_tensor(request *call, kbit_optimizer_tensor *tensor);

/* A tensor of `count` values, copied into the request. */
void describe_weight(request *call, const kbit_weight4 **field, int64_t count);

/* The same for the weights of a product, whose rows have k values. */
void describe_matrices(request *call, const kbit_weight4 **field, int64_t count, int64_t k);

/* NULL if the type is refused. `owner` goes before the names of the fields. */
const weight_format *check_format(request *call, const char *owner, kbit_type4 type,
                                  int64_t block_size);
void check_some_scales(request *call, const char *owner, int64_t count, const uint8_t *scale_codes);

/* Refuses if an output of either request overlaps an operand of the other. */
void check_apart(request *call, const request *other);

void request_refuse(request *call, const char *format, ...) KBIT_PRINTF(2) __attribute__((cold));

/* Records that the call uses `feature`, which that minor version added. */
void request_needs(request *call, uint32_t minor, const char *feature);

/* Returns the bytes of one value. */
size_t check_dtype(request *call, kbit_dtype dtype);

/* The same for a struct whose dtype is followed by a reserved field. */
size_t check_head(request *call, kbit_dtype dtype, uint32_t reserved);

/* A size that is refused becomes 0, so that later arithmetic is safe. */
void check_size(request *call, const char *name, int64_t *size);
int64_t check_product(request *call, const char *name, int64_t left, int64_t right);

/* At least 0, and finite as an f32. */
void check_magnitude(request *call, const char *name, double value);

/* NULL becomes the standard codebook, whose size any other must have. */
void add_codebook(request *call, const char *name, const kbit_codebook **field,
                  kbit_codebook_id standard, bool must_rise);

void add_vector(request *call, const char *name, void *field, unsigned access, size_t value_size,
                int64_t count);

/* `ld` is the field ld_NAME, where 0 becomes `columns`. */
void add_matrix(request *call, const char *name, void *field, unsigned access, size_t value_size,
                int64_t rows, int64_t columns, int64_t *ld);

/* These name a field of `args` once, for its value and for messages. */
#define CHECK_SIZE(field) check_size(call, #field, &args->field)
#define CHECK_SHAPE() (CHECK_SIZE(m), CHECK_SIZE(n), CHECK_SIZE(k))
#define VECTOR(field, ...) add_vector(call, #field, (void *)&args->field, __VA_ARGS__)
#define MATRIX(field, ...)                                                                         \
    add_matrix(call, #field, (void *)&args->field, __VA_ARGS__, &args->ld_##field)

static inline int64_t blocks_of(int64_t count, int64_t block_size) {
    return count > 0 && block_size > 0 ? (count - 1) / block_size + 1 : 0;
}

#endif
