/* The shapes that the dense, 4-bit and int8 products share. */
#include "check/product_case.h"

/* Shapes that tuned kernels take, at every row count around their tile sizes. `turn` walks the
 * lists of n and k, whose lengths share no factor, skipping what would cost too much. */
static void tuned_cases(check_suite *suite, kbit_op op, kbit_dtype dtype, int *turn) {
    enum { MOST_WORK = 6 << 20, MOST_TALL_WORK = 16 << 20, TALL = 128, PER_ROW_COUNT = 4 };
    static const int64_t row_counts[] = {1,  2,  4,  7,  8,   9,   16,  17,
                                         32, 33, 64, 65, 128, 129, 300, 1100};
    static const int64_t widths[] = {64, 136, 8, 100, 256, 40, 33, 128, 328, 16, 203, 192, 72};
    static const int64_t lengths[] = {256, 64, 1024, 192, 128, 2048, 576, 512, 2304};
    int walk = 5 * (int)dtype + (int)op;
    for (int i = 0; i < COUNT_OF(row_counts); i++) {
        const int64_t m = row_counts[i];
        for (int made = 0; made < (m > 2 * (int64_t)TALL ? 2 : PER_ROW_COUNT); walk++) {
            const shape s = {m,
                             widths[walk % COUNT_OF(widths)],
                             lengths[walk % COUNT_OF(lengths)],
                             made < 3,
                             *turn,
                             .grows = GROW_NONE};
            if (m * s.n * s.k > (m < TALL ? MOST_WORK : MOST_TALL_WORK))
                continue;
            product_case(case_begin(suite, op, dtype, made == 2 ? PLACE_PADDED : PLACE_ALIGNED), s);
            made++;
            ++*turn;
        }
        ++*turn;
    }
}

shape wide_shape(check_case *c, int64_t m, int64_t width, int64_t length) {
    const bool backward = sums_over_n(c->op);
    return (shape){m,    backward ? length : width, backward ? width : length,
                   true, case_pick(c, 2),           .grows = GROW_NONE};
}

static void tuned_gpu_case(check_suite *suite, kbit_op op, kbit_dtype dtype, const int64_t *size) {
    check_case *c = case_begin(suite, op, dtype, PLACE_ALIGNED);
    c->audience = FOR_TUNED_GPU_TIERS;
    product_case(c, wide_shape(c, size[0], size[1], size[2]));
}

/* A GPU picks its tallest tiles only when there are enough of them to fill it, and gives a block
 * several tiles only when there are more still. */
void ladder_cases(check_suite *suite, kbit_op op, kbit_dtype dtype, shape_change change, int type) {
    enum { FEWEST = 1 << 16, MOST_OUTPUTS = 9 << 20, MOST_WEIGHTS = 9 << 20 };
    static const int64_t row_counts[] = {3,   12,  28,  45,  61,  77,  93,   109,  125, 157,
                                         173, 189, 221, 253, 381, 509, 1021, 1149, 2045};
    static const int64_t widths[] = {256, 512, 1024, 2048, 4096, 8448, 10240, 16896};
    static const int64_t lengths[] = {128, 512, 2048, 4096};
    for (int64_t budget = FEWEST; budget < 2 * (int64_t)(MOST_OUTPUTS + MOST_WEIGHTS);
         budget *= 2) {
        for (int i = 0; i < COUNT_OF(row_counts) * COUNT_OF(widths) * COUNT_OF(lengths); i++) {
            const int64_t m = row_counts[i % COUNT_OF(row_counts)];
            const int64_t width = widths[i / COUNT_OF(row_counts) % COUNT_OF(widths)];
            const int64_t length = lengths[i / COUNT_OF(row_counts) / COUNT_OF(widths)];
            const int64_t cost = (m + length) * width + m * length;
            if (cost <= budget / 2 || cost > budget || m * width > MOST_OUTPUTS ||
                length * width > MOST_WEIGHTS ||
                cost * (dtype == KBIT_F32 ? 2 : 1) > MOST_OUTPUTS + MOST_WEIGHTS)
                continue;
            check_case *c = case_begin(suite, op, dtype, PLACE_ALIGNED);
            shape s = wide_shape(c, m, width, length);
            c->audience = FOR_NEW_GPU_KERNELS;
            if (change)
                change(c, &s, type);
            product_case(c, s);
        }
    }
}

