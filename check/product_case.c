#include "check/product_case.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "check/product.h"
#include "check/row_weights.h"
#include "check/suite.h"

enum { SPECIAL_PERIOD = 10, MAX_GROUPS = 130, VARIANT_FAMILIES = 64 };

#define THRESHOLD 6.0

#define SET_SHAPE(c, args, s)                                                                      \
    ((args)->m = (s).m, (args)->n = (s).n, (args)->k = (s).k,                                      \
     (c)->tiles.size = (s).grows == GROW_M   ? &(args)->m                                          \
                       : (s).grows == GROW_N ? &(args)->n                                          \
                                             : &(args)->k)

static double tolerance_of(const check_case *c) {
    return c->int8_activations ? PRODUCT_INT8_TOLERANCE : product_tolerance(c->type);
}

static float *transposed(check_case *c, const float *values, int64_t rows, int64_t columns) {
    float *result = case_scratch(c, rows * columns, sizeof *result);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            result[column * rows + row] = values[row * columns + column];
    return result;
}

void allow_int8_activations(check_case *c) {
    c->int8_activations = true;
    case_describe(c, " int8-activations");
}

bool picks_special(check_case *c) {
    const bool special = !c->tiles.values && case_pick(c, SPECIAL_PERIOD) == 0;
    if (special)
        case_describe(c, " special");
    return special;
}

/* The rows of x that get values of their own; repeat_rows fills the rest. */
static buffer distinct_rows(const check_case *c, const buffer *x) {
    buffer head = *x;
    if (c->audience != FOR_ALL)
        head.rows = smaller(x->rows, PRODUCT_ROW_PERIOD);
    return head;
}

static void repeat_rows(buffer *x, const buffer *head) {
    for (int64_t row = head->rows; row < x->rows; row++)
        memcpy(x->data + buffer_position(x, row, 0),
               x->data + buffer_position(x, row - head->rows, 0),
               buffer_position(x, 0, x->columns));
}

void fill_x(check_case *c, buffer *x, bool special, int64_t outliers) {
    buffer head = distinct_rows(c, x);
    fill_normal(c, &head, 1.0);
    plant_outliers(c, &head, outliers, THRESHOLD);
    repeat_rows(x, &head);
    if (!special || x->rows < 2 || !x->columns)
        return;
    const int64_t row = random_below(&c->random, x->rows);
    buffer_set(x, row, case_pick(c, 2) ? 0 : x->columns - 1, NAN);
}

buffer *declare_bias(check_case *c, const void **slot, int64_t count) {
    if (case_pick(c, 2))
        return NULL;
    case_describe(c, " bias");
    return case_input(c, "bias", (void *)slot, c->type, 1, count, NULL);
}

static float *fill_bias(check_case *c, buffer *bias) {
    if (!bias)
        return NULL;
    fill_normal(c, bias, 2.0);
    return buffer_floats(c, bias);
}

void fill_offsets(check_case *c, buffer *offsets, int64_t m) {
    const int64_t groups = offsets->columns - 1;
    const int64_t end = case_pick(c, 3) ? m : m - random_below(&c->random, m / 4 + 2);
    const int64_t last = end < 0 ? 0 : end;
    int64_t row = case_pick(c, 3) ? 0 : smaller(last, random_below(&c->random, m / 4 + 2));
    case_describe(c, " offsets=");
    for (int64_t g = 0; g <= groups; g++) {
        buffer_set(offsets, 0, g, (double)row);
        if (g < 8)
            case_describe(c, g ? ",%" PRId64 : "%" PRId64, row);
        if (g + 1 >= groups)
            row = last;
        else if (case_pick(c, 4))
            row =
                smaller(last, row + random_below(&c->random, 3 * (last - row) / (groups - g) + 2));
    }
}

int64_t group_start(const buffer *offsets, int64_t group, int64_t m) {
    return offsets ? (int64_t)buffer_get(offsets, 0, group) : group * m;
}

static void fill_and_expect_addends(check_case *c, buffer *y) {
    fill_normal(c, y, 2.0);
    for (int64_t row = 0; row < y->rows; row++)
        for (int64_t column = 0; column < y->columns; column++)
            if (y->expected[row * y->columns + column].kind != EXPECT_UNCHANGED)
                expect_added(y, row, column, buffer_get(y, row, column),
                             2 * F32_ROUNDOFF * fabs(buffer_get(y, row, column)));
}

