#include "check/row_weights.h"

#include <inttypes.h>
#include <math.h>

enum { E4M3_NAN = 0x7f, E4M3_SIGN = 0x80, LARGEST_ZERO_POINT = 16, USUAL_ZERO_POINT = 8 };

const row_format row_formats[ROW_FORMATS] = {
    {KBIT_INT4, 128, KBIT_BF16, false, NO_FACTOR},
    {KBIT_INT4, 128, KBIT_F16, true, NO_FACTOR},
    {KBIT_INT4, 32, KBIT_F32, true, NO_FACTOR},
    {KBIT_INT4, 32, KBIT_F16, false, NO_FACTOR},
    {KBIT_INT4, 16, KBIT_BF16, true, NO_FACTOR},
    {KBIT_INT4, 64, KBIT_F32, false, NO_FACTOR},
    {KBIT_INT4, BY_CHANNEL, KBIT_BF16, true, NO_FACTOR},
    {KBIT_NVFP4, 16, 0, false, ONE_FACTOR},
    {KBIT_NVFP4, 16, 0, false, FACTOR_PER_ROW},
    {KBIT_NVFP4, 16, 0, false, NO_FACTOR},
    {KBIT_FP8, 128, KBIT_F32, false, NO_FACTOR},
    {KBIT_FP8, BY_CHANNEL, KBIT_BF16, false, NO_FACTOR},
    {KBIT_FP8, 32, KBIT_F16, false, NO_FACTOR},
    {KBIT_INT8, 128, KBIT_F16, false, NO_FACTOR},
    {KBIT_INT8, BY_CHANNEL, KBIT_F32, false, NO_FACTOR},

    {KBIT_INT4, 96, KBIT_F16, true, NO_FACTOR},
    {KBIT_INT4, 96, KBIT_F32, false, NO_FACTOR},
    {KBIT_INT4, 37, KBIT_BF16, true, NO_FACTOR},
    {KBIT_INT4, 8, KBIT_F16, false, NO_FACTOR},
    {KBIT_INT4, BY_CHANNEL, KBIT_F32, false, NO_FACTOR},
    {KBIT_FP8, 100, KBIT_BF16, false, NO_FACTOR},
    {KBIT_INT8, 3, KBIT_BF16, false, NO_FACTOR},
};

const row_format *usual_row_format(kbit_type4 type, int turn) {
    const row_format *first = row_formats;
    while (first->type != type)
        first++;
    int count = 1;
    while (first[count].type == type)
        count++;
    return first + turn % count;
}

static bool has_byte_codes(const row_format *format) {
    return format->type == KBIT_FP8 || format->type == KBIT_INT8;
}

int64_t row_length_for(const row_format *format, int64_t length) {
    return has_byte_codes(format) ? length : length + length % 2;
}

static void declare_nvfp4_scales(check_case *c, weight4 *w, int64_t blocks, int64_t rows) {
    const factor_kind factors = w->format->factors;
    w->scale_codes = INPUT_VECTOR(c, w->stored, scale_codes, ELEMENT_U8, blocks);
    if (factors == NO_FACTOR)
        return;
    w->stored->factor_per_row = factors == FACTOR_PER_ROW;
    case_describe(c, factors == FACTOR_PER_ROW ? " row-factors" : " factor");
    w->factors =
        INPUT_VECTOR(c, w->stored, factors, ELEMENT_F32, factors == FACTOR_PER_ROW ? rows : 1);
}

weight4 row_weight_declare(check_case *c, const row_format *format, int64_t count,
                           int64_t row_length) {
    kbit_weight4 *stored = case_weight(c, format->type);
    weight4 w = {.stored = stored, .format = format, .count = count};
    const int64_t length = row_length ? row_length : 1;
    stored->row_length = row_length;
    stored->block_size = format->block_size == BY_CHANNEL ? length : format->block_size;
    const int64_t blocks = count / length * blocks_of(length, stored->block_size) +
                           blocks_of(count % length, stored->block_size);
    case_describe(c, " %s block=%" PRId64, format_names[format->type - 1], stored->block_size);
    w.codes = INPUT_VECTOR(c, stored, codes, ELEMENT_U8,
                           has_byte_codes(format) ? count : blocks_of(count, 2));
    if (format->type == KBIT_NVFP4) {
        declare_nvfp4_scales(c, &w, blocks, blocks_of(count, length));
        return w;
    }
    stored->scale_dtype = format->scale_dtype;
    case_describe(c, " scales=%s%s", kbit_dtype_name(format->scale_dtype),
                  format->zero_points ? " zero-points" : "");
    w.scales = INPUT_VECTOR(c, stored, scales, (element_type)format->scale_dtype, blocks);
    if (format->zero_points)
        w.zero_points = INPUT_VECTOR(c, stored, zero_points, ELEMENT_U8, blocks);
    return w;
}

