/* kbit tune */
#include "cli/tune/tune.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/os/system.h"
#include "cli/support/device.h"
#include "cli/support/output.h"
#include "cli/support/status_line.h"

enum {
    HOPELESS = 2, /* once the fused kernels are this many times slower, more rows are not tried */
    BUSY_PERCENT = 50,
    STATUS_SIZE = 96,
};

#define MICROSECONDS 1e6

typedef struct {
    kbit_device *device;
    kbit_device_info info;
    route_profile profile;
    json_t *timings; /* an array with --json; NULL prints each row instead */
} tuning;

/* A kernel is kept up to halfway between its last win and the next count. */
static void note_timing(route_profile *profile, tuned_product product, int64_t rows,
                        const route_timing *timing) {
    route_limit *limit =
        (route_limit *)route_profile_find(profile, product.op, product.dtype, timing->kernel);
    if (!limit || strcmp(limit->kernel, timing->kernel) != 0) {
        if (profile->count == ROUTE_MOST_LIMITS)
            return;
        limit = &profile->limits[profile->count++];
        *limit = (route_limit){.op = product.op, .dtype = product.dtype};
        memcpy(limit->kernel, timing->kernel, sizeof limit->kernel);
    }
    if (timing->fused <= timing->vendor)
        limit->most_rows = rows == MOST_TUNED_ROWS ? ROUTE_ANY_ROWS : rows + rows / 2;
}

static void report_timing(const tuning *t, tuned_product product, int64_t rows,
                          const route_timing *timing) {
    const char *op = kbit_op_name(product.op);
    const char *dtype = route_dtype_name(product.dtype);
    const char *winner = timing->fused <= timing->vendor ? "fused" : "vendor";
    if (t->timings) {
        json_array_append_new(
            t->timings,
            json_pack("{ss ss sI so si so so ss}", "op", op, "dtype", dtype, "rows",
                      (json_int_t)rows, "kernel", cli_json_text(timing->kernel), "weights",
                      timing->weights, "fused_seconds", cli_json_number(timing->fused),
                      "vendor_seconds", cli_json_number(timing->vendor), "faster", winner));
        return;
    }
    cli_line(stdout, "%-17s %-5s %5" PRId64 " %8d %9.0f %9.0f  %-7s %s", op, dtype, rows,
             timing->weights, timing->fused * MICROSECONDS, timing->vendor * MICROSECONDS, winner,
             timing->kernel);
    fflush(stdout);
}

static void show_progress(int index, int64_t rows) {
    char line[STATUS_SIZE];
    if (!cli_is_terminal(stderr))
        return;
    snprintf(line, sizeof line, "[%d/%d] %s %s, %" PRId64 " rows", index + 1, TUNED_PRODUCTS,
             kbit_op_name(tuned_products[index].op), route_dtype_name(tuned_products[index].dtype),
             rows);
    cli_draw_status(line);
}

static kbit_status time_product(tuning *t, bench *b, int index) {
    const tuned_product product = tuned_products[index];
    bool hopeless = false;
    for (int64_t rows = FEWEST_TUNED_ROWS; rows <= MOST_TUNED_ROWS && !hopeless; rows *= 2) {
        route_timing timings[TUNED_SHAPES];
        int count;
        show_progress(index, rows);
        TRY(tune_time_rows(b, product, rows, timings, &count));
        hopeless = count > 0;
        for (int i = 0; i < count; i++) {
            note_timing(&t->profile, product, rows, &timings[i]);
            report_timing(t, product, rows, &timings[i]);
            hopeless = hopeless && timings[i].fused > HOPELESS * timings[i].vendor;
        }
    }
    return KBIT_OK;
}