static void dense_case(check_case *c, shape s) {
    kbit_matmul_args *args = &c->args.matmul;
    const bool kn = s.turn % 2;
    SET_SHAPE(c, args, s);
    args->dtype = (kbit_dtype)c->type;
    args->layout = kn ? KBIT_LAYOUT_KN : KBIT_LAYOUT_NK;
    case_describe(c, kn ? " layout=kn" : " layout=nk");
    if (s.accumulates) {
        args->flags = KBIT_MATMUL_ACCUMULATE;
        c->variety = VARIETY_TERM;
        case_describe(c, " accumulate");
    }
    const int64_t groups = s.in_groups ? 1 + case_pick(c, 5) : 1;
    buffer *x = INPUT_MATRIX(c, args, x, c->type, s.m, s.k);
    buffer *w = INPUT_MATRIX(c, args, w, c->type, groups * (kn ? s.k : s.n), kn ? s.n : s.k);
    buffer *bias = declare_bias(c, &args->bias, groups * s.n);
    buffer *y = OUTPUT_MATRIX(c, args, y, c->type, s.m, s.n);
    buffer *offsets = NULL;
    if (s.in_groups) {
        args->groups = groups;
        case_describe(c, " groups=%" PRId64, groups);
        offsets = INPUT_VECTOR(c, args, offsets, ELEMENT_I64, groups + 1);
    }
    if (!case_wanted(c))
        return;

    fill_x(c, x, picks_special(c), 0);
    fill_normal(c, w, 0.2);
    if (offsets)
        fill_offsets(c, offsets, s.m);
    const float *inputs = buffer_floats(c, x);
    const float *weights = buffer_floats(c, w);
    const float *biases = fill_bias(c, bias);
    for (int64_t g = 0; g < groups; g++) {
        const float *matrix = weights + g * s.n * s.k;
        expect_product(y, group_start(offsets, g, s.m), group_start(offsets, g + 1, s.m), inputs,
                       kn ? transposed(c, matrix, s.k, s.n) : matrix, s.k,
                       biases ? biases + g * s.n : NULL, tolerance_of(c));
    }
    if (s.accumulates)
        fill_and_expect_addends(c, y);
    case_run(c);
}

static void declare_rank(check_case *c, int64_t *slot, int64_t rank) {
    *slot = rank;
    c->variety += c->variety < VARIETY_TERM ? VARIETY_TERM : 0;
    case_describe(c, " rank=%" PRId64, rank);
}

void declare_forward_term(check_case *c, product4 *p, kbit_matmul4_args *args) {
    if (!p->s.rank)
        return;
    declare_rank(c, &args->rank, p->s.rank);
    p->low = INPUT_MATRIX(c, args, low, c->type, p->s.m, p->s.rank);
    p->factor = INPUT_MATRIX(c, args, up, c->type, p->s.n, p->s.rank);
}

static void declare_backward_term(check_case *c, product4 *p, kbit_matmul4_backward_args *args) {
    if (!p->s.rank)
        return;
    declare_rank(c, &args->rank, p->s.rank);
    p->low = INPUT_MATRIX(c, args, low, c->type, p->s.m, p->s.rank);
    p->factor = INPUT_MATRIX(c, args, down, c->type, p->s.rank, p->s.k);
}

void product4_declare_weight(check_case *c, product4 *p) {
    static const int64_t usual_blocks[] = {64, 64, 64, 64, 128, 32};
    const shape s = p->s;
    const int64_t count = p->groups * s.n * s.k;
    if (s.format) {
        p->w = row_weight_declare(c, s.format, count, s.k);
        return;
    }
    const int64_t block_size = s.grows   ? USUAL_BLOCK4
                               : s.usual ? usual_blocks[case_pick(c, COUNT_OF(usual_blocks))]
                                         : (int64_t)KBIT_BLOCK4_MIN << case_pick(c, BLOCK4_SIZES);
    p->w =
        weight4_declare(c, count, block_size, s.kind ? s.kind : (weight_kind)(s.turn % 2), s.usual);
}

/* The term is about as large as the product, so that an error in either shows. */
static void fill_and_expect_term(check_case *c, const product4 *p) {
    const double weight_size = p->s.format && p->s.format->type == KBIT_FP8 ? 6.0 : 0.15;
    const int64_t rank = p->s.rank;
    fill_x(c, p->low, false, 0);
    fill_normal(c, p->factor, weight_size * sqrt((double)(p->x->columns + 1) / (double)rank));
    const float *factor = buffer_floats(c, p->factor);
    expect_term(c, p->y, buffer_floats(c, p->low),
                p->backward ? transposed(c, factor, rank, p->s.k) : factor, rank,
                product_tolerance(c->type));
}

