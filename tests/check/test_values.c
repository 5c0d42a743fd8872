/* Inputs on which other low-bit libraries have gone wrong, each with its right result. */
#include <math.h>
#include <string.h>

#include "check/product.h"
#include "tests/check/fixture.h"

enum { BLOCK = 64, SPARE = 64 };

static double *normal_values(int64_t count, double deviation) {
    static random_stream random;
    double *values = on_host(count, sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = element_round(ELEMENT_BF16, deviation * random_normal(&random));
    return values;
}

/* The buffers have zeroed room after them. */
static kbit_weight4 nf4_of(const double *values, int64_t count) {
    const kbit_quantize4_args *args =
        KBIT_ARGS(kbit_quantize4_args, .dtype = KBIT_F32, .type = KBIT_NF4, .count = count,
                  .block_size = BLOCK, .input = upload_as(ELEMENT_F32, values, count),
                  .codes = on_device(count / 2 + SPARE, 1),
                  .absmax = on_device(count / BLOCK + SPARE, sizeof(float)));
    assert_ok(kbit_quantize4(device, args, NULL));
    return (kbit_weight4){.struct_size = sizeof(kbit_weight4),
                          .type = KBIT_NF4,
                          .block_size = BLOCK,
                          .codes = args->codes,
                          .absmax = args->absmax};
}

static double *decoded(const kbit_weight4 *weight, int64_t count) {
    const kbit_dequantize4_args *args =
        KBIT_ARGS(kbit_dequantize4_args, .dtype = KBIT_F32, .count = count, .weight = weight,
                  .output = upload_constant(ELEMENT_F32, NAN, count));
    assert_ok(kbit_dequantize4(device, args, NULL));
    return download_as(ELEMENT_F32, args->output, count);
}

static double *product_of(const double *x, const double *w, int64_t m, int64_t n, int64_t k) {
    double *y = on_host(m * n, sizeof *y);
    for (int64_t i = 0; i < m * n; i++)
        for (int64_t j = 0; j < k; j++)
            y[i] += x[i / n * k + j] * w[i % n * k + j];
    return y;
}

static void assert_refused(kbit_status status, const char *words) {
    assert_int_equal(status, KBIT_ERROR_ARGUMENT);
    if (!strstr(kbit_last_error(), words))
        fail_msg("'%s' is not in: %s", words, kbit_last_error());
}

static void an_odd_count_is_padded_with_the_code_of_zero(void **state) {
    (void)state;
    const kbit_weight4 weight = nf4_of((double[]){1, -1, 1}, 3);
    const uint8_t codes[SPARE] = {0xf0, 0xf7};
    const float absmax[SPARE] = {1.0F};
    assert_memory_equal(download(weight.codes, 1, sizeof codes), codes, sizeof codes);
    assert_memory_equal(download(weight.absmax, 1, sizeof absmax), absmax, sizeof absmax);
}

static void zeros_come_back_as_zeros(void **state) {
    (void)state;
    const double zeros[BLOCK] = {0};
    const kbit_weight4 weight = nf4_of(zeros, BLOCK);
    const uint8_t *codes = download(weight.codes, BLOCK / 2, 1);
    for (int i = 0; i < BLOCK / 2; i++)
        assert_int_equal(codes[i], 0x77);
    assert_near(*download_as(ELEMENT_F32, weight.absmax, 1), 0.0, 0.0);
    assert_memory_equal(decoded(&weight, BLOCK), zeros, sizeof zeros);
}

static void blocks_run_across_rows(void **state) {
    (void)state;
    double values[2 * 96];
    for (int i = 0; i < COUNT_OF(values); i++)
        values[i] = i < BLOCK ? 1 : i < 2 * BLOCK ? 2 : 3;
    const kbit_weight4 weight = nf4_of(values, COUNT_OF(values));
    assert_memory_equal(decoded(&weight, COUNT_OF(values)), values, sizeof values);
    const kbit_matmul4_args *args = KBIT_ARGS(kbit_matmul4_args, .dtype = KBIT_F32, .m = 1, .n = 2,
                                              .k = 96, .x = upload_constant(ELEMENT_F32, 1.0, 96),
                                              .weight = &weight, .y = on_device(2, sizeof(float)));
    assert_ok(kbit_matmul4(device, args, NULL));
    const double sums[] = {64 * 1 + 32 * 2, 32 * 2 + 64 * 3};
    assert_memory_equal(download_as(ELEMENT_F32, args->y, 2), sums, sizeof sums);
}

static void dynamic_codes_keep_exact_zeros(void **state) {
    (void)state;
    double values[1000];
    const int64_t count = COUNT_OF(values);
    for (int i = 0; i < count; i++)
        values[i] = i % 2;
    const kbit_quantize8_args *encode =
        KBIT_ARGS(kbit_quantize8_args, .dtype = KBIT_F32, .count = count, .block_size = 4096,
                  .input = upload_as(ELEMENT_F32, values, count), .codes = on_device(count, 1),
                  .absmax = on_device(1, sizeof(float)));
    const kbit_dequantize8_args *decode =
        KBIT_ARGS(kbit_dequantize8_args, .dtype = KBIT_F32, .count = count, .block_size = 4096,
                  .codes = encode->codes, .absmax = encode->absmax,
                  .output = upload_constant(ELEMENT_F32, NAN, count));
    assert_ok(kbit_quantize8(device, encode, NULL));
    assert_ok(kbit_dequantize8(device, decode, NULL));
    assert_memory_equal(download_as(ELEMENT_F32, decode->output, count), values, sizeof values);
}

static void a_bad_block_size_lists_the_valid_ones(void **state) {
    (void)state;
    const int64_t sizes[] = {0, -1, INT64_MAX, INT64_MIN, 48, 16, 8192};
    const uint8_t untouched[BLOCK] = {0};
    kbit_quantize4_args *args =
        KBIT_ARGS(kbit_quantize4_args, .dtype = KBIT_F32, .type = KBIT_NF4, .count = BLOCK,
                  .input = upload_constant(ELEMENT_F32, 1.0, BLOCK), .codes = on_device(BLOCK, 1),
                  .absmax = on_device(BLOCK, sizeof(float)));
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        args->block_size = sizes[i];
        assert_refused(kbit_quantize4(device, args, NULL), "32");
        assert_non_null(strstr(kbit_last_error(), "4096"));
    }
    assert_memory_equal(download(args->codes, BLOCK, 1), untouched, BLOCK);
}

