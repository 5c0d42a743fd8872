/* Every field of every op is spoilt in turn. The call must be refused by that field's name, as a
 * query and as a run, before anything is copied or run. The device is the fake, whose memory the
 * host cannot touch. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "tests/core/fixture.h"

enum { SIDE = 8, BLOCK = 32, BUFFER_BYTES = 1024, BUFFERS = 256 };

typedef enum { SIZE, LEADING, CONSTANT, RESERVED, REAL, BYTES, VALUES, OPTIONAL } field_kind;

typedef struct {
    const char *name;
    void *address;
    field_kind kind;
} field;

#define F(kind, name)                                                                              \
    { #name, (void *)&a.name, kind }
#define SHAPE F(SIZE, m), F(SIZE, n), F(SIZE, k)
#define MATRIX(kind, name) F(kind, name), F(LEADING, ld_##name)
#define TYPED F(CONSTANT, dtype), F(RESERVED, reserved)
#define PLAIN_WEIGHT                                                                               \
    {"weight.codes", (void *)&weight.codes, BYTES}, {                                              \
        "weight.absmax", (void *)&weight.absmax, VALUES                                            \
    }

/* Fills in valid values for the listed fields, then spoils each. */
#define SPOIL_EACH(constant, ...)                                                                  \
    spoil_each(KBIT_OP_##constant, &a, (const field[]){__VA_ARGS__, {0}})

static kbit_device *device;
static fake_settings *fake;
static char *memory;
static size_t buffers_taken;
static kbit_weight4 weight;

static int setup(void **state) {
    const int status = fixture_setup(state);
    fake = add_fake();
    device = open_device(new_context(OPTIONS()), "fake");
    memory = on_device(device, NULL, (size_t)BUFFER_BYTES * BUFFERS);
    buffers_taken = 0;
    weight = *KBIT_ARGS(kbit_weight4, .type = KBIT_NF4, .block_size = BLOCK);
    return status;
}

static void *buffer(void) {
    assert_true(buffers_taken < BUFFERS);
    return memory + BUFFER_BYTES * buffers_taken++;
}

static void expect_refusal(kbit_op op, const void *args, const char *text) {
    const int copies = fake->copies;
    assert_refused(kbit_query(device, op, args, NULL, KBIT_ARGS(kbit_plan, NULL)), text);
    assert_refused(kbit_run(device, op, args, NULL), text);
    assert_ptr_equal(strstr(kbit_last_error(), kbit_op_name(op)), kbit_last_error());
    assert_contains(kbit_last_error(), "; ");
    assert_int_equal(fake->copies, copies);
}

static void expect_with(kbit_op op, const void *args, void *address, const void *bad, size_t size,
                        const char *text) {
    uint64_t good;
    memcpy(&good, address, size);
    memcpy(address, bad, size);
    expect_refusal(op, args, text);
    memcpy(address, &good, size);
}

#define EXPECT_AS(type, value, format)                                                             \
    (snprintf(text, sizeof text, "%s is " format, spoilt->name),                                   \
     expect_with(op, args, spoilt->address, &(type){value}, sizeof(type), text))

static void spoil_pointer(kbit_op op, const void *args, const field *spoilt) {
    char text[64];
    char *good;
    memcpy(&good, spoilt->address, sizeof good);
    if (spoilt->kind != OPTIONAL)
        EXPECT_AS(void *, NULL, "NULL");
    if (spoilt->kind != BYTES) {
        EXPECT_AS(void *, good + 1, "0x");
        assert_contains(kbit_last_error(), "misaligned");
    }
    EXPECT_AS(void *, &weight, "0x");
    assert_contains(kbit_last_error(), "which fake:0 cannot reach");
}

static void spoil(kbit_op op, const void *args, const field *spoilt) {
    char text[64];
    switch (spoilt->kind) {
    case LEADING:
        EXPECT_AS(int64_t, SIDE - 1, "7");
        /* fall through */
    case SIZE:
        EXPECT_AS(int64_t, -1, "-1");
        EXPECT_AS(int64_t, INT64_MIN, "-9223372036854775808");
        EXPECT_AS(int64_t, INT64_MAX, "9223372036854775807");
        break;
    case CONSTANT:
    case RESERVED:
        EXPECT_AS(int32_t, 77, "77");
        break;
    case REAL:
        EXPECT_AS(double, -0.5, "-0.5");
        EXPECT_AS(double, NAN, "nan");
        EXPECT_AS(double, 1e39, "1e+39");
        break;
    default:
        spoil_pointer(op, args, spoilt);
    }
}

static void spoil_each(kbit_op op, const void *args, const field *fields) {
    for (const field *each = fields; each->name; each++) {
        if (each->kind == SIZE)
            *(int64_t *)each->address = SIDE;
        else if (each->kind == CONSTANT)
            *(int32_t *)each->address = 1;
        else if (each->kind == REAL)
            *(double *)each->address = 0.5;
        else if (each->kind >= BYTES)
            memcpy(each->address, &(void *){buffer()}, sizeof(void *));
    }
    assert_ok(kbit_run(device, op, args, NULL));
    for (const field *each = fields; each->name; each++)
        spoil(op, args, each);
    expect_refusal(op, NULL, "args is NULL");
    assert_refused(kbit_run(NULL, op, args, NULL), "device is NULL");
}

#define EXPECT(constant, lvalue, value, text)                                                      \
    expect_with(KBIT_OP_##constant, &a, (void *)&(lvalue), &(__typeof__(lvalue)){value},           \
                sizeof(__typeof__(lvalue)), text)

static void quantize4(void **state) {
    (void)state;
    kbit_quantize4_args a = {sizeof a, .block_size = BLOCK, .scale_codes = buffer()};
    SPOIL_EACH(QUANTIZE4, F(CONSTANT, dtype), F(CONSTANT, type), F(SIZE, count), F(VALUES, input),
               F(BYTES, codes), F(VALUES, nested_absmax), F(VALUES, nested_offset),
               F(OPTIONAL, nonfinite_blocks));
    a.scale_codes = NULL;
    SPOIL_EACH(QUANTIZE4, F(VALUES, absmax));
    static const int64_t sizes[] = {0, -1, 16, 48, 8192, INT64_MIN};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        EXPECT(QUANTIZE4, a.block_size, sizes[i], "use 32, 64, 128, 256, 512, 1024, 2048 or 4096");
    EXPECT(QUANTIZE4, a.dtype, 0, "dtype is 0; use KBIT_F32");
    EXPECT(QUANTIZE4, a.codes, (uint8_t *)a.input + 31, "overlaps input");
    EXPECT(QUANTIZE4, a.count, INT64_C(1) << 56, "overflows");
}

static void dequantize4(void **state) {
    (void)state;
    kbit_dequantize4_args a = {sizeof a, .weight = &weight};
    SPOIL_EACH(DEQUANTIZE4, TYPED, F(SIZE, count), F(SIZE, first), F(VALUES, output), PLAIN_WEIGHT,
               {"weight.type", &weight.type, CONSTANT});
    EXPECT(DEQUANTIZE4, a.weight, NULL, "weight is NULL");
    EXPECT(DEQUANTIZE4, weight.block_size, 0, "weight.block_size is 0");
    weight.absmax = NULL;
    weight.scale_codes = buffer();
    SPOIL_EACH(DEQUANTIZE4, {"weight.nested_absmax", (void *)&weight.nested_absmax, VALUES},
               {"weight.device_nested_offset", (void *)&weight.device_nested_offset, OPTIONAL});
    const kbit_codebook *other;
    assert_ok(kbit_codebook_standard(device, KBIT_CODEBOOK_FP4, &other));
    EXPECT(DEQUANTIZE4, weight.nested_codebook, other,
           "nested_codebook has 16 values; use one with 256");
    assert_ok(kbit_codebook_standard(open_device(kbit_device_context(device), "cpu"),
                                     KBIT_CODEBOOK_NF4, &other));
    EXPECT(DEQUANTIZE4, weight.codebook, other, "weight.codebook was made for another device");
}

static void mxfp4(void **state) {
    (void)state;
    kbit_dequantize4_args a = {sizeof a, .weight = &weight};
    weight = *KBIT_ARGS(kbit_weight4, .type = KBIT_MXFP4, .block_size = 32);
    SPOIL_EACH(DEQUANTIZE4, TYPED, F(SIZE, count), F(VALUES, output),
               {"weight.codes", (void *)&weight.codes, BYTES},
               {"weight.scale_codes", (void *)&weight.scale_codes, BYTES});
    EXPECT(DEQUANTIZE4, weight.block_size, 64, "weight.block_size is 64; use 32");
    EXPECT(DEQUANTIZE4, weight.absmax, buffer(), "are weight.scale_codes alone");
    EXPECT(DEQUANTIZE4, weight.nested_offset, 1, "are weight.scale_codes alone");
    expect_refusal(KBIT_OP_QUANTIZE4,
                   KBIT_ARGS(kbit_quantize4_args, KBIT_F32, KBIT_MXFP4, .block_size = 32),
                   "does not write");
}

#define PART(kind, name)                                                                           \
    { "weight." #name, (void *)&weight.name, kind }

static void formats_with_float_scales(void **state) {
    (void)state;
    static const kbit_type4 types[] = {KBIT_INT8, KBIT_FP8, KBIT_INT4};
    kbit_matmul4_args a = {sizeof a, .weight = &weight};
    const kbit_codebook *other;
    assert_ok(kbit_codebook_standard(device, KBIT_CODEBOOK_NF4, &other));
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        weight = *KBIT_ARGS(kbit_weight4, .type = types[i], .block_size = 3, .row_length = SIDE);
        SPOIL_EACH(MATMUL4, TYPED, SHAPE, MATRIX(VALUES, x), MATRIX(VALUES, y), PART(BYTES, codes),
                   PART(VALUES, scales), PART(CONSTANT, scale_dtype));
        EXPECT(MATMUL4, weight.block_size, 0, "weight.block_size is 0; use any positive size");
        EXPECT(MATMUL4, weight.scale_dtype, 0, "weight.scale_dtype is 0");
        EXPECT(MATMUL4, weight.row_length, 0, "weight.row_length is 0");
        EXPECT(MATMUL4, weight.row_length, -2, "weight.row_length is -2");
        EXPECT(MATMUL4, weight.row_length, INT64_MAX - 1, "length from 1 to 1073741824");
        EXPECT(MATMUL4, weight.row_length, 4, "weight.row_length is 4; use k, which is 8");
        EXPECT(MATMUL4, weight.row_length, 7, types[i] == KBIT_INT4 ? "an even length" : "use k");
        EXPECT(MATMUL4, weight.absmax, buffer(), "are weight.scales alone");
        EXPECT(MATMUL4, weight.nested_offsets, buffer(), "are weight.scales alone");
        EXPECT(MATMUL4, weight.scale_codes, buffer(), "weight.scale_codes is set, which");
        EXPECT(MATMUL4, weight.factors, buffer(), "weight.factors is set, which");
        EXPECT(MATMUL4, weight.factor_per_row, 1, "weight.factor_per_row is set, which");
        EXPECT(MATMUL4, weight.codebook, other, "weight.codebook is set, which");
        EXPECT(MATMUL4, weight.nested_codebook, other, "weight.nested_codebook is set, which");
        EXPECT(MATMUL4, weight.zero_points, (const uint8_t *)&weight,
               types[i] == KBIT_INT4 ? "cannot reach" : "weight.zero_points is set, which");
        expect_refusal(KBIT_OP_QUANTIZE4,
                       KBIT_ARGS(kbit_quantize4_args, KBIT_F32, types[i], .block_size = 32),
                       "does not write");
    }
}

static void nvfp4(void **state) {
    (void)state;
    kbit_dequantize4_args a = {sizeof a, .weight = &weight};
    weight = *KBIT_ARGS(kbit_weight4, .type = KBIT_NVFP4, .block_size = 16, .row_length = 2);
    SPOIL_EACH(DEQUANTIZE4, TYPED, F(SIZE, count), F(VALUES, output), PART(BYTES, codes),
               PART(BYTES, scale_codes), PART(OPTIONAL, factors));
    EXPECT(DEQUANTIZE4, weight.block_size, 32, "weight.block_size is 32; use 16");
    EXPECT(DEQUANTIZE4, weight.factor_per_row, 2, "weight.factor_per_row is 2; use 0 or 1");
    EXPECT(DEQUANTIZE4, weight.row_length, 3, "use an even length");
    EXPECT(DEQUANTIZE4, weight.scales, buffer(), "weight.scales is set, which NVFP4 does not have");
    EXPECT(DEQUANTIZE4, weight.scale_dtype, KBIT_F16, "weight.scale_dtype is set");
    EXPECT(DEQUANTIZE4, weight.zero_points, buffer(), "weight.zero_points is set");
    EXPECT(DEQUANTIZE4, weight.nested_absmax, buffer(), "are weight.scale_codes alone");
    /* Four rows have four factors, of which the last would lie in the output. */
    a.output = buffer();
    weight.factors = (float *)a.output - 3;
    assert_ok(kbit_dequantize4(device, &a, NULL));
    EXPECT(DEQUANTIZE4, weight.factor_per_row, 1, "overlaps");
}

static void flat_formats_have_no_row_fields(void **state) {
    (void)state;
    kbit_dequantize4_args a = {sizeof a, .weight = &weight};
    SPOIL_EACH(DEQUANTIZE4, TYPED, F(SIZE, count), F(VALUES, output), PLAIN_WEIGHT);
    EXPECT(DEQUANTIZE4, weight.row_length, SIDE, "weight.row_length is set, which NF4 does not");
    EXPECT(DEQUANTIZE4, weight.scales, buffer(), "weight.scales is set");
    EXPECT(DEQUANTIZE4, weight.scale_dtype, KBIT_F32, "weight.scale_dtype is set");
    EXPECT(DEQUANTIZE4, weight.factors, buffer(), "weight.factors is set");
    EXPECT(DEQUANTIZE4, weight.zero_points, buffer(), "weight.zero_points is set");
}

static void codec8(void **state) {
    (void)state;
    float values[256] = {1.0F};
    const kbit_codebook *unsorted;
    assert_ok(kbit_codebook_create(device, values, COUNT_OF(values), &unsorted));
    {
        kbit_quantize8_args a = {sizeof a, .block_size = INT64_MAX};
        SPOIL_EACH(QUANTIZE8, TYPED, F(SIZE, count), F(VALUES, input), F(BYTES, codes),
                   F(VALUES, absmax));
        EXPECT(QUANTIZE8, a.block_size, 0, "block_size is 0");
        EXPECT(QUANTIZE8, a.codebook, unsorted, "codebook is not in rising order");
    }
    kbit_dequantize8_args a = {sizeof a, .block_size = 3, .codebook = unsorted};
    SPOIL_EACH(DEQUANTIZE8, TYPED, F(SIZE, count), F(BYTES, codes), F(VALUES, absmax),
               F(VALUES, output));
    EXPECT(DEQUANTIZE8, a.block_size, -1, "block_size is -1");
    kbit_codebook_destroy(unsorted);
}

static void products(void **state) {
    (void)state;
    {
        kbit_matmul_args a = {.struct_size = sizeof a};
        SPOIL_EACH(MATMUL, F(CONSTANT, dtype), F(CONSTANT, layout), SHAPE, MATRIX(VALUES, x),
                   MATRIX(VALUES, w), F(OPTIONAL, bias), MATRIX(VALUES, y));
        EXPECT(MATMUL, a.ld_x, INT64_C(1) << 55, "x has 8 rows of 36028797018963968 values");
        EXPECT(MATMUL, a.flags, 2, "flags is 0x2; use KBIT_MATMUL_ACCUMULATE or 0");
    }
    {
        kbit_matmul4_backward_args a = {sizeof a, .weight = &weight};
        SPOIL_EACH(MATMUL4_BACKWARD, TYPED, SHAPE, MATRIX(VALUES, dy), MATRIX(VALUES, dx),
                   PLAIN_WEIGHT);
    }
    kbit_matmul4_args a = {sizeof a, .weight = &weight};
    SPOIL_EACH(MATMUL4, TYPED, SHAPE, MATRIX(VALUES, x), F(OPTIONAL, bias), MATRIX(VALUES, y),
               PLAIN_WEIGHT);
    EXPECT(MATMUL4, a.y, (void *)a.x, "overlaps x");
    a.k = INT64_C(1) << 32;
    EXPECT(MATMUL4, a.n, a.k, "n * k is 4294967296 * 4294967296, which overflows");
}

static void low_rank_terms(void **state) {
    (void)state;
    {
        kbit_matmul4_backward_args a = {sizeof a, .weight = &weight};
        SPOIL_EACH(MATMUL4_BACKWARD, TYPED, SHAPE, MATRIX(VALUES, dy), MATRIX(VALUES, dx),
                   PLAIN_WEIGHT, F(SIZE, rank), MATRIX(VALUES, low), MATRIX(VALUES, down));
        EXPECT(MATMUL4_BACKWARD, a.rank, 0, "is set, and rank is 0");
    }
    kbit_matmul4_args a = {sizeof a, .weight = &weight};
    SPOIL_EACH(MATMUL4, TYPED, SHAPE, MATRIX(VALUES, x), MATRIX(VALUES, y), PLAIN_WEIGHT,
               F(SIZE, rank), MATRIX(VALUES, low), MATRIX(VALUES, up));
    EXPECT(MATMUL4, a.rank, 0, "is set, and rank is 0");
    EXPECT(MATMUL4, a.low, a.y, "overlaps y");
}

static void several_products(void **state) {
    (void)state;
    weight.codes = buffer();
    weight.absmax = buffer();
    const kbit_matmul4_args first = {
        sizeof first,      KBIT_F32,      .m = SIDE,        SIDE, SIDE, buffer(),
        .weight = &weight, .y = buffer(), (int64_t)2 * SIDE};
    kbit_matmul4_args second = first;
    const kbit_matmul4_args *products[] = {&first, &second};
    kbit_matmul4_multi_args a = {sizeof a, 2, products};
    second.y = (float *)first.y + SIDE;
    second.ld_x = SIDE; /* which is what 0 stands for */
    assert_ok(kbit_matmul4_multi(device, &a, NULL));
    EXPECT(MATMUL4_MULTI, a.count, -1, "count is -1; use 0 to 4 products");
    EXPECT(MATMUL4_MULTI, a.count, KBIT_MOST_PRODUCTS + 1, "count is 5");
    EXPECT(MATMUL4_MULTI, a.products, NULL, "products is NULL");
    EXPECT(MATMUL4_MULTI, products[1], NULL, "products[1]: args is NULL");
    EXPECT(MATMUL4_MULTI, second.n, -1, "products[1]: n is -1");
    EXPECT(MATMUL4_MULTI, second.dtype, KBIT_F16, "use one input");
    EXPECT(MATMUL4_MULTI, second.m, 1, "use one input");
    EXPECT(MATMUL4_MULTI, second.k, 2, "use one input");
    EXPECT(MATMUL4_MULTI, second.x, buffer(), "use one input");
    EXPECT(MATMUL4_MULTI, second.ld_x, SIDE + 1, "use one input");
    EXPECT(MATMUL4_MULTI, second.y, (float *)first.y + SIDE - 1, "overlaps y of another product");
    EXPECT(MATMUL4_MULTI, second.bias, first.y, "overlaps y of another product");
}

static void gather(void **state) {
    (void)state;
    kbit_gather_columns_args a = {.struct_size = sizeof a};
    SPOIL_EACH(GATHER_COLUMNS, TYPED, F(SIZE, m), F(SIZE, columns), MATRIX(VALUES, x),
               F(VALUES, order), MATRIX(VALUES, y), F(SIZE, groups), F(VALUES, offsets));
    EXPECT(GATHER_COLUMNS, a.groups, 0, "offsets is set, and groups is 0");
    EXPECT(GATHER_COLUMNS, a.y, (void *)a.x, "overlaps x");

    kbit_device *cpu = open_device(kbit_device_context(device), "cpu");
    for (int32_t bad = -1; bad <= 2; bad += 3) {
        float y[2] = {5, 5};
        assert_refused(
            kbit_gather_columns(cpu,
                                KBIT_ARGS(kbit_gather_columns_args, KBIT_F32, .m = 1, 2,
                                          (float[2]){0}, .order = (int32_t[]){0, bad}, y),
                                NULL),
            "order[1] is ");
        assert_true(y[0] == 5 && y[1] == 5);
    }
}

static void grouped_products(void **state) {
    (void)state;
    {
        kbit_matmul4_grouped_backward_args a = {sizeof a, .weight = &weight};
        SPOIL_EACH(MATMUL4_GROUPED_BACKWARD, TYPED, SHAPE, F(SIZE, groups), F(VALUES, offsets),
                   MATRIX(VALUES, dy), MATRIX(VALUES, dx), PLAIN_WEIGHT);
    }
    kbit_matmul4_grouped_args a = {sizeof a, .weight = &weight};
    SPOIL_EACH(MATMUL4_GROUPED, TYPED, SHAPE, F(SIZE, groups), F(VALUES, offsets),
               MATRIX(VALUES, x), F(OPTIONAL, bias), MATRIX(VALUES, y), PLAIN_WEIGHT);
    EXPECT(MATMUL4_GROUPED, a.groups, INT64_C(1) << 55, "groups * (n * k) is");
}

static void offsets_on_a_cpu(void **state) {
    (void)state;
    static const struct {
        int64_t offsets[3];
        const char *text;
    } cases[] = {{{-1, 0, 2}, "offsets[0] is -1"},
                 {{0, 2, 1}, "offsets[2] is 1"},
                 {{0, 3, 3}, "offsets[1] is 3"}};
    kbit_device *cpu = open_device(kbit_device_context(device), "cpu");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        float y[2] = {5, 5};
        const kbit_matmul4_grouped_args *args =
            KBIT_ARGS(kbit_matmul4_grouped_args, .dtype = KBIT_F32, .m = 2, .n = 1, .groups = 2,
                      .offsets = cases[i].offsets, .weight = &weight, .y = y);
        assert_refused(kbit_matmul4_grouped(cpu, args, NULL), cases[i].text);
        assert_true(y[0] == 5 && y[1] == 5);
    }
}