static void wide_cases(check_suite *suite, kbit_op op, kbit_dtype dtype) {
    static const int64_t crowded[][3] = {{3, 13120, 256}, {13, 34880, 128}, {1100, 4224, 192}};
    ladder_cases(suite, op, dtype, NULL, 0);
    for (int i = 0; dtype != KBIT_F32 && i < COUNT_OF(crowded); i++)
        if (i == 0 || (i + (int)op + (int)dtype) % 2)
            tuned_gpu_case(suite, op, dtype, crowded[i]);
    /* So deep that a block which holds the scales of many rows at once has to renew them. */
    static const int64_t deep[][3] = {{5, 40, 17600}, {2, 8720, 1088}};
    for (int i = 0; op == KBIT_OP_MATMUL4 && dtype != KBIT_F32 && i < COUNT_OF(deep); i++)
        tuned_gpu_case(suite, op, dtype, deep[i]);
}

static void int8_activation_cases(check_suite *suite, kbit_op op, kbit_dtype dtype) {
    static const int64_t sizes[][3] = {
        {1, 520, 256}, {1, 37, 4384},  {2, 70, 96},   {3, 200, 576}, {4, 131, 32}, {7, 80, 2112},
        {16, 48, 160}, {19, 33, 1312}, {40, 67, 576}, {70, 9, 32},   {9, 65, 130}, {131, 40, 2048}};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        check_case *c = case_begin(suite, op, dtype, (i + dtype) % PLACE_COUNT);
        allow_int8_activations(c);
        product_case(c, (shape){sizes[i][0], sizes[i][1], sizes[i][2], case_pick(c, 2),
                                case_pick(c, 2), .grows = GROW_NONE});
    }
}

/* A shape for each family of kernels, and a few that only the portable ones take. */
static void variant_cases(check_suite *suite, kbit_op op, weight_kind kind, bool in_groups) {
    static const int64_t sizes[][3] = {{1, 136, 512},  {4, 64, 1024},  {13, 72, 576},
                                       {33, 128, 256}, {70, 256, 192}, {260, 128, 256},
                                       {2, 40, 4352},  {3, 272, 96},   {5, 37, 101},
                                       {1, 7, 3},      {19, 1, 515},   {3, 5, 0}};
    enum { TUNED_SIZES = 7 };
    FOR_EACH_DTYPE(dtype) {
        for (int i = 0; i < COUNT_OF(sizes); i++) {
            const bool tuned = i < TUNED_SIZES;
            check_case *c =
                case_begin(suite, op, dtype, tuned ? PLACE_ALIGNED : (i + dtype) % PLACE_COUNT);
            if (op == KBIT_OP_MATMUL4 && i % 3 == (int)dtype - KBIT_F32)
                allow_int8_activations(c);
            product_case(c, (shape){sizes[i][0], sizes[i][1], sizes[i][2], tuned, i + (int)dtype,
                                    .kind = kind, .in_groups = in_groups});
        }
    }
}

/* More groups than one launch of a GPU kernel takes, with few rows in each and with many. */
static void many_group_cases(check_suite *suite, kbit_op op) {
    static const int64_t sizes[][4] = {{700, 40, 64, 1100}, {7000, 8, 32, 520}};
    FOR_EACH_DTYPE(dtype) {
        for (int i = 0; i < COUNT_OF(sizes); i++)
            product_case(case_begin(suite, op, dtype, PLACE_ALIGNED),
                         (shape){sizes[i][0], sizes[i][1], sizes[i][2], true, i + (int)dtype,
                                 .groups = sizes[i][3]});
    }
}

