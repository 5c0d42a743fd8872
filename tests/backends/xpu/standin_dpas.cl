/* The built-ins of cl_intel_subgroup_matrix_multiply_accumulate, from its text, for sub-groups of
 * LANES. Component r of `a` is row r, whose 32 bytes lie across the lanes in order. `b` is this
 * lane's column. WRONG swaps the two halves of a row. */
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#if LANES == 8
typedef int8 rows;
#else
typedef short8 rows;
#endif

/* That word of each row. */
static inline int8 row_words(rows a, int word) {
    word ^= WRONG ? 4 : 0;
#if LANES == 8
    return intel_sub_group_shuffle(a, word);
#else
    const int8 wide = convert_int8(as_ushort8(a));
    return intel_sub_group_shuffle(wide, 2 * word) | intel_sub_group_shuffle(wide, 2 * word + 1)
                                                         << 16;
#endif
}

#define F16_AT(words, i) convert_float8(as_half8(convert_ushort8((words) >> (16 * (i)))))
#define BF16_AT(words, i) as_float8((words) >> (16 * (i)) << 16)
#define I8_AT(words, i) ((words) << (24 - 8 * (i)) >> 24)

#define DEFINE_MAD(name, sum_type, per_word, at)                                                   \
    __attribute__((overloadable)) sum_type name(rows a, int8 b, sum_type sums) {                   \
        for (int word = 0; word < 8; word++, b = b.s12345670) {                                    \
            const int8 words = row_words(a, word);                                                 \
            for (int i = 0; i < per_word; i++)                                                     \
                sums += at(words, i) * at((int8)b.s0, i);                                          \
        }                                                                                          \
        return sums;                                                                               \
    }

DEFINE_MAD(intel_sub_group_f16_f16_matrix_mad_k16, float8, 2, F16_AT)
DEFINE_MAD(intel_sub_group_bf16_bf16_matrix_mad_k16, float8, 2, BF16_AT)
DEFINE_MAD(intel_sub_group_i8_i8_matrix_mad_k32, int8, 4, I8_AT)