static void layers_of_odd_sizes_run_and_keep_their_bytes(void **state) {
    (void)state;
    const int64_t shapes[][3] = {{8, 272, 128}, {32, 64, 96}, {3, 272, 96}};
    for (int s = 0; s < COUNT_OF(shapes); s++) {
        const int64_t m = shapes[s][0];
        const int64_t n = shapes[s][1];
        const int64_t k = shapes[s][2];
        const kbit_weight4 weight = nf4_of(normal_values(n * k, 0.05), n * k);
        const void *stored = download(weight.codes, n * k / 2, 1);
        const double *x = normal_values(m * k, 1.0);
        const double *want = product_of(x, decoded(&weight, n * k), m, n, k);
        const kbit_matmul4_args *args = KBIT_ARGS(
            kbit_matmul4_args, .dtype = KBIT_BF16, .m = m, .n = n, .k = k,
            .x = upload_as(ELEMENT_BF16, x, m * k), .weight = &weight, .y = on_device(m * n, 2));
        assert_ok(kbit_matmul4(device, args, with_workspace(KBIT_OP_MATMUL4, args)));
        assert_near(relative_error(download_as(ELEMENT_BF16, args->y, m * n), want, m * n), 0.0,
                    product_tolerance(ELEMENT_BF16));
        assert_memory_equal(download(weight.codes, n * k / 2, 1), stored, (size_t)(n * k / 2));
    }
}

static void bytes_that_read_as_nans_survive_copies(void **state) {
    (void)state;
    const uint8_t packed[] = {0x81, 0x7f, 0xc1, 0xff};
    uint8_t converted[sizeof packed];
    void *copy = on_device(1, sizeof packed);
    assert_ok(kbit_copy(device, copy, upload(packed, 1, sizeof packed), sizeof packed, NULL));
    assert_memory_equal(download(copy, 1, sizeof packed), packed, sizeof packed);
    assert_ok(kbit_convert(converted, KBIT_BF16, packed, KBIT_BF16, 2));
    assert_memory_equal(converted, packed, sizeof packed);
}

static void host_scales_beside_gpu_codes_are_refused_by_name(void **state) {
    (void)state;
    kbit_device_info info = {.struct_size = sizeof info};
    assert_ok(kbit_device_get_info(device, &info));
    if (info.kind != KBIT_DEVICE_DISCRETE_GPU) {
        print_message("needs a GPU that cannot reach host memory\n");
        skip();
    }
    kbit_weight4 weight = nf4_of(normal_values(BLOCK, 1.0), BLOCK);
    weight.absmax = on_host(1, sizeof(float));
    const kbit_dequantize4_args *args =
        KBIT_ARGS(kbit_dequantize4_args, .dtype = KBIT_F32, .count = BLOCK, .weight = &weight,
                  .output = on_device(BLOCK, sizeof(float)));
    assert_refused(kbit_dequantize4(device, args, NULL), "absmax");
}

