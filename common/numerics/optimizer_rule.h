/* One value's optimizer step. Vector code must keep this order of operations, so that a step gives
 * the same bits on every backend; only the norms behind max_unorm may be summed in any order. */
#ifndef KBIT_COMMON_OPTIMIZER_RULE_H
#define KBIT_COMMON_OPTIMIZER_RULE_H

#include "common/numerics/scalar.h"

/* lamb is adam, and lars is momentum, with max_unorm. */
#define RULE_ADAM 0
#define RULE_ADEMAMIX 1
#define RULE_LION 2
#define RULE_MOMENTUM 3
#define RULE_RMSPROP 4
#define RULE_ADAGRAD 5

typedef struct {
    int32_t rule;
    int32_t skip_zeros;
    float beta1, rest1, beta2, rest2, beta3, rest3; /* rest = 1 - beta, taken in f64 */
    float alpha, eps, weight_decay, gnorm_scale, max_unorm;
    float m_weight, s_weight; /* see raise_square */
    float m_decay, s_decay;   /* what a gradient of 0 multiplies a mean by; 0 for squares */
    /* Set by step_set_lr and step_set_time. */
    float lr, decay, correction1, correction2, s_weight_now;
    int32_t first_step;
} step_constants;

/* m and s are the two halves of state1; v is state2. */
typedef struct {
    float m, v, s;
} step_state;

KB_FN bool rule_has_v(int rule) {
    return rule == RULE_ADAM || rule == RULE_ADEMAMIX;
}

/* Whether state1 holds squares, as state2 always does. Squares divide the step, so a positive one
 * is never coded as 0. Other states keep their sign only when negative, as in bitsandbytes. */
KB_FN bool rule_squares_m(int rule) {
    return rule == RULE_RMSPROP || rule == RULE_ADAGRAD;
}

KB_FN bool rule_decouples_decay(int rule) {
    return rule_has_v(rule) || rule == RULE_LION;
}

#ifdef KB_WITHOUT_F64
#include "common/numerics/integer_f64.h"
typedef uint64_t step_beta;
#define bias_correction bias_correction_of_bits
#else
typedef double step_beta;

/* 1 / (1 - beta^step), by repeated squaring so that the host and a device agree. */
KB_FN float bias_correction(double beta, int64_t step) {
    double power = 1.0;
    for (; step > 0; step >>= 1) {
        if (step & 1)
            power *= beta;
        beta *= beta;
    }
    return (float)(1.0 / (1.0 - power));
}
#endif

KB_FN void step_set_lr(step_constants *c, float lr) {
    c->lr = lr;
    c->decay = rule_decouples_decay(c->rule) ? 1.0F - lr * c->weight_decay : 1.0F;
}

KB_FN void step_set_time(step_constants *c, step_beta beta1, step_beta beta2, int64_t step) {
    step = step < 1 ? 1 : step;
    c->first_step = step == 1;
    c->correction1 = rule_has_v(c->rule) ? bias_correction(beta1, step) : 1.0F;
    c->correction2 = rule_has_v(c->rule) ? bias_correction(beta2, step) : 1.0F;
    c->s_weight_now = c->s_weight / c->correction2;
}

/* 8-bit codes are so coarse that v can fall far behind m, and other programs store v as 0 beside a
 * live m. The step would then have no bound, so v is kept at or above weight * mean². As unsigned
 * integers the bits order squares, and a NaN wins. */
KB_FN float raise_square(float v, float weight, float mean) {
    const uint32_t least = f32_bits((weight * mean) * mean);
    return f32_from_bits(f32_bits(v) > least ? f32_bits(v) : least);
}

/* For the rules that have v: the update is direction / (sqrt(square) + eps). */
typedef struct {
    float direction, square;
} step_moments;

KB_FN step_moments step_advance_moments(const step_constants *c, int rule, bool quantized,
                                        step_state *state, float g) {
    state->m = c->beta1 * state->m + c->rest1 * g;
    state->v = c->beta2 * state->v + c->rest2 * (g * g);
    if (quantized)
        state->v = raise_square(state->v, c->m_weight, state->m);
    step_moments moments;
    moments.direction = state->m * c->correction1;
    if (rule == RULE_ADEMAMIX) {
        state->s = c->beta3 * state->s + c->rest3 * g;
        moments.direction = moments.direction + c->alpha * state->s;
        if (quantized)
            state->v = raise_square(state->v, c->s_weight_now, state->s);
    }
    moments.square = state->v * c->correction2;
    return moments;
}