/* The experts of a model that decodes: enough long rows to fill a GPU, and few rows of x. */
static void expert_cases(check_suite *suite, kbit_op op, kbit_dtype dtype) {
    static const int64_t sizes[][4] = {{150, 136, 1344, 70}, {600, 20, 1280, 520}};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        check_case *c = case_begin(suite, op, dtype, i ? PLACE_PADDED : PLACE_ALIGNED);
        c->audience = FOR_TUNED_GPU_TIERS;
        product_case(c, (shape){sizes[i][0], sizes[i][1], sizes[i][2], true, (int)dtype,
                                .kind = i ? WEIGHT_PLAIN : WEIGHT_JOINED, .groups = sizes[i][3]});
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
            product_case(case_begin(suite, op, dtype, place),
                         (shape){size[0], size[1], size[2], false, i / 2 + i + (int)dtype,
                                 .grows = GROW_NONE});
        }
        tuned_cases(suite, op, dtype, &turn);
        for (int i = 0; i < COUNT_OF(big); i++)
            product_case(
                case_begin(suite, op, dtype, PLACE_ALIGNED),
                (shape){big[i][0], big[i][1], big[i][2], true, i + (int)dtype, .grows = GROW_NONE});
    }
    FOR_EACH_DTYPE(dtype) {
        wide_cases(suite, op, dtype);
    }
    if (op == KBIT_OP_MATMUL4 || op == KBIT_OP_MATMUL4_BACKWARD || op == KBIT_OP_MATMUL4_GROUPED) {
        FOR_EACH_DTYPE(dtype) {
            int8_activation_cases(suite, op, dtype);
        }
    }
    if (op == KBIT_OP_INT8_MATMUL)
        for (int64_t m = 2; m < 64; m *= 17)
            product_case(case_begin(suite, op, KBIT_F32, PLACE_ALIGNED),
                         (shape){m, 8, KBIT_INT8_MAX_K, true, 0, .grows = GROW_NONE});
    if (op == KBIT_OP_MATMUL)
        variant_cases(suite, op, WEIGHT_PLAIN, true);
    else if (op != KBIT_OP_INT8_MATMUL && op != KBIT_OP_INT8_LINEAR)
        for (weight_kind kind = WEIGHT_JOINED; kind < WEIGHT_KINDS; kind++)
            variant_cases(suite, op, kind, false);
    if (op == KBIT_OP_MATMUL4_GROUPED || op == KBIT_OP_MATMUL4_GROUPED_BACKWARD)
        many_group_cases(suite, op);
    if (op == KBIT_OP_MATMUL4_GROUPED) {
        expert_cases(suite, op, KBIT_F16);
        expert_cases(suite, op, KBIT_BF16);
    }
    if (op == KBIT_OP_MATMUL)
        accumulating_cases(suite);
    else if (op != KBIT_OP_INT8_MATMUL && op != KBIT_OP_INT8_LINEAR)
        variety_cases(suite, op);
}

static void large_weights(check_suite *suite, kbit_op op, int64_t m, int64_t groups) {
    check_case *c = case_begin(suite, op, KBIT_BF16, PLACE_ALIGNED);
    if (sums_over_n(op)) {
        const shape s = {m, 384, 192, true, 0, .grows = GROW_K};
        const int64_t rows = groups * s.n;
        c->tiles = (tiling){rows * s.k, NULL, {{"codes", rows}, {"absmax", rows}, {"dx", m}}};
        product_case(c, s);
        return;
    }
    const shape s = {m, 48, 1024, true, op != KBIT_OP_MATMUL && m % 2, .grows = GROW_N};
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
    product_case(c, s);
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
    const shape s = {37, 128, 128, true, 1, .grows = GROW_M};
    c->tiles =
        (tiling){s.m * s.k, NULL, {{"x", 1}, {"y", 1}, {"dy", 1}, {"dx", 1}, {"product", 1}}};
    product_case(c, s);
}
