#include "check/operands.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "check/row_weights.h"

/* Every scale lies within SCALE_SPREAD of this, which keeps weights clear of f16's subnormals. */
#define SCALE_CENTRE 0.3
#define SCALE_SPREAD 0.2

static weight4 declare_mxfp4(check_case *c, int64_t count) {
    weight4 w = {.stored = case_weight(c, KBIT_MXFP4), .count = count, .kind = WEIGHT_MXFP4};
    w.stored->block_size = MX_BLOCK;
    case_describe(c, " mxfp4");
    w.codes = INPUT_VECTOR(c, w.stored, codes, ELEMENT_U8, blocks_of(count, 2));
    w.scale_codes = INPUT_VECTOR(c, w.stored, scale_codes, ELEMENT_U8, blocks_of(count, MX_BLOCK));
    return w;
}

weight4 weight4_declare(check_case *c, int64_t count, int64_t block_size, weight_kind kind,
                        bool usual) {
    static const char *const kind_names[] = {"plain", "nested", "joined"};
    if (kind == WEIGHT_MXFP4)
        return declare_mxfp4(c, count);
    kbit_weight4 *weight = case_weight(c, case_pick(c, 3) ? KBIT_NF4 : KBIT_FP4);
    const int64_t blocks = blocks_of(count, block_size);
    weight4 w = {.stored = weight, .count = count, .kind = kind, .nested_book = BOOK_SIGNED};
    weight->block_size = block_size;
    w.book = weight->type == KBIT_NF4 ? BOOK_NF4 : BOOK_FP4;
    case_describe(c, " %s block=%" PRId64 " %s", book_name(w.book), block_size, kind_names[kind]);
    if (!usual && case_pick(c, 2)) {
        w.book = case_pick(c, 3) ? BOOK_SHUFFLED4 : BOOK_NF4;
        case_use_codebook(c, &weight->codebook, w.book);
    }
    w.codes = INPUT_VECTOR(c, weight, codes, ELEMENT_U8, blocks_of(count, 2));
    if (kind == WEIGHT_PLAIN) {
        w.absmax = INPUT_VECTOR(c, weight, absmax, ELEMENT_F32, blocks);
        return w;
    }
    if (!usual && case_pick(c, 2)) {
        w.nested_book = BOOK_SIGNED + case_pick(c, BOOK_COUNT - BOOK_SIGNED);
        case_use_codebook(c, &weight->nested_codebook, w.nested_book);
    }
    w.scale_codes = INPUT_VECTOR(c, weight, scale_codes, ELEMENT_U8, blocks);
    w.nested_absmax =
        INPUT_VECTOR(c, weight, nested_absmax, ELEMENT_F32, blocks_of(blocks, KBIT_NESTED_BLOCK));
    weight->nested_offset = (float)SCALE_CENTRE;
    if (case_pick(c, 2)) {
        w.device_offset = INPUT_VECTOR(c, weight, device_nested_offset, ELEMENT_F32, 1);
        weight->nested_offset = -5.0F;
        case_describe(c, " device-offset");
    }
    if (kind == WEIGHT_JOINED)
        w.offsets = INPUT_VECTOR(c, weight, nested_offsets, ELEMENT_F32, w.nested_absmax->columns);
    return w;
}

void weight4_fill(check_case *c, weight4 *w) {
    if (w->format) {
        row_weight_fill(c, w);
        return;
    }
    fill_bytes(c, w->codes);
    if (w->kind == WEIGHT_MXFP4) {
        fill_between(c, w->scale_codes, MX_BIAS - 6, MX_BIAS - 2);
        return;
    }
    if (w->absmax) {
        fill_between(c, w->absmax, SCALE_CENTRE - SCALE_SPREAD, SCALE_CENTRE + SCALE_SPREAD);
        return;
    }
    fill_bytes(c, w->scale_codes);
    fill_between(c, w->nested_absmax, SCALE_SPREAD / 2, SCALE_SPREAD);
    if (w->device_offset)
        fill_between(c, w->device_offset, SCALE_CENTRE, SCALE_CENTRE + SCALE_SPREAD);
    if (w->offsets)
        fill_between(c, w->offsets, SCALE_CENTRE, SCALE_CENTRE + SCALE_SPREAD);
}

void weight4_spoil(check_case *c, weight4 *w) {
    if (w->format) {
        row_weight_spoil(c, w);
        return;
    }
    const bool bytes = w->kind == WEIGHT_MXFP4;
    buffer *scales = bytes ? w->scale_codes : w->absmax ? w->absmax : w->nested_absmax;
    if (scales->columns)
        buffer_set(scales, 0, random_below(&c->random, scales->columns), bytes ? MX_NAN : NAN);
}

