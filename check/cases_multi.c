/* Cases for matmul4_multi: several weights on one input. */
#include <inttypes.h>
#include <string.h>

#include "check/product_case.h"
#include "check/row_weights.h"

/* The formats are numbered: first the kinds of flat weight, and then the usual row formats. */
enum { FORMATS = WEIGHT_KINDS + USUAL_ROW_FORMATS, MIXING_STRIDE = 7 };

typedef struct {
    int64_t m, k;
    int64_t widths[KBIT_MOST_PRODUCTS]; /* a 0 before the last width is an empty product */
} multi_shape;

typedef struct {
    int format;
    bool mixed;  /* each product has another format */
    bool sliced; /* the outputs are the column slices of one buffer */
    int64_t rank;
    bool grows;
} multi_variant;

static int count_of(const multi_shape *s) {
    int count = KBIT_MOST_PRODUCTS;
    while (!s->widths[count - 1])
        count--;
    return count;
}

static shape shape_of(const multi_shape *s, multi_variant v, int index) {
    const int format = (v.format + (v.mixed ? MIXING_STRIDE * index : 0)) % FORMATS;
    shape one = {s->m, s->widths[index], s->k, true, .rank = index == 1 ? 0 : v.rank};
    one.grows = v.grows ? GROW_N : GROW_NONE;
    if (format < WEIGHT_KINDS)
        one.kind = (weight_kind)format;
    else
        one.format = &row_formats[format - WEIGHT_KINDS];
    return one;
}

/* Each product gets a buffer that holds only expectations, which then move into the whole. */
static void expect_slice(check_case *c, product4 *p, const float *x, buffer *whole, int64_t first) {
    buffer slice = {.type = whole->type, .rows = whole->rows, .columns = p->s.n};
    slice.expected = case_scratch(c, slice.rows * slice.columns, sizeof *slice.expected);
    p->y = &slice;
    product4_expect(c, p, x, false);
    p->y = NULL;
    for (int64_t row = 0; row < slice.rows; row++)
        memcpy(whole->expected + row * whole->columns + first, slice.expected + row * slice.columns,
               (size_t)slice.columns * sizeof *slice.expected);
    if (slice.norm_tolerance > 0.0)
        whole->norm_tolerance = slice.norm_tolerance;
}

static void multi_case(check_case *c, const multi_shape *s, multi_variant v) {
    static const char *const output_names[] = {"products[0].y", "products[1].y", "products[2].y",
                                               "products[3].y"};
    const int count = count_of(s);
    kbit_matmul4_args *args = case_scratch(c, count, sizeof *args);
    const kbit_matmul4_args **list =
        (const kbit_matmul4_args **)case_scratch(c, count, sizeof(void *));
    product4 products[KBIT_MOST_PRODUCTS];
    int64_t firsts[KBIT_MOST_PRODUCTS + 1] = {0};
    for (int i = 0; i < count; i++)
        firsts[i + 1] = firsts[i] + s->widths[i];
    c->args.matmul4_multi.count = count;
    c->args.matmul4_multi.products = list;
    c->inexact = true;
    c->work = s->m * s->k * firsts[count];
    c->family = count + KBIT_MOST_PRODUCTS * (v.mixed + 2 * v.sliced);
    c->tiles.size = &args->n;
    case_describe(c, " m=%" PRId64 " k=%" PRId64 "%s", s->m, s->k, v.sliced ? " sliced" : "");
    buffer *x = INPUT_MATRIX(c, args, x, c->type, s->m, s->k);
    buffer *whole = v.sliced ? OUTPUT_MATRIX(c, args, y, c->type, s->m, firsts[count]) : NULL;
    const random_stream choices = c->random;
    for (int i = 0; i < count; i++) {
        product4 *p = &products[i];
        kbit_matmul4_args *one = &args[i];
        *p = (product4){.s = shape_of(s, v, i), .groups = 1, .x = x};
        list[i] = one;
        one->struct_size = sizeof *one;
        one->dtype = (kbit_dtype)c->type;
        one->m = s->m;
        one->n = p->s.n;
        one->k = s->k;
        one->ld_x = args->ld_x;
        case_describe(c, " | n=%" PRId64, p->s.n);
        case_alias(c, (void *)&one->x, x, 0);
        p->bias = declare_bias(c, &one->bias, p->s.n);
        if (whole) {
            one->ld_y = whole->ld;
            case_alias(c, (void *)&one->y, whole, firsts[i]);
        } else {
            p->y =
                case_output(c, output_names[i], (void *)&one->y, c->type, s->m, p->s.n, &one->ld_y);
        }
        declare_forward_term(c, p, one);
        const random_stream own = c->random;
        if (!v.mixed) /* so that the weights also get one type and one block size */
            c->random = choices;
        product4_declare_weight(c, p);
        c->random = own;
        one->weight = p->w.stored;
    }
    if (!case_wanted(c))
        return;

    fill_x(c, x, picks_special(c), 0);
    const float *inputs = buffer_floats(c, x);
    for (int i = 0; i < count; i++) {
        if (whole)
            expect_slice(c, &products[i], inputs, whole, firsts[i]);
        else
            product4_expect(c, &products[i], inputs, false);
    }
    case_run(c);
}

