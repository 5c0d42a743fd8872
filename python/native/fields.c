/* The members of the argument structs that Python can set, by name. */
#include "python/native/fields.h"

#define MEMBER(name) (((STRUCT *)0)->name)
#define KIND(name)                                                                                 \
    _Generic(MEMBER(name), float                                                                   \
             : FIELD_FLOAT, double                                                                 \
             : FIELD_DOUBLE, int32_t                                                               \
             : FIELD_INT32, uint32_t                                                               \
             : FIELD_INT32, int64_t                                                                \
             : FIELD_INT64, uint64_t                                                               \
             : FIELD_UINT64, default                                                               \
             : FIELD_ADDRESS)
#define F(name)                                                                                    \
    { #name, NULL, offsetof(STRUCT, name), KIND(name) }

#define STRUCT kbit_quantize4_args
static field quantize4_fields[] = {
    F(dtype),  F(type),        F(count),         F(block_size),    F(input),           F(codes),
    F(absmax), F(scale_codes), F(nested_absmax), F(nested_offset), F(nonfinite_blocks)};
#undef STRUCT

#define STRUCT kbit_dequantize4_args
static field dequantize4_fields[] = {F(dtype), F(count), F(first), F(weight), F(output)};
#undef STRUCT

#define STRUCT kbit_quantize8_args
static field quantize8_fields[] = {F(dtype), F(count), F(block_size), F(codebook),
                                   F(input), F(codes), F(absmax)};
#undef STRUCT

#define STRUCT kbit_dequantize8_args
static field dequantize8_fields[] = {F(dtype), F(count),  F(block_size), F(codebook),
                                     F(codes), F(absmax), F(output)};
#undef STRUCT

#define STRUCT kbit_matmul_args
static field matmul_fields[] = {F(dtype), F(layout), F(m),    F(n),    F(k), F(x),
                                F(ld_x),  F(w),      F(ld_w), F(bias), F(y)};
#undef STRUCT

#define STRUCT kbit_matmul4_args
static field matmul4_fields[] = {F(dtype), F(m),      F(n),    F(k), F(x),
                                 F(ld_x),  F(weight), F(bias), F(y)};
#undef STRUCT

#define STRUCT kbit_matmul4_backward_args
static field matmul4_backward_fields[] = {F(dtype), F(m),     F(n),      F(k),
                                          F(dy),    F(ld_dy), F(weight), F(dx)};
#undef STRUCT

#define STRUCT kbit_matmul4_grouped_args
static field matmul4_grouped_fields[] = {
    F(dtype), F(m), F(n), F(k), F(groups), F(offsets), F(x), F(ld_x), F(weight), F(bias), F(y)};
#undef STRUCT

#define STRUCT kbit_matmul4_grouped_backward_args
static field matmul4_grouped_backward_fields[] = {F(dtype),   F(m),  F(n),     F(k),      F(groups),
                                                  F(offsets), F(dy), F(ld_dy), F(weight), F(dx)};
#undef STRUCT

#define STRUCT kbit_int8_quantize_args
static field int8_quantize_fields[] = {F(dtype), F(axis), F(rows),  F(columns), F(threshold),
                                       F(x),     F(ld_x), F(codes), F(absmax),  F(outliers)};
#undef STRUCT

#define STRUCT kbit_int8_outliers_args
static field int8_outliers_fields[] = {F(dtype), F(rows), F(columns), F(threshold),
                                       F(x),     F(ld_x), F(outliers)};
#undef STRUCT

#define STRUCT kbit_int8_dequantize_args
static field int8_dequantize_fields[] = {F(dtype), F(axis),     F(rows),   F(columns),
                                         F(codes), F(ld_codes), F(absmax), F(y)};
#undef STRUCT

#define STRUCT kbit_int8_matmul_args
static field int8_matmul_fields[] = {F(m), F(n), F(k), F(x), F(ld_x), F(w), F(ld_w), F(product)};
#undef STRUCT

#define STRUCT kbit_int8_rescale_args
static field int8_rescale_fields[] = {F(dtype),    F(m),        F(n),    F(product), F(ld_product),
                                      F(x_absmax), F(w_absmax), F(bias), F(y)};
#undef STRUCT

#define STRUCT kbit_int8_linear_args
static field int8_linear_fields[] = {F(dtype), F(m), F(n),    F(k),        F(threshold), F(x),
                                     F(ld_x),  F(w), F(ld_w), F(w_absmax), F(bias),      F(y)};
#undef STRUCT

#define STRUCT kbit_optimizer_step_args
static field optimizer_step_fields[] = {
    F(rule),          F(dtype), F(state_bits), F(flags),       F(tensors),      F(tensor_count),
    F(tensor_stride), F(step),  F(lr),         F(device_step), F(device_lr),    F(beta1),
    F(beta2),         F(beta3), F(alpha),      F(eps),         F(weight_decay), F(gnorm_scale),
    F(max_unorm),     F(seed),  F(codebook1),  F(codebook2)};
#undef STRUCT

#define STRUCT kbit_weight4
static field weight4_fields[] = {
    F(type),        F(nested_offset), F(block_size),           F(codes),    F(absmax),
    F(scale_codes), F(nested_absmax), F(device_nested_offset), F(codebook), F(nested_codebook)};
#undef STRUCT

#define OP_LAYOUT(constant, name)                                                                  \
    {#name, NULL, sizeof(kbit_##name##_args), name##_fields, COUNT_OF(name##_fields)},
struct_layout op_layouts[KBIT_OP_COUNT] = {KBIT_OPS(OP_LAYOUT)};

struct_layout weight4_layout = {"weight4", NULL, sizeof(kbit_weight4), weight4_fields,
                                COUNT_OF(weight4_fields)};
