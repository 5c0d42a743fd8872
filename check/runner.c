/* Runs one case on each target, in each mode that applies. */
#include <inttypes.h>
#include <string.h>

#include "check/suite.h"

enum {
    BALLAST_BYTES = 64 << 20,
    BALLAST_FILLS = 32, /* about half a millisecond on the fastest GPUs */
    QUICK_BALLAST_BYTES = 1 << 20,
    QUICK_BALLAST_FILLS = 4,
    QUICK_WORK = 1 << 20, /* a dearer case runs only to reach a kernel that no other has */
    SMALL_WORK = 256,
    RARE_MODE_PERIOD = 4,
    WORKSPACE_SHIFT = 3,
};

typedef enum {
    MODE_PLAIN,
    MODE_WORKSPACE,
    MODE_SHORT_WORKSPACE,
    MODE_CONSTANT_WEIGHTS,
    MODE_SIDE_STREAM,
    MODE_GRAPH,
    MODE_PAGED,
    MODE_SEPARATE, /* an allocation for each buffer, so that a sanitizer sees stray reads */
} run_mode;

static const char *const mode_names[] = {
    "no-workspace", "workspace", "short-workspace", "constant-weights",
    "side-stream",  "graph",     "paged",           "separate-buffers",
};

/* What first_sight remembers apart. */
typedef enum { SEEN_KERNEL, SEEN_VARIETY, SEEN_FAMILY, SEEN_ON_STREAM } sight;

typedef struct {
    check_suite *suite;
    check_case *c;
    target *t;
    run_mode mode;
    bool by_vendor; /* every other run keeps to kbit's own kernels */
    kbit_exec exec;
    uint8_t *base; /* the image on the device */
    const char *kernel;
    char problem[CHECK_LINE_SIZE];
} run;

check_case *case_begin(check_suite *suite, kbit_op op, kbit_dtype dtype, placement place) {
#define ARGS_SIZE(constant, name) sizeof(kbit_##name##_args),
    static const size_t sizes[] = {KBIT_OPS(ARGS_SIZE)};
    static const int thread_counts[] = {0, 0, 0, 1, 0, 3, 0, 0, 7, 0, 0};
    static const char *const places[] = {"aligned", "padded", "mixed", "minimal"};
    check_case *c = &suite->current;
    random_stream seeder = {suite->options->seed};
    c->suite = suite;
    c->op = op;
    c->type = (element_type)dtype;
    c->place = place;
    c->random.state = random_bits(&seeder) ^ (uint64_t)op << 48 ^ (uint64_t)++suite->case_number;
    memset(&c->args, 0, sizeof c->args);
    memcpy(&c->args, &sizes[op], sizeof *sizes);
    c->tiles = (tiling){0};
    c->audience = FOR_ALL;
    c->work = c->family = c->variety = 0;
    c->buffer_count = c->codebook_count = c->alias_count = c->weight_count = 0;
    c->inexact = c->matches_cpu = c->int8_activations = false;
    c->image_bytes = c->scratch_bytes = 0;
    c->nan_guards = case_pick(c, 3) != 0;
    c->null_when_empty = case_pick(c, 2);
    c->threads = thread_counts[suite->case_number % COUNT_OF(thread_counts)];
    c->text[0] = '\0';
    case_describe(c, "%s %s", op == KBIT_OP_INT8_MATMUL ? "i8" : kbit_dtype_name(dtype),
                  places[place]);
    if (c->threads && suite->targets[0].is_cpu)
        case_describe(c, " threads=%d", c->threads);
    return c;
}

static kbit_status bind_case(run *r) {
    const arena_id id = r->mode == MODE_PAGED ? ARENA_PAGED : ARENA_IMAGE;
    TRY(target_reserve(r->t, id, r->c->image_bytes + 1));
    r->base = r->t->arenas[id].memory;
    for (int i = 0; i < r->c->buffer_count; i++)
        case_bind(r->c, &r->c->buffers[i], r->base + r->c->buffers[i].offset);
    target_bind_codebooks(r->t, r->c);
    return KBIT_OK;
}