/* Advances the state and returns the update u, for p = p * decay - (lr * clip) * u. `g` is the
 * gradient times gnorm_scale. `rule` is c->rule, apart so that it can be a constant. */
KB_FN float step_update(const step_constants *c, int rule, bool quantized, step_state *state,
                        float p, float g) {
    if (rule_has_v(rule)) {
        const step_moments moments = step_advance_moments(c, rule, quantized, state, g);
        return moments.direction / (f32_sqrt(moments.square) + c->eps);
    }
    if (rule == RULE_LION) {
        const float blend = c->beta1 * state->m + c->rest1 * g;
        state->m = c->beta2 * state->m + c->rest2 * g;
        return (blend > 0.0F ? 1.0F : 0.0F) - (blend < 0.0F ? 1.0F : 0.0F);
    }
    g = g + c->weight_decay * p;
    if (rule == RULE_MOMENTUM) {
        state->m = c->first_step ? g : c->beta1 * state->m + g;
        return state->m;
    }
    state->m = rule == RULE_RMSPROP ? c->beta1 * state->m + c->rest1 * (g * g) : state->m + g * g;
    return g / (f32_sqrt(state->m) + c->eps);
}

/* 8-bit state cannot hold what a non-finite gradient, or one whose square overflows, leaves: then
 * the state is zeroed, the parameter is left alone, and the value adds nothing to |u|. */
KB_FN bool step_state_is_finite(step_state state) {
    /* x * 0 is NaN unless x is finite. One test needs no branch. */
    return f32_is_finite(state.m * 0.0F + state.s * 0.0F + state.v);
}

/* The factor for max_unorm, from the sums of squares of the old p and of u. A limit of 0
 * would keep a tensor of zeros there for ever, so that has none. */
KB_FN float step_clip(float max_unorm, float p_squares, float u_squares) {
    const float limit = max_unorm * f32_sqrt(p_squares);
    const float norm = f32_sqrt(u_squares);
    return norm > limit && p_squares > 0.0F ? limit / norm : 1.0F;
}

KB_FN uint32_t scramble(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6bU;
    x = (x ^ x >> 13) * 0xc2b2ae35U;
    return x ^ x >> 16;
}

/* `position` is the tensor's place in the caller's list, empty tensors included. */
KB_FN uint32_t rounding_key(uint64_t seed, int64_t step, int64_t position) {
    uint32_t key = scramble((uint32_t)seed + 0x9e3779b9U);
    key = scramble(key ^ (uint32_t)(seed >> 32));
    key = scramble(key + (uint32_t)(step < 1 ? 1 : step));
    return scramble(key + (uint32_t)position);
}

KB_FN uint32_t rounding_noise(uint32_t key, int64_t index) {
    return scramble(key ^ (uint32_t)index);
}

/* These give an f32 that the 16-bit type holds exactly, unless it overflows. */
KB_FN float round_randomly_to_bf16(float value, uint32_t noise) {
    if (!f32_is_finite(value))
        return value;
    return f32_from_bits((f32_bits(value) + (noise >> 16)) & 0xffff0000U);
}

KB_FN float round_randomly_to_f16(float value, uint32_t noise) {
    if (!f32_is_finite(value))
        return value;
    if (f32_magnitude_bits(value) >= f32_bits(0x1p-14F))
        return f32_from_bits((f32_bits(value) + (noise >> 19)) & 0xffffe000U);
    /* Subnormals are evenly spaced: count in 2^-13 of their step. */
    const uint32_t units = (uint32_t)(f32_from_bits(f32_magnitude_bits(value)) * 0x1p37F);
    const float magnitude = (float)((units + (noise >> 19)) >> 13) * 0x1p-24F;
    return f32_from_bits(f32_bits(magnitude) | (f32_bits(value) & F32_SIGN));
}

#ifndef KB_DEVICE_CODE
#include "kbit/optimizer.h"

/* Uses args->step and args->lr; call the setters again for values that live on the device. */
step_constants step_constants_from(const kbit_optimizer_step_args *args);

static inline const kbit_optimizer_tensor *step_tensor(const kbit_optimizer_step_args *args,
                                                       int64_t position) {
    return (const kbit_optimizer_tensor *)((const char *)args->tensors +
                                           (size_t)position * args->tensor_stride);
}
#endif

#endif
