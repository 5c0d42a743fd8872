#include "check/case.h"

#include <assert.h>
#include <stdarg.h>
#include <string.h>

enum { BUFFER_ALIGNMENT = 256, VECTOR_BYTES = 16 };

const char *const format_names[FORMAT_COUNT] = {"nf4",   "fp4", "mxfp4", "int4",
                                                "nvfp4", "fp8", "int8"};

static size_t round_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) / unit * unit;
}

void case_describe(check_case *c, const char *format, ...) {
    const size_t used = strlen(c->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(c->text + used, sizeof c->text - used, format, arguments);
    va_end(arguments);
}

int case_pick(check_case *c, int count) {
    return (int)random_below(&c->random, count);
}

void *case_scratch(check_case *c, int64_t count, size_t element_bytes) {
    const size_t bytes = round_up((size_t)count * element_bytes, VECTOR_BYTES);
    uint8_t *memory = c->scratch + c->scratch_bytes;
    c->scratch_bytes += bytes;
    assert(c->scratch_bytes <= CASE_SCRATCH_BYTES);
    return memset(memory, 0, bytes);
}

static bool picks_minimal(check_case *c) {
    return c->place == PLACE_MINIMAL || (c->place == PLACE_MIXED && case_pick(c, 3) == 0);
}

buffer *case_input(check_case *c, const char *name, void *slot, element_type type, int64_t rows,
                   int64_t columns, int64_t *ld) {
    assert(c->buffer_count < CASE_MAX_BUFFERS);
    buffer *b = &c->buffers[c->buffer_count++];
    *b = (buffer){.name = name,
                  .item = -1,
                  .type = type,
                  .element_bytes = element_size(type),
                  .rows = rows,
                  .columns = columns,
                  .ld = columns,
                  .start = c->image_bytes,
                  .offset = c->image_bytes + GUARD_BYTES,
                  .slot = slot};
    if (c->place == PLACE_PADDED)
        b->offset += VECTOR_BYTES;
    else if (picks_minimal(c))
        b->offset += b->element_bytes;
    if (ld) {
        if (c->place == PLACE_PADDED)
            b->ld += (int64_t)(VECTOR_BYTES / b->element_bytes) * (1 + case_pick(c, 3));
        else if (picks_minimal(c))
            b->ld += 1 + 2 * case_pick(c, 2);
        *ld = b->ld == columns && (c->tiles.values || case_pick(c, 2)) ? 0 : b->ld;
    }
    b->bytes = rows && columns ? buffer_position(b, rows - 1, columns) : 0;
    b->end = c->image_bytes = round_up(b->offset + b->bytes + GUARD_BYTES, BUFFER_ALIGNMENT);
    assert(c->image_bytes <= CASE_IMAGE_BYTES);
    b->data = c->image + b->offset;
    return b;
}

buffer *case_output(check_case *c, const char *name, void *slot, element_type type, int64_t rows,
                    int64_t columns, int64_t *ld) {
    buffer *b = case_input(c, name, slot, type, rows, columns, ld);
    b->is_output = true;
    return b;
}

void case_alias(check_case *c, void *slot, const buffer *whole, int64_t column) {
    assert(c->alias_count < CASE_MAX_ALIASES);
    c->aliases[c->alias_count].slot = slot;
    c->aliases[c->alias_count].whole = whole;
    c->aliases[c->alias_count++].column = column;
}

kbit_weight4 *case_weight(check_case *c, kbit_type4 type) {
    assert(c->weight_count < KBIT_MOST_PRODUCTS);
    if (!c->weight_count && type >= KBIT_INT4)
        c->variety += VARIETY_INT4 + (int)type - KBIT_INT4;
    kbit_weight4 *weight = &c->weights[c->weight_count++];
    *weight = (kbit_weight4){.struct_size = sizeof *weight, .type = type};
    return weight;
}

void case_bind(const check_case *c, const buffer *b, const uint8_t *address) {
    if (!b->bytes && c->null_when_empty)
        address = NULL;
    memcpy(b->slot, (const void *)&address, sizeof address);
    for (int i = 0; i < c->alias_count; i++) {
        if (c->aliases[i].whole != b)
            continue;
        const uint8_t *part =
            b->bytes ? address + buffer_position(b, 0, c->aliases[i].column) : address;
        memcpy(c->aliases[i].slot, (const void *)&part, sizeof part);
    }
}

void case_use_codebook(check_case *c, const kbit_codebook **slot, book_id id) {
    assert(c->codebook_count < CASE_MAX_CODEBOOKS);
    c->codebooks[c->codebook_count].slot = slot;
    c->codebooks[c->codebook_count++].id = id;
    case_describe(c, " codebook=%s", book_name(id));
}

/* Inputs and outputs get different fills, so that a guard copied onto a guard shows. */
void case_lay_out(check_case *c) {
    for (int i = 0; i < c->buffer_count; i++) {
        buffer *b = &c->buffers[i];
        const int fill = b->is_output == c->nan_guards ? FILL_HUGE : FILL_NAN;
        memset(c->image + b->start, fill, b->end - b->start);
        if (b->is_output)
            b->expected = case_scratch(c, b->rows * b->columns, sizeof *b->expected);
    }
}

void fill_normal(check_case *c, buffer *b, double deviation) {
    for (int64_t row = 0; row < b->rows; row++)
        for (int64_t column = 0; column < b->columns; column++)
            buffer_set(b, row, column, deviation * random_normal(&c->random));
}

void fill_between(check_case *c, buffer *b, double low, double high) {
    for (int64_t row = 0; row < b->rows; row++)
        for (int64_t column = 0; column < b->columns; column++)
            buffer_set(b, row, column, random_between(&c->random, low, high));
}

void fill_bytes(check_case *c, buffer *b) {
    const size_t row_bytes = buffer_position(b, 0, b->columns);
    for (int64_t row = 0; row < b->rows; row++) {
        for (size_t at = 0; at < row_bytes; at += sizeof(uint64_t)) {
            const uint64_t bits = random_bits(&c->random);
            const size_t left = row_bytes - at;
            memcpy(b->data + buffer_position(b, row, 0) + at, &bits,
                   left < sizeof bits ? left : sizeof bits);
        }
    }
}

float *buffer_floats(check_case *c, const buffer *b) {
    float *values = case_scratch(c, b->rows * b->columns, sizeof *values);
    for (int64_t row = 0; row < b->rows; row++)
        for (int64_t column = 0; column < b->columns; column++)
            values[row * b->columns + column] = (float)buffer_get(b, row, column);
    return values;
}
