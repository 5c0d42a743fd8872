/* Cases for the 4-bit and 8-bit blockwise codecs. Every result is exact. */
#include <inttypes.h>
#include <math.h>

#include "check/row_weights.h"

enum { LONG_COUNT = 100000, NESTED_NONFINITE = 255 };

typedef enum {
    BLOCK_ZEROS,
    BLOCK_BOUNDARIES,
    BLOCK_EXTREME,
    BLOCK_SPECIAL,
    BLOCK_KINDS
} block_kind;

static double near_boundary(check_case *c, element_type type, book_id id) {
    const double boundary = element_round(type, book_boundary(id, case_pick(c, 1 << 16)));
    return boundary + (case_pick(c, 3) - 1) * element_spacing(type, boundary);
}

/* A `wild` input has magnitudes from the whole range, and values that are not finite. */
static void fill_block(check_case *c, buffer *input, int64_t first, int64_t length, book_id id,
                       bool wild) {
    const block_kind kind = (block_kind)case_pick(c, 2 * BLOCK_KINDS);
    const int64_t marked = first + random_below(&c->random, length);
    const double size = wild && kind == BLOCK_EXTREME ? any_magnitude(c, input->type)
                                                      : random_between(&c->random, 0.01, 2.0);
    for (int64_t i = first; i < first + length; i++) {
        double value = size * random_normal(&c->random);
        if (kind == BLOCK_ZEROS)
            value = copysign(0.0, value);
        else if (kind == BLOCK_BOUNDARIES)
            value = i == marked ? copysign(1.0, value) : near_boundary(c, input->type, id);
        else if (kind == BLOCK_SPECIAL && wild && i == marked)
            value = special_value(c, input->type);
        buffer_set(input, 0, i, value);
    }
}

typedef struct {
    uint8_t *codes;
    float *absmax;
    int64_t blocks;
} encoded;

static encoded fill_and_encode(check_case *c, buffer *input, int64_t block_size, book_id id,
                               bool wild) {
    const int64_t count = input->columns;
    encoded e = {.blocks = blocks_of(count, block_size)};
    for (int64_t block = 0; block < e.blocks; block++)
        fill_block(c, input, block * block_size, smaller(block_size, count - block * block_size),
                   id, wild);
    e.codes = case_scratch(c, count + 1, 1);
    e.absmax = case_scratch(c, e.blocks, sizeof *e.absmax);
    encode_blocks(id, buffer_floats(c, input), count, block_size, e.codes, e.absmax);
    return e;
}

static void expect_floats(buffer *b, const float *values) {
    for (int64_t i = 0; i < b->columns; i++)
        expect_exact(b, 0, i, values[i]);
}

static void expect_nested(check_case *c, const encoded *e, buffer *scale_codes,
                          buffer *nested_absmax, buffer *nested_offset) {
    long double sum = 0.0L;
    int64_t finite = 0;
    for (int64_t i = 0; i < e->blocks; i++) {
        sum += isnan(e->absmax[i]) ? 0.0F : e->absmax[i];
        finite += !isnan(e->absmax[i]);
    }
    const float offset = finite ? (float)(sum / (long double)finite) : 0.0F;
    float *centred = case_scratch(c, e->blocks, sizeof *centred);
    uint8_t *codes = case_scratch(c, e->blocks, 1);
    float *absmax = case_scratch(c, nested_absmax->columns, sizeof *absmax);
    for (int64_t i = 0; i < e->blocks; i++)
        centred[i] = isnan(e->absmax[i]) ? 0.0F : e->absmax[i] - offset;
    encode_blocks(BOOK_SIGNED, centred, e->blocks, KBIT_NESTED_BLOCK, codes, absmax);
    for (int64_t i = 0; i < e->blocks; i++)
        expect_exact(scale_codes, 0, i, isnan(e->absmax[i]) ? NESTED_NONFINITE : codes[i]);
    expect_floats(nested_absmax, absmax);
    expect_exact(nested_offset, 0, 0, offset);
}

