/* The products with row formats, a low-rank term, accumulation or rounded activations. Formats,
 * shapes and types rotate against each other, since all their combinations would be too many. */
#include "check/product_case.h"
#include "check/row_weights.h"

static const int64_t ranks[] = {16, 8, 64, 1, 24, 128, 72, 32, 5};

/* The first TUNED_SIZES suit tuned kernels. Some of those have rows that end in a short block. */
enum { TUNED_SIZES = 10, MOST_GROUPS = 6 };
static const int64_t sizes[][3] = {{1, 136, 512},  {4, 64, 1024},   {13, 72, 576}, {33, 128, 256},
                                   {70, 256, 192}, {260, 128, 256}, {2, 40, 4352}, {16, 64, 768},
                                   {8, 200, 384},  {130, 64, 384},  {3, 272, 96},  {5, 37, 101},
                                   {1, 7, 3},      {19, 1, 515},    {3, 5, 0},     {40, 33, 144}};

static kbit_dtype dtype_in_turn(int turn) {
    return KBIT_F32 + (turn + 2) % 3;
}

static check_case *begin_size(check_suite *suite, kbit_op op, int size, int turn, shape *s) {
    const bool tuned = size < TUNED_SIZES;
    *s = (shape){sizes[size][0], sizes[size][1], sizes[size][2], tuned, turn, .grows = GROW_NONE};
    return case_begin(suite, op, dtype_in_turn(turn),
                      !tuned          ? turn % PLACE_COUNT
                      : turn % 5 == 4 ? PLACE_PADDED
                                      : PLACE_ALIGNED);
}

static void row_format_cases(check_suite *suite, kbit_op op) {
    for (int f = 0; f < ROW_FORMATS; f++) {
        for (int i = 0; i < COUNT_OF(sizes); i += 2) {
            shape s;
            check_case *c = begin_size(suite, op, (i + f) % COUNT_OF(sizes), i + 2 * f, &s);
            if (case_pick(c, 5) == 0)
                allow_int8_activations(c);
            s.format = &row_formats[f];
            s.groups = 1 + case_pick(c, MOST_GROUPS);
            product_case(c, s);
        }
    }
}

static void low_rank_cases(check_suite *suite, kbit_op op) {
    for (int r = 0, turn = 0; r < COUNT_OF(ranks); r++) {
        for (int i = r % 2; i < COUNT_OF(sizes); i += 2, turn++) {
            shape s;
            check_case *c = begin_size(suite, op, i, turn, &s);
            if (turn % 7 == 6)
                allow_int8_activations(c);
            if (case_pick(c, 3) == 0)
                s.format = &row_formats[case_pick(c, ROW_FORMATS)];
            s.kind = case_pick(c, 6) ? WEIGHT_PLAIN : WEIGHT_MXFP4;
            s.rank = ranks[r];
            product_case(c, s);
        }
    }
}

/* Most sums are as short as a rank, since that is what the core adds. */
void accumulating_cases(check_suite *suite) {
    for (int turn = 0; turn < 3 * COUNT_OF(sizes); turn++) {
        shape s;
        check_case *c = begin_size(suite, KBIT_OP_MATMUL, turn / 3, turn, &s);
        if (s.k && case_pick(c, 3))
            s.k = ranks[case_pick(c, COUNT_OF(ranks))];
        s.accumulates = true;
        s.in_groups = turn % 5 == 2;
        product_case(c, s);
    }
}

static void with_row_format(check_case *c, shape *s, int type) {
    s->format = usual_row_format((kbit_type4)type, case_pick(c, USUAL_ROW_FORMATS));
}

/* Type 0 keeps the flat formats, here and below. */
static void with_low_rank(check_case *c, shape *s, int type) {
    if (type)
        with_row_format(c, s, type);
    s->rank = ranks[case_pick(c, COUNT_OF(ranks))];
}

static void with_int8_activations(check_case *c, shape *s, int type) {
    if (type)
        with_row_format(c, s, type);
    allow_int8_activations(c);
}

/* A GPU rounds only large products. These have ragged edges, and one has a low-rank term. */
static void rounded_cases(check_suite *suite, kbit_op op) {
    static const int64_t large[][3] = {{1030, 1032, 520}, {1100, 1088, 576}, {1025, 1024, 512}};
    for (int i = 0; i < COUNT_OF(large); i++) {
        check_case *c = case_begin(suite, op, dtype_in_turn(i), i ? PLACE_ALIGNED : PLACE_PADDED);
        shape s = wide_shape(c, large[i][0], large[i][1], large[i][2]);
        s.rank = i == 1 ? 16 : 0;
        c->audience = FOR_TUNED_GPU_TIERS;
        with_int8_activations(c, &s, i ? 0 : KBIT_INT4);
        product_case(c, s);
    }
}

static kbit_dtype half_in_turn(int turn) {
    return turn % 2 ? KBIT_F16 : KBIT_BF16;
}

static void ladders(check_suite *suite, kbit_op op, shape_change change, int type) {
    for (int i = 0; i < 2; i++)
        ladder_cases(suite, op, half_in_turn(i + type + (int)op), change, type);
}

void variety_cases(check_suite *suite, kbit_op op) {
    row_format_cases(suite, op);
    for (int type = KBIT_INT4; type <= KBIT_INT8; type++)
        ladders(suite, op, with_row_format, type);
    if (op != KBIT_OP_MATMUL4 && op != KBIT_OP_MATMUL4_BACKWARD)
        return;
    low_rank_cases(suite, op);
    ladders(suite, op, with_low_rank, 0);
    ladders(suite, op, with_low_rank, KBIT_INT4);
    rounded_cases(suite, op);
    ladder_cases(suite, op, half_in_turn((int)op), with_int8_activations, 0);
    for (int type = KBIT_INT4; type <= KBIT_INT8; type++)
        ladder_cases(suite, op, half_in_turn(type + (int)op), with_int8_activations, type);
}
