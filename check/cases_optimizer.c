/* Cases for the optimizer step: every rule, state width and flag, on lists of tensors. */
#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "check/case.h"
#include "check/step_reference.h"

enum { MAX_TENSORS = 150, FLAG_SETS = 4, FAINT_BLOCK = 5 };

/* What summing the norms in f32, in any order, may change the factor of max_unorm by. */
#define CLIP_TOLERANCE 1e-5
#define GRADIENT_SIZE 0.05

typedef struct {
    buffer *param, *grad;
    buffer *state[2], *absmax[2]; /* state1 has a row for m and one for s */
} tensor;

/* Spare room after each tensor, as a later version's array would have. */
typedef struct {
    kbit_optimizer_tensor known;
    int64_t spare[2];
} wide_tensor;

typedef struct {
    check_case *c;
    kbit_optimizer_step_args *args;
    book_id books[2];
    step_settings settings;
    bool fresh, special;
} step_case;

static int slot_of(state_part part) {
    return part == STATE_V;
}

static int row_of(state_part part) {
    return part == STATE_S;
}

static bool has_state(const tensor *t, state_part part) {
    const buffer *state = t->state[slot_of(part)];
    return state && row_of(part) < state->rows;
}

static tensor declare_tensor(const step_case *s, kbit_optimizer_tensor *fields, int position,
                             int64_t count) {
    check_case *c = s->c;
    const bool narrow = s->args->state_bits == 8;
    const element_type state_type = narrow ? ELEMENT_U8 : ELEMENT_F32;
    const int64_t halves = rule_uses(s->args->rule, STATE_S) ? 2 : 1;
    const int64_t blocks = blocks_of(count, KBIT_STATE_BLOCK);
    const int first_buffer = c->buffer_count;
    tensor t = {0};
    fields->count = count;
    c->tiles.size = &fields->count;
    fields->state1_count = !c->tiles.values && case_pick(c, 2) ? halves * count : 0;
    t.param = OUTPUT_VECTOR(c, fields, param, c->type, count);
    t.grad = INPUT_VECTOR(c, fields, grad, c->type, count);
    t.state[0] = case_output(c, "state1", (void *)&fields->state1, state_type, halves, count, NULL);
    if (narrow)
        t.absmax[0] =
            case_output(c, "absmax1", (void *)&fields->absmax1, ELEMENT_F32, halves, blocks, NULL);
    if (rule_uses(s->args->rule, STATE_V)) {
        t.state[1] = OUTPUT_VECTOR(c, fields, state2, state_type, count);
        if (narrow)
            t.absmax[1] = OUTPUT_VECTOR(c, fields, absmax2, ELEMENT_F32, blocks);
    }
    for (int i = first_buffer; i < c->buffer_count; i++)
        c->buffers[i].item = position;
    return t;
}

static bool holds_squares(const step_case *s, int slot) {
    return slot == 1 || s->args->rule == KBIT_RMSPROP || s->args->rule == KBIT_ADAGRAD;
}

static void fill_state(const step_case *s, const tensor *t, int slot) {
    check_case *c = s->c;
    buffer *state = t->state[slot];
    const bool squares = holds_squares(s, slot);
    const double size = s->fresh ? 0.0 : squares ? GRADIENT_SIZE * GRADIENT_SIZE : GRADIENT_SIZE;
    if (!t->absmax[slot]) {
        fill_between(c, state, squares || s->fresh ? 0.0 : -size, size);
        return;
    }
    int lowest = 0;
    while (squares && !s->fresh && book_get(s->books[slot])->values[lowest] < 0.0F)
        lowest++;
    fill_between(c, state, lowest, s->fresh ? 0 : BOOK8_SIZE);
    fill_between(c, t->absmax[slot], size / 2, size * 2);
}

/* Some gradients are zero, a whole block of them too, and some are far below their neighbours.
 * One block is so faint that its roots and quotients need all the care of IEEE arithmetic. */