static void int8_takes_bf16_beyond_the_range_of_f16(void **state) {
    (void)state;
    const int64_t m = 8;
    const int64_t n = 96;
    const int64_t k = 128;
    const double *x = normal_values(m * k, 1e5);
    const double *w = normal_values(n * k, 0.5);
    const kbit_int8_quantize_args *weights =
        KBIT_ARGS(kbit_int8_quantize_args, .dtype = KBIT_BF16, .rows = n, .columns = k,
                  .x = upload_as(ELEMENT_BF16, w, n * k), .codes = on_device(n * k, 1),
                  .absmax = on_device(n, sizeof(float)));
    assert_ok(kbit_int8_quantize(device, weights, NULL));
    for (int threshold = 0; threshold <= 6; threshold += 6) {
        const kbit_int8_linear_args *args =
            KBIT_ARGS(kbit_int8_linear_args, .dtype = KBIT_BF16, .m = m, .n = n, .k = k,
                      .threshold = threshold, .x = upload_as(ELEMENT_BF16, x, m * k),
                      .w = weights->codes, .w_absmax = weights->absmax, .y = on_device(m * n, 2));
        assert_ok(kbit_int8_linear(device, args, with_workspace(KBIT_OP_INT8_LINEAR, args)));
        /* Each int8 factor costs about 0.6%. */
        assert_near(relative_error(download_as(ELEMENT_BF16, args->y, m * n),
                                   product_of(x, w, m, n, k), m * n),
                    0.0, 0.012);
    }
}

/* A first step on one tensor with fresh state. */
typedef struct {
    kbit_optimizer_step_args args;
    kbit_optimizer_tensor tensor;
} optimizer;

static optimizer *optimizer_for(kbit_rule rule, kbit_dtype dtype, int bits, int64_t count) {
    optimizer *o = on_host(1, sizeof *o);
    const int64_t halves = rule == KBIT_ADEMAMIX ? 2 : 1;
    const int64_t blocks = blocks_of(count, KBIT_STATE_BLOCK);
    o->tensor = (kbit_optimizer_tensor){.count = count,
                                        .param = upload_constant((element_type)dtype, 1.0, count),
                                        .grad = upload_constant((element_type)dtype, 1.0, count),
                                        .state1 = on_device(halves * count, (size_t)bits / 8),
                                        .state2 = on_device(count, (size_t)bits / 8),
                                        .absmax1 = on_device(halves * blocks, sizeof(float)),
                                        .absmax2 = on_device(blocks, sizeof(float))};
    o->args = *KBIT_ARGS(kbit_optimizer_step_args, .rule = rule, .dtype = dtype, .state_bits = bits,
                         .tensors = &o->tensor, .tensor_count = 1,
                         .tensor_stride = sizeof o->tensor, .step = 1, .lr = 0.1, .beta1 = 0.9,
                         .beta2 = 0.999, .beta3 = 0.9999, .alpha = 5.0, .eps = 1e-8);
    return o;
}

static void step(optimizer *o) {
    assert_ok(kbit_optimizer_step(device, &o->args, NULL));
    o->args.step++;
}

static double *parameters(const optimizer *o) {
    return download_as((element_type)o->args.dtype, o->tensor.param, o->tensor.count);
}

static void assert_parameters(const optimizer *o, double want) {
    const double *got = parameters(o);
    for (int64_t i = 0; i < o->tensor.count; i++)
        assert_near(got[i], element_round((element_type)o->args.dtype, want), 2e-7);
}

static void adamw_decays_before_the_update(void **state) {
    (void)state;
    FOR_EACH_DTYPE(dtype) {
        for (int bits = 8; bits <= 32; bits *= 4) {
            optimizer *o = optimizer_for(KBIT_ADAM, dtype, bits, 300);
            o->args.weight_decay = 0.5;
            step(o);
            assert_parameters(o, 0.85);
        }
    }
}

