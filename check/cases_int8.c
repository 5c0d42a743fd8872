/* Cases for the int8 ops that are not products. */
#include <inttypes.h>
#include <math.h>

#include "check/operands.h"

/* Roundings in f32 that rescaling may take: the conversion, the constant, products and the sum. */
enum { RESCALE_ROUNDINGS = 7, VARIANTS = 4 };

/* The last is no f32 value, so it has to be rounded before it is compared. */
static const double thresholds[] = {6.0, 6.0, 4.1};

/* Some rows hold halves between codes, which must round to even. */
static void fill_row(check_case *c, buffer *x, int64_t row, bool wild) {
    const int kind = case_pick(c, 8);
    const double size = kind == 0 ? 0.0 : kind == 1 && wild ? any_magnitude(c, x->type) : 1.0;
    for (int64_t column = 0; column < x->columns; column++) {
        const int halves = column ? case_pick(c, 4 * INT8_LIMIT) - 2 * INT8_LIMIT : 2 * INT8_LIMIT;
        buffer_set(x, row, column, kind == 2 ? halves / 64.0 : size * random_normal(&c->random));
    }
}

static void fill_activations(check_case *c, buffer *x, double threshold) {
    const bool wild = case_pick(c, 3) == 0;
    const int64_t outliers[] = {0, 1, 3, x->columns / 3};
    for (int64_t row = 0; row < x->rows; row++)
        fill_row(c, x, row, wild);
    plant_outliers(c, x, outliers[case_pick(c, COUNT_OF(outliers))], threshold ? threshold : 6.0);
    for (int i = 0; wild && x->bytes && i < 4; i++) {
        const int64_t row = random_below(&c->random, x->rows);
        const int64_t column = random_below(&c->random, x->columns);
        buffer_set(x, row, column, special_value(c, x->type));
    }
}

static double pick_threshold(check_case *c, bool any) {
    const double threshold = any ? thresholds[case_pick(c, COUNT_OF(thresholds))] : 0.0;
    case_describe(c, " threshold=%g", threshold);
    return threshold;
}

static kbit_axis pick_axis(check_case *c, int variant) {
    case_describe(c, variant & 1 ? " per-column" : " per-row");
    return variant & 1 ? KBIT_PER_COLUMN : KBIT_PER_ROW;
}

static void quantize_case(check_case *c, int64_t rows, int64_t columns, int variant) {
    kbit_int8_quantize_args *args = &c->args.int8_quantize;
    args->dtype = (kbit_dtype)c->type;
    args->axis = pick_axis(c, variant);
    args->rows = rows;
    args->columns = columns;
    args->threshold = pick_threshold(c, variant & 2);
    const bool per_row = args->axis == KBIT_PER_ROW;
    buffer *x = INPUT_MATRIX(c, args, x, c->type, rows, columns);
    buffer *codes = OUTPUT_MATRIX(c, args, codes, ELEMENT_I8, rows, columns);
    buffer *absmax = OUTPUT_VECTOR(c, args, absmax, ELEMENT_F32, per_row ? rows : columns);
    buffer *outliers = (per_row && args->threshold > 0.0) || case_pick(c, 2)
                           ? OUTPUT_VECTOR(c, args, outliers, ELEMENT_U8, columns)
                           : NULL;
    if (!case_wanted(c))
        return;

    fill_activations(c, x, args->threshold);
    const int8_codes want =
        int8_encode(c, buffer_floats(c, x), rows, columns, args->axis, args->threshold);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            expect_exact(codes, row, column, want.codes[row * columns + column]);
    for (int64_t i = 0; i < absmax->columns; i++)
        expect_exact(absmax, 0, i, want.absmax[i]);
    for (int64_t i = 0; outliers && i < columns; i++)
        expect_exact(outliers, 0, i, want.outliers[i]);
    case_run(c);
}

static void outliers_case(check_case *c, int64_t rows, int64_t columns, int variant) {
    kbit_int8_outliers_args *args = &c->args.int8_outliers;
    args->dtype = (kbit_dtype)c->type;
    args->rows = rows;
    args->columns = columns;
    args->threshold = pick_threshold(c, case_pick(c, 6));
    buffer *x = INPUT_MATRIX(c, args, x, c->type, rows, columns);
    buffer *outliers = OUTPUT_VECTOR(c, args, outliers, ELEMENT_U8, columns);
    buffer *indices = variant & 2 ? OUTPUT_VECTOR(c, args, indices, ELEMENT_I64, columns) : NULL;
    buffer *count = variant ? OUTPUT_VECTOR(c, args, count, ELEMENT_I64, 1) : NULL;
    if (!case_wanted(c))
        return;

    fill_activations(c, x, args->threshold);
    const int8_codes want =
        int8_encode(c, buffer_floats(c, x), rows, columns, KBIT_PER_ROW, args->threshold);
    int found = 0;
    for (int i = 0; i < columns; i++) {
        expect_exact(outliers, 0, i, want.outliers[i]);
        if (indices)
            indices->expected[i].kind = EXPECT_ANYTHING;
        if (indices && want.outliers[i])
            expect_exact(indices, 0, found, i);
        found += want.outliers[i];
    }
    if (count)
        expect_exact(count, 0, 0, found);
    case_run(c);
}

