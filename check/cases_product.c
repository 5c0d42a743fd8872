/* Cases for the dense, 4-bit and int8 products, which share their shapes. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "check/operands.h"
#include "check/product.h"

enum { SPECIAL_PERIOD = 10, MAX_GROUPS = 130, LARGE_GROUPS = 3 };

#define THRESHOLD 6.0

typedef enum { GROW_NONE, GROW_M, GROW_N, GROW_K } growth;

/* The weights are [n, k]. A backward op sums over n, any other over k. */
typedef struct {
    int64_t m, n, k;
    bool usual; /* the standard codebooks and the common block size, as tuned kernels take */
    int turn;   /* counts the cases, to alternate between variants */
    growth grows;
} shape;

#define SET_SHAPE(c, args, s)                                                                      \
    ((args)->m = (s).m, (args)->n = (s).n, (args)->k = (s).k,                                      \
     (c)->tiles.size = (s).grows == GROW_M   ? &(args)->m                                          \
                       : (s).grows == GROW_N ? &(args)->n                                          \
                                             : &(args)->k)

static bool sums_over_n(kbit_op op) {
    return op == KBIT_OP_MATMUL4_BACKWARD || op == KBIT_OP_MATMUL4_GROUPED_BACKWARD;
}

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

static bool picks_special(check_case *c) {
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

/* A special x has one row spoiled, which must spoil no other. */
static void fill_x(check_case *c, buffer *x, bool special, int64_t outliers) {
    buffer head = distinct_rows(c, x);
    fill_normal(c, &head, 1.0);
    plant_outliers(c, &head, outliers, THRESHOLD);
    repeat_rows(x, &head);
    if (!special || x->rows < 2 || !x->columns)
        return;
    const int64_t row = random_below(&c->random, x->rows);
    buffer_set(x, row, case_pick(c, 2) ? 0 : x->columns - 1, NAN);
}

static buffer *declare_bias(check_case *c, const void **slot, int64_t count) {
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

static void dense_case(check_case *c, shape s) {
    kbit_matmul_args *args = &c->args.matmul;
    const bool kn = s.turn % 2;
    SET_SHAPE(c, args, s);
    args->dtype = (kbit_dtype)c->type;
    args->layout = kn ? KBIT_LAYOUT_KN : KBIT_LAYOUT_NK;
    case_describe(c, kn ? " layout=kn" : " layout=nk");
    buffer *x = INPUT_MATRIX(c, args, x, c->type, s.m, s.k);
    buffer *w = INPUT_MATRIX(c, args, w, c->type, kn ? s.k : s.n, kn ? s.n : s.k);
    buffer *bias = declare_bias(c, &args->bias, s.n);
    buffer *y = OUTPUT_MATRIX(c, args, y, c->type, s.m, s.n);
    if (!case_wanted(c))
        return;

    fill_x(c, x, picks_special(c), 0);
    fill_normal(c, w, 0.2);
    const float *weights = buffer_floats(c, w);
    expect_product(y, 0, s.m, buffer_floats(c, x), kn ? transposed(c, weights, s.k, s.n) : weights,
                   s.k, fill_bias(c, bias), tolerance_of(c));
    case_run(c);
}

/* The operands of any 4-bit product; an ungrouped one has one group and no offsets. */
typedef struct {
    int64_t groups;
    bool backward;
    buffer *x, *y, *bias, *offsets;
} product4;

/* Some groups are empty, and rows may be left out at either end. */
static void fill_offsets(check_case *c, buffer *offsets, int64_t m) {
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

static void run_product4(check_case *c, shape s, product4 p) {
    static const int64_t usual_blocks[] = {64, 64, 64, 64, 128, 32};
    const int64_t block_size = s.grows   ? USUAL_BLOCK4
                               : s.usual ? usual_blocks[case_pick(c, COUNT_OF(usual_blocks))]
                                         : (int64_t)KBIT_BLOCK4_MIN << case_pick(c, BLOCK4_SIZES);
    weight4 w = weight4_declare(c, p.groups * s.n * s.k, block_size, s.turn % 2, s.usual);
    if (!case_wanted(c))
        return;

    const bool special = picks_special(c);
    fill_x(c, p.x, special, 0);
    weight4_fill(c, &w);
    if (special)
        weight4_spoil(c, &w);
    if (p.offsets)
        fill_offsets(c, p.offsets, s.m);
    const float *x = buffer_floats(c, p.x);
    const float *weights = weight4_decode(c, &w);
    const float *bias = fill_bias(c, p.bias);
    for (int64_t g = 0; g < p.groups; g++) {
        const int64_t first = p.offsets ? (int64_t)buffer_get(p.offsets, 0, g) : 0;
        const int64_t end = p.offsets ? (int64_t)buffer_get(p.offsets, 0, g + 1) : s.m;
        const float *matrix = weights + g * s.n * s.k;
        if (first < end)
            expect_product(p.y, first, end, x,
                           p.backward ? transposed(c, matrix, s.n, s.k) : matrix, p.x->columns,
                           bias ? bias + g * s.n : NULL, tolerance_of(c));
    }
    case_run(c);
}

#define DECLARE_FORWARD(c, args, s, p)                                                             \
    (SET_SHAPE(c, args, s), (args)->dtype = (kbit_dtype)(c)->type, (args)->weight = &(c)->weight,  \
     (p).x = INPUT_MATRIX(c, args, x, (c)->type, (s).m, (s).k),                                    \
     (p).bias = declare_bias(c, &(args)->bias, (p).groups * (s).n),                                \
     (p).y = OUTPUT_MATRIX(c, args, y, (c)->type, (s).m, (s).n))

#define DECLARE_BACKWARD(c, args, s, p)                                                            \
    (SET_SHAPE(c, args, s), (args)->dtype = (kbit_dtype)(c)->type, (args)->weight = &(c)->weight,  \
     (p).backward = true, (p).x = INPUT_MATRIX(c, args, dy, (c)->type, (s).m, (s).n),              \
     (p).y = OUTPUT_MATRIX(c, args, dx, (c)->type, (s).m, (s).k))

static void matmul4_case(check_case *c, shape s) {
    product4 p = {.groups = 1};
    if (c->op == KBIT_OP_MATMUL4)
        DECLARE_FORWARD(c, &c->args.matmul4, s, p);
    else
        DECLARE_BACKWARD(c, &c->args.matmul4_backward, s, p);
    run_product4(c, s, p);
}

static void grouped_case(check_case *c, shape s) {
    enum { MOST_WEIGHTS = 1 << 20 };
    static const int64_t counts[] = {1, 2, 3, 3, 5, 8, 8, 33, MAX_GROUPS};
    product4 p = {.groups = counts[case_pick(c, COUNT_OF(counts))]};
    p.groups = smaller(p.groups, 2 + MOST_WEIGHTS / (s.n * s.k + 1));
    if (s.grows)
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
    run_product4(c, s, p);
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
    kbit_int8_linear_args *args = &c->args.int8_linear;
    const int64_t outlier_counts[] = {0, 1, 5, 20, s.k / 3, 4 * s.k};
    const int64_t outliers = outlier_counts[case_pick(c, COUNT_OF(outlier_counts))];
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

static void build(check_case *c, shape s) {
    static void (*const builders[KBIT_OP_COUNT])(check_case *, shape) = {
        [KBIT_OP_MATMUL] = dense_case,
        [KBIT_OP_MATMUL4] = matmul4_case,
        [KBIT_OP_MATMUL4_BACKWARD] = matmul4_case,
        [KBIT_OP_MATMUL4_GROUPED] = grouped_case,
        [KBIT_OP_MATMUL4_GROUPED_BACKWARD] = grouped_case,
        [KBIT_OP_INT8_MATMUL] = int8_matmul_case,
        [KBIT_OP_INT8_LINEAR] = int8_linear_case};
    c->inexact = true;
    c->work = s.m * s.n * s.k;
    c->family = s.turn % 2;
    for (int64_t rows = 1; rows < s.m; rows *= rows < 8 ? 8 : 2)
        c->family += 2;
    case_describe(c, " m=%" PRId64 " n=%" PRId64 " k=%" PRId64, s.m, s.n, s.k);
    builders[c->op](c, s);
}

/* Shapes that tuned kernels take, at every row count around their tile sizes. `turn` walks the
 * lists of n and k, whose lengths share no factor, skipping what would cost too much. */
static void tuned_cases(check_suite *suite, kbit_op op, kbit_dtype dtype, int *turn) {
    enum { MOST_WORK = 6 << 20, MOST_TALL_WORK = 16 << 20, TALL = 128, PER_ROW_COUNT = 4 };
    static const int64_t row_counts[] = {1,  2,  4,  7,  8,   9,   16,  17,
                                         32, 33, 64, 65, 128, 129, 300, 1100};
    static const int64_t widths[] = {64, 136, 8, 100, 256, 40, 33, 128, 328, 16, 203, 192, 72};
    static const int64_t depths[] = {256, 64, 1024, 192, 128, 2048, 576, 512, 2304};
    int walk = 5 * (int)dtype + (int)op;
    for (int i = 0; i < COUNT_OF(row_counts); i++) {
        const int64_t m = row_counts[i];
        for (int made = 0; made < (m > 2 * (int64_t)TALL ? 2 : PER_ROW_COUNT); walk++) {
            const shape s = {m,
                             widths[walk % COUNT_OF(widths)],
                             depths[walk % COUNT_OF(depths)],
                             made < 3,
                             *turn,
                             GROW_NONE};
            if (m * s.n * s.k > (m < TALL ? MOST_WORK : MOST_TALL_WORK))
                continue;
            build(case_begin(suite, op, dtype, made == 2 ? PLACE_PADDED : PLACE_ALIGNED), s);
            made++;
            ++*turn;
        }
        ++*turn;
    }
}

static void wide_case(check_case *c, audience who, int64_t m, int64_t width, int64_t depth) {
    const bool backward = sums_over_n(c->op);
    c->audience = who;
    build(c, (shape){m, backward ? depth : width, backward ? width : depth, true, case_pick(c, 2),
                     GROW_NONE});
}

/* A GPU picks its tallest tiles only when there are enough of them to fill it, and gives a block
 * several tiles only when there are more still. The ladder offers such shapes, cheapest first. */
static void wide_cases(check_suite *suite, kbit_op op, kbit_dtype dtype) {
    enum { FEWEST = 1 << 16, MOST_OUTPUTS = 9 << 20, MOST_WEIGHTS = 9 << 20 };
    static const int64_t row_counts[] = {3,   12,  28,  45,  61,  77,  93,   109,  125, 157,
                                         173, 189, 221, 253, 381, 509, 1021, 1149, 2045};
    static const int64_t widths[] = {256, 512, 1024, 2048, 4096, 8448, 10240, 16896};
    static const int64_t depths[] = {128, 512, 2048, 4096};
    static const int64_t crowded[][3] = {{3, 13120, 256}, {13, 34880, 128}, {1100, 4224, 192}};
    for (int64_t budget = FEWEST; budget < 2 * (int64_t)(MOST_OUTPUTS + MOST_WEIGHTS);
         budget *= 2) {
        for (int i = 0; i < COUNT_OF(row_counts) * COUNT_OF(widths) * COUNT_OF(depths); i++) {
            const int64_t m = row_counts[i % COUNT_OF(row_counts)];
            const int64_t width = widths[i / COUNT_OF(row_counts) % COUNT_OF(widths)];
            const int64_t depth = depths[i / COUNT_OF(row_counts) / COUNT_OF(widths)];
            const int64_t cost = (m + depth) * width + m * depth;
            if (cost > budget / 2 && cost <= budget && m * width <= MOST_OUTPUTS &&
                depth * width <= MOST_WEIGHTS &&
                cost * (dtype == KBIT_F32 ? 2 : 1) <= MOST_OUTPUTS + MOST_WEIGHTS)
                wide_case(case_begin(suite, op, dtype, PLACE_ALIGNED), FOR_NEW_GPU_KERNELS, m,
                          width, depth);
        }
    }
    for (int i = 0; dtype != KBIT_F32 && i < COUNT_OF(crowded); i++)
        if (i == 0 || (i + (int)op + (int)dtype) % 2)
            wide_case(case_begin(suite, op, dtype, PLACE_ALIGNED), FOR_TUNED_GPU_TIERS,
                      crowded[i][0], crowded[i][1], crowded[i][2]);
    /* So deep that a block which holds the scales of many rows at once has to renew them. */
    static const int64_t deep[][3] = {{5, 40, 17600}, {2, 8720, 1088}};
    for (int i = 0; op == KBIT_OP_MATMUL4 && dtype != KBIT_F32 && i < COUNT_OF(deep); i++)
        wide_case(case_begin(suite, op, dtype, PLACE_ALIGNED), FOR_TUNED_GPU_TIERS, deep[i][0],
                  deep[i][1], deep[i][2]);
}

static void int8_activation_cases(check_suite *suite, kbit_op op, kbit_dtype dtype) {
    static const int64_t sizes[][3] = {
        {1, 520, 256}, {1, 37, 4384},  {2, 70, 96},   {3, 200, 576}, {4, 131, 32}, {7, 80, 2112},
        {16, 48, 160}, {19, 33, 1312}, {40, 67, 576}, {70, 9, 32},   {9, 65, 130}, {131, 40, 2048}};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        check_case *c = case_begin(suite, op, dtype, (i + dtype) % PLACE_COUNT);
        c->int8_activations = true;
        case_describe(c, " int8-activations");
        build(c, (shape){sizes[i][0], sizes[i][1], sizes[i][2], case_pick(c, 2), case_pick(c, 2),
                         GROW_NONE});
    }
}

void cases_product(check_suite *suite, kbit_op op) {
    static const int64_t awkward[][3] = {
        {5, 37, 101}, {0, 0, 0},    {0, 8, 64},   {3, 0, 64},    {3, 5, 0},    {17, 64, 0},
        {1, 1, 1},    {1, 1, 64},   {1, 7, 3},    {2, 3, 33},    {3, 272, 96}, {1, 50, 97},
        {4, 16, 32},  {9, 65, 130}, {19, 1, 515}, {70, 33, 1},   {33, 47, 63}, {1, 130, 4099},
        {131, 9, 72}, {6, 24, 160}, {1, 64, 256}, {16, 64, 256}, {66, 72, 128}};
    static const int64_t big[][3] = {{1, 4104, 512},  {9, 3001, 128}, {40, 2560, 64},
                                     {2, 24, 8192},   {20, 64, 4352}, {260, 264, 320},
                                     {1088, 256, 128}};
    int turn = 0;
    FOR_EACH_DTYPE(dtype) {
        for (int i = 0; i < 2 * COUNT_OF(awkward); i++) {
            const int64_t *size = awkward[i / 2];
            const placement place = i % 2 ? PLACE_MINIMAL : (i / 2 + dtype) % PLACE_MINIMAL;
            build(case_begin(suite, op, dtype, place),
                  (shape){size[0], size[1], size[2], false, i / 2 + i + (int)dtype, GROW_NONE});
        }
        tuned_cases(suite, op, dtype, &turn);
        for (int i = 0; i < COUNT_OF(big); i++)
            build(case_begin(suite, op, dtype, PLACE_ALIGNED),
                  (shape){big[i][0], big[i][1], big[i][2], true, i + (int)dtype, GROW_NONE});
    }
    FOR_EACH_DTYPE(dtype) {
        wide_cases(suite, op, dtype);
    }
    if (op == KBIT_OP_MATMUL4 || op == KBIT_OP_MATMUL4_GROUPED) {
        FOR_EACH_DTYPE(dtype) {
            int8_activation_cases(suite, op, dtype);
        }
    }
    if (op == KBIT_OP_INT8_MATMUL)
        for (int64_t m = 2; m < 64; m *= 17)
            build(case_begin(suite, op, KBIT_F32, PLACE_ALIGNED),
                  (shape){m, 8, KBIT_INT8_MAX_K, true, 0, GROW_NONE});
}

static void large_weights(check_suite *suite, kbit_op op, int64_t m, int64_t groups) {
    check_case *c = case_begin(suite, op, KBIT_BF16, PLACE_ALIGNED);
    if (sums_over_n(op)) {
        const shape s = {m, 384, 192, true, 0, GROW_K};
        const int64_t rows = groups * s.n;
        c->tiles = (tiling){rows * s.k, NULL, {{"codes", rows}, {"absmax", rows}, {"dx", m}}};
        build(c, s);
        return;
    }
    const shape s = {m, 48, 1024, true, op != KBIT_OP_MATMUL && m % 2, GROW_N};
    c->tiles = (tiling){groups * s.n * s.k,
                        NULL,
                        {{"w", 1},
                         {"w_absmax", 1},
                         {"bias", groups},
                         {"codes", groups},
                         {s.turn ? "scale_codes" : "absmax", groups},
                         {"nested_absmax", groups},
                         {"y", m},
                         {"product", m}}};
    build(c, s);
}

/* First the weights are large, at row counts that suit different kernels; then x and y are. */
void large_product(check_suite *suite, kbit_op op) {
    static const int64_t row_counts[] = {1, 12, 161};
    const bool grouped = op == KBIT_OP_MATMUL4_GROUPED || op == KBIT_OP_MATMUL4_GROUPED_BACKWARD;
    for (int i = grouped; i < COUNT_OF(row_counts); i++)
        large_weights(suite, op, row_counts[i], grouped ? LARGE_GROUPS : 1);
    if (grouped)
        return;
    check_case *c = case_begin(suite, op, KBIT_F16, PLACE_ALIGNED);
    const shape s = {37, 128, 128, true, 1, GROW_M};
    c->tiles =
        (tiling){s.m * s.k, NULL, {{"x", 1}, {"y", 1}, {"dy", 1}, {"dx", 1}, {"product", 1}}};
    build(c, s);
}