static void an_infinite_gradient_spoils_no_parameter(void **state) {
    (void)state;
    enum { COUNT = 600, BAD = 260 };
    optimizer *o = optimizer_for(KBIT_ADAM, KBIT_F32, 8, COUNT);
    const void *ones = o->tensor.grad;
    double *gradient = download_as(ELEMENT_F32, ones, COUNT);
    gradient[BAD] = INFINITY;
    o->tensor.grad = upload_as(ELEMENT_F32, gradient, COUNT);
    step(o);
    assert_near(parameters(o)[BAD], 1.0, 0.0);
    o->tensor.grad = ones;
    step(o);
    const double *got = parameters(o);
    /* The bad value starts afresh at step 2: u = (0.1 / 0.19) / sqrt(0.001 / 0.001999). */
    for (int i = 0; i < COUNT; i++)
        assert_near(got[i], i == BAD ? 0.925586 : 0.8, 1e-5);
}

/* In learning rates. */
static double largest_move(optimizer *o, const double *gradient) {
    const double *before = parameters(o);
    o->tensor.grad = upload_as(ELEMENT_F32, gradient, o->tensor.count);
    step(o);
    const double *after = parameters(o);
    double largest = 0.0;
    for (int64_t i = 0; i < o->tensor.count; i++)
        largest = fmax(largest, fabs(after[i] - before[i]));
    return largest / o->args.lr;
}

static void a_faint_gradient_beside_a_large_one_moves_little(void **state) {
    (void)state;
    enum { COUNT = 4096 + 100, SPACING = 64 };
    const kbit_rule rules[] = {KBIT_ADAM, KBIT_ADEMAMIX};
    double *gradient = on_host(COUNT, sizeof *gradient);
    for (int r = 0; r < COUNT_OF(rules); r++) {
        optimizer *o = optimizer_for(rules[r], KBIT_F32, 8, COUNT);
        for (int t = 0; t < 4; t++) {
            for (int i = 0; i < COUNT; i++)
                gradient[i] = i % SPACING == 0 ? 1.0 : i % SPACING == 1 && t == 0 ? 1e-4 : 0.0;
            assert_near(largest_move(o, gradient), 1.0, 0.01);
        }
    }
}

/* bitsandbytes, and kbit 0.1, store such states. */
static void a_lost_second_moment_gives_a_bounded_step(void **state) {
    (void)state;
    enum { COUNT = 4096 + 100 };
    const kbit_rule rules[] = {KBIT_ADAM, KBIT_ADEMAMIX};
    for (int r = 0; r < COUNT_OF(rules); r++) {
        optimizer *o = optimizer_for(rules[r], KBIT_F32, 8, COUNT);
        o->args.step = 10000;
        step(o);
        o->tensor.state2 = on_device(COUNT, 1);
        assert_near(largest_move(o, on_host(COUNT, sizeof(double))), 7.3, 0.1);
    }
}

static void simple_rules_step_bf16_with_32_bit_state(void **state) {
    (void)state;
    const kbit_rule rules[] = {KBIT_MOMENTUM, KBIT_RMSPROP, KBIT_ADAGRAD, KBIT_LARS};
    const double results[] = {0.9, 1.0 - 0.1 / sqrt(0.1), 0.9, 0.95};
    for (int i = 0; i < COUNT_OF(rules); i++) {
        optimizer *o = optimizer_for(rules[i], KBIT_BF16, 32, 300);
        o->args.max_unorm = rules[i] == KBIT_LARS ? 0.5 : 0.0;
        step(o);
        assert_parameters(o, results[i]);
    }
}

static void ademamix_with_8_bits_tracks_32_bits(void **state) {
    (void)state;
    enum { COUNT = 8292, STEPS = 20 };
    optimizer *pair[] = {optimizer_for(KBIT_ADEMAMIX, KBIT_F32, 8, COUNT),
                         optimizer_for(KBIT_ADEMAMIX, KBIT_F32, 32, COUNT)};
    for (int t = 0; t < STEPS; t++) {
        const void *gradient = upload_as(ELEMENT_F32, normal_values(COUNT, 0.1), COUNT);
        for (int i = 0; i < 2; i++) {
            pair[i]->args.beta3 = 0.95; /* so that the slow average matters within these steps */
            pair[i]->tensor.grad = gradient;
            step(pair[i]);
        }
    }
    double *moves[] = {parameters(pair[0]), parameters(pair[1])};
    for (int i = 0; i < 2 * COUNT; i++)
        moves[i % 2][i / 2] -= 1.0;
    const int tail = COUNT / KBIT_STATE_BLOCK * KBIT_STATE_BLOCK;
    assert_near(relative_error(moves[0], moves[1], COUNT), 0.0, 0.05);
    assert_near(relative_error(moves[0] + tail, moves[1] + tail, COUNT - tail), 0.0, 0.05);
}