void product4_expect(check_case *c, product4 *p, const float *x, bool special) {
    const shape s = p->s;
    weight4_fill(c, &p->w);
    if (special)
        weight4_spoil(c, &p->w);
    if (p->offsets)
        fill_offsets(c, p->offsets, s.m);
    const float *weights = weight4_decode(c, &p->w);
    const float *bias = fill_bias(c, p->bias);
    for (int64_t g = 0; g < p->groups; g++) {
        const int64_t first = group_start(p->offsets, g, s.m);
        const int64_t end = group_start(p->offsets, g + 1, s.m);
        const float *matrix = weights + g * s.n * s.k;
        if (first < end)
            expect_product(p->y, first, end, x,
                           p->backward ? transposed(c, matrix, s.n, s.k) : matrix, p->x->columns,
                           bias ? bias + g * s.n : NULL, tolerance_of(c));
    }
    if (s.rank)
        fill_and_expect_term(c, p);
}

static void run_product4(check_case *c, product4 *p) {
    product4_declare_weight(c, p);
    if (!case_wanted(c))
        return;

    const bool special = picks_special(c);
    fill_x(c, p->x, special, 0);
    product4_expect(c, p, buffer_floats(c, p->x), special);
    case_run(c);
}

#define DECLARE_FORWARD(c, args, s, p)                                                             \
    (SET_SHAPE(c, args, s), (args)->dtype = (kbit_dtype)(c)->type, (args)->weight = (c)->weights,  \
     (p).x = INPUT_MATRIX(c, args, x, (c)->type, (s).m, (s).k),                                    \
     (p).bias = declare_bias(c, &(args)->bias, (p).groups * (s).n),                                \
     (p).y = OUTPUT_MATRIX(c, args, y, (c)->type, (s).m, (s).n))

#define DECLARE_BACKWARD(c, args, s, p)                                                            \
    (SET_SHAPE(c, args, s), (args)->dtype = (kbit_dtype)(c)->type, (args)->weight = (c)->weights,  \
     (p).backward = true, (p).x = INPUT_MATRIX(c, args, dy, (c)->type, (s).m, (s).n),              \
     (p).y = OUTPUT_MATRIX(c, args, dx, (c)->type, (s).m, (s).k))

static void matmul4_case(check_case *c, shape s) {
    product4 p = {.s = s, .groups = 1};
    if (c->op == KBIT_OP_MATMUL4) {
        DECLARE_FORWARD(c, &c->args.matmul4, s, p);
        declare_forward_term(c, &p, &c->args.matmul4);
    } else {
        DECLARE_BACKWARD(c, &c->args.matmul4_backward, s, p);
        declare_backward_term(c, &p, &c->args.matmul4_backward);
    }
    run_product4(c, &p);
}

static void grouped_case(check_case *c, shape s) {
    enum { MOST_WEIGHTS = 1 << 20 };
    static const int64_t counts[] = {1, 2, 3, 3, 5, 8, 8, 33, MAX_GROUPS};
    product4 p = {.s = s, .groups = counts[case_pick(c, COUNT_OF(counts))]};
    p.groups = smaller(p.groups, 2 + MOST_WEIGHTS / (s.n * s.k + 1));
    if (s.groups)
        p.groups = s.groups;
    else if (s.grows)
        p.groups = LARGE_GROUPS;
    else if (!s.usual && case_pick(c, 40) == 0)
        p.groups = 0;
    case_describe(c, " groups=%" PRId64, p.groups);
    if (c->op == KBIT_OP_MATMUL4_GROUPED) {
        kbit_matmul4_grouped_args *args = &c->args.matmul4_grouped;
        DECLARE_FORWARD(c, args, s, p);
        args->groups = p.groups;
        p.offsets = INPUT_VECTOR(c, args, offsets, ELEMENT_I64, p.groups + 1);
    } else {
        kbit_matmul4_grouped_backward_args *args = &c->args.matmul4_grouped_backward;
        DECLARE_BACKWARD(c, args, s, p);
        args->groups = p.groups;
        p.offsets = INPUT_VECTOR(c, args, offsets, ELEMENT_I64, p.groups + 1);
    }
    run_product4(c, &p);
}

static void int8_matmul_case(check_case *c, shape s) {
    kbit_int8_matmul_args *args = &c->args.int8_matmul;
    SET_SHAPE(c, args, s);
    c->inexact = false;
    buffer *x = INPUT_MATRIX(c, args, x, ELEMENT_I8, s.m, s.k);
    buffer *w = INPUT_MATRIX(c, args, w, ELEMENT_I8, s.n, s.k);
    buffer *product = OUTPUT_MATRIX(c, args, product, ELEMENT_I32, s.m, s.n);
    if (!case_wanted(c))
        return;

    buffer head = distinct_rows(c, x);
    fill_bytes(c, &head);
    fill_bytes(c, w);
    /* The largest sums, which overflow any 16-bit or biased partial sum. */
    for (int64_t i = 0; s.m > 1 && s.n > 1 && i < s.k; i++) {
        buffer_set(x, 0, i, INT8_LIMIT);
        buffer_set(x, 1, i, -INT8_LIMIT);
        buffer_set(w, 0, i, INT8_MIN);
        buffer_set(w, 1, i, INT8_LIMIT);
    }
    repeat_rows(x, &head);
    for (int64_t row = 0; row < s.m; row++) {
        if (x->ld == s.k && expect_repeated_row(product, 0, row, x->data, (size_t)s.k))
            continue;
        for (int64_t column = 0; column < s.n; column++) {
            const int8_t *left = (const int8_t *)x->data + row * x->ld;
            const int8_t *right = (const int8_t *)w->data + column * w->ld;
            int32_t sum = 0;
            for (int64_t i = 0; i < s.k; i++)
                sum += left[i] * right[i];
            expect_exact(product, row, column, sum);
        }
    }
    case_run(c);
}

