/* Ops built from a plugin's other ops, panel by panel in the lent workspace. A panel never splits
 * a sum, so each sum stays in f32 from end to end and is rounded once. */
#include "core/ops/routes.h"

/* With the slack for alignment, still under 64 MB. */
enum { PANEL_BYTES = 60 << 20 };

/* Any of the four 4-bit products: y[m, width] = x[m, length] times each group's weights. Backward,
 * x is dy and y is dx. Without offsets, one group has all the rows. */
typedef struct {
    bool backward;
    kbit_dtype dtype;
    int64_t m, width, length, groups;
    const int64_t *offsets;
    const void *x, *bias;
    void *y;
    int64_t ld_x, ld_y;
} product4;

typedef struct pass pass;

/* Each group of an op splits into `lines`, each of which needs `line_bytes` of a panel. */
typedef struct {
    const char *kernel;
    int64_t groups, lines, line_bytes;
    kbit_status (*run_panel)(const pass *walk, int64_t group, int64_t first, int64_t count);
    product4 product;
} recipe;

/* One walk over the panels. The first only asks whether the plugin takes every part. */
struct pass {
    const request *call;
    const recipe *how;
    bool query;
    char *scratch;
};

static kbit_status run_part(const pass *walk, kbit_op op, const void *args) {
    kbit_plan ignored;
    return serve_part(walk->call, walk->call->device, op, args, walk->query, &ignored);
}

/* An optional or empty operand stays NULL. */
static void *advance(const void *values, kbit_dtype dtype, int64_t count) {
    return values ? (char *)values + (size_t)count * kbit_dtype_size(dtype) : NULL;
}

static kbit_status decode(const pass *walk, kbit_dtype dtype, int64_t first, int64_t count,
                          void *output) {
    return run_part(walk, KBIT_OP_DEQUANTIZE4,
                    KBIT_ARGS(kbit_dequantize4_args, .dtype = dtype, .count = count, .first = first,
                              .weight = &walk->call->weight.value, .output = output));
}

/* Rows of W give columns of y, and columns of W give columns of dx. Those are decoded row by row,
 * unless the panel is all of W. */
static kbit_status decode_panel(const pass *walk, int64_t group, int64_t first, int64_t count) {
    const product4 *p = &walk->how->product;
    const int64_t start = group * p->width * p->length;
    if (!p->backward || count == p->width)
        return decode(walk, p->dtype, start + first * p->length, count * p->length, walk->scratch);
    for (int64_t row = 0; row < p->length; row++)
        TRY(decode(walk, p->dtype, start + row * p->width + first, count,
                   advance(walk->scratch, p->dtype, row * count)));
    return KBIT_OK;
}

static kbit_status product4_panel(const pass *walk, int64_t group, int64_t first, int64_t count) {
    const product4 *p = &walk->how->product;
    /* Offsets in device memory go on to the dense product, since reading them would synchronize. */
    const bool reads_offsets = p->offsets && walk->call->device->uses_host_memory;
    const bool passes_offsets = p->offsets && !reads_offsets;
    int64_t row = 0, rows = p->m;
    if (reads_offsets && !walk->call->query) {
        row = p->offsets[group];
        rows = p->offsets[group + 1] - row;
    }
    if (rows == 0)
        return KBIT_OK;
    TRY(decode_panel(walk, group, first, count));
    return run_part(
        walk, KBIT_OP_MATMUL,
        KBIT_ARGS(kbit_matmul_args, .dtype = p->dtype,
                  .layout = p->backward ? KBIT_LAYOUT_KN : KBIT_LAYOUT_NK, .m = rows, .n = count,
                  .k = p->length, .x = advance(p->x, p->dtype, row * p->ld_x), .ld_x = p->ld_x,
                  .w = walk->scratch, .bias = advance(p->bias, p->dtype, group * p->width + first),
                  .y = advance(p->y, p->dtype, row * p->ld_y + first), .ld_y = p->ld_y,
                  .groups = passes_offsets, .offsets = passes_offsets ? p->offsets + group : NULL));
}

/* Rows of x give rows of y. */
static kbit_status int8_panel(const pass *walk, int64_t group, int64_t first, int64_t count) {
    (void)group;
    const kbit_int8_linear_args *args = &walk->call->args.int8_linear;
    int32_t *product = (int32_t *)walk->scratch;
    float *absmax = (float *)(walk->scratch + (size_t)(count * args->n) * sizeof *product);
    int8_t *codes = (int8_t *)(absmax + count);
    TRY(run_part(walk, KBIT_OP_INT8_QUANTIZE,
                 KBIT_ARGS(kbit_int8_quantize_args, .dtype = args->dtype, .axis = KBIT_PER_ROW,
                           .rows = count, .columns = args->k,
                           .x = advance(args->x, args->dtype, first * args->ld_x),
                           .ld_x = args->ld_x, .codes = codes, .absmax = absmax)));
    TRY(run_part(walk, KBIT_OP_INT8_MATMUL,
                 KBIT_ARGS(kbit_int8_matmul_args, .m = count, .n = args->n, .k = args->k,
                           .x = codes, .w = args->w, .ld_w = args->ld_w, .product = product)));
    return run_part(walk, KBIT_OP_INT8_RESCALE,
                    KBIT_ARGS(kbit_int8_rescale_args, .dtype = args->dtype, .m = count,
                              .n = args->n, .product = product, .x_absmax = absmax,
                              .w_absmax = args->w_absmax, .bias = args->bias,
                              .y = advance(args->y, args->dtype, first * args->ld_y),
                              .ld_y = args->ld_y));
}

