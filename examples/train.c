/* Fits a small network to a fixed function with Adam, on the device that KBIT_BACKEND selects.
 *
 *   train [8|32]    the bits of optimizer state; 8 by default
 *
 * The products and the optimizer run on the device. kbit has no activation or transpose ops, so
 * those are done on the host. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <kbit/kbit.h>

enum { INPUTS = 16, HIDDEN = 128, OUTPUTS = 8, BATCH = 64, STEPS = 600, REPORT_EVERY = 100 };
enum { LARGEST = BATCH * HIDDEN, MAX_ALLOCATIONS = 16 };

static kbit_device *device;
static void *allocations[MAX_ALLOCATIONS];
static int allocation_count;
static float *left, *right; /* device memory for the operands of a product */

static void check(kbit_status status) {
    if (status == KBIT_OK)
        return;
    fprintf(stderr, "train: %s\n", kbit_last_error());
    exit(EXIT_FAILURE);
}

static void *zeros(size_t bytes) {
    void **memory = &allocations[allocation_count++];
    check(kbit_alloc(device, KBIT_MEMORY_DEVICE, bytes, memory));
    check(kbit_fill(device, *memory, 0, bytes, NULL));
    return *memory;
}

static float *upload(float *memory, const float *values, int count) {
    check(kbit_upload(device, memory, values, (size_t)count * sizeof *values, NULL));
    return memory;
}

static void fill_randomly(float *values, int count, float limit) {
    static uint32_t state = 1;
    for (int i = 0; i < count; i++) {
        state = state * 1664525U + 1013904223U;
        values[i] = limit * ((float)(state >> 8) * 0x1p-23F - 1.0F);
    }
}

/* Weights [n, k], their gradient, and Adam's two states, for which zero bytes are a fresh start. */
static kbit_optimizer_tensor new_layer(int n, int k, int state_bits) {
    const size_t count = (size_t)n * (size_t)k;
    const size_t blocks = (count + KBIT_STATE_BLOCK - 1) / KBIT_STATE_BLOCK;
    float weights[LARGEST];
    fill_randomly(weights, n * k, 1.0F / sqrtf((float)k));
    kbit_optimizer_tensor layer = {.count = (int64_t)count};
    layer.param = upload(zeros(count * sizeof(float)), weights, n * k);
    layer.grad = zeros(count * sizeof(float));
    layer.state1 = zeros(count * (size_t)state_bits / 8);
    layer.state2 = zeros(count * (size_t)state_bits / 8);
    if (state_bits == 8) {
        layer.absmax1 = zeros(blocks * sizeof(float));
        layer.absmax2 = zeros(blocks * sizeof(float));
    }
    return layer;
}

/* y[BATCH, n] = x[BATCH, k] times the layer's weights, with x and y on the host. */
static void multiply(float *y, const float *x, const kbit_optimizer_tensor *layer,
                     kbit_layout layout, int n, int k) {
    check(kbit_matmul(device,
                      KBIT_ARGS(kbit_matmul_args, .dtype = KBIT_F32, .layout = layout, .m = BATCH,
                                .n = n, .k = k, .x = upload(left, x, BATCH * k), .w = layer->param,
                                .y = right),
                      NULL));
    check(kbit_download(device, y, right, (size_t)n * BATCH * sizeof *y, NULL));
}

/* The layer's gradient [n, k] = dy[BATCH, n]ᵀ · x[BATCH, k]. */
static void set_gradient(const kbit_optimizer_tensor *layer, const float *dy, const float *x, int n,
                         int k) {
    float transposed[LARGEST];
    for (int i = 0; i < BATCH * n; i++)
        transposed[i % n * BATCH + i / n] = dy[i];
    check(
        kbit_matmul(device,
                    KBIT_ARGS(kbit_matmul_args, .dtype = KBIT_F32, .layout = KBIT_LAYOUT_KN, .m = n,
                              .n = k, .k = BATCH, .x = upload(left, transposed, BATCH * n),
                              .w = upload(right, x, BATCH * k), .y = (void *)layer->grad),
                    NULL));
}

/* Sets both gradients from a fresh batch, and returns its mean squared error. */
static double forward_and_backward(const kbit_optimizer_tensor *layers) {
    static float x[BATCH * INPUTS], hidden[LARGEST], y[BATCH * OUTPUTS], d_hidden[LARGEST];
    double loss = 0.0;
    fill_randomly(x, BATCH * INPUTS, 1.0F);
    multiply(hidden, x, &layers[0], KBIT_LAYOUT_NK, HIDDEN, INPUTS);
    for (int i = 0; i < BATCH * HIDDEN; i++)
        hidden[i] = fmaxf(hidden[i], 0.0F);
    multiply(y, hidden, &layers[1], KBIT_LAYOUT_NK, OUTPUTS, HIDDEN);
    for (int i = 0; i < BATCH * OUTPUTS; i++) {
        const float *pair = &x[(ptrdiff_t)2 * i];
        const float error = y[i] - hypotf(pair[0], pair[1]); /* the function to learn */
        loss += error * error / (BATCH * OUTPUTS);
        y[i] = 2.0F * error / (BATCH * OUTPUTS);
    }
    set_gradient(&layers[1], y, hidden, OUTPUTS, HIDDEN);
    multiply(d_hidden, y, &layers[1], KBIT_LAYOUT_KN, HIDDEN, OUTPUTS);
    for (int i = 0; i < BATCH * HIDDEN; i++)
        d_hidden[i] = hidden[i] > 0.0F ? d_hidden[i] : 0.0F;
    set_gradient(&layers[0], d_hidden, x, HIDDEN, INPUTS);
    return loss;
}

static void train(int state_bits) {
    kbit_optimizer_tensor layers[2];
    layers[0] = new_layer(HIDDEN, INPUTS, state_bits);
    layers[1] = new_layer(OUTPUTS, HIDDEN, state_bits);
    left = zeros(LARGEST * sizeof(float));
    right = zeros(LARGEST * sizeof(float));
    double mean_loss = 0.0;
    for (int step = 1; step <= STEPS; step++) {
        const double loss = forward_and_backward(layers);
        check(kbit_optimizer_step(device,
                                  KBIT_ARGS(kbit_optimizer_step_args, .rule = KBIT_ADAM,
                                            .dtype = KBIT_F32, .state_bits = state_bits,
                                            .tensors = layers, .tensor_count = 2,
                                            .tensor_stride = sizeof *layers, .step = step,
                                            .lr = 5e-3, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8),
                                  NULL));
        mean_loss += loss / REPORT_EVERY;
        if (step == 1 || step % REPORT_EVERY == 0)
            printf("step %3d  loss %.5f\n", step, step == 1 ? loss : mean_loss);
        if (step % REPORT_EVERY == 0)
            mean_loss = 0.0;
    }
}

int main(int argc, char **argv) {
    const char *bits = argc > 1 ? argv[1] : "8";
    if (argc > 2 || (strcmp(bits, "8") != 0 && strcmp(bits, "32") != 0)) {
        fputs("usage: train [8|32]\n", stderr);
        return 2;
    }
    kbit_context *context = NULL;
    check(kbit_context_create(NULL, &context));
    check(kbit_device_open(context, NULL, &device));
    printf("Adam with %s-bit state on %s\n", bits, kbit_device_id(device));
    train(strcmp(bits, "8") == 0 ? 8 : 32);
    while (allocation_count > 0)
        check(kbit_free(device, allocations[--allocation_count]));
    kbit_context_destroy(context);
    return EXIT_SUCCESS;
}
