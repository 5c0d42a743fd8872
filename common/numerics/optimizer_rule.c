#include "common/numerics/optimizer_rule.h"

/* The largest w for which exact arithmetic keeps v >= w * mean² on any gradients, where `beta`
 * averages the mean. It follows from the Cauchy-Schwarz inequality. */
static double square_weight(double beta, double beta2) {
    if (beta * beta >= beta2)
        return 0.0;
    return (1.0 - beta2) * (1.0 - beta * beta / beta2) / ((1.0 - beta) * (1.0 - beta));
}

step_constants step_constants_from(const kbit_optimizer_step_args *args) {
    static const int32_t rules[] = {
        [KBIT_ADAM] = RULE_ADAM,       [KBIT_ADEMAMIX] = RULE_ADEMAMIX,
        [KBIT_LION] = RULE_LION,       [KBIT_MOMENTUM] = RULE_MOMENTUM,
        [KBIT_RMSPROP] = RULE_RMSPROP, [KBIT_ADAGRAD] = RULE_ADAGRAD,
        [KBIT_LAMB] = RULE_ADAM,       [KBIT_LARS] = RULE_MOMENTUM,
    };
    step_constants constants = {
        .rule = rules[args->rule],
        .skip_zeros = (args->flags & KBIT_STEP_SKIP_ZEROS) != 0,
        .beta1 = (float)args->beta1,
        .rest1 = (float)(1.0 - args->beta1),
        .beta2 = (float)args->beta2,
        .rest2 = (float)(1.0 - args->beta2),
        .beta3 = (float)args->beta3,
        .rest3 = (float)(1.0 - args->beta3),
        .alpha = (float)args->alpha,
        .eps = (float)args->eps,
        .weight_decay = (float)args->weight_decay,
        .gnorm_scale = (float)args->gnorm_scale,
        .max_unorm = (float)args->max_unorm,
        .m_weight = (float)square_weight(args->beta1, args->beta2),
        /* An average that outlasts v has no such bound, but passes this one only after thousands
         * of steps with next to no gradient. */
        .s_weight = (float)fmin(0.5, square_weight(fmin(args->beta3, args->beta2), args->beta2)),
    };
    const float m_beta = constants.rule == RULE_LION ? constants.beta2 : constants.beta1;
    if (!rule_squares_m(constants.rule))
        constants.m_decay = constants.skip_zeros ? 1.0F : m_beta;
    constants.s_decay = constants.skip_zeros ? 1.0F : constants.beta3;
    step_set_lr(&constants, (float)args->lr);
    step_set_time(&constants, args->beta1, args->beta2, args->step);
    return constants;
}