static int nearest_e4m3(double value) {
    int code = 0;
    while (code + 1 < E4M3_NAN && e4m3_value(code) + e4m3_value(code + 1) < 2 * fabs(value))
        code++;
    return code | (value < 0.0 ? E4M3_SIGN : 0);
}

/* Bell-shaped like real weights, with some codes from the whole range. Random bytes alone would
 * leave a sum to its few largest terms. */
static void reshape_fp8_codes(check_case *c, buffer *codes) {
    enum { DEVIATION = 128, UNIFORM_PERIOD = 8 };
    uint8_t table[BOOK8_SIZE];
    for (int i = 0; i < BOOK8_SIZE; i++)
        table[i] =
            (uint8_t)(i % UNIFORM_PERIOD ? nearest_e4m3(DEVIATION * random_normal(&c->random))
                                         : case_pick(c, E4M3_NAN) + E4M3_SIGN * case_pick(c, 2));
    for (int64_t i = 0; i < codes->columns; i++)
        codes->data[i] = table[codes->data[i]];
}

static void fill_nvfp4_scales(check_case *c, weight4 *w) {
    if (w->factors)
        fill_between(c, w->factors, 1.5e-4, 2.5e-4);
    fill_between(c, w->scale_codes, nearest_e4m3(w->factors ? 96.0 : 0.02),
                 nearest_e4m3(w->factors ? 448.0 : 0.1) + 1);
}

/* The scales keep every value clear of f16's subnormals. AutoRound writes negative ones. */
static void fill_float_scales(check_case *c, weight4 *w) {
    const kbit_type4 type = w->format->type;
    const double largest = type == KBIT_FP8 ? 0.08 : type == KBIT_INT8 ? 0.004 : 0.05;
    for (int64_t i = 0; i < w->scales->columns; i++)
        buffer_set(w->scales, 0, i,
                   largest * random_between(&c->random, 0.4, 1.0) * (case_pick(c, 8) ? 1 : -1));
}

void row_weight_fill(check_case *c, weight4 *w) {
    fill_bytes(c, w->codes);
    if (w->format->type == KBIT_FP8)
        reshape_fp8_codes(c, w->codes);
    if (w->zero_points) /* GPTQ's first version stores them less one, so they reach 16 */
        fill_between(c, w->zero_points, 0, LARGEST_ZERO_POINT + 1);
    (w->scales ? fill_float_scales : fill_nvfp4_scales)(c, w);
}

void row_weight_fill_wildly(check_case *c, weight4 *w) {
    row_weight_fill(c, w);
    fill_bytes(c, w->codes);
    for (int64_t i = 0; w->format->type == KBIT_FP8 && i < w->codes->columns; i++)
        w->codes->data[i] -= w->codes->data[i] % E4M3_SIGN == E4M3_NAN;
    if (w->scale_codes)
        fill_bytes(c, w->scale_codes);
    scatter_extremes(c, w->scales ? w->scales : w->factors);
}

void row_weight_spoil(check_case *c, weight4 *w) {
    buffer *scales = w->scales ? w->scales : w->scale_codes;
    if (scales->columns)
        buffer_set(scales, 0, random_below(&c->random, scales->columns),
                   w->scales ? NAN : E4M3_NAN);
}

static float level_of(kbit_type4 type, int code) {
    switch (type) {
    case KBIT_INT4:
        return (float)(code - USUAL_ZERO_POINT);
    case KBIT_NVFP4:
        return e2m1_value(code % BOOK4_SIZE);
    case KBIT_FP8:
        return e4m3_value(code);
    default:
        return (float)(code + INT8_MIN);
    }
}

static float scale_of(const weight4 *w, int64_t row, int64_t block) {
    if (w->scales)
        return (float)buffer_get(w->scales, 0, block);
    const float scale = e4m3_value(w->scale_codes->data[block]);
    if (!w->factors)
        return scale;
    return scale * (float)buffer_get(w->factors, 0, w->stored->factor_per_row ? row : 0);
}

float *row_weight_decode(check_case *c, const weight4 *w) {
    const int64_t length = w->stored->row_length;
    const bool bytes = has_byte_codes(w->format);
    const uint8_t *codes = w->codes->data;
    float *values = case_scratch(c, w->count, sizeof *values);
    float levels[BOOK8_SIZE];
    for (int code = 0; code < BOOK8_SIZE; code++)
        levels[code] = level_of(w->format->type, code);
    for (int64_t i = 0, block = 0; i < w->count; block++) {
        const int64_t row = i / length;
        const int64_t end =
            smaller(smaller(i + w->stored->block_size, (row + 1) * length), w->count);
        const float scale = scale_of(w, row, block);
        const int zero = w->zero_points ? w->zero_points->data[block] - USUAL_ZERO_POINT : 0;
        for (; i < end; i++) {
            const int code = bytes ? codes[i] : codes[i / 2] >> (i % 2 * 4) & 15;
            values[i] = (levels[code] - (float)zero) * scale;
        }
    }
    return values;
}
