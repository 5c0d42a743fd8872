/* One value's optimizer step in f64, with a bound on what f32 arithmetic may make of it. */
#ifndef KBIT_CHECK_STEP_REFERENCE_H
#define KBIT_CHECK_STEP_REFERENCE_H

#include <stdbool.h>

#include "kbit/optimizer.h"

typedef struct {
    double value, error;
} bounded;

/* m and s are the halves of state1, and v is state2. */
typedef enum { STATE_M, STATE_S, STATE_V, STATE_PARTS } state_part;

typedef struct {
    const kbit_optimizer_step_args *args;
    double lr, correction1, correction2;
    bool first_step;
} step_settings;

typedef struct {
    bounded state[STATE_PARTS];
    bounded update;
    bool frozen; /* the parameter keeps its bits */
} step_result;

bool rule_uses(kbit_rule rule, state_part part);

/* `step` and `lr` are those in force, wherever they live. */
step_settings step_settings_for(const kbit_optimizer_step_args *args, int64_t step, double lr);

step_result step_reference(const step_settings *settings, double param, double grad,
                           const double *state);

/* The new parameter before it is rounded; `clip` comes from max_unorm. */
bounded step_parameter(const step_settings *settings, double param, bounded update, bounded clip);

#endif
