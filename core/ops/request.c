/* The checks that ops share. */
#include "core/ops/request.h"

#include <float.h>
#include <stdio.h>
#include <string.h>

void request_refuse(request *call, const char *format, ...) {
    if (call->status != KBIT_OK)
        return;
    char message[MESSAGE_CAPACITY];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    call->status = REFUSE("%s", message);
}

void request_needs(request *call, uint32_t minor, const char *feature) {
    if (minor > call->needed_minor) {
        call->needed_minor = minor;
        call->needed_for = feature;
    }
}

size_t check_dtype(request *call, kbit_dtype dtype) {
    const size_t size = kbit_dtype_size(dtype);
    if (size == 0)
        request_refuse(call, "dtype is %d; use KBIT_F32, KBIT_F16 or KBIT_BF16", (int)dtype);
    return size;
}

size_t check_head(request *call, kbit_dtype dtype, uint32_t reserved) {
    if (reserved)
        request_refuse(call, "reserved is %" PRIu32 "; zero the struct before filling it in",
                       reserved);
    return check_dtype(call, dtype);
}

void check_size(request *call, const char *name, int64_t *size) {
    if (*size >= 0 && *size <= LARGEST_EXTENT)
        return;
    request_refuse(call, "%s is %" PRId64 "; use a size from 0 to %" PRId64, name, *size,
                   LARGEST_EXTENT);
    *size = 0;
}

int64_t check_product(request *call, const char *name, int64_t left, int64_t right) {
    int64_t product;
    if (!__builtin_mul_overflow(left, right, &product) && product <= LARGEST_EXTENT)
        return product;
    request_refuse(call, "%s is %" PRId64 " * %" PRId64 ", which overflows; use at most %" PRId64,
                   name, left, right, LARGEST_EXTENT);
    return 0;
}

void check_magnitude(request *call, const char *name, double value) {
    if (!(value >= 0 && value <= FLT_MAX))
        request_refuse(call, "%s is %g; use 0 or more, within the range of f32", name, value);
}

/* Only a new description can run out of room, and its first test then says so. */
static bool has_room(request *call, const char *name, int count, int most) {
    if (count == most)
        request_refuse(call, "%s does not fit: a request holds %d of its kind", name, most);
    return count < most;
}

void add_codebook(request *call, const char *name, const kbit_codebook **field,
                  kbit_codebook_id standard, bool must_rise) {
    const kbit_codebook *usual = call->device->standard[standard];
    const kbit_codebook *given = *field;
    if (!has_room(call, name, call->codebook_count, MOST_CODEBOOKS))
        return;
    call->codebooks[call->codebook_count++] = field;
    if (!given)
        *field = usual;
    else if (codebook_record_of(given)->device != call->device)
        request_refuse(call, "%s was made for another device or context (%s); make one for this %s",
                       name, codebook_record_of(given)->device->id, call->device->id);
    else if (given->size != usual->size)
        request_refuse(call, "%s has %" PRId32 " values; use one with %" PRId32, name, given->size,
                       usual->size);
    else if (must_rise && !given->sorted)
        request_refuse(call, "%s is not in rising order; sort its values to encode with it", name);
    request_needs(call, codebook_record_of(*field)->abi_minor, name);
}

/* Operands with gaps may lie in each other's, so of those only the first rows are compared. */
static bool overlap(const operand *first, const operand *second) {
    const uintptr_t distance = (uintptr_t)second->data - (uintptr_t)first->data;
    return distance < first->row_bytes || -distance < second->row_bytes;
}

static void check_overlap(request *call, const operand *added, const request *owner) {
    for (const operand *other = owner->operands; other < owner->operands + owner->operand_count;
         other++)
        if (overlap(added, other) && (added->access | other->access) & OPERAND_OUT)
            request_refuse(call, "%s is %p, which overlaps %s%s; give each output its own memory",
                           added->name, (void *)added->data, other->name,
                           owner == call ? "" : " of another product");
}

void check_apart(request *call, const request *other) {
    for (int i = 0; i < call->operand_count; i++)
        check_overlap(call, &call->operands[i], other);
}

static void add_operand(request *call, operand added, size_t value_size) {
    memcpy(&added.data, added.field, sizeof added.data);
    if (!added.data) {
        if (!(added.access & OPERAND_OPTIONAL))
            request_refuse(call, "%s is NULL; pass a buffer of %zu bytes", added.name, added.span);
        return;
    }
    if ((uintptr_t)added.data & (value_size - 1))
        request_refuse(call, "%s is %p, which is misaligned; align it to its %zu-byte values",
                       added.name, (void *)added.data, value_size);
    check_overlap(call, &added, call);
    if (call->checks_reach && call->status == KBIT_OK)
        call->status = device_check_reach(call->device, added.name, added.data);
    call->writes = call->writes || added.access & OPERAND_OUT;
    if (has_room(call, added.name, call->operand_count, MOST_OPERANDS))
        call->operands[call->operand_count++] = added;
}

static void add_rows(request *call, const char *name, void *field, unsigned access,
                     size_t value_size, int64_t rows, int64_t columns, int64_t ld) {
    if (call->status != KBIT_OK || rows == 0 || columns == 0)
        return;
    int64_t span;
    if (__builtin_mul_overflow(rows - 1, ld, &span) || span > LARGEST_EXTENT ||
        (span = (span + columns) * (int64_t)value_size) > LARGEST_EXTENT) {
        request_refuse(call,
                       "%s has %" PRId64 " rows of %" PRId64 " values, which overflows; keep it "
                       "within %" PRId64 " bytes",
                       name, rows, ld, LARGEST_EXTENT);
        return;
    }
    const bool gaps = rows > 1 && ld > columns;
    const operand added = {.name = name,
                           .field = field,
                           .row_bytes = gaps ? (size_t)columns * value_size : (size_t)span,
                           .stride = gaps ? (size_t)ld * value_size : (size_t)span,
                           .span = (size_t)span,
                           .access = access};
    add_operand(call, added, value_size);
}

void add_vector(request *call, const char *name, void *field, unsigned access, size_t value_size,
                int64_t count) {
    add_rows(call, name, field, access, value_size, 1, count, count);
}

void add_matrix(request *call, const char *name, void *field, unsigned access, size_t value_size,
                int64_t rows, int64_t columns, int64_t *ld) {
    if (*ld == 0)
        *ld = columns > 0 ? columns : 1;
    if (*ld < columns || *ld > LARGEST_EXTENT)
        request_refuse(
            call, "ld_%s is %" PRId64 "; use 0, or from the row length of %" PRId64 " to %" PRId64,
            name, *ld, columns, LARGEST_EXTENT);
    add_rows(call, name, field, access, value_size, rows, columns, *ld);
}