/* What the layer really multiplies by: outlier columns as they are, the rest through int8. */
static float *through_int8(check_case *c, const buffer *x, double threshold) {
    float *values = buffer_floats(c, x);
    const int8_codes q = int8_encode(c, values, x->rows, x->columns, KBIT_PER_ROW, threshold);
    for (int64_t row = 0; row < x->rows; row++) {
        for (int64_t column = 0; column < x->columns; column++) {
            const int64_t at = row * x->columns + column;
            if (!q.outliers[column])
                values[at] = (float)((double)q.codes[at] * q.absmax[row] / INT8_LIMIT);
        }
    }
    return values;
}

static void int8_linear_case(check_case *c, shape s) {
    /* Enough for several of a tile's batches. Thousands would take a race checker minutes. */
    enum { SPARSE_OUTLIERS = 40 };
    kbit_int8_linear_args *args = &c->args.int8_linear;
    const int64_t outlier_counts[] = {0, 1, 5, 20, s.k / 3, 4 * s.k};
    const int64_t outliers = c->suite->options->set == CHECK_SPARSE
                                 ? SPARSE_OUTLIERS
                                 : outlier_counts[case_pick(c, COUNT_OF(outlier_counts))];
    SET_SHAPE(c, args, s);
    args->dtype = (kbit_dtype)c->type;
    args->threshold = s.turn % 2 || case_pick(c, 2) ? THRESHOLD : 0.0;
    case_describe(c, " threshold=%g planted=%" PRId64, args->threshold, outliers);
    buffer *x = INPUT_MATRIX(c, args, x, c->type, s.m, s.k);
    buffer *w = INPUT_MATRIX(c, args, w, ELEMENT_I8, s.n, s.k);
    buffer *w_absmax = INPUT_VECTOR(c, args, w_absmax, ELEMENT_F32, s.n);
    buffer *bias = declare_bias(c, &args->bias, s.n);
    buffer *y = OUTPUT_MATRIX(c, args, y, c->type, s.m, s.n);
    if (!case_wanted(c))
        return;

    fill_x(c, x, picks_special(c), outliers);
    fill_bytes(c, w);
    fill_between(c, w_absmax, 0.1, 0.5);
    float *weights = buffer_floats(c, w);
    for (int64_t row = 0; row < s.n; row++) {
        const double scale = buffer_get(w_absmax, 0, row) / INT8_LIMIT;
        for (int64_t i = row * s.k; i < (row + 1) * s.k; i++)
            weights[i] = (float)(weights[i] * scale);
    }
    expect_product(y, 0, s.m, through_int8(c, x, args->threshold), weights, s.k, fill_bias(c, bias),
                   tolerance_of(c));
    case_run(c);
}

void product_case(check_case *c, shape s) {
    static void (*const builders[KBIT_OP_COUNT])(check_case *, shape) = {
        [KBIT_OP_MATMUL] = dense_case,
        [KBIT_OP_MATMUL4] = matmul4_case,
        [KBIT_OP_MATMUL4_BACKWARD] = matmul4_case,
        [KBIT_OP_MATMUL4_GROUPED] = grouped_case,
        [KBIT_OP_MATMUL4_GROUPED_BACKWARD] = grouped_case,
        [KBIT_OP_INT8_MATMUL] = int8_matmul_case,
        [KBIT_OP_INT8_LINEAR] = int8_linear_case};
    if (s.format)
        s.k = row_length_for(s.format, s.k);
    c->inexact = true;
    c->work = s.m * s.n * s.k;
    c->family = s.turn % 2;
    for (int64_t rows = 1; rows < s.m; rows *= rows < 8 ? 8 : 2)
        c->family += 2;
    c->family += VARIANT_FAMILIES * ((int)s.kind + s.in_groups);
    if (s.rank || s.format)
        c->family = (int)(s.rank ? s.rank : s.format - row_formats);
    case_describe(c, " m=%" PRId64 " n=%" PRId64 " k=%" PRId64, s.m, s.n, s.k);
    builders[c->op](c, s);
}