static void quantize4_case(check_case *c, int64_t count, int64_t block_size, book_id id,
                           bool nested) {
    kbit_quantize4_args *args = &c->args.quantize4;
    const int64_t blocks = blocks_of(count, block_size);
    const bool wild = !c->tiles.values && case_pick(c, 2);
    buffer *scales;
    buffer *nested_absmax = NULL;
    buffer *nested_offset = NULL;
    args->dtype = (kbit_dtype)c->type;
    args->type = id == BOOK_NF4 ? KBIT_NF4 : KBIT_FP4;
    c->work = args->count = count;
    args->block_size = block_size;
    c->family = (int)block_size + 2 * nested + (id == BOOK_FP4);
    case_describe(c, " %s count=%" PRId64 " block=%" PRId64 " %s%s", book_name(id), count,
                  block_size, nested ? "nested" : "plain", wild ? " special" : "");
    buffer *input = INPUT_VECTOR(c, args, input, c->type, count);
    buffer *codes = OUTPUT_VECTOR(c, args, codes, ELEMENT_U8, blocks_of(count, 2));
    if (nested) {
        scales = OUTPUT_VECTOR(c, args, scale_codes, ELEMENT_U8, blocks);
        nested_absmax = OUTPUT_VECTOR(c, args, nested_absmax, ELEMENT_F32,
                                      blocks_of(blocks, KBIT_NESTED_BLOCK));
        nested_offset = OUTPUT_VECTOR(c, args, nested_offset, ELEMENT_F32, 1);
    } else {
        scales = OUTPUT_VECTOR(c, args, absmax, ELEMENT_F32, blocks);
    }
    buffer *nonfinite =
        case_pick(c, 3) ? OUTPUT_VECTOR(c, args, nonfinite_blocks, ELEMENT_I64, 1) : NULL;
    if (!case_wanted(c))
        return;

    const encoded e = fill_and_encode(c, input, block_size, id, wild);
    e.codes[count] = (uint8_t)book_encode(id, 0.0F);
    for (int64_t i = 0; i < count; i += 2)
        expect_exact(codes, 0, i / 2, e.codes[i] * BOOK4_SIZE + e.codes[i + 1]);
    if (nested)
        expect_nested(c, &e, scales, nested_absmax, nested_offset);
    else
        expect_floats(scales, e.absmax);
    int spoiled = 0;
    for (int64_t i = 0; i < blocks; i++)
        spoiled += isnan(e.absmax[i]) != 0;
    if (nonfinite)
        expect_exact(nonfinite, 0, 0, spoiled);
    case_run(c);
}

static void dequantize4_case(check_case *c, int64_t count, int64_t block_size, weight_kind kind) {
    kbit_dequantize4_args *args = &c->args.dequantize4;
    const int64_t firsts[] = {0, 0, 0, 1, 8, 31, block_size, 255 * block_size + 33};
    const bool aligned = c->place == PLACE_ALIGNED;
    args->dtype = (kbit_dtype)c->type;
    c->work = args->count = count;
    args->first = firsts[case_pick(c, COUNT_OF(firsts))];
    if (c->tiles.values || (aligned && args->first % block_size))
        args->first = 0;
    args->weight = c->weights;
    c->family = (int)block_size + (int)kind;
    case_describe(c, " count=%" PRId64 " first=%" PRId64, count, args->first);
    weight4 w = weight4_declare(c, args->first + count, block_size, kind, case_pick(c, 2));
    buffer *output = OUTPUT_VECTOR(c, args, output, c->type, count);
    if (!case_wanted(c))
        return;

    weight4_fill(c, &w);
    if (kind == WEIGHT_MXFP4)
        fill_bytes(c, w.scale_codes);
    scatter_extremes(c, w.absmax ? w.absmax : w.nested_absmax);
    expect_floats(output, weight4_decode(c, &w) + args->first);
    case_run(c);
}

static void row_format_case(check_case *c, const row_format *format, int64_t row_length,
                            int64_t first, int64_t count) {
    kbit_dequantize4_args *args = &c->args.dequantize4;
    args->dtype = (kbit_dtype)c->type;
    c->work = args->count = count;
    args->first = first;
    args->weight = c->weights;
    c->family = (int)(format - row_formats);
    case_describe(c, " count=%" PRId64 " first=%" PRId64 " row=%" PRId64, count, first, row_length);
    weight4 w = row_weight_declare(c, format, first + count, row_length);
    buffer *output = OUTPUT_VECTOR(c, args, output, c->type, count);
    if (!case_wanted(c))
        return;

    row_weight_fill_wildly(c, &w);
    expect_floats(output, weight4_decode(c, &w) + first);
    case_run(c);
}

/* Whole rows, as a panel of a product is, and ranges that start and end anywhere. */
static void row_format_cases(check_suite *suite) {
    enum { WHOLE_ROWS = 4 };
    static const int64_t ranges[][3] = {{768, 0, 9984},      {192, 576, 7680}, {400, 0, 4400},
                                        {2304, 4608, 94464}, {101, 33, 2209},  {256, 255, 1031},
                                        {1, 1, 65},          {130, 129, 1},    {64, 0, 0}};
    for (int f = 0; f < ROW_FORMATS; f++) {
        for (int turn = f; turn < f + COUNT_OF(ranges); turn++) {
            const int i = turn % COUNT_OF(ranges);
            check_case *c = case_begin(suite, KBIT_OP_DEQUANTIZE4, KBIT_F32 + (turn + f) % 3,
                                       i < WHOLE_ROWS ? PLACE_ALIGNED : (i + f) % PLACE_COUNT);
            row_format_case(c, &row_formats[f], row_length_for(&row_formats[f], ranges[i][0]),
                            ranges[i][1], ranges[i][2]);
        }
    }
}