static void int8_codec(void **state) {
    (void)state;
    {
        kbit_int8_outliers_args a = {.struct_size = sizeof a};
        SPOIL_EACH(INT8_OUTLIERS, TYPED, F(SIZE, rows), F(SIZE, columns), F(REAL, threshold),
                   MATRIX(VALUES, x), F(BYTES, outliers), F(OPTIONAL, indices), F(OPTIONAL, count));
    }
    {
        kbit_int8_dequantize_args a = {.struct_size = sizeof a};
        SPOIL_EACH(INT8_DEQUANTIZE, F(CONSTANT, dtype), F(CONSTANT, axis), F(SIZE, rows),
                   F(SIZE, columns), MATRIX(BYTES, codes), F(VALUES, absmax), MATRIX(VALUES, y));
    }
    kbit_int8_quantize_args a = {.struct_size = sizeof a};
    SPOIL_EACH(INT8_QUANTIZE, F(CONSTANT, dtype), F(CONSTANT, axis), F(SIZE, rows),
               F(SIZE, columns), F(REAL, threshold), MATRIX(VALUES, x), MATRIX(BYTES, codes),
               F(VALUES, absmax));
    EXPECT(INT8_QUANTIZE, a.axis, KBIT_PER_ROW, "outliers is NULL");
}

