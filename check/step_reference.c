#include "check/step_reference.h"

#include <float.h>
#include <math.h>

#include "check/numbers.h"

/* Each operation adds one f32 rounding to the errors that it inherits, and overflows like f32. */
static bounded rounded(double value, double error) {
    if (fabs(value) > FLT_MAX)
        return (bounded){copysign(INFINITY, value), 0.0};
    return (bounded){value, error + F32_ROUNDOFF * (fabs(value) + error) + FLT_TRUE_MIN};
}

static bounded exact(double value) {
    return (bounded){value, 0.0};
}

static bounded constant(double value) {
    return rounded(value, 0.0);
}

static bounded plus(bounded a, bounded b) {
    return rounded(a.value + b.value, a.error + b.error);
}

static bounded times(bounded a, bounded b) {
    return rounded(a.value * b.value,
                   fabs(a.value) * b.error + fabs(b.value) * a.error + a.error * b.error);
}

static bounded blend(double beta, bounded old, bounded fresh) {
    return plus(times(constant(beta), old), times(constant(1.0 - beta), fresh));
}

/* a / (sqrt(square) + eps) */
static bounded over_root(bounded a, bounded square, double eps) {
    const double root = sqrt(square.value);
    if (isinf(root))
        return exact(a.value / root);
    const double root_error = fmin(sqrt(square.error), square.error / root);
    const bounded divisor = plus(rounded(root, root_error), constant(eps));
    const double quotient = a.value / divisor.value;
    return rounded(quotient, (a.error + fabs(quotient) * divisor.error) /
                                 fmax(divisor.value - divisor.error, eps / 2));
}

bool rule_uses(kbit_rule rule, state_part part) {
    return part == STATE_M || rule == KBIT_ADEMAMIX ||
           (part == STATE_V && (rule == KBIT_ADAM || rule == KBIT_LAMB));
}

static bool decays_parameter(kbit_rule rule) {
    return rule_uses(rule, STATE_V) || rule == KBIT_LION;
}

step_settings step_settings_for(const kbit_optimizer_step_args *args, int64_t step, double lr) {
    const double time = step < 1 ? 1.0 : (double)step;
    return (step_settings){args, lr, 1.0 / (1.0 - pow(args->beta1, time)),
                           1.0 / (1.0 - pow(args->beta2, time)), step <= 1};
}

/* The least v / mean² that any history of gradients gives, if `beta` averages the mean. */
static double least_ratio(double beta, double beta2) {
    return fmax(0.0, (1.0 - beta2) * (beta2 - beta * beta) / (beta2 * pow(1.0 - beta, 2)));
}

static bounded at_least(bounded v, bounded ratio, bounded mean) {
    const bounded least = times(times(ratio, mean), mean);
    if (!isfinite(v.value) || !isfinite(least.value))
        return exact(NAN);
    if (v.value - v.error > least.value + least.error)
        return v;
    return (bounded){fmax(v.value, least.value), fmax(v.error, least.error)};
}

static bounded raised_square(const step_settings *settings, const bounded *state) {
    const kbit_optimizer_step_args *args = settings->args;
    const bounded v =
        at_least(state[STATE_V], constant(least_ratio(args->beta1, args->beta2)), state[STATE_M]);
    if (args->rule != KBIT_ADEMAMIX)
        return v;
    const double ratio = fmin(0.5, least_ratio(fmin(args->beta3, args->beta2), args->beta2));
    return at_least(v, times(constant(ratio), constant(1.0 / settings->correction2)),
                    state[STATE_S]);
}

static bounded adam_update(const step_settings *settings, bounded *state, bounded g) {
    const kbit_optimizer_step_args *args = settings->args;
    state[STATE_M] = blend(args->beta1, state[STATE_M], g);
    state[STATE_V] = blend(args->beta2, state[STATE_V], times(g, g));
    bounded direction = times(state[STATE_M], constant(settings->correction1));
    if (args->rule == KBIT_ADEMAMIX) {
        state[STATE_S] = blend(args->beta3, state[STATE_S], g);
        direction = plus(direction, times(constant(args->alpha), state[STATE_S]));
    }
    if (args->state_bits == 8)
        state[STATE_V] = raised_square(settings, state);
    return over_root(direction, times(state[STATE_V], constant(settings->correction2)), args->eps);
}

static bounded update_of(const step_settings *settings, bounded *state, double param, bounded g) {
    const kbit_optimizer_step_args *args = settings->args;
    bounded *m = &state[STATE_M];
    if (rule_uses(args->rule, STATE_V))
        return adam_update(settings, state, g);
    if (args->rule == KBIT_LION) {
        const bounded mix = blend(args->beta1, *m, g);
        const bool doubtful = mix.value != 0.0 && fabs(mix.value) <= mix.error;
        *m = blend(args->beta2, *m, g);
        return (bounded){(mix.value > 0.0) - (mix.value < 0.0), doubtful ? 2.0 : 0.0};
    }
    g = plus(g, times(constant(args->weight_decay), exact(param)));
    if (args->rule == KBIT_MOMENTUM || args->rule == KBIT_LARS) {
        *m = settings->first_step ? g : plus(times(constant(args->beta1), *m), g);
        return *m;
    }
    *m = args->rule == KBIT_RMSPROP ? blend(args->beta1, *m, times(g, g)) : plus(*m, times(g, g));
    return over_root(g, *m, args->eps);
}

step_result step_reference(const step_settings *settings, double param, double grad,
                           const double *state) {
    const kbit_optimizer_step_args *args = settings->args;
    step_result result = {.frozen = (args->flags & KBIT_STEP_SKIP_ZEROS) && grad == 0.0};
    for (int part = 0; part < STATE_PARTS; part++)
        result.state[part] = exact(state[part]);
    if (result.frozen)
        return result;
    const bounded g =
        args->gnorm_scale != 0.0 ? times(exact(grad), constant(args->gnorm_scale)) : exact(grad);
    result.update = update_of(settings, result.state, param, g);
    for (int part = 0; args->state_bits == 8 && part < STATE_PARTS; part++)
        if (!isfinite(result.state[part].value))
            return (step_result){.frozen = true};
    return result;
}

bounded step_parameter(const step_settings *settings, double param, bounded update, bounded clip) {
    const bounded down = constant(-settings->lr);
    bounded kept = exact(param);
    if (decays_parameter(settings->args->rule))
        kept = times(kept, plus(exact(1.0), times(down, constant(settings->args->weight_decay))));
    return plus(kept, times(times(down, clip), update));
}
