#include <math.h>
#include <string.h>

#include "tests/check/vectors.h"

/* bitsandbytes applies decay after the update and rounds twice. */
#define SHARE_OF_STEP 1e-4
#define STATE_TOLERANCE 1e-6

static kbit_rule rule_of(const vector_case *c) {
    static const char *const names[] = {
        [KBIT_ADAM] = "adam", "ademamix", "lion", "momentum", "rmsprop", "adagrad", "lamb"};
    const char *name = json_string_value(json_object_get(c->parameters, "rule"));
    kbit_rule rule = KBIT_ADAM;
    while (rule < KBIT_LARS && strcmp(names[rule], name) != 0)
        rule++;
    return rule;
}

/* Rounded to f32, as bitsandbytes does before it takes 1 - beta: for 0.9999 that is 1.7e-4 off. */
static double beta_of(const vector_case *c, size_t index) {
    return (float)json_number_value(json_array_get(json_object_get(c->parameters, "betas"), index));
}

static void assert_state(part stepped, part want) {
    if (!want.memory)
        return;
    if (want.type == ELEMENT_U8) {
        assert_holds(stepped.memory, want);
        return;
    }
    const double *got = download_as(want.type, stepped.memory, want.count);
    assert_near(relative_error(got, want.values, want.count), 0.0, STATE_TOLERANCE);
}

static void assert_parameters(part stepped, part want) {
    const double *got = download_as(want.type, stepped.memory, want.count);
    double largest_step = 0.0;
    for (int64_t i = 0; i < want.count; i++)
        largest_step = fmax(largest_step, fabs(want.values[i] - stepped.values[i]));
    assert_true(largest_step > 0.0);
    for (int64_t i = 0; i < want.count; i++) {
        const double unit = element_spacing(want.type, want.values[i]);
        assert_near(got[i], want.values[i], unit + SHARE_OF_STEP * largest_step);
    }
}

void optimizer_vector(void **state) {
    const vector_case *c = *state;
    const part param = part_of(c, "p_before");
    const part state1 = part_of(c, "state1_before");
    const part state2 = part_of(c, "state2_before");
    const part absmax1 = part_of(c, "absmax1_before");
    const part absmax2 = part_of(c, "absmax2_before");
    const kbit_optimizer_tensor tensor = {param.count,    param.memory,  part_of(c, "grad").memory,
                                          state1.memory,  state2.memory, absmax1.memory,
                                          absmax2.memory, state1.count};
    kbit_optimizer_step_args *args = KBIT_ARGS(
        kbit_optimizer_step_args, .rule = rule_of(c), .dtype = (kbit_dtype)param.type,
        .state_bits = (int32_t)parameter_of(c, "bits"), .tensors = &tensor, .tensor_count = 1,
        .tensor_stride = sizeof tensor, .step = (int64_t)parameter_of(c, "step"),
        .lr = parameter_of(c, "lr"), .beta1 = beta_of(c, 0), .beta2 = beta_of(c, 1),
        .beta3 = beta_of(c, 2), .alpha = parameter_of(c, "alpha"), .eps = parameter_of(c, "eps"),
        .weight_decay = parameter_of(c, "weight_decay"), .max_unorm = parameter_of(c, "max_unorm"));
    if (args->rule == KBIT_RMSPROP)
        args->beta1 = (float)args->alpha;
    else if (args->rule == KBIT_MOMENTUM || args->rule == KBIT_LARS)
        args->beta1 = parameter_of(c, "momentum");
    assert_ok(kbit_optimizer_step(device, args, with_workspace(KBIT_OP_OPTIMIZER_STEP, args)));
    assert_parameters(param, part_of(c, "p_after"));
    assert_state(state1, part_of(c, "state1_after"));
    assert_state(state2, part_of(c, "state2_after"));
    assert_state(absmax1, part_of(c, "absmax1_after"));
    assert_state(absmax2, part_of(c, "absmax2_after"));
}
