/* Cases for gather_columns. Every result is exact. */
#include <inttypes.h>

#include "check/product_case.h"

/* A permutation for each group, as act-order has, or else any columns, some of them twice. */
static void fill_order(check_case *c, buffer *order, int64_t columns) {
    const bool repeats = case_pick(c, 4) == 0;
    for (int64_t at = 0; at < order->columns; at++) {
        const int64_t column = at % columns;
        const int64_t other = at - random_below(&c->random, column + 1);
        buffer_set(order, 0, at, buffer_get(order, 0, other));
        buffer_set(order, 0, other, (double)(repeats ? random_below(&c->random, columns) : column));
    }
}

static void gather_case(check_case *c, int64_t m, int64_t columns, int64_t groups) {
    kbit_gather_columns_args *args = &c->args.gather_columns;
    const int64_t orders = groups ? groups : 1;
    args->dtype = (kbit_dtype)c->type;
    args->m = m;
    args->columns = columns;
    args->groups = groups;
    c->work = m * columns;
    c->family = groups > 0;
    case_describe(c, " m=%" PRId64 " columns=%" PRId64 " groups=%" PRId64, m, columns, groups);
    buffer *x = INPUT_MATRIX(c, args, x, c->type, m, columns);
    buffer *order = INPUT_VECTOR(c, args, order, ELEMENT_I32, orders * columns);
    buffer *y = OUTPUT_MATRIX(c, args, y, c->type, m, columns);
    buffer *offsets = groups ? INPUT_VECTOR(c, args, offsets, ELEMENT_I64, groups + 1) : NULL;
    if (!case_wanted(c))
        return;

    fill_normal(c, x, 1.0);
    scatter_extremes(c, m ? x : NULL);
    fill_order(c, order, columns);
    if (offsets)
        fill_offsets(c, offsets, m);
    for (int64_t g = 0; g < orders; g++)
        for (int64_t row = group_start(offsets, g, m); row < group_start(offsets, g + 1, m); row++)
            for (int64_t j = 0; j < columns; j++)
                expect_exact(y, row, j,
                             buffer_get(x, row, (int64_t)buffer_get(order, 0, g * columns + j)));
    case_run(c);
}

void cases_gather(check_suite *suite, kbit_op op) {
    static const int64_t sizes[][3] = {{5, 256, 0},   {1, 4096, 0},   {37, 101, 5},  {0, 8, 0},
                                       {3, 0, 2},     {1, 1, 0},      {19, 515, 0},  {2, 3, 7},
                                       {70, 1024, 3}, {300, 72, 130}, {3, 30000, 0}, {70000, 2, 0}};
    FOR_EACH_DTYPE(dtype) {
        for (int i = 0; i < 2 * COUNT_OF(sizes); i++) {
            const int64_t *size = sizes[i / 2];
            const placement place = i % 2 ? 1 + (i / 2 + dtype) % PLACE_MINIMAL : PLACE_ALIGNED;
            gather_case(case_begin(suite, op, dtype, place), size[0], size[1], size[2]);
        }
    }
}

void large_gather(check_suite *suite, kbit_op op) {
    enum { ROWS = 37, COLUMNS = 1024 };
    check_case *c = case_begin(suite, op, KBIT_F16, PLACE_ALIGNED);
    c->tiles = (tiling){(int64_t)ROWS * COLUMNS, &c->args.gather_columns.m, {{"x", 1}, {"y", 1}}};
    gather_case(c, ROWS, COLUMNS, 0);
}