static void small_cases(check_suite *suite, kbit_op op) {
    enum { TUNED_SHAPES = 10, ROUNDS = 12 };
    static const multi_shape shapes[] = {{1, 512, {128, 64, 64}},
                                         {2, 1024, {72, 72}},
                                         {4, 256, {64, 8, 136, 40}},
                                         {8, 576, {200}},
                                         {9, 256, {128, 128}},
                                         {16, 512, {96, 32, 32}},
                                         {17, 128, {64, 0, 64}},
                                         {32, 256, {136, 40, 8, 64}},
                                         {33, 192, {64, 128}},
                                         {130, 128, {128, 64, 64}},
                                         {1, 102, {37, 1, 50}},
                                         {5, 130, {65, 9}},
                                         {0, 64, {8, 8}},
                                         {3, 0, {5, 16}}};
    for (int round = 0, turn = 0; round < ROUNDS; round++) {
        for (int i = 0; i < COUNT_OF(shapes); i++, turn++) {
            const kbit_dtype dtype = KBIT_F32 + (round + i) % 3;
            const placement place = i >= TUNED_SHAPES ? turn % PLACE_COUNT
                                    : round % 4 == 3  ? PLACE_PADDED
                                                      : PLACE_ALIGNED;
            check_case *c = case_begin(suite, op, dtype, place);
            if (turn % 11 == 10)
                allow_int8_activations(c);
            multi_case(c, &shapes[i],
                       (multi_variant){turn % FORMATS, turn % 5 == 4, case_pick(c, 2),
                                       turn % 9 == 8 ? 16 : 0, false});
        }
    }
}

/* Wide enough to fill a GPU, as q, k and v or gate and up are. */
static void wide_cases(check_suite *suite, kbit_op op, kbit_dtype dtype) {
    static const int64_t row_counts[] = {1, 2, 3, 4, 7, 12, 16, 23, 32, 61};
    static const multi_shape shapes[] = {{0, 512, {1024, 256, 256}},
                                         {0, 256, {4096, 1024, 1024}},
                                         {0, 2048, {1024, 256, 256, 264}},
                                         {0, 256, {14336, 14336}},
                                         {0, 1024, {4096, 1024, 1024}}};
    for (int i = 0; i < COUNT_OF(shapes) * COUNT_OF(row_counts) * FORMATS; i++) {
        const int format = i % FORMATS;
        const int size = i / FORMATS;
        multi_shape s = shapes[size / COUNT_OF(row_counts)];
        s.m = row_counts[size % COUNT_OF(row_counts)];
        check_case *c = case_begin(suite, op, dtype, PLACE_ALIGNED);
        const bool sampled =
            dtype != KBIT_F32 && size % 3 == (int)dtype % 3 && format == size % FORMATS;
        c->audience = sampled ? FOR_TUNED_GPU_TIERS : FOR_NEW_GPU_KERNELS;
        multi_case(c, &s, (multi_variant){format, false, case_pick(c, 2), 0, false});
    }
}

void cases_multi(check_suite *suite, kbit_op op) {
    small_cases(suite, op);
    FOR_EACH_DTYPE(dtype) {
        wide_cases(suite, op, dtype);
    }
}

void large_multi(check_suite *suite, kbit_op op) {
    static const multi_shape s = {1, 1024, {48}};
    check_case *c = case_begin(suite, op, KBIT_BF16, PLACE_ALIGNED);
    c->tiles = (tiling){s.widths[0] * s.k,
                        NULL,
                        {{"bias", 1}, {"codes", 1}, {"absmax", 1}, {"products[0].y", s.m}}};
    multi_case(c, &s, (multi_variant){.format = WEIGHT_PLAIN, .grows = true});
}
