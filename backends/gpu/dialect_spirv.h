/* The dialect in SPIR-V, for Intel GPUs. */
#ifndef KBIT_GPU_DIALECT_SPIRV_H
#define KBIT_GPU_DIALECT_SPIRV_H

/* Left to itself, the driver may choose sub-groups of 8, which is less than a team. */
#ifndef KB_SUB_GROUP
#define KB_SUB_GROUP 16
#endif
#ifndef KB_ROOMY_SUB_GROUP
#define KB_ROOMY_SUB_GROUP KB_SUB_GROUP
#endif
#define KB_KERNEL_OF_LANES(name, params_type, lanes)                                               \
    __kernel                                                                                       \
        __attribute__((reqd_work_group_size(GPU_GROUP, 1, 1),                                      \
                       intel_reqd_sub_group_size(lanes))) void kbit_##name(const params_type p)
#undef KB_KERNEL
#define KB_KERNEL(name, params_type, resident) KB_KERNEL_OF_LANES(name, params_type, KB_SUB_GROUP)
#define KB_ROOMY_KERNEL(name, params_type, resident)                                               \
    KB_KERNEL_OF_LANES(name, params_type, KB_ROOMY_SUB_GROUP)

/* backends/xpu/finish_spirv.py applies each call to the loop after it. The masks are SPIR-V's. */
KB_FN int loop_control(uint32_t mask, uint32_t count) {
    (void)mask;
    (void)count;
    return 0;
}
#define KB_LOOP_CONTROL(mask, count)                                                               \
    switch (loop_control(mask, count))                                                             \
    default:
#define KB_UNROLL KB_LOOP_CONTROL(0x1, 0)
#define KB_UNROLL_4 KB_LOOP_CONTROL(0x100, 4)
#define KB_UNROLL_8 KB_LOOP_CONTROL(0x100, 8)
#define KB_NO_UNROLL KB_LOOP_CONTROL(0x2, 0)

/* Parameters arrive in registers. Indexing them would give each thread its own copy of the whole
 * struct in memory, so the element is picked by comparisons. */
#define KB_PARAM_AT(type, array, index)                                                            \
    ((type[1]){({                                                                                  \
        type picked = (array)[0];                                                                  \
        KB_UNROLL                                                                                  \
        for (uint32_t other = 1; other < sizeof(array) / sizeof picked; other++)                   \
            if (other == (index))                                                                  \
                picked = (array)[other];                                                           \
        picked;                                                                                    \
    })})[0]

/* Arc Alchemist and Iris Xe have no f64. */
#define KB_WITHOUT_F64

KB_FN uint32_t thread_id(void) {
    return (uint32_t)get_local_id(0);
}

KB_FN uint32_t group_id(void) {
    return (uint32_t)get_group_id(0);
}

KB_FN uint32_t group_count(void) {
    return (uint32_t)get_num_groups(0);
}

KB_FN void group_barrier(void) {
    barrier(CLK_LOCAL_MEM_FENCE);
}

KB_FN void wait_for_inputs(void) {}

__attribute__((overloadable, convergent)) uint intel_sub_group_shuffle_xor(uint value, uint mask);

KB_FN uint32_t shuffle_xor(uint32_t value, uint32_t mask) {
    return intel_sub_group_shuffle_xor(value, mask);
}

KB_FN uint32_t f32_bits(float value) {
    return as_uint(value);
}

KB_FN float f32_from_bits(uint32_t bits) {
    return as_float(bits);
}

/* Exact because of the option that the plugin builds its modules with. */
KB_FN float f32_sqrt(float value) {
    return sqrt(value);
}

KB_FN float f32_fma(float a, float b, float c) {
    return fma(a, b, c);
}

KB_FN float f16_to_f32(uint16_t bits) {
    return (float)as_half(bits);
}

KB_FN uint32_t pack_f16(float low, float high) {
    return as_ushort((half)low) | (uint32_t)as_ushort((half)high) << 16;
}

KB_FN uint32_t pack_bf16(float low, float high) {
    const uint2 bits = as_uint2((float2)(low, high));
    const uint2 rounded =
        (bits & 0x7fffffffU) > 0x7f800000U ? bits | 0x400000U : bits + 0x7fffU + (bits >> 16 & 1U);
    return rounded.x >> 16 | (rounded.y & 0xffff0000U);
}

/* Intel's compiler turns this into dp4a. */
KB_FN int32_t dot4(uint32_t a, uint32_t b, int32_t sum) {
    const char4 x = as_char4(a);
    const char4 y = as_char4(b);
    return sum + x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w;
}

#endif