static void fill_tensor(const step_case *s, const tensor *t) {
    static const double specials[] = {NAN, INFINITY, -INFINITY, 1e30};
    check_case *c = s->c;
    const int64_t count = t->param->columns;
    const int special_kinds = COUNT_OF(specials) - (s->args->max_unorm > 0.0);
    fill_normal(c, t->param, case_pick(c, 4) ? 0.5 : case_pick(c, 4) ? 1e-5 : 0.0);
    for (int64_t i = 0; i < count; i++) {
        const int kind = i / KBIT_STATE_BLOCK == 2 ? 0 : case_pick(c, 16);
        const double usual = i / KBIT_STATE_BLOCK == FAINT_BLOCK ? 1e-17 : 1.0;
        const double size = kind == 0 ? 0.0 : kind == 1 ? 1e-7 : usual;
        buffer_set(t->grad, 0, i, size * GRADIENT_SIZE * random_normal(&c->random));
    }
    for (int i = 0; s->special && count && i < 3; i++) {
        const int64_t at = random_below(&c->random, count);
        buffer_set(t->grad, 0, at, specials[case_pick(c, special_kinds)]);
    }
    for (int slot = 0; slot < 2; slot++)
        if (t->state[slot])
            fill_state(s, t, slot);
}

static double old_state(const step_case *s, const tensor *t, state_part part, int64_t i) {
    const int slot = slot_of(part);
    if (!has_state(t, part))
        return 0.0;
    const double stored = buffer_get(t->state[slot], row_of(part), i);
    if (!t->absmax[slot])
        return stored;
    return book_get(s->books[slot])->values[(int)stored] *
           (float)buffer_get(t->absmax[slot], row_of(part), i / KBIT_STATE_BLOCK);
}

/* A positive square and a negative mean keep their signs, if the codebook has such values. */
static int state_code(const step_case *s, int slot, double state, double absmax) {
    const float *values = book_get(s->books[slot])->values;
    int code = book_encode(s->books[slot], absmax > 0.0 ? (float)(state / absmax) : 0.0F);
    const bool squares = holds_squares(s, slot);
    while (!squares && state < 0.0 && values[0] < 0.0F && values[code] >= 0.0F)
        code--;
    while (squares && state > 0.0 && values[BOOK8_SIZE - 1] > 0.0F && values[code] <= 0.0F)
        code++;
    return code;
}

/* If the largest mean had the size of the lowest code and only decayed, the absmax only decays.
 * Where rounding leaves that in doubt, either absmax will do. */
static void allow_for_idle_block(const step_case *s, const tensor *t, state_part part,
                                 int64_t block, const step_result *results, double range[2]) {
    const kbit_optimizer_step_args *args = s->args;
    const bool skips = args->flags & KBIT_STEP_SKIP_ZEROS;
    const bool coupled =
        (args->rule == KBIT_MOMENTUM || args->rule == KBIT_LARS) && args->weight_decay > 0.0;
    const double beta = part == STATE_S           ? args->beta3
                        : args->rule == KBIT_LION ? args->beta2
                                                  : args->beta1;
    const float decay = skips ? 1.0F : (float)beta;
    const float old_absmax = (float)buffer_get(t->absmax[0], row_of(part), block);
    const float old_largest = -book_get(s->books[0])->values[0] * old_absmax;
    const float largest = decay * old_largest;
    const float absmax = decay * old_absmax;
    if (absmax <= largest || largest < range[0] || largest > range[1])
        return;
    bool certain = true;
    const int64_t end = smaller((block + 1) * KBIT_STATE_BLOCK, t->param->columns);
    for (int64_t i = block * KBIT_STATE_BLOCK; i < end; i++) {
        const bounded state = results[i].state[part];
        const bool idle = buffer_get(t->grad, 0, i) == 0.0 && (skips || !coupled) &&
                          fabs(old_state(s, t, part, i)) == old_largest;
        certain = certain && (idle || fabs(state.value) + state.error < largest);
    }
    range[0] = certain ? absmax : range[0];
    range[1] = certain ? absmax : fmax(range[1], absmax);
}