/* Binds the case, lends what the mode lends, and asks which kernel would run. */
static kbit_status plan_run(run *r, kbit_plan *plan) {
    *plan = (kbit_plan){.struct_size = sizeof *plan};
    r->kernel = "(refused)";
    r->exec = (kbit_exec){.struct_size = sizeof r->exec};
    if (r->t->is_cpu)
        r->exec.num_threads = r->c->threads;
    if (r->mode == MODE_CONSTANT_WEIGHTS)
        r->exec.flags = KBIT_EXEC_CONSTANT_WEIGHTS;
    r->exec.flags |= r->by_vendor ? KBIT_EXEC_PREFER_VENDOR : KBIT_EXEC_NO_VENDOR;
    if (r->c->int8_activations)
        r->exec.flags |= KBIT_EXEC_INT8_ACTIVATIONS;
    if (r->mode == MODE_SIDE_STREAM || r->mode == MODE_GRAPH)
        r->exec.stream = r->t->side_stream;
    TRY(bind_case(r));
    TRY(kbit_query(r->t->device, r->c->op, &r->c->args, &r->exec, plan));
    if (plan->workspace_bytes && r->mode != MODE_PLAIN) {
        const size_t lent = plan->workspace_bytes / (r->mode == MODE_SHORT_WORKSPACE ? 2 : 1);
        TRY(target_reserve(r->t, ARENA_WORKSPACE,
                           lent + WORKSPACE_SHIFT + 2 * (size_t)GUARD_BYTES));
        r->exec.workspace = r->t->arenas[ARENA_WORKSPACE].memory + GUARD_BYTES + WORKSPACE_SHIFT;
        r->exec.workspace_bytes = lent;
        TRY(kbit_query(r->t->device, r->c->op, &r->c->args, &r->exec, plan));
    }
    r->kernel = plan->kernel ? plan->kernel : "(none)";
    return KBIT_OK;
}

static uint64_t hash_of(const int *traits, int count, const char *name) {
    random_stream hash = {0};
    for (int i = 0; i < count; i++)
        hash.state = random_bits(&hash) + (uint64_t)traits[i];
    for (const char *letter = name; *letter; letter++)
        hash.state = random_bits(&hash) + (uint8_t)*letter;
    return random_bits(&hash);
}

static bool first_sight(const run *r, sight kind) {
    check_suite *suite = r->suite;
    const check_case *c = r->c;
    const check_set set = suite->options->set;
    /* The small sets try a variety in one type, and each of its families on one kernel. */
    const bool sampled = set != CHECK_DEFAULT && c->variety && kind != SEEN_KERNEL;
    const bool by_family = kind == SEEN_FAMILY || (kind == SEEN_ON_STREAM && !c->variety);
    const int traits[] = {kind,
                          set == CHECK_SPARSE ? 0 : (int)(r->t - suite->targets),
                          sampled ? 0 : (int)c->type,
                          sampled ? c->work > 0 : (c->work > 0) + (c->work > SMALL_WORK),
                          kind == SEEN_KERNEL || (sampled && kind == SEEN_ON_STREAM) ? 0
                                                                                     : c->variety,
                          by_family ? c->family : 0};
    const uint64_t hash = hash_of(traits, COUNT_OF(traits), sampled && by_family ? "" : r->kernel);
    for (int i = 0; i < suite->seen_count; i++)
        if (suite->seen[i] == hash)
            return false;
    if (suite->seen_count < MAX_SEEN)
        suite->seen[suite->seen_count++] = hash;
    return true;
}

/* Where cases are dear, each kernel is tried in only some varieties, which the seed picks. */
static bool suits_variety(const run *r) {
    enum { VARIETY_PERIOD = 6 };
    const check_options *options = r->suite->options;
    const int traits[] = {(int)options->seed, r->c->variety};
    return options->set == CHECK_DEFAULT || options->formats ||
           (options->set == CHECK_QUICK && !r->c->audience) ||
           hash_of(traits, COUNT_OF(traits), r->kernel) % VARIETY_PERIOD == 0;
}

static bool reaches_something_new(check_case *c, target *t) {
    bool is_new = false;
    for (run_mode mode = MODE_PLAIN; mode <= MODE_CONSTANT_WEIGHTS; mode++) {
        run r = {.suite = c->suite, .c = c, .t = t, .mode = mode};
        kbit_plan plan;
        plan_run(&r, &plan); /* a refusal counts as a kernel, and is reported when the case runs */
        is_new |= first_sight(&r, SEEN_KERNEL);
        if (c->variety && suits_variety(&r))
            is_new |= first_sight(&r, SEEN_VARIETY);
        if (c->suite->options->set == CHECK_QUICK && !c->audience && c->work <= QUICK_WORK)
            is_new |= first_sight(&r, SEEN_FAMILY);
    }
    return is_new;
}

