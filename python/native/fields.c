/* The members of the argument structs that Python can set, by name. */
#include "python/native/fields.h"

#define MEMBER(name) (((owner *)0)->name)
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
    { #name, NULL, offsetof(owner, name), KIND(name) }

/* A function, so that each list has its own `owner` for F to read. */
#define LAYOUT(name, type, ...)                                                                    \
    static struct_layout name##_members(void) {                                                    \
        typedef type owner;                                                                        \
        static field fields[] = {__VA_ARGS__};                                                     \
        return (struct_layout){#name, NULL, sizeof(owner), fields, COUNT_OF(fields)};              \
    }
#define OP(name, ...) LAYOUT(name, kbit_##name##_args, __VA_ARGS__)

OP(quantize4, F(dtype), F(type), F(count), F(block_size), F(input), F(codes), F(absmax),
   F(scale_codes), F(nested_absmax), F(nested_offset), F(nonfinite_blocks))
OP(dequantize4, F(dtype), F(count), F(first), F(weight), F(output))
OP(quantize8, F(dtype), F(count), F(block_size), F(codebook), F(input), F(codes), F(absmax))
OP(dequantize8, F(dtype), F(count), F(block_size), F(codebook), F(codes), F(absmax), F(output))
OP(matmul, F(dtype), F(layout), F(m), F(n), F(k), F(x), F(ld_x), F(w), F(ld_w), F(bias), F(y))
OP(matmul4, F(dtype), F(m), F(n), F(k), F(x), F(ld_x), F(weight), F(bias), F(y), F(rank), F(low),
   F(ld_low), F(up), F(ld_up))
OP(matmul4_backward, F(dtype), F(m), F(n), F(k), F(dy), F(ld_dy), F(weight), F(dx), F(rank), F(low),
   F(ld_low), F(down), F(ld_down))
OP(matmul4_grouped, F(dtype), F(m), F(n), F(k), F(groups), F(offsets), F(x), F(ld_x), F(weight),
   F(bias), F(y))
OP(matmul4_grouped_backward, F(dtype), F(m), F(n), F(k), F(groups), F(offsets), F(dy), F(ld_dy),
   F(weight), F(dx))
OP(int8_quantize, F(dtype), F(axis), F(rows), F(columns), F(threshold), F(x), F(ld_x), F(codes),
   F(absmax), F(outliers))
OP(int8_outliers, F(dtype), F(rows), F(columns), F(threshold), F(x), F(ld_x), F(outliers))
OP(int8_dequantize, F(dtype), F(axis), F(rows), F(columns), F(codes), F(ld_codes), F(absmax), F(y))
OP(int8_matmul, F(m), F(n), F(k), F(x), F(ld_x), F(w), F(ld_w), F(product))
OP(int8_rescale, F(dtype), F(m), F(n), F(product), F(ld_product), F(x_absmax), F(w_absmax), F(bias),
   F(y))
OP(int8_linear, F(dtype), F(m), F(n), F(k), F(threshold), F(x), F(ld_x), F(w), F(ld_w), F(w_absmax),
   F(bias), F(y))
OP(optimizer_step, F(rule), F(dtype), F(state_bits), F(flags), F(tensors), F(tensor_count),
   F(tensor_stride), F(step), F(lr), F(device_step), F(device_lr), F(beta1), F(beta2), F(beta3),
   F(alpha), F(eps), F(weight_decay), F(gnorm_scale), F(max_unorm), F(seed), F(codebook1),
   F(codebook2))
OP(matmul4_multi, F(count), F(products))
OP(gather_columns, F(dtype), F(m), F(columns), F(x), F(ld_x), F(order), F(y), F(groups), F(offsets))
LAYOUT(weight4, kbit_weight4, F(type), F(nested_offset), F(block_size), F(codes), F(absmax),
       F(scale_codes), F(nested_absmax), F(device_nested_offset), F(codebook), F(nested_codebook),
       F(nested_offsets), F(row_length), F(scales), F(scale_dtype), F(factor_per_row), F(factors),
       F(zero_points))

struct_layout op_layouts[KBIT_OP_COUNT], weight4_layout;

static bool intern_names(struct_layout *layout) {
    for (size_t i = 0; i < layout->field_count; i++) {
        layout->fields[i].key = PyUnicode_InternFromString(layout->fields[i].name);
        if (!layout->fields[i].key)
            return false;
    }
    layout->key = PyUnicode_InternFromString(layout->name);
    return layout->key != NULL;
}

#define OP_LAYOUT(constant, name) name##_members(),

bool layouts_initialize(void) {
    const struct_layout ops[KBIT_OP_COUNT] = {KBIT_OPS(OP_LAYOUT)};
    for (int op = 0; op < KBIT_OP_COUNT; op++) {
        op_layouts[op] = ops[op];
        if (!intern_names(&op_layouts[op]))
            return false;
    }
    weight4_layout = weight4_members();
    return intern_names(&weight4_layout);
}