/* Each code may be any that a state within its bound would get. */
static void expect_block(const step_case *s, const tensor *t, state_part part, int64_t block,
                         const step_result *results) {
    enum { SCALING_ROUNDINGS = 4 };
    const int slot = slot_of(part);
    const int64_t first = block * KBIT_STATE_BLOCK;
    const int64_t end = smaller(first + KBIT_STATE_BLOCK, t->param->columns);
    double range[2] = {0.0, 0.0}; /* of the absmax */
    for (int64_t i = first; i < end; i++) {
        const bounded state = results[i].state[part];
        range[0] = fmax(range[0], fabs(state.value) - state.error);
        range[1] = fmax(range[1], fabs(state.value) + state.error);
    }
    if (!holds_squares(s, slot))
        allow_for_idle_block(s, t, part, block, results, range);
    const double absmax = (range[0] + range[1]) / 2;
    /* The answer may be an end of the range, which rounding the middle must not shut out. */
    expect_near(t->absmax[slot], row_of(part), block, absmax,
                (range[1] - range[0]) / 2 + DBL_EPSILON * absmax);
    const double drift = (range[1] - range[0]) / absmax + SCALING_ROUNDINGS * F32_ROUNDOFF;
    for (int64_t i = first; i < end; i++) {
        const bounded state = results[i].state[part];
        const double reach = state.value != 0.0 ? state.error + drift * fabs(state.value) : 0.0;
        const int low = state_code(s, slot, state.value - reach, absmax);
        const int high = state_code(s, slot, state.value + reach, absmax);
        expect_near(t->state[slot], row_of(part), i, (low + high) / 2.0, (high - low) / 2.0);
    }
}

static void expect_state(const step_case *s, const tensor *t, state_part part,
                         const step_result *results) {
    const buffer *absmax = t->absmax[slot_of(part)];
    for (int64_t block = 0; absmax && block < absmax->columns; block++)
        expect_block(s, t, part, block, results);
    for (int64_t i = 0; !absmax && i < t->param->columns; i++)
        expect_near(t->state[slot_of(part)], row_of(part), i, results[i].state[part].value,
                    results[i].state[part].error);
}

static bounded clip_of(const step_case *s, const tensor *t, const step_result *results) {
    double param_squares = 0.0;
    double update_squares = 0.0;
    double error_squares = 0.0;
    if (s->args->max_unorm == 0.0)
        return (bounded){1.0, 0.0};
    for (int64_t i = 0; i < t->param->columns; i++) {
        const double param = buffer_get(t->param, 0, i);
        param_squares += param * param;
        update_squares += results[i].update.value * results[i].update.value;
        error_squares += results[i].update.error * results[i].update.error;
    }
    if (update_squares == 0.0 || param_squares == 0.0)
        return (bounded){1.0, 0.0};
    const double clip = fmin(1.0, s->args->max_unorm * sqrt(param_squares / update_squares));
    return (bounded){clip, clip * (CLIP_TOLERANCE + sqrt(error_squares / update_squares))};
}

static void expect_tensor(const step_case *s, const tensor *t) {
    const int64_t count = t->param->columns;
    const bool stochastic = s->args->flags & KBIT_STEP_STOCHASTIC_ROUNDING;
    step_result *results = case_scratch(s->c, count, sizeof *results);
    for (int64_t i = 0; i < count; i++) {
        double state[STATE_PARTS];
        for (state_part part = 0; part < STATE_PARTS; part++)
            state[part] = old_state(s, t, part, i);
        results[i] = step_reference(&s->settings, buffer_get(t->param, 0, i),
                                    buffer_get(t->grad, 0, i), state);
    }
    for (state_part part = 0; part < STATE_PARTS; part++)
        if (has_state(t, part))
            expect_state(s, t, part, results);
    const bounded clip = clip_of(s, t, results);
    for (int64_t i = 0; i < count; i++) {
        if (results[i].frozen)
            continue;
        bounded param =
            step_parameter(&s->settings, buffer_get(t->param, 0, i), results[i].update, clip);
        if (isinf(element_round(t->param->type, param.value)))
            param.value = INFINITY;
        else if (stochastic)
            param.error += element_spacing(t->param->type, fabs(param.value) + param.error) / 2;
        expect_rounded(t->param, 0, i, param.value, param.error);
    }
}