static kbit_status time_products(tuning *t) {
    kbit_status status = KBIT_OK;
    if (!t->timings) {
        cli_line(stdout, "%s (%s). Times are microseconds, summed over the weights.", t->info.id,
                 t->info.name);
        printf("%-17s %-5s %5s %8s %9s %9s  %-7s %s\n", "op", "type", "rows", "weights", "fused",
               "vendor", "faster", "fused kernel");
    }
    for (int i = 0; i < TUNED_PRODUCTS && !status; i++) {
        const kbit_dtype dtype = tuned_products[i].dtype;
        bench b;
        status = bench_open(&b, t->device, dtype ? dtype : KBIT_F16);
        if (!status)
            status = time_product(t, &b, i);
        bench_close(&b);
    }
    cli_progress_erase();
    return status;
}

static json_t *limits_json(const route_profile *profile) {
    json_t *limits = json_array();
    for (int i = 0; i < profile->count; i++) {
        const route_limit *limit = &profile->limits[i];
        json_array_append_new(limits, json_pack("{ss ss so so}", "op", kbit_op_name(limit->op),
                                                "dtype", route_dtype_name(limit->dtype), "kernel",
                                                cli_json_text(limit->kernel), "most_rows",
                                                limit->most_rows == ROUTE_ANY_ROWS
                                                    ? json_null()
                                                    : json_integer(limit->most_rows)));
    }
    return limits;
}

/* `vendor` is NULL on a device with one route. */
static int report(const tuning *t, const char *vendor) {
    if (t->timings)
        return cli_print_json(
            json_pack("{sb so so so so sO so}", "ok", true, "device", cli_json_text(t->info.id),
                      "name", cli_json_text(t->info.name), "vendor", cli_json_text(vendor),
                      "profile", cli_json_text(vendor ? t->profile.path : NULL), "timings",
                      t->timings, "crossovers", limits_json(&t->profile)));
    if (vendor)
        cli_line(stdout, "Stored in %s", t->profile.path);
    else
        cli_line(stdout, "%s (%s) has one route, so there is nothing to tune.%s", t->info.id,
                 t->info.name,
                 strcmp(t->info.backend, "cuda") == 0
                     ? " A second needs libcublasLt on the library path."
                     : "");
    return EXIT_SUCCESS;
}

static int tune(tuning *t) {
    /* Before the device is prepared, since that is work too. */
    kbit_device_usage usage = {.struct_size = sizeof usage};
    if (kbit_device_get_info(t->device, &t->info) || kbit_device_get_usage(t->device, &usage) ||
        kbit_device_prepare(t->device))
        return cli_fail_from_library();
    route_profile_start(&t->profile, tune_cache_folder(t->device), &t->info);
    const char *vendor = tune_vendor_kernel(t->device);
    if (!vendor)
        return report(t, NULL);
    if (!t->profile.path[0])
        return cli_fail("there is no cache folder for the profile; set XDG_CACHE_HOME, or on"
                        " Windows LOCALAPPDATA, to an absolute path");
    if (usage.load_percent > BUSY_PERCENT)
        return cli_fail("other work is using %s; nothing was stored, so try again later",
                        t->info.id);
    if (time_products(t))
        return cli_fail_from_library();
    if (!tune_store(&t->profile))
        return cli_fail("cannot write %s: %s", t->profile.path, strerror(errno));
    return report(t, vendor);
}

int command_tune(int argc, char **argv) {
    const cli_syntax syntax = {
        .description =
            "Times the fused kernels against kbit's decoder with the vendor's dense product, and\n"
            "stores the crossovers. The library then follows them on the same model of GPU.\n"
            "It needs 2 GB of the GPU's memory; keep other work off the GPU meanwhile."};
    const cli_arguments arguments = cli_parse(&syntax, argc, argv);
    kbit_context *context = cli_create_context(&arguments);
    if (!context)
        return EXIT_FAILURE;
    tuning t = {.info.struct_size = sizeof t.info, .timings = arguments.json ? json_array() : NULL};
    const int status =
        kbit_device_open(context, NULL, &t.device) ? cli_fail_from_library() : tune(&t);
    json_decref(t.timings);
    kbit_context_destroy(context);
    return status;
}