static bool runs_on(check_case *c, target *t) {
    const check_set set = c->suite->options->set;
    if (set == CHECK_LARGE || (t->is_cpu && (set == CHECK_DEFAULT || c->audience)))
        return c->audience == FOR_ALL;
    if (reaches_something_new(c, t))
        return true;
    const bool tuned = strcmp(t->tier, "portable") != 0;
    return set == CHECK_DEFAULT &&
           (c->audience == FOR_ALL || (c->audience == FOR_TUNED_GPU_TIERS && tuned));
}

static bool has_chosen_format(const check_case *c) {
    bool chosen = !c->suite->options->formats;
    for (int i = 0; i < c->weight_count; i++)
        chosen |= c->suite->formats[c->weights[i].type - 1];
    return chosen;
}

bool case_wanted(check_case *c) {
    if (!has_chosen_format(c))
        return false;
    check_suite *suite = c->suite;
    bool wanted = false;
    for (int i = 0; i < suite->target_count && !suite->device_lost; i++) {
        suite->selected[i] = runs_on(c, &suite->targets[i]);
        wanted |= suite->selected[i];
    }
    if (wanted)
        case_lay_out(c);
    return wanted;
}

static kbit_status enqueue(const run *r) {
    return kbit_run(r->t->device, r->c->op, &r->c->args, &r->exec);
}

/* Waits too, as KBIT_EXEC_CONSTANT_WEIGHTS and an unordered side stream both need. */
static kbit_status upload_image(const run *r, uint8_t *destination) {
    TRY(kbit_upload(r->t->device, destination, r->c->image, r->c->image_bytes, NULL));
    return kbit_stream_synchronize(r->t->device, NULL);
}

static kbit_status clear_image(const run *r) {
    TRY(kbit_fill(r->t->device, r->base, 0, r->c->image_bytes, NULL));
    return kbit_stream_synchronize(r->t->device, NULL);
}

/* An op that leaves its stream runs before its inputs arrive, and its outputs are overwritten. */
static kbit_status run_behind_slow_work(const run *r) {
    const bool quick = r->suite->options->set == CHECK_QUICK;
    const size_t ballast = quick ? QUICK_BALLAST_BYTES : BALLAST_BYTES;
    target *t = r->t;
    TRY(target_reserve(t, ARENA_STAGING, r->c->image_bytes));
    TRY(target_reserve(t, ARENA_BALLAST, ballast));
    TRY(upload_image(r, t->arenas[ARENA_STAGING].memory));
    TRY(clear_image(r));
    for (int i = 0; i < (quick ? QUICK_BALLAST_FILLS : BALLAST_FILLS); i++)
        TRY(kbit_fill(t->device, t->arenas[ARENA_BALLAST].memory, 0, ballast, t->side_stream));
    TRY(kbit_copy(t->device, r->base, t->arenas[ARENA_STAGING].memory, r->c->image_bytes,
                  t->side_stream));
    return enqueue(r);
}

/* Captures over zeros, so nothing read at that time is right, and keeps the second replay. */
static kbit_status run_in_graph(const run *r) {
    kbit_graph *graph = NULL;
    TRY(clear_image(r));
    TRY(kbit_graph_begin(r->t->device, r->exec.stream));
    kbit_status status = enqueue(r);
    const kbit_status ended = kbit_graph_end(r->t->device, r->exec.stream, &graph);
    status = status ? status : ended;
    for (int replay = 0; replay < 2 && !status; replay++) {
        status = upload_image(r, r->base);
        if (!status)
            status = kbit_graph_launch(graph, r->exec.stream);
        if (!status)
            status = kbit_stream_synchronize(r->t->device, r->exec.stream);
    }
    if (graph)
        kbit_graph_destroy(graph);
    return status;
}

static kbit_status run_in_allocations(const run *r, void **allocations) {
    kbit_device *device = r->t->device;
    const check_case *c = r->c;
    uint8_t *addresses[CASE_MAX_BUFFERS];
    const int count = c->buffer_count;
    TRY(upload_image(r, r->base));
    for (int i = 0; i < count; i++) {
        const buffer *b = &c->buffers[i];
        const size_t shift = b->offset - b->start - GUARD_BYTES;
        addresses[i] = r->base + b->offset;
        if (!b->bytes)
            continue;
        TRY(kbit_alloc(device, KBIT_MEMORY_DEVICE, shift + b->bytes, &allocations[i]));
        addresses[i] = (uint8_t *)allocations[i] + shift;
        case_bind(c, b, addresses[i]);
        TRY(kbit_copy(device, addresses[i], r->base + b->offset, b->bytes, NULL));
    }
    TRY(enqueue(r));
    for (int i = 0; i < count; i++)
        TRY(kbit_copy(device, r->base + c->buffers[i].offset, addresses[i], c->buffers[i].bytes,
                      NULL));
    return kbit_stream_synchronize(device, NULL);
}