static float offset_of(const weight4 *w, int64_t block) {
    if (w->offsets)
        return (float)buffer_get(w->offsets, 0, block / KBIT_NESTED_BLOCK);
    return w->device_offset ? (float)buffer_get(w->device_offset, 0, 0) : w->stored->nested_offset;
}

static float scale_of(const weight4 *w, int64_t block) {
    if (w->absmax)
        return (float)buffer_get(w->absmax, 0, block);
    const float spread = book_get(w->nested_book)->values[w->scale_codes->data[block]] *
                         (float)buffer_get(w->nested_absmax, 0, block / KBIT_NESTED_BLOCK);
    return spread + offset_of(w, block);
}

static float mxfp4_value(const weight4 *w, int64_t index) {
    const int code = w->codes->data[index / 2] >> (index % 2 * 4) & 15;
    const int scale = w->scale_codes->data[index / MX_BLOCK];
    return scale == MX_NAN ? NAN : (float)ldexp(e2m1_value(code), scale - MX_BIAS);
}

static float *decode_mxfp4(check_case *c, const weight4 *w) {
    float *values = case_scratch(c, w->count, sizeof *values);
    for (int64_t i = 0; i < w->count; i++)
        values[i] = mxfp4_value(w, i);
    return values;
}

float *weight4_decode(check_case *c, const weight4 *w) {
    if (w->format)
        return row_weight_decode(c, w);
    if (w->kind == WEIGHT_MXFP4)
        return decode_mxfp4(c, w);
    const float *table = book_get(w->book)->values;
    const int64_t block_size = w->stored->block_size;
    float *values = case_scratch(c, w->count, sizeof *values);
    for (int64_t first = 0; first < w->count; first += block_size) {
        const float scale = scale_of(w, first / block_size);
        for (int64_t i = first; i < smaller(first + block_size, w->count); i++) {
            const uint8_t pair = w->codes->data[i / 2];
            values[i] = table[i % 2 ? pair % BOOK4_SIZE : pair / BOOK4_SIZE] * scale;
        }
    }
    return values;
}

static double largest_of(element_type type) {
    return type == ELEMENT_F16 ? 65504.0 : type == ELEMENT_BF16 ? 0x1.fep127 : FLT_MAX;
}

double special_value(check_case *c, element_type type) {
    const double values[] = {0.0, NAN, INFINITY, largest_of(type), element_spacing(type, 0.0)};
    const double value = values[case_pick(c, COUNT_OF(values))];
    return case_pick(c, 2) ? value : -value;
}

double any_magnitude(check_case *c, element_type type) {
    return exp2(
        random_between(&c->random, log2(element_spacing(type, 0.0)), log2(largest_of(type) / 4)));
}

void scatter_extremes(check_case *c, buffer *b) {
    for (int64_t i = 0; b && i < b->columns; i++)
        if (case_pick(c, 4) == 0)
            buffer_set(b, 0, i,
                       case_pick(c, 4) ? any_magnitude(c, c->type) : special_value(c, b->type));
}

void plant_outliers(check_case *c, buffer *x, int64_t count, double threshold) {
    for (int64_t i = 0; i < count && x->rows && x->columns; i++) {
        const int64_t column = i == 1 ? x->columns - 1 : random_below(&c->random, x->columns);
        const int64_t row = i == 0 ? x->rows - 1 : random_below(&c->random, x->rows);
        const double size = threshold * (case_pick(c, 3) ? random_between(&c->random, 1, 8) : 1.0);
        buffer_set(x, row, column, case_pick(c, 2) ? size : -size);
    }
}

static bool is_outlier(float value, float threshold) {
    return threshold > 0.0F && fabsf(value) >= threshold;
}

int8_codes int8_encode(check_case *c, const float *x, int64_t rows, int64_t columns, kbit_axis axis,
                       double threshold) {
    const bool per_row = axis == KBIT_PER_ROW;
    const int64_t lines = per_row ? rows : columns;
    const int64_t length = per_row ? columns : rows;
    const int64_t line_stride = per_row ? columns : 1;
    const int64_t stride = per_row ? 1 : columns;
    const int8_codes result = {case_scratch(c, rows * columns, 1),
                               case_scratch(c, lines, sizeof(float)), case_scratch(c, columns, 1)};
    float *kept = case_scratch(c, length, sizeof *kept);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            result.outliers[column] |= is_outlier(x[row * columns + column], (float)threshold);
    for (int64_t line = 0; line < lines; line++) {
        for (int64_t i = 0; i < length; i++) {
            const float value = x[line * line_stride + i * stride];
            kept[i] = is_outlier(value, (float)threshold) ? 0.0F : value;
        }
        result.absmax[line] = block_absmax(kept, length);
        for (int64_t i = 0; i < length; i++)
            if (!per_row || !result.outliers[i])
                result.codes[line * line_stride + i * stride] =
                    (int8_t)rintf(normalized(kept[i], result.absmax[line], INT8_LIMIT));
    }
    return result;
}
