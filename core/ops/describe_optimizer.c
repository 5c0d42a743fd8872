/* The arguments of an optimizer step. */
#include "common/numerics/optimizer_rule.h"
#include "core/ops/request.h"

enum { KNOWN_FLAGS = KBIT_STEP_SKIP_ZEROS | KBIT_STEP_STOCHASTIC_ROUNDING };

typedef struct {
    const char *name;
    int betas; /* how many of beta1, beta2 and beta3 it reads */
    bool has_eps, has_state2, takes_max_unorm;
} rule_traits;

static const rule_traits rules[] = {
    [KBIT_ADAM] = {"adam", 2, .has_eps = true, .has_state2 = true, .takes_max_unorm = true},
    [KBIT_ADEMAMIX] = {"ademamix", 3, .has_eps = true, .has_state2 = true},
    [KBIT_LION] = {"lion", 2, .has_eps = false},
    [KBIT_MOMENTUM] = {"momentum", 1, .takes_max_unorm = true},
    [KBIT_RMSPROP] = {"rmsprop", 1, .has_eps = true},
    [KBIT_ADAGRAD] = {"adagrad", 0, .has_eps = true},
    [KBIT_LAMB] = {"lamb", 2, .has_eps = true, .has_state2 = true, .takes_max_unorm = true},
    [KBIT_LARS] = {"lars", 1, .takes_max_unorm = true},
};

static void check_hyperparameters(request *call, kbit_optimizer_step_args *args) {
    const rule_traits *rule = &rules[args->rule];
    if (!args->device_step && args->step < 1)
        request_refuse(call, "step is %" PRId64 "; count from 1", args->step);
    if (!args->device_lr)
        check_magnitude(call, "lr", args->lr);
    const double betas[] = {args->beta1, args->beta2, args->beta3};
    for (int i = 0; i < (int)COUNT_OF(betas); i++)
        if (i < rule->betas && !(betas[i] >= 0 && betas[i] < 1))
            request_refuse(call, "beta%d is %g; use at least 0 and less than 1", i + 1, betas[i]);
    if (args->rule == KBIT_ADEMAMIX)
        check_magnitude(call, "alpha", args->alpha);
    if (rule->has_eps)
        check_magnitude(call, "eps", args->eps);
    check_magnitude(call, "weight_decay", args->weight_decay);
    check_magnitude(call, "gnorm_scale", args->gnorm_scale);
    if (args->gnorm_scale == 0)
        args->gnorm_scale = 1;
    check_magnitude(call, "max_unorm", args->max_unorm);
    if (args->max_unorm > 0 && !rule->takes_max_unorm)
        request_refuse(call, "max_unorm is %g, which %s does not take; use 0, or lamb or lars",
                       args->max_unorm, rule->name);
}

void describe_optimizer_tensor(request *call, kbit_optimizer_tensor *tensor) {
    const kbit_optimizer_step_args *step = &call->args.optimizer_step;
    const rule_traits *rule = &rules[step->rule];
    const size_t size = kbit_dtype_size(step->dtype);
    const size_t state_size = step->state_bits == 8 ? 1 : sizeof(float);
    const int64_t halves = step->rule == KBIT_ADEMAMIX ? 2 : 1;
    kbit_optimizer_tensor *args = tensor;

    call->operand_count = 0;
    CHECK_SIZE(count);
    if (args->state1_count != 0 && args->state1_count < halves * args->count)
        request_refuse(call, "state1_count is %" PRId64 "; %s needs room for %" PRId64 " values",
                       args->state1_count, rule->name, halves * args->count);
    const int64_t blocks = step->state_bits == 8 ? blocks_of(args->count, KBIT_STATE_BLOCK) : 0;
    VECTOR(param, OPERAND_INOUT, size, args->count);
    VECTOR(grad, OPERAND_IN, size, args->count);
    VECTOR(state1, OPERAND_INOUT, state_size, halves * args->count);
    VECTOR(absmax1, OPERAND_INOUT, sizeof(float), halves * blocks);
    if (rule->has_state2) {
        VECTOR(state2, OPERAND_INOUT, state_size, args->count);
        VECTOR(absmax2, OPERAND_INOUT, sizeof(float), blocks);
    }
}

static void check_list(request *call, kbit_optimizer_step_args *args) {
    CHECK_SIZE(tensor_count);
    if (args->tensor_count == 0)
        return;
    const size_t stride = args->tensor_stride;
    if (!args->tensors || (uintptr_t)args->tensors % _Alignof(kbit_optimizer_tensor))
        request_refuse(call, "tensors is %p; pass an array of %" PRId64 " in host memory",
                       (const void *)args->tensors, args->tensor_count);
    if (stride < sizeof *args->tensors || stride > LARGEST_STRUCT ||
        stride % _Alignof(kbit_optimizer_tensor))
        request_refuse(call, "tensor_stride is %zu; set it to sizeof(kbit_optimizer_tensor)",
                       stride);
    else
        check_product(call, "tensor_count * tensor_stride", args->tensor_count, (int64_t)stride);
}

static void check_tensors(request *call, const kbit_optimizer_step_args *args) {
    for (int64_t i = 0; i < args->tensor_count && call->status == KBIT_OK; i++) {
        const kbit_optimizer_tensor *given = step_tensor(args, i);
        if (!is_zero(given, sizeof *given, args->tensor_stride)) {
            request_refuse(call,
                           "tensors[%" PRId64 "] sets a field past the %zu bytes that kbit %s "
                           "knows; leave the newer fields zero, or use a newer libkbit",
                           i, sizeof *given, KBIT_VERSION);
            break;
        }
        kbit_optimizer_tensor tensor = *given;
        describe_optimizer_tensor(call, &tensor);
        if (call->status != KBIT_OK)
            kbit_set_error(call->status, "tensors[%" PRId64 "].%s", i, kbit_last_error());
    }
    call->operand_count = 0;
}

void describe_optimizer_step(request *call, kbit_optimizer_step_args *args) {
    if (args->rule < KBIT_ADAM || (size_t)args->rule >= COUNT_OF(rules)) {
        request_refuse(call, "rule is %d; use a kbit_rule, such as KBIT_ADAM", (int)args->rule);
        return;
    }
    check_dtype(call, args->dtype);
    if (args->state_bits != 32 && args->state_bits != 8)
        request_refuse(call, "state_bits is %" PRId32 "; use 32 or 8", args->state_bits);
    if (args->flags & ~(uint32_t)KNOWN_FLAGS)
        request_refuse(call, "flags is 0x%" PRIx32 "; use only KBIT_STEP_ flags that kbit %s has",
                       args->flags, KBIT_VERSION);
    check_hyperparameters(call, args);
    if (args->state_bits != 8)
        args->codebook1 = NULL;
    if (args->state_bits != 8 || !rules[args->rule].has_state2)
        args->codebook2 = NULL;
    add_codebook(call, "codebook1", &args->codebook1, KBIT_CODEBOOK_DYNAMIC_SIGNED, true);
    add_codebook(call, "codebook2", &args->codebook2, KBIT_CODEBOOK_DYNAMIC_UNSIGNED, true);
    check_list(call, args);
    check_tensors(call, args);
    VECTOR(device_step, OPERAND_IN | OPERAND_OPTIONAL, sizeof(int64_t), 1);
    VECTOR(device_lr, OPERAND_IN | OPERAND_OPTIONAL, sizeof(float), 1);
}