static void ademamix_refuses_half_its_state(void **state) {
    (void)state;
    optimizer *o = optimizer_for(KBIT_ADEMAMIX, KBIT_F32, 32, 300);
    o->tensor.state1_count = o->tensor.count;
    assert_refused(kbit_optimizer_step(device, &o->args, NULL), "state1");
    assert_parameters(o, 1.0);
}

static void only_stochastic_rounding_keeps_tiny_steps(void **state) {
    (void)state;
    enum { COUNT = 4096, STEPS = 100 };
    for (int stochastic = 0; stochastic < 2; stochastic++) {
        optimizer *o = optimizer_for(KBIT_ADAM, KBIT_BF16, 32, COUNT);
        o->args.lr = 1e-4;
        o->args.flags = stochastic ? KBIT_STEP_STOCHASTIC_ROUNDING : 0;
        while (o->args.step <= STEPS)
            step(o);
        const double *got = parameters(o);
        double sum = 0.0;
        for (int i = 0; i < COUNT; i++)
            sum += got[i];
        /* The mean's standard deviation is 1e-4. */
        assert_near(sum / COUNT, stochastic ? 0.99 : 1.0, stochastic ? 5e-4 : 0.0);
    }
}

static void a_step_sees_the_gradient_written_on_its_stream(void **state) {
    (void)state;
    enum { COUNT = 4096, SLOW_BYTES = 32 << 20, SLOW_FILLS = 16 };
    optimizer *o = optimizer_for(KBIT_ADAM, KBIT_F32, 8, COUNT);
    const void *fresh = upload_constant(ELEMENT_F32, -1.0, COUNT);
    void *ballast = on_device(SLOW_BYTES, 1);
    kbit_stream stream = NULL;
    assert_ok(kbit_stream_create(device, &stream));
    assert_ok(kbit_stream_synchronize(device, NULL));
    for (int i = 0; i < SLOW_FILLS; i++)
        assert_ok(kbit_fill(device, ballast, 0, SLOW_BYTES, stream));
    assert_ok(kbit_copy(device, (void *)o->tensor.grad, fresh, COUNT * sizeof(float), stream));
    assert_ok(kbit_optimizer_step(device, &o->args, KBIT_ARGS(kbit_exec, .stream = stream)));
    assert_ok(kbit_stream_synchronize(device, stream));
    kbit_stream_destroy(device, stream);
    assert_parameters(o, 1.1);
}

/* 256 + 1 is not a bf16, so a sum that is rounded before y is added comes to 0. */
static void an_accumulated_product_is_rounded_once(void **state) {
    (void)state;
    const kbit_matmul_args *args =
        KBIT_ARGS(kbit_matmul_args, .dtype = KBIT_BF16, .m = 1, .n = 1, .k = 2,
                  .x = upload_as(ELEMENT_BF16, (double[]){256, 1}, 2),
                  .w = upload_constant(ELEMENT_BF16, 1, 2),
                  .y = upload_constant(ELEMENT_BF16, -256, 1), .flags = KBIT_MATMUL_ACCUMULATE);
    assert_ok(kbit_matmul(device, args, with_workspace(KBIT_OP_MATMUL, args)));
    assert_near(*download_as(ELEMENT_BF16, args->y, 1), 1, 0);
}

static double *product_by(kbit_op op, const void *args, const void *y, int64_t count,
                          uint32_t route) {
    kbit_exec exec = {sizeof exec, .flags = route};
    kbit_plan plan = {.struct_size = sizeof plan};
    kbit_graph *graph;
    if (kbit_stream_create(device, &exec.stream) != KBIT_OK || !exec.stream)
        skip();
    exec.workspace_bytes = (size_t)80 << 20;
    exec.workspace = on_device(1, exec.workspace_bytes);
    assert_ok(kbit_fill(device, (void *)y, FILL_NAN, (size_t)count * sizeof(uint16_t), NULL));
    assert_ok(kbit_stream_synchronize(device, NULL));
    assert_ok(kbit_graph_begin(device, exec.stream));
    assert_ok(kbit_run(device, op, args, &exec));
    assert_ok(kbit_graph_end(device, exec.stream, &graph));
    assert_ok(kbit_graph_launch(graph, exec.stream));
    assert_ok(kbit_stream_synchronize(device, exec.stream));
    assert_ok(kbit_query(device, op, args, &exec, &plan));
    print_message("%s ran on %s\n", kbit_op_name(op), plan.kernel);
    kbit_graph_destroy(graph);
    kbit_stream_destroy(device, exec.stream);
    return download_as(ELEMENT_F16, y, count);
}

