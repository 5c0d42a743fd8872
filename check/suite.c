/* Opens a target for each tier and goes through the ops. */
#include "check/suite.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define LIST_SEPARATORS ", "

typedef void (*builder)(check_suite *suite, kbit_op op);

static builder builder_of(kbit_op op, bool large) {
    switch (op) {
    case KBIT_OP_QUANTIZE4:
    case KBIT_OP_DEQUANTIZE4:
        return large ? large_codec : cases_codec4;
    case KBIT_OP_QUANTIZE8:
    case KBIT_OP_DEQUANTIZE8:
        return large ? large_codec : cases_codec8;
    case KBIT_OP_MATMUL:
    case KBIT_OP_MATMUL4:
    case KBIT_OP_MATMUL4_BACKWARD:
    case KBIT_OP_MATMUL4_GROUPED:
    case KBIT_OP_MATMUL4_GROUPED_BACKWARD:
    case KBIT_OP_INT8_MATMUL:
    case KBIT_OP_INT8_LINEAR:
        return large ? large_product : cases_product;
    case KBIT_OP_INT8_QUANTIZE:
    case KBIT_OP_INT8_OUTLIERS:
    case KBIT_OP_INT8_DEQUANTIZE:
    case KBIT_OP_INT8_RESCALE:
        return large ? large_int8_elementwise : cases_int8_elementwise;
    case KBIT_OP_OPTIMIZER_STEP:
        return large ? large_optimizer : cases_optimizer;
    case KBIT_OP_MATMUL4_MULTI:
        return large ? large_multi : cases_multi;
    case KBIT_OP_GATHER_COLUMNS:
        return large ? large_gather : cases_gather;
    case KBIT_OP_COUNT: /* no default, so that an op without cases is a compiler warning */
        break;
    }
    return NULL;
}

static kbit_status refuse_name(const char *what, const char *name, size_t length,
                               const char *const *names, int count) {
    char valid[CHECK_LINE_SIZE] = "";
    for (int i = 0; i < count; i++) {
        const size_t used = strlen(valid);
        snprintf(valid + used, sizeof valid - used, "%s%s", i ? ", " : "", names[i]);
    }
    return kbit_set_error(KBIT_ERROR_ARGUMENT, "no %s '%.*s' here; choose from %s", what,
                          (int)length, name, valid);
}

static kbit_status choose(const char *what, const char *list, const char *const *names, int count,
                          bool *chosen) {
    for (int i = 0; i < count; i++)
        chosen[i] = !list;
    if (!list)
        return KBIT_OK;
    list += strspn(list, LIST_SEPARATORS);
    do {
        const size_t length = strcspn(list, LIST_SEPARATORS);
        int i = 0;
        while (i < count && (strncasecmp(names[i], list, length) != 0 || names[i][length]))
            i++;
        if (i == count)
            return refuse_name(what, list, length, names, count);
        chosen[i] = true;
        list += length + strspn(list + length, LIST_SEPARATORS);
    } while (*list);
    return KBIT_OK;
}

static kbit_status open_tiers(check_suite *suite, kbit_device *device) {
    const check_options *options = suite->options;
    kbit_device_info info = {.struct_size = sizeof info};
    bool chosen[MAX_TIERS] = {false};
    kbit_status status = kbit_device_get_info(device, &info);
    if (status)
        return status;
    snprintf(suite->report->device, CHECK_NAME_SIZE, "%s", info.id);
    snprintf(suite->report->device_name, CHECK_NAME_SIZE, "%s", info.name);
    const int count = (int)smaller(info.tier_count, MAX_TIERS);
    status = choose("tier", options->tiers, info.tiers, count, chosen);
    for (int i = 0; i < count && !status; i++)
        if (chosen[i])
            status = target_open(&suite->targets[suite->target_count++], &options->context, info.id,
                                 info.tiers[i]);
    return status;
}

static kbit_status open_targets(check_suite *suite) {
    kbit_context_options options = suite->options->context;
    kbit_context *context = NULL;
    kbit_device *device = NULL;
    options.struct_size = sizeof options;
    kbit_status status = kbit_context_create(&options, &context);
    if (status)
        return status;
    status = kbit_device_open(context, NULL, &device);
    if (!status)
        status = open_tiers(suite, device);
    kbit_context_destroy(context);
    return status;
}

static void open_cpu(check_suite *suite) {
    if (target_open(&suite->cpu, &suite->options->context, "cpu", "portable") == KBIT_OK)
        return;
    suite_skip(suite, "the comparison with the CPU's optimizer: %s", kbit_last_error());
    target_close(&suite->cpu);
}

static void name_missing_features(check_suite *suite) {
    const target *t = &suite->targets[0];
    if (t->is_cpu)
        return;
    if (!t->side_stream)
        suite_skip(suite, "side streams: the device has none");
    if (!t->has_graphs)
        suite_skip(suite, "graph replay: the device has no graphs");
    if (!t->has_paged_memory)
        suite_skip(suite, "paged state: the device has no paged memory");
}

static void run_ops(check_suite *suite, const bool *chosen) {
    const bool large = suite->options->set == CHECK_LARGE;
    if (!large)
        name_missing_features(suite);
    if (!large && chosen[KBIT_OP_OPTIMIZER_STEP])
        open_cpu(suite);
    for (kbit_op op = 0; op < KBIT_OP_COUNT; op++) {
        if (!chosen[op])
            continue;
        suite->case_number = 0;
        suite->seen_count = 0;
        if (suite->device_lost)
            suite_skip(suite, "%s: the device no longer answers", kbit_op_name(op));
        else
            builder_of(op, large)(suite, op);
    }
}

kbit_status check_run(const check_options *options, check_report *report) {
    enum { IMAGES = 5 };
    const char *names[KBIT_OP_COUNT];
    bool chosen[KBIT_OP_COUNT];
    *report = (check_report){0};
    for (kbit_op op = 0; op < KBIT_OP_COUNT; op++)
        names[op] = kbit_op_name(op);
    kbit_status status = choose("op", options->ops, names, KBIT_OP_COUNT, chosen);
    if (status)
        return status;

    /* Most of this is never touched, so it costs only address space. */
    uint8_t *memory = malloc((size_t)IMAGES * CASE_IMAGE_BYTES + CASE_SCRATCH_BYTES);
    check_suite *suite = calloc(1, sizeof *suite);
    if (!memory || !suite) {
        free(memory);
        free(suite);
        return kbit_set_error(KBIT_ERROR_MEMORY, "no host memory for the reference results");
    }
    suite->options = options;
    suite->report = report;
    uint8_t **images[IMAGES] = {&suite->current.image, &suite->got, &suite->first, &suite->verified,
                                &suite->cpu_result};
    for (size_t i = 0; i < IMAGES; i++)
        *images[i] = memory + i * CASE_IMAGE_BYTES;
    suite->current.scratch = memory + (size_t)IMAGES * CASE_IMAGE_BYTES;

    status = choose("format", options->formats, format_names, FORMAT_COUNT, suite->formats);
    if (!status)
        status = open_targets(suite);
    if (!status)
        run_ops(suite, chosen);
    for (int i = 0; i < suite->target_count; i++)
        target_close(&suite->targets[i]);
    target_close(&suite->cpu);
    free(suite);
    free(memory);
    return status;
}
