/* Programs and plugins built against newer and older headers. */
#include <string.h>

#include "tests/core/fixture.h"

#define NEWER(type)                                                                                \
    struct {                                                                                       \
        type known;                                                                                \
        uint64_t added;                                                                            \
    }

static kbit_device *cpu_device(void) {
    return open_device(new_context(OPTIONS()), "cpu");
}

static void newer_fields_must_be_zero(void **state) {
    (void)state;
    kbit_device *device = cpu_device();
    float y = 5;
    NEWER(kbit_weight4) weight = {.known = {sizeof weight, KBIT_NF4, .block_size = 64}};
    NEWER(kbit_matmul4_args)
    args = {.known = {sizeof args, KBIT_F32, .m = 1, .n = 1, .weight = &weight.known, .y = &y}};
    NEWER(kbit_exec) exec = {.known.struct_size = sizeof exec};
    uint64_t *const added[] = {&weight.added, &args.added, &exec.added};
    const char *const names[] = {"weight.struct_size", "args.struct_size", "exec.struct_size"};
    for (size_t i = 0; i < COUNT_OF(added); i++) {
        *added[i] = UINT64_C(1) << 63;
        assert_refused(kbit_matmul4(device, &args.known, &exec.known), names[i]);
        *added[i] = 0;
    }
    assert_true(y == 5);
    assert_ok(kbit_matmul4(device, &args.known, &exec.known));
    assert_true(y == 0);

    NEWER(kbit_context_options) options = {{.struct_size = sizeof options}, 1};
    kbit_context *context;
    assert_refused(kbit_context_create(&options.known, &context), "use a newer libkbit");
}

static void newer_array_elements(void **state) {
    (void)state;
    float param[2] = {1, 1}, grad = 1, momentum[2] = {0};
    NEWER(kbit_optimizer_tensor)
    tensors[2] = {{{1, &param[0], &grad, .state1 = &momentum[0]}, 0},
                  {{1, &param[1], &grad, .state1 = &momentum[1]}, 1}};
    const kbit_optimizer_step_args *args =
        KBIT_ARGS(kbit_optimizer_step_args, .rule = KBIT_MOMENTUM, .dtype = KBIT_F32,
                  .state_bits = 32, .tensors = &tensors[0].known, .tensor_count = 2,
                  .tensor_stride = sizeof *tensors, .step = 1, .lr = 0.25);
    kbit_device *device = cpu_device();
    assert_refused(kbit_optimizer_step(device, args, NULL), "tensors[1] sets a field past");
    assert_true(param[0] == 1);
    tensors[1].added = 0;
    assert_ok(kbit_optimizer_step(device, args, NULL));
    assert_true(param[0] == 0.75F && param[1] == 0.75F);
}

static void older_structs_end_early(void **state) {
    (void)state;
    kbit_device *device = cpu_device();
    int32_t product[2] = {5, 5};
    kbit_int8_matmul_args args = {offsetof(kbit_int8_matmul_args, ld_product), .m = 2, .n = 1,
                                  .product = product, .ld_product = -1};
    const kbit_exec exec = {offsetof(kbit_exec, num_threads), .num_threads = -1, .flags = ~0U};
    assert_ok(kbit_int8_matmul(device, &args, &exec));
    assert_true(product[0] == 0 && product[1] == 0);

    static const size_t implausible[] = {0, 4, 81, SIZE_MAX - 7};
    for (size_t i = 0; i < COUNT_OF(implausible); i++) {
        args.struct_size = implausible[i];
        assert_refused(kbit_int8_matmul(device, &args, NULL), "set it to the struct's sizeof");
    }
}

static void outputs_are_filled_to_their_size(void **state) {
    (void)state;
    kbit_device *device = cpu_device();
    kbit_device_info older = {offsetof(kbit_device_info, name), .name = "untouched"};
    assert_ok(kbit_device_get_info(device, &older));
    assert_string_equal(older.backend, "cpu");
    assert_string_equal(older.name, "untouched");
    assert_int_equal(older.struct_size, offsetof(kbit_device_info, name));

    NEWER(kbit_device_info) newer = {{.struct_size = sizeof newer}, 1};
    assert_ok(kbit_device_get_info(device, &newer.known));
    assert_string_equal(newer.known.tiers[0], "portable");
    assert_int_equal(newer.added, 0);
    assert_int_equal(newer.known.struct_size, sizeof newer);
}

static kbit_route route_of_last_op(void) {
    kbit_device *device = open_device(new_context(OPTIONS()), "fake");
    float values[3] = {0};
    const kbit_optimizer_tensor tensor = {1, &values[0], &values[1], .state1 = &values[2]};
    kbit_plan plan = {.struct_size = sizeof plan};
    assert_ok(kbit_optimizer_step_query(
        device,
        KBIT_ARGS(kbit_optimizer_step_args, .rule = KBIT_LION, .dtype = KBIT_F32, .state_bits = 32,
                  .tensors = &tensor, .tensor_count = 1, .tensor_stride = sizeof tensor, .step = 1),
        NULL, &plan));
    return plan.route;
}

static void op_tables_of_other_sizes(void **state) {
    (void)state;
    fake_settings *fake = add_fake();
    fake->ops = OP_BIT(OPTIMIZER_STEP);
    fake->host_memory = true;
    fake->extra_bytes = 3 * sizeof(void *);
    assert_int_equal(route_of_last_op(), KBIT_ROUTE_NATIVE);
    assert_false(fake->saw_dirty_padding);
    fake->extra_bytes = -(KBIT_OP_COUNT - KBIT_OP_OPTIMIZER_STEP) * (int)sizeof(void *);
    assert_int_equal(route_of_last_op(), KBIT_ROUTE_STAGED);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(newer_fields_must_be_zero), FIXTURE_TEST(newer_array_elements),
        FIXTURE_TEST(older_structs_end_early),   FIXTURE_TEST(outputs_are_filled_to_their_size),
        FIXTURE_TEST(op_tables_of_other_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