static void dequantize_case(check_case *c, int64_t rows, int64_t columns, int variant) {
    kbit_int8_dequantize_args *args = &c->args.int8_dequantize;
    args->dtype = (kbit_dtype)c->type;
    args->axis = pick_axis(c, variant);
    args->rows = rows;
    args->columns = columns;
    const bool per_row = args->axis == KBIT_PER_ROW;
    buffer *codes = INPUT_MATRIX(c, args, codes, ELEMENT_I8, rows, columns);
    buffer *absmax = INPUT_VECTOR(c, args, absmax, ELEMENT_F32, per_row ? rows : columns);
    buffer *y = OUTPUT_MATRIX(c, args, y, c->type, rows, columns);
    if (!case_wanted(c))
        return;

    fill_bytes(c, codes);
    fill_between(c, absmax, 0.01, 4.0);
    for (int64_t i = 0; variant & 2 && i < absmax->columns; i++)
        buffer_set(absmax, 0, i,
                   case_pick(c, 8) ? any_magnitude(c, c->type) : special_value(c, ELEMENT_F32));
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t column = 0; column < columns; column++) {
            const float scaled = (float)buffer_get(codes, row, column) *
                                 (float)buffer_get(absmax, 0, per_row ? row : column);
            expect_exact(y, row, column, scaled * (1.0F / INT8_LIMIT));
        }
    }
    case_run(c);
}

static void rescale_case(check_case *c, int64_t m, int64_t n, int variant) {
    kbit_int8_rescale_args *args = &c->args.int8_rescale;
    /* The larger products need all 31 bits; small scales keep them inside f16. */
    const double limit = variant & 2 ? 2e9 : 1e5;
    args->dtype = (kbit_dtype)c->type;
    args->m = m;
    args->n = n;
    c->inexact = true;
    buffer *product = INPUT_MATRIX(c, args, product, ELEMENT_I32, m, n);
    buffer *x_absmax = INPUT_VECTOR(c, args, x_absmax, ELEMENT_F32, m);
    buffer *w_absmax = INPUT_VECTOR(c, args, w_absmax, ELEMENT_F32, n);
    buffer *bias = variant & 1 ? INPUT_VECTOR(c, args, bias, c->type, n) : NULL;
    buffer *y = OUTPUT_MATRIX(c, args, y, c->type, m, n);
    if (!case_wanted(c))
        return;

    fill_between(c, product, -limit, limit);
    fill_between(c, x_absmax, 0.1, 3.0);
    fill_between(c, w_absmax, 0.01, 0.1);
    if (m > 2)
        buffer_set(x_absmax, 0, 1, case_pick(c, 2) ? NAN : 0.0);
    if (bias)
        fill_normal(c, bias, 1.0);
    for (int64_t i = 0; i < m; i++) {
        for (int64_t j = 0; j < n; j++) {
            const double scaled = buffer_get(product, i, j) * buffer_get(x_absmax, 0, i) *
                                  buffer_get(w_absmax, 0, j) / (INT8_LIMIT * INT8_LIMIT);
            const double added = bias ? buffer_get(bias, 0, j) : 0.0;
            const double error = RESCALE_ROUNDINGS * F32_ROUNDOFF * (fabs(scaled) + fabs(added));
            expect_rounded(y, i, j, scaled + added, error);
        }
    }
    case_run(c);
}

static void build(check_case *c, int64_t rows, int64_t columns, int variant) {
    case_describe(c, " rows=%" PRId64 " columns=%" PRId64, rows, columns);
    if (c->op == KBIT_OP_INT8_QUANTIZE) {
        c->tiles.size = &c->args.int8_quantize.rows;
        quantize_case(c, rows, columns, variant);
    } else if (c->op == KBIT_OP_INT8_OUTLIERS) {
        c->tiles.size = &c->args.int8_outliers.rows;
        outliers_case(c, rows, columns, variant);
    } else if (c->op == KBIT_OP_INT8_DEQUANTIZE) {
        c->tiles.size = &c->args.int8_dequantize.rows;
        dequantize_case(c, rows, columns, variant);
    } else {
        c->tiles.size = &c->args.int8_rescale.m;
        rescale_case(c, rows, columns, variant);
    }
}

void cases_int8_elementwise(check_suite *suite, kbit_op op) {
    static const int64_t shapes[][2] = {{33, 1024}, {17, 203}, {0, 0},     {0, 5},     {5, 0},
                                        {1, 1},     {1, 67},   {67, 1},    {2, 64},    {7, 31},
                                        {8, 256},   {65, 129}, {3, 4096},  {2, 20011}, {1100, 24},
                                        {1, 576},   {9, 2056}, {129, 192}, {5, 14336}};
    FOR_EACH_DTYPE(dtype) {
        for (int s = 0; s <= COUNT_OF(shapes); s++) {
            const bool largest = s == COUNT_OF(shapes);
            const int64_t rows = largest ? 300 : shapes[s][0];
            const int64_t columns = largest ? 768 : shapes[s][1];
            for (int variant = 0; variant < VARIANTS; variant++) {
                const bool aligned = s == 0 || largest;
                check_case *c =
                    case_begin(suite, op, dtype,
                               aligned ? PLACE_ALIGNED : (s + variant + dtype) % PLACE_COUNT);
                c->work = rows * columns;
                c->family = variant + VARIANTS * aligned;
                build(c, rows, columns, variant);
            }
        }
    }
}

void large_int8_elementwise(check_suite *suite, kbit_op op) {
    enum { ROWS = 7, COLUMNS = 4096 };
    for (int variant = 1; variant <= 2; variant++) {
        check_case *c = case_begin(suite, op, KBIT_BF16, PLACE_ALIGNED);
        const bool per_row = variant == 2;
        c->tiles = (tiling){(int64_t)ROWS * COLUMNS,
                            NULL,
                            {{"x", 1},
                             {"y", 1},
                             {"codes", 1},
                             {"product", 1},
                             {"x_absmax", 1},
                             {per_row ? "absmax" : NULL, 1}}};
        build(c, ROWS, COLUMNS, variant);
    }
}