static void choose_settings(step_case *s) {
    static const char *const names[] = {"",        "adam",    "ademamix", "lion", "momentum",
                                        "rmsprop", "adagrad", "lamb",     "lars"};
    static const int64_t steps[] = {1, 2, 4, 37, 100000};
    check_case *c = s->c;
    kbit_optimizer_step_args *args = s->args;
    const bool limited = args->rule == KBIT_LAMB || args->rule == KBIT_LARS;
    const bool may_limit =
        !c->tiles.values && (args->rule == KBIT_ADAM || args->rule == KBIT_MOMENTUM);
    args->dtype = (kbit_dtype)c->type;
    args->step = steps[case_pick(c, COUNT_OF(steps))];
    args->lr = case_pick(c, 2) ? 1e-3 : 0.07;
    args->beta1 = case_pick(c, 3) ? 0.9 : 0.6;
    args->beta2 = case_pick(c, 2) ? 0.999 : 0.95;
    args->beta3 = 0.9999;
    args->alpha = 5.0;
    args->eps = case_pick(c, 2) ? 1e-8 : 1e-3;
    args->weight_decay = case_pick(c, 3) ? 0.1 : 0.0;
    args->gnorm_scale = case_pick(c, 2) ? 0.0 : 0.37;
    if (limited ? case_pick(c, 8) != 0 : may_limit && case_pick(c, 8) == 0)
        args->max_unorm = case_pick(c, 3) ? 0.02 : 50.0;
    args->seed = random_bits(&c->random);
    s->fresh = args->step == 1 && case_pick(c, 3);
    /* With 32-bit state, one such gradient would make the norm of the whole update NaN. */
    s->special = case_pick(c, 3) == 0 && (args->state_bits == 8 || args->max_unorm == 0.0);
    c->inexact = args->max_unorm > 0.0;
    c->matches_cpu = !c->inexact;
    case_describe(c, " %s bits=%d flags=%u step=%" PRId64 " decay=%g max_unorm=%g%s%s",
                  names[args->rule], args->state_bits, args->flags, args->step, args->weight_decay,
                  args->max_unorm, s->fresh ? " fresh" : "", s->special ? " special" : "");
    for (int slot = 0; args->state_bits == 8 && slot < 2; slot++) {
        if (case_pick(c, 5))
            continue;
        s->books[slot] = slot ? BOOK_UNSIGNED : BOOK_LINEAR + case_pick(c, 3);
        if (slot && case_pick(c, 2))
            s->books[slot] = BOOK_DENSE;
        case_use_codebook(c, slot ? &args->codebook2 : &args->codebook1, s->books[slot]);
    }
}

static void step_case_of(check_case *c, kbit_rule rule, int bits, uint32_t flags,
                         const int64_t *counts, int tensor_count) {
    kbit_optimizer_step_args *args = &c->args.optimizer_step;
    step_case s = {.c = c, .args = args, .books = {BOOK_SIGNED, BOOK_UNSIGNED}};
    tensor tensors[MAX_TENSORS];
    args->rule = rule;
    args->state_bits = bits;
    args->flags = flags;
    choose_settings(&s);
    args->tensor_count = tensor_count;
    args->tensor_stride = case_pick(c, 4) ? sizeof(kbit_optimizer_tensor) : sizeof(wide_tensor);
    char *list = case_scratch(c, tensor_count, args->tensor_stride);
    args->tensors = (const kbit_optimizer_tensor *)list;
    for (int i = 0; i < tensor_count; i++) {
        tensors[i] = declare_tensor(
            &s, (kbit_optimizer_tensor *)(list + (size_t)i * args->tensor_stride), i, counts[i]);
        c->work += counts[i];
    }
    buffer *step = case_pick(c, 3) ? NULL : INPUT_VECTOR(c, args, device_step, ELEMENT_I64, 1);
    buffer *lr = case_pick(c, 3) ? NULL : INPUT_VECTOR(c, args, device_lr, ELEMENT_F32, 1);
    c->family = 2 * ((int)rule * 64 + bits) + (tensor_count > 64);
    case_describe(c, " tensors=%d values=%" PRId64 "%s%s", tensor_count, c->work,
                  step ? " device-step" : "", lr ? " device-lr" : "");
    if (!case_wanted(c))
        return;

    s.settings = step_settings_for(args, args->step, args->lr);
    if (step) {
        buffer_set(step, 0, 0, args->step == 1 ? 1.0 - case_pick(c, 3) : (double)args->step);
        args->step = 3;
    }
    if (lr) {
        buffer_set(lr, 0, 0, args->lr);
        args->lr = 0.5;
    }
    for (int i = 0; i < tensor_count; i++) {
        fill_tensor(&s, &tensors[i]);
        expect_tensor(&s, &tensors[i]);
    }
    case_run(c);
}