static void assert_routes_agree(kbit_op op, const void *args, const void *y, int64_t count) {
    const double *by_vendor = product_by(op, args, y, count, KBIT_EXEC_PREFER_VENDOR);
    const double *fused = product_by(op, args, y, count, KBIT_EXEC_NO_VENDOR);
    assert_near(relative_error(by_vendor, fused, count), 0, product_tolerance(ELEMENT_F16));
}

/* The harness's weights all fit one panel. The first product here is also the first that needs the
 * vendor's library, which must then load during the capture. */
static void the_vendor_route_joins_its_panels(void **state) {
    (void)state;
    const int64_t m = 40, n = 4099, k = 8200, tall = 3700;
    kbit_device_info info = {.struct_size = sizeof info};
    assert_ok(kbit_device_get_info(device, &info));
    if (strcmp(info.backend, "cuda") != 0) {
        print_message("needs a GPU of NVIDIA's\n");
        skip();
    }
    uint64_t *bits = on_host(n * k, 1);
    random_stream random = {1};
    for (int64_t i = 0; i < n * k / 8; i++)
        bits[i] = random_bits(&random);
    const void *codes = upload(bits, n * k, 1);
    const float *scales = upload_as(ELEMENT_F32, normal_values(n * k / 32, 0.01), n * k / 32);
    const void *x = upload_as(ELEMENT_F16, normal_values(m * k, 1), m * k);
    void *y = on_device(tall * (n + 1), sizeof(uint16_t));
    const kbit_weight4 weights[] = {
        {sizeof *weights, KBIT_NF4, .block_size = BLOCK, codes, scales},
        {sizeof *weights, KBIT_INT4, .block_size = 128, codes, .row_length = k, scales, KBIT_F32}};
    for (int i = 0; i < COUNT_OF(weights); i++) {
        assert_routes_agree(
            KBIT_OP_MATMUL4,
            KBIT_ARGS(kbit_matmul4_args, KBIT_F16, .m = m, n, k, x, .weight = &weights[i], .y = y),
            y, m * n);
        assert_routes_agree(KBIT_OP_MATMUL4_BACKWARD,
                            KBIT_ARGS(kbit_matmul4_backward_args, KBIT_F16, .m = m, n, k, x,
                                      .weight = &weights[i], y),
                            y, m * k);
    }
    assert_routes_agree(KBIT_OP_INT8_LINEAR,
                        KBIT_ARGS(kbit_int8_linear_args, KBIT_F16, .m = tall, .n = n + 1, .k = 64,
                                  .threshold = 3.2, .x = x, .w = codes, .w_absmax = scales, .y = y),
                        y, tall * (n + 1));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_vendor_route_joins_its_panels),
        cmocka_unit_test(an_odd_count_is_padded_with_the_code_of_zero),
        cmocka_unit_test(zeros_come_back_as_zeros),
        cmocka_unit_test(blocks_run_across_rows),
        cmocka_unit_test(dynamic_codes_keep_exact_zeros),
        cmocka_unit_test(a_bad_block_size_lists_the_valid_ones),
        cmocka_unit_test(layers_of_odd_sizes_run_and_keep_their_bytes),
        cmocka_unit_test(bytes_that_read_as_nans_survive_copies),
        cmocka_unit_test(host_scales_beside_gpu_codes_are_refused_by_name),
        cmocka_unit_test(an_accumulated_product_is_rounded_once),
        cmocka_unit_test(int8_takes_bf16_beyond_the_range_of_f16),
        cmocka_unit_test(adamw_decays_before_the_update),
        cmocka_unit_test(an_infinite_gradient_spoils_no_parameter),
        cmocka_unit_test(a_faint_gradient_beside_a_large_one_moves_little),
        cmocka_unit_test(a_lost_second_moment_gives_a_bounded_step),
        cmocka_unit_test(simple_rules_step_bf16_with_32_bit_state),
        cmocka_unit_test(ademamix_with_8_bits_tracks_32_bits),
        cmocka_unit_test(ademamix_refuses_half_its_state),
        cmocka_unit_test(only_stochastic_rounding_keeps_tiny_steps),
        cmocka_unit_test(a_step_sees_the_gradient_written_on_its_stream),
    };
    return cmocka_run_group_tests_name("values", tests, open_device, close_device);
}