static kbit_status run_separately(const run *r) {
    void *allocations[CASE_MAX_BUFFERS] = {NULL};
    const kbit_status status = run_in_allocations(r, allocations);
    for (int i = 0; i < r->c->buffer_count; i++)
        kbit_free(r->t->device, allocations[i]);
    return status;
}

static kbit_status run_in_mode(const run *r) {
    if (r->mode == MODE_SIDE_STREAM)
        return run_behind_slow_work(r);
    if (r->mode == MODE_GRAPH)
        return run_in_graph(r);
    if (r->mode == MODE_SEPARATE)
        return run_separately(r);
    TRY(upload_image(r, r->base));
    if (r->mode == MODE_PAGED)
        TRY(kbit_prefetch(r->t->device, r->base, r->c->image_bytes, KBIT_MEMORY_HOST, NULL));
    return enqueue(r);
}

static kbit_status inspect_workspace(run *r, uint8_t garbage) {
    const uint8_t *workspace = r->exec.workspace;
    const uint8_t *guards[] = {workspace - GUARD_BYTES, workspace + r->exec.workspace_bytes};
    for (int side = 0; side < COUNT_OF(guards); side++) {
        uint8_t got[GUARD_BYTES];
        TRY(kbit_download(r->t->device, got, guards[side], sizeof got, r->exec.stream));
        for (int i = 0; i < GUARD_BYTES && !r->problem[0]; i++)
            if (got[i] != garbage)
                snprintf(r->problem, sizeof r->problem,
                         "workspace: guard overwritten at byte %td of %zu",
                         guards[side] + i - workspace, r->exec.workspace_bytes);
    }
    return KBIT_OK;
}

static kbit_status run_once(run *r, uint8_t garbage, uint8_t *result) {
    if (r->exec.workspace)
        TRY(kbit_fill(r->t->device, (uint8_t *)r->exec.workspace - GUARD_BYTES, garbage,
                      r->exec.workspace_bytes + 2 * (size_t)GUARD_BYTES, NULL));
    TRY(run_in_mode(r));
    TRY(kbit_download(r->t->device, result, r->base, r->c->image_bytes, r->exec.stream));
    return r->exec.workspace ? inspect_workspace(r, garbage) : KBIT_OK;
}

/* Most runs of a case give the same image, which then needs checking only once. */
static void verify(run *r, const uint8_t *result) {
    check_suite *suite = r->suite;
    if (r->problem[0] ||
        (suite->has_verified && memcmp(result, suite->verified, r->c->image_bytes) == 0))
        return;
    if (case_verify(r->c, result, r->problem)) {
        memcpy(suite->verified, result, r->c->image_bytes);
        suite->has_verified = true;
    }
}

static void compare(run *r, const uint8_t *got, const uint8_t *want, const char *what) {
    char difference[CHECK_LINE_SIZE / 2];
    if (!r->problem[0] && !case_same_outputs(r->c, got, want, difference))
        snprintf(r->problem, sizeof r->problem, "differs from %s: %s", what, difference);
}

/* `suite->first` keeps the result of the latest mode that is run twice. */
static kbit_status run_and_judge(run *r) {
    check_suite *suite = r->suite;
    const bool repeats = r->c->inexact && r->mode <= MODE_WORKSPACE;
    uint8_t *result = repeats ? suite->first : suite->got;
    TRY(run_once(r, FILL_NAN, result));
    verify(r, result);
    if (suite->has_cpu_result)
        compare(r, result, suite->cpu_result, "the portable CPU kernel");
    if (r->c->inexact && (r->mode == MODE_PAGED || r->mode == MODE_GRAPH))
        compare(r, result, suite->first, "an ordinary run");
    if (repeats && !r->problem[0]) {
        TRY(run_once(r, FILL_HUGE, suite->got));
        compare(r, suite->got, result, "its first run");
        verify(r, suite->got);
    }
    return KBIT_OK;
}