static recipe product4_recipe(product4 product) {
    return (recipe){"dequantize4+matmul", product.groups,
                    product.width,        product.length * (int64_t)kbit_dtype_size(product.dtype),
                    product4_panel,       product};
}

/* The plain and the grouped op of each direction name these fields alike. */
#define FORWARD(args)                                                                              \
    .dtype = (args).dtype, .m = (args).m, .width = (args).n, .length = (args).k, .x = (args).x,    \
    .ld_x = (args).ld_x, .bias = (args).bias, .y = (args).y, .ld_y = (args).ld_y
#define BACKWARD(args)                                                                             \
    .backward = true, .dtype = (args).dtype, .m = (args).m, .width = (args).k, .length = (args).n, \
    .x = (args).dy, .ld_x = (args).ld_dy, .y = (args).dx, .ld_y = (args).ld_dx
#define GROUPS(args) .groups = (args).groups, .offsets = (args).offsets

/* Without a recipe, run_panel is NULL. */
static recipe find_recipe(const request *call) {
    const op_args *args = &call->args;
    const kbit_int8_linear_args *linear = &args->int8_linear;
    if (call->op == KBIT_OP_MATMUL4)
        return product4_recipe((product4){FORWARD(args->matmul4), .groups = 1});
    if (call->op == KBIT_OP_MATMUL4_BACKWARD)
        return product4_recipe((product4){BACKWARD(args->matmul4_backward), .groups = 1});
    if (call->op == KBIT_OP_MATMUL4_GROUPED)
        return product4_recipe(
            (product4){FORWARD(args->matmul4_grouped), GROUPS(args->matmul4_grouped)});
    if (call->op == KBIT_OP_MATMUL4_GROUPED_BACKWARD)
        return product4_recipe((product4){BACKWARD(args->matmul4_grouped_backward),
                                          GROUPS(args->matmul4_grouped_backward)});
    if (call->op == KBIT_OP_INT8_LINEAR && linear->threshold == 0)
        return (recipe){.kernel = "int8_quantize+int8_matmul+int8_rescale",
                        .groups = 1,
                        .lines = linear->m,
                        .line_bytes = linear->n * (int64_t)sizeof(int32_t) +
                                      (int64_t)sizeof(float) + linear->k,
                        .run_panel = int8_panel};
    return (recipe){0};
}

static kbit_status walk_panels(const pass *walk, int64_t panel_lines) {
    const recipe *how = walk->how;
    for (int64_t group = 0; group < how->groups; group++) {
        for (int64_t first = 0; first < how->lines; first += panel_lines) {
            const int64_t left = how->lines - first;
            TRY(how->run_panel(walk, group, first, left < panel_lines ? left : panel_lines));
        }
    }
    return KBIT_OK;
}

/* An aligned address that none of the operands covers, for a query that was lent no workspace. */
static char *imaginary_scratch(void) {
    const uintptr_t address = (uintptr_t)0 - 2 * (uintptr_t)PANEL_BYTES;
    return (char *)address; // NOLINT(performance-no-int-to-ptr): it is never read
}

kbit_status serve_composed(const request *call, kbit_plan *plan) {
    const recipe how = find_recipe(call);
    if (!how.run_panel || how.line_bytes > PANEL_BYTES)
        return KBIT_ERROR_UNSUPPORTED;
    const int64_t fit = how.line_bytes ? PANEL_BYTES / how.line_bytes : how.lines;
    const int64_t panel_lines = fit < how.lines ? fit : how.lines;
    const size_t wanted = (size_t)(panel_lines * how.line_bytes);
    const bool lent = call->exec.workspace_bytes >= wanted;

    pass walk = {call, &how, true, lent ? call->exec.workspace : imaginary_scratch()};
    TRY(walk_panels(&walk, panel_lines));
    if (wanted > plan->workspace_bytes)
        plan->workspace_bytes = wanted;
    if (!lent)
        return KBIT_ERROR_UNSUPPORTED;
    plan->route = KBIT_ROUTE_COMPOSED;
    plan->kernel = how.kernel;
    if (call->query)
        return KBIT_OK;

    walk.query = false;
    const kbit_status status = walk_panels(&walk, panel_lines);
    if (status == KBIT_ERROR_UNSUPPORTED)
        return FAIL(KBIT_ERROR_DEVICE, "the plugin declined a part that its query had accepted: %s",
                    kbit_last_error());
    return status;
}