static void codec4_case(check_suite *suite, kbit_op op, kbit_dtype dtype, placement place,
                        int64_t count, int64_t block_size, int variant) {
    check_case *c = case_begin(suite, op, dtype, place);
    if (op == KBIT_OP_QUANTIZE4)
        quantize4_case(c, count, block_size, variant & 2 ? BOOK_FP4 : BOOK_NF4, variant & 1);
    else
        dequantize4_case(c, count, block_size, variant & 1);
}

/* The kinds of weight that quantize4 does not write. */
static void decode_only_cases(check_suite *suite, weight_kind kind, kbit_dtype dtype) {
    static const int64_t counts[] = {8192 + 192, 2 * LONG_COUNT + 77, 0, 1, 3, 31, 32, 65,
                                     2209,       LONG_COUNT};
    for (int i = 0; i < COUNT_OF(counts); i++) {
        const placement place = i < 2 ? PLACE_ALIGNED : (i + dtype) % PLACE_COUNT;
        dequantize4_case(case_begin(suite, KBIT_OP_DEQUANTIZE4, dtype, place), counts[i],
                         USUAL_BLOCK4, kind);
    }
}

void cases_codec4(check_suite *suite, kbit_op op) {
    enum { VARIANTS = 4 };
    FOR_EACH_DTYPE(dtype) {
        for (int shift = 0; shift < BLOCK4_SIZES; shift++) {
            const int64_t block = (int64_t)KBIT_BLOCK4_MIN << shift;
            const int64_t counts[] = {5 * block + 2049, 0, 1, 3, block - 1, block, 2 * block + 1};
            for (int v = 0; v < VARIANTS; v++) {
                codec4_case(suite, op, dtype, PLACE_ALIGNED, 8192 + 3 * block, block, v);
                for (int i = 0; i < COUNT_OF(counts); i++)
                    codec4_case(suite, op, dtype, (i + v + shift) % PLACE_COUNT, counts[i], block,
                                v);
            }
            codec4_case(suite, op, dtype, PLACE_ALIGNED, 2 * LONG_COUNT + 77 * shift, block,
                        shift + (int)dtype);
        }
        codec4_case(suite, op, dtype, PLACE_ALIGNED, 1 << 19, USUAL_BLOCK4, 1);
        codec4_case(suite, op, dtype, PLACE_MINIMAL, 3 * LONG_COUNT + 1, USUAL_BLOCK4, (int)dtype);
        /* The last block is the only one under its nested absmax. */
        codec4_case(suite, op, dtype, PLACE_MIXED, KBIT_NESTED_BLOCK * USUAL_BLOCK4 + 1,
                    USUAL_BLOCK4, 1);
        /* Two runs of nested scales at the largest block size. */
        if (dtype == KBIT_BF16)
            codec4_case(suite, op, dtype, PLACE_ALIGNED,
                        (int64_t)(KBIT_NESTED_BLOCK + 2) * KBIT_BLOCK4_MAX, KBIT_BLOCK4_MAX, 1);
    }
    for (weight_kind kind = WEIGHT_JOINED; op == KBIT_OP_DEQUANTIZE4 && kind < WEIGHT_KINDS;
         kind++) {
        FOR_EACH_DTYPE(dtype) {
            decode_only_cases(suite, kind, dtype);
        }
    }
    if (op == KBIT_OP_DEQUANTIZE4)
        row_format_cases(suite);
}

static void quantize8_case(check_case *c, int64_t count, int64_t block_size, book_id id) {
    kbit_quantize8_args *args = &c->args.quantize8;
    args->dtype = (kbit_dtype)c->type;
    args->count = count;
    args->block_size = block_size;
    if (id != BOOK_SIGNED || case_pick(c, 2))
        case_use_codebook(c, &args->codebook, id);
    buffer *input = INPUT_VECTOR(c, args, input, c->type, count);
    buffer *codes = OUTPUT_VECTOR(c, args, codes, ELEMENT_U8, count);
    buffer *absmax = OUTPUT_VECTOR(c, args, absmax, ELEMENT_F32, blocks_of(count, block_size));
    if (!case_wanted(c))
        return;

    const encoded e = fill_and_encode(c, input, block_size, id, true);
    for (int64_t i = 0; i < count; i++)
        expect_exact(codes, 0, i, e.codes[i]);
    expect_floats(absmax, e.absmax);
    case_run(c);
}