static void int8_products(void **state) {
    (void)state;
    {
        kbit_int8_matmul_args a = {.struct_size = sizeof a};
        SPOIL_EACH(INT8_MATMUL, SHAPE, MATRIX(BYTES, x), MATRIX(BYTES, w), MATRIX(VALUES, product));
        EXPECT(INT8_MATMUL, a.k, KBIT_INT8_MAX_K + 1, "k is 131073; use at most 131072");
    }
    {
        kbit_int8_rescale_args a = {.struct_size = sizeof a};
        SPOIL_EACH(INT8_RESCALE, TYPED, F(SIZE, m), F(SIZE, n), MATRIX(VALUES, product),
                   F(VALUES, x_absmax), F(VALUES, w_absmax), F(OPTIONAL, bias), MATRIX(VALUES, y));
    }
    kbit_int8_linear_args a = {.struct_size = sizeof a};
    SPOIL_EACH(INT8_LINEAR, TYPED, SHAPE, F(REAL, threshold), MATRIX(VALUES, x), MATRIX(BYTES, w),
               F(VALUES, w_absmax), F(OPTIONAL, bias), MATRIX(VALUES, y));
    EXPECT(INT8_LINEAR, a.k, KBIT_INT8_MAX_K + 1, "k is 131073");
}

#define LAST(kind, name)                                                                           \
    { "tensors[1]." #name, (void *)&tensors[1].name, kind }

static void optimizer(void **state) {
    (void)state;
    kbit_optimizer_tensor tensors[2] = {
        {1, buffer(), buffer(), buffer(), buffer(), buffer(), buffer(), 0}};
    kbit_optimizer_step_args a = {sizeof a,          .rule = KBIT_ADEMAMIX,
                                  .state_bits = 8,   .tensors = tensors,
                                  .tensor_count = 2, .tensor_stride = sizeof *tensors,
                                  .step = 1};
    SPOIL_EACH(OPTIMIZER_STEP, F(CONSTANT, dtype), F(REAL, lr), F(REAL, beta1), F(REAL, beta2),
               F(REAL, beta3), F(REAL, alpha), F(REAL, eps), F(REAL, weight_decay),
               F(REAL, gnorm_scale), LAST(SIZE, count), LAST(VALUES, param), LAST(VALUES, grad),
               LAST(BYTES, state1), LAST(BYTES, state2), LAST(VALUES, absmax1),
               LAST(VALUES, absmax2));
    EXPECT(OPTIMIZER_STEP, a.rule, 0, "rule is 0");
    EXPECT(OPTIMIZER_STEP, a.rule, KBIT_LARS + 1, "rule is 9");
    EXPECT(OPTIMIZER_STEP, a.state_bits, 16, "state_bits is 16");
    EXPECT(OPTIMIZER_STEP, a.flags, 4, "flags is 0x4");
    EXPECT(OPTIMIZER_STEP, a.step, 0, "step is 0");
    EXPECT(OPTIMIZER_STEP, a.beta2, 1, "beta2 is 1");
    EXPECT(OPTIMIZER_STEP, a.max_unorm, 1, "max_unorm is 1, which ademamix does not take");
    EXPECT(OPTIMIZER_STEP, a.tensors, NULL, "tensors is");
    EXPECT(OPTIMIZER_STEP, a.tensor_count, -1, "tensor_count is -1");
    EXPECT(OPTIMIZER_STEP, a.tensor_stride, 0, "tensor_stride is 0");
    EXPECT(OPTIMIZER_STEP, tensors[1].state1_count, SIDE,
           "tensors[1].state1_count is 8; ademamix needs room for 16");

    /* What is not used is not checked. */
    a.rule = KBIT_LARS;
    a.beta2 = a.beta3 = a.alpha = a.eps = a.lr = NAN;
    a.step = 0;
    tensors[1].state2 = tensors[1].absmax2 = NULL;
    SPOIL_EACH(OPTIMIZER_STEP, F(REAL, max_unorm), F(OPTIONAL, device_step),
               F(OPTIONAL, device_lr));
}

static void exec_and_op(void **state) {
    (void)state;
    const kbit_int8_matmul_args *args =
        KBIT_ARGS(kbit_int8_matmul_args, .m = 1, .n = 1, .product = buffer());
    assert_refused(kbit_int8_matmul(device, args, KBIT_ARGS(kbit_exec, .flags = 64)),
                   "exec.flags is 0x40");
    assert_refused(kbit_int8_matmul(device, args, KBIT_ARGS(kbit_exec, .num_threads = -1)),
                   "exec.num_threads is -1");
    assert_refused(kbit_int8_matmul(device, args, KBIT_ARGS(kbit_exec, .workspace_bytes = 9)),
                   "exec.workspace is NULL");
    char host[BUFFER_BYTES];
    kbit_exec exec = {sizeof exec, .workspace = host, .workspace_bytes = sizeof host};
    assert_refused(kbit_int8_matmul(device, args, &exec), "exec.workspace is 0x");
    exec.flags = KBIT_EXEC_TRUST_POINTERS;
    assert_ok(kbit_int8_matmul_query(
        device, KBIT_ARGS(kbit_int8_matmul_args, .m = 1, .n = 1, .product = &(int32_t){0}), &exec,
        KBIT_ARGS(kbit_plan, NULL)));
    assert_refused(kbit_int8_matmul_query(device, args, NULL, NULL), "plan is NULL");
    assert_refused(kbit_run(device, KBIT_OP_COUNT, args, NULL), "op is 18");
    assert_null(kbit_op_name(KBIT_OP_COUNT));
}

#define ARGUMENT_TEST(function) cmocka_unit_test_setup_teardown(function, setup, fixture_teardown)

int main(void) {
    const struct CMUnitTest tests[] = {
        ARGUMENT_TEST(quantize4),
        ARGUMENT_TEST(dequantize4),
        ARGUMENT_TEST(mxfp4),
        ARGUMENT_TEST(formats_with_float_scales),
        ARGUMENT_TEST(nvfp4),
        ARGUMENT_TEST(flat_formats_have_no_row_fields),
        ARGUMENT_TEST(codec8),
        ARGUMENT_TEST(products),
        ARGUMENT_TEST(low_rank_terms),
        ARGUMENT_TEST(several_products),
        ARGUMENT_TEST(gather),
        ARGUMENT_TEST(grouped_products),
        ARGUMENT_TEST(offsets_on_a_cpu),
        ARGUMENT_TEST(int8_codec),
        ARGUMENT_TEST(int8_products),
        ARGUMENT_TEST(optimizer),
        ARGUMENT_TEST(exec_and_op),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