static run run_and_record(run r, run_mode mode, kbit_plan *plan) {
    check_case *c = r.c;
    target *t = r.t;
    r.mode = mode;
    r.problem[0] = '\0';
    char parameters[CHECK_LINE_SIZE];
    kbit_status status = plan_run(&r, plan);
    if (c->suite->device_lost)
        return r;
    if (!status)
        status = run_and_judge(&r);
    if (status)
        suite_note_error(c->suite, t, status, r.problem);
    snprintf(parameters, sizeof parameters, "%s %s", mode_names[mode], c->text);
    suite_record(c->suite, t, c->op, r.kernel, parameters, r.problem[0] ? r.problem : NULL);
    return r;
}

static run run_mode_of(check_case *c, target *t, run_mode mode, kbit_plan *plan) {
    return run_and_record((run){.suite = c->suite, .c = c, .t = t}, mode, plan);
}

static void run_on_streams(const run *fastest, kbit_plan *plan) {
    const target *t = fastest->t;
    if (!fastest->c->work || !first_sight(fastest, SEEN_ON_STREAM))
        return;
    if (t->side_stream)
        run_and_record(*fastest, MODE_SIDE_STREAM, plan);
    if (t->has_graphs && plan->route != KBIT_ROUTE_STAGED)
        run_and_record(*fastest, MODE_GRAPH, plan);
    if (t->has_paged_memory && fastest->c->op == KBIT_OP_OPTIMIZER_STEP)
        run_and_record(*fastest, MODE_PAGED, plan);
}

static bool reads_weights(kbit_op op) {
    return (op >= KBIT_OP_MATMUL && op <= KBIT_OP_MATMUL4_GROUPED_BACKWARD) ||
           op == KBIT_OP_MATMUL4_MULTI || op == KBIT_OP_DEQUANTIZE4 || op == KBIT_OP_INT8_MATMUL ||
           op == KBIT_OP_INT8_LINEAR;
}

static void run_on_target(check_case *c, target *t) {
    const bool quick = c->suite->options->set == CHECK_QUICK;
    const bool rare = c->suite->case_number % RARE_MODE_PERIOD == 0;
    kbit_plan plan;
    if (c->suite->options->set == CHECK_SPARSE) {
        run_mode_of(c, t, MODE_SEPARATE, &plan);
        if (plan.workspace_bytes)
            run_mode_of(c, t, MODE_PLAIN, &plan);
        return;
    }
    run fastest = run_mode_of(c, t, MODE_PLAIN, &plan);
    if (plan.workspace_bytes) {
        fastest = run_mode_of(c, t, MODE_WORKSPACE, &plan);
        if (rare)
            run_mode_of(c, t, MODE_SHORT_WORKSPACE, &plan);
    }
    if (reads_weights(c->op) && (rare || !t->is_cpu))
        run_mode_of(c, t, MODE_CONSTANT_WEIGHTS, &plan);
    if (quick)
        run_mode_of(c, t, MODE_SEPARATE, &plan);
    run_on_streams(&fastest, &plan);
}

/* The route is the same in every tier. */
static void run_by_vendor(check_case *c, target *t) {
    run own = {.suite = c->suite, .c = c, .t = t, .mode = MODE_WORKSPACE};
    run r = own;
    kbit_plan plan;
    r.by_vendor = true;
    if (!reads_weights(c->op) || plan_run(&own, &plan) || plan_run(&r, &plan) ||
        strcmp(r.kernel, own.kernel) == 0)
        return;
    if (c->suite->options->set != CHECK_SPARSE) {
        r = run_and_record(r, MODE_WORKSPACE, &plan);
        run_on_streams(&r, &plan);
    } else if (first_sight(&r, SEEN_KERNEL)) {
        run_and_record(r, MODE_SEPARATE, &plan);
    }
}

static bool run_on_cpu(check_case *c) {
    check_suite *suite = c->suite;
    run r = {.suite = suite, .c = c, .t = &suite->cpu, .mode = MODE_PLAIN};
    kbit_plan plan;
    if (!plan_run(&r, &plan) && !run_once(&r, FILL_NAN, suite->cpu_result))
        return true;
    snprintf(r.problem, sizeof r.problem, "on the CPU: %s", kbit_last_error());
    suite_record(suite, r.t, c->op, r.kernel, c->text, r.problem);
    return false;
}

void case_run(check_case *c) {
    check_suite *suite = c->suite;
    suite->has_verified = false;
    suite->has_cpu_result = c->matches_cpu && suite->cpu.device && run_on_cpu(c);
    target *last = NULL;
    for (int i = 0; i < suite->target_count; i++) {
        if (suite->selected[i]) {
            last = &suite->targets[i];
            (c->tiles.values ? run_large : run_on_target)(c, last);
        }
    }
    if (last && !c->tiles.values)
        run_by_vendor(c, last);
}