static void dequantize8_case(check_case *c, int64_t count, int64_t block_size, book_id id) {
    kbit_dequantize8_args *args = &c->args.dequantize8;
    args->dtype = (kbit_dtype)c->type;
    args->count = count;
    args->block_size = block_size;
    id = id == BOOK_DENSE ? BOOK_SHUFFLED8 : id;
    if (id != BOOK_SIGNED || case_pick(c, 2))
        case_use_codebook(c, &args->codebook, id);
    buffer *codes = INPUT_VECTOR(c, args, codes, ELEMENT_U8, count);
    buffer *absmax = INPUT_VECTOR(c, args, absmax, ELEMENT_F32, blocks_of(count, block_size));
    buffer *output = OUTPUT_VECTOR(c, args, output, c->type, count);
    if (!case_wanted(c))
        return;

    fill_bytes(c, codes);
    for (int64_t i = 0; i < absmax->columns; i++)
        buffer_set(absmax, 0, i,
                   case_pick(c, 8) ? any_magnitude(c, c->type) : special_value(c, ELEMENT_F32));
    const float *table = book_get(id)->values;
    for (int64_t i = 0; i < count; i++) {
        const float value = table[codes->data[i]] * (float)buffer_get(absmax, 0, i / block_size);
        expect_exact(output, 0, i, value);
    }
    case_run(c);
}

static void codec8_case(check_suite *suite, kbit_op op, kbit_dtype dtype, placement place,
                        int64_t count, int64_t block_size, int turn) {
    check_case *c = case_begin(suite, op, dtype, place);
    const book_id id = BOOK_SIGNED + turn % SORTED_BOOKS;
    c->work = count;
    c->family = 2 * (int)smaller(block_size, LONG_COUNT) + (id == BOOK_DENSE);
    case_describe(c, " count=%" PRId64 " block=%" PRId64, count, block_size);
    (op == KBIT_OP_QUANTIZE8 ? quantize8_case : dequantize8_case)(c, count, block_size, id);
}

void cases_codec8(check_suite *suite, kbit_op op) {
    static const int64_t blocks[] = {256, 4096, 1,    3,    32,   64,  100,
                                     128, 512,  1024, 2048, 5000, 8192};
    FOR_EACH_DTYPE(dtype) {
        for (int b = 0; b < COUNT_OF(blocks); b++) {
            const int64_t block = blocks[b];
            const int64_t counts[] = {5 * block + 1027, 0, 1, block - 1, block, 2 * block + 1};
            for (int turn = 0; turn < SORTED_BOOKS; turn++)
                codec8_case(suite, op, dtype, PLACE_ALIGNED, 8192 + 4 * block, block, turn);
            for (int i = 0; i < COUNT_OF(counts); i++)
                codec8_case(suite, op, dtype, (i + b + dtype) % PLACE_COUNT, counts[i], block,
                            i + b);
        }
        for (int turn = 0; turn < SORTED_BOOKS; turn++)
            codec8_case(suite, op, dtype, turn == 2 ? PLACE_MINIMAL : PLACE_ALIGNED,
                        3 * LONG_COUNT + 7 * turn, blocks[(turn + dtype) % 2], turn);
        codec8_case(suite, op, dtype, PLACE_MIXED, LONG_COUNT + 1, LONG_COUNT / 3, 0);
        codec8_case(suite, op, dtype, PLACE_ALIGNED, 777, (int64_t)1 << 40, 0);
    }
}

void large_codec(check_suite *suite, kbit_op op) {
    enum { TILE = 3 * KBIT_NESTED_BLOCK * USUAL_BLOCK4 };
    for (int variant = 0; variant < 2; variant++) {
        check_case *c = case_begin(suite, op, variant ? KBIT_BF16 : KBIT_F16, PLACE_ALIGNED);
        const int64_t block8 = variant ? KBIT_NESTED_BLOCK : KBIT_BLOCK4_MAX;
        c->tiles = (tiling){TILE,
                            NULL,
                            {{"input", 1},
                             {"output", 1},
                             {"codes", 1},
                             {"absmax", 1},
                             {"scale_codes", 1},
                             {"nested_absmax", 1}}};
        if (op == KBIT_OP_QUANTIZE4) {
            c->tiles.size = &c->args.quantize4.count;
            quantize4_case(c, TILE, USUAL_BLOCK4, BOOK_NF4, variant);
        } else if (op == KBIT_OP_DEQUANTIZE4) {
            c->tiles.size = &c->args.dequantize4.count;
            dequantize4_case(c, TILE, USUAL_BLOCK4, variant);
        } else if (op == KBIT_OP_QUANTIZE8) {
            c->tiles.size = &c->args.quantize8.count;
            quantize8_case(c, TILE, block8, BOOK_SIGNED);
        } else {
            c->tiles.size = &c->args.dequantize8.count;
            dequantize8_case(c, TILE, block8, BOOK_SIGNED);
        }
    }
}
