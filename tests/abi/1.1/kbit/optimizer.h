/* One optimizer step over a list of tensors. docs/formats.md gives each rule. */
#ifndef KBIT_OPTIMIZER_H
#define KBIT_OPTIMIZER_H

#include "kbit/blockwise.h"

KBIT_BEGIN_DECLS

/* Values of 8-bit state that share one absmax. */
enum { KBIT_STATE_BLOCK = 256 };

typedef enum kbit_rule {
    KBIT_ADAM = 1,     /* beta1, beta2, eps; decoupled decay (AdamW); state1 and state2 */
    KBIT_ADEMAMIX = 2, /* adam's, and beta3 and alpha; state1 holds two values per parameter */
    KBIT_LION = 3,     /* beta1, beta2; decoupled decay */
    KBIT_MOMENTUM = 4, /* beta1 is the momentum */
    KBIT_RMSPROP = 5,  /* beta1 is the smoothing constant; eps */
    KBIT_ADAGRAD = 6,  /* eps */
    KBIT_LAMB = 7,     /* adam, with the update limited by max_unorm */
    KBIT_LARS = 8,     /* momentum, likewise */
} kbit_rule;

/* State is f32 values, or with 8 bits one byte per value and B = ceil(count / 256) absmax values.
 * All-zero bytes are a fresh state. An element of an array: the array's stride stands for its
 * struct_size. */
typedef struct kbit_optimizer_tensor {
    int64_t count;
    void *param;
    const void *grad;
    void *state1;   /* count; ademamix: [2, count] */
    void *state2;   /* count; adam, ademamix and lamb only */
    float *absmax1; /* B; ademamix: [2, B] */
    float *absmax2; /* B */
    /* Optional: how many values state1 has room for, so that too few are refused. */
    int64_t state1_count;
} kbit_optimizer_tensor;

enum {
    /* Leaves a parameter and its state alone where its gradient is zero. */
    KBIT_STEP_SKIP_ZEROS = 1 << 0,
    /* Rounds 16-bit parameters up or down at random, without bias. The draw depends on the seed,
     * the step, the tensor's place in the list and the value's index, and not on the backend. */
    KBIT_STEP_STOCHASTIC_ROUNDING = 1 << 1,
};

/* Every tensor is checked before any is stepped. Fields that a rule does not use are ignored. */
typedef struct kbit_optimizer_step_args {
    size_t struct_size;
    kbit_rule rule;
    kbit_dtype dtype;   /* of every param and grad */
    int32_t state_bits; /* 32 or 8 */
    uint32_t flags;
    const kbit_optimizer_tensor *tensors; /* in host memory; what they write must not overlap */
    int64_t tensor_count;
    size_t tensor_stride; /* sizeof(kbit_optimizer_tensor) */
    int64_t step;         /* counts from 1 */
    double lr;
    /* Optional, in device memory: read instead of `step` and `lr` when the kernel runs, so that a
     * captured step can be replayed. The caller advances them. A step below 1 counts as 1. */
    const int64_t *device_step;
    const float *device_lr;
    double beta1, beta2, beta3, alpha, eps, weight_decay;
    double gnorm_scale; /* multiplies the gradient; 0 means 1 */
    /* Scales each tensor's update u by min(1, max_unorm * |p| / |u|), unless p is all zeros; 0 is
     * no limit. For lamb and lars, and adam and momentum, which it turns into them. The other rules
     * refuse it. */
    double max_unorm;
    uint64_t seed;
    const kbit_codebook *codebook1; /* for 8-bit state1; NULL is the signed dynamic one */
    const kbit_codebook *codebook2; /* for 8-bit state2; NULL is the unsigned dynamic one */
} kbit_optimizer_step_args;

KBIT_END_DECLS

#endif
