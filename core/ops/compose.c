/* Ops built from a plugin's other ops, panel by panel in the lent workspace. A panel never splits
 * a sum, so each sum stays in f32 from end to end and is rounded once. */
#include "core/ops/routes.h"

/* With the slack for alignment, still under 64 MB. */
enum { PANEL_BYTES = 60 << 20 };

/* One walk over the panels. The first only asks whether the plugin takes every part. */
typedef struct {
    const request *call;
    bool query;
    char *scratch;
} pass;

/* An op splits into `lines`, each of which needs `line_bytes` of a panel. */
typedef struct {
    const char *kernel;
    int64_t lines, line_bytes;
    kbit_status (*run_panel)(const pass *walk, int64_t first, int64_t count);
} recipe;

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

/* Rows of W give columns of y. */
static kbit_status forward_panel(const pass *walk, int64_t first, int64_t count) {
    const kbit_matmul4_args *args = &walk->call->args.matmul4;
    TRY(decode(walk, args->dtype, first * args->k, count * args->k, walk->scratch));
    return run_part(walk, KBIT_OP_MATMUL,
                    KBIT_ARGS(kbit_matmul_args, .dtype = args->dtype, .layout = KBIT_LAYOUT_NK,
                              .m = args->m, .n = count, .k = args->k, .x = args->x,
                              .ld_x = args->ld_x, .w = walk->scratch,
                              .bias = advance(args->bias, args->dtype, first),
                              .y = advance(args->y, args->dtype, first), .ld_y = args->ld_y));
}

/* Columns of W give columns of dx. Unless the panel is all of W, they are decoded row by row. */
static kbit_status backward_panel(const pass *walk, int64_t first, int64_t count) {
    const kbit_matmul4_backward_args *args = &walk->call->args.matmul4_backward;
    const int64_t runs = count == args->k ? 1 : args->n;
    const int64_t run = count == args->k ? args->n * args->k : count;
    for (int64_t row = 0; row < runs; row++)
        TRY(decode(walk, args->dtype, row * args->k + first, run,
                   advance(walk->scratch, args->dtype, row * run)));
    return run_part(walk, KBIT_OP_MATMUL,
                    KBIT_ARGS(kbit_matmul_args, .dtype = args->dtype, .layout = KBIT_LAYOUT_KN,
                              .m = args->m, .n = count, .k = args->n, .x = args->dy,
                              .ld_x = args->ld_dy, .w = walk->scratch,
                              .y = advance(args->dx, args->dtype, first), .ld_y = args->ld_dx));
}

/* Rows of x give rows of y. */
static kbit_status int8_panel(const pass *walk, int64_t first, int64_t count) {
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

/* Without a recipe, run_panel is NULL. */
static recipe find_recipe(const request *call) {
    const kbit_matmul4_args *forward = &call->args.matmul4;
    const kbit_matmul4_backward_args *backward = &call->args.matmul4_backward;
    const kbit_int8_linear_args *linear = &call->args.int8_linear;
    if (call->op == KBIT_OP_MATMUL4)
        return (recipe){"dequantize4+matmul", forward->n,
                        forward->k * (int64_t)kbit_dtype_size(forward->dtype), forward_panel};
    if (call->op == KBIT_OP_MATMUL4_BACKWARD)
        return (recipe){"dequantize4+matmul", backward->k,
                        backward->n * (int64_t)kbit_dtype_size(backward->dtype), backward_panel};
    if (call->op == KBIT_OP_INT8_LINEAR && linear->threshold == 0)
        return (recipe){"int8_quantize+int8_matmul+int8_rescale", linear->m,
                        linear->n * (int64_t)sizeof(int32_t) + (int64_t)sizeof(float) + linear->k,
                        int8_panel};
    return (recipe){0};
}

static kbit_status walk_panels(const recipe *how, int64_t panel_lines, const pass *walk) {
    for (int64_t first = 0; first < how->lines; first += panel_lines) {
        const int64_t left = how->lines - first;
        TRY(how->run_panel(walk, first, left < panel_lines ? left : panel_lines));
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

    pass walk = {call, true, lent ? call->exec.workspace : imaginary_scratch()};
    TRY(walk_panels(&how, panel_lines, &walk));
    if (wanted > plan->workspace_bytes)
        plan->workspace_bytes = wanted;
    if (!lent)
        return KBIT_ERROR_UNSUPPORTED;
    plan->route = KBIT_ROUTE_COMPOSED;
    plan->kernel = how.kernel;
    if (call->query)
        return KBIT_OK;

    walk.query = false;
    const kbit_status status = walk_panels(&how, panel_lines, &walk);
    if (status == KBIT_ERROR_UNSUPPORTED)
        return FAIL(KBIT_ERROR_DEVICE, "the plugin declined a part that its query had accepted: %s",
                    kbit_last_error());
    return status;
}