static void cases_of_rule(check_suite *suite, kbit_dtype dtype, kbit_rule rule, int bits) {
    static const int64_t awkward[] = {257, 1, 0, 1031, 255, 7};
    static const int64_t even[] = {2048, 4360, 256};
    const kbit_op op = KBIT_OP_OPTIMIZER_STEP;
    for (uint32_t flags = 0; flags < FLAG_SETS; flags++) {
        step_case_of(case_begin(suite, op, dtype, PLACE_ALIGNED), rule, bits, flags, even,
                     COUNT_OF(even));
        step_case_of(case_begin(suite, op, dtype, (flags + rule) % PLACE_COUNT), rule, bits, flags,
                     awkward, COUNT_OF(awkward));
    }
    /* The dearer cases take turns at the types. */
    const int turn = ((int)rule + (int)dtype + bits) % 3;
    check_case *c = case_begin(suite, op, dtype, turn == 1 ? PLACE_ALIGNED : PLACE_MIXED);
    int64_t counts[MAX_TENSORS] = {100000 + 8 * case_pick(c, 4000) + case_pick(c, 2)};
    const int tensor_count = turn == 0 ? MAX_TENSORS - case_pick(c, 80) : turn == 1 ? 1 : 2;
    for (int i = 0; turn != 1 && i < tensor_count; i++)
        counts[i] = case_pick(c, 6) ? case_pick(c, turn ? 20000 : 600) : 0;
    step_case_of(c, rule, bits, (uint32_t)case_pick(c, FLAG_SETS), counts, tensor_count);
}

void cases_optimizer(check_suite *suite, kbit_op op) {
    static const int64_t nothing[] = {0, 0};
    FOR_EACH_DTYPE(dtype) {
        for (kbit_rule rule = KBIT_ADAM; rule <= KBIT_LARS; rule++) {
            cases_of_rule(suite, dtype, rule, 32);
            cases_of_rule(suite, dtype, rule, 8);
        }
        step_case_of(case_begin(suite, op, dtype, PLACE_ALIGNED), KBIT_ADAM, 8, 0, nothing,
                     (int)dtype - 1);
    }
}

void large_optimizer(check_suite *suite, kbit_op op) {
    static const int64_t count = (int64_t)21 * KBIT_STATE_BLOCK;
    static const struct {
        kbit_rule rule;
        int bits;
    } variants[] = {{KBIT_ADAM, 8}, {KBIT_ADEMAMIX, 8}, {KBIT_LARS, 8}, {KBIT_LION, 32}};
    for (int i = 0; i < COUNT_OF(variants); i++) {
        check_case *c = case_begin(suite, op, KBIT_BF16, PLACE_ALIGNED);
        const int64_t halves = rule_uses(variants[i].rule, STATE_S) ? 2 : 1;
        c->tiles = (tiling){count,
                            NULL,
                            {{"param", 1},
                             {"grad", 1},
                             {"state1", halves},
                             {"absmax1", halves},
                             {"state2", 1},
                             {"absmax2", 1}}};
        step_case_of(c, variants[i].rule, variants[i].bits, 0, &count, 1);
    }
}
