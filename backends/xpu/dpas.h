/* The built-ins of cl_intel_subgroup_matrix_multiply_accumulate, which clang does not declare. */
#ifndef KBIT_XPU_DPAS_H
#define KBIT_XPU_DPAS_H

#define DPAS_ROWS 8

/* A lane's piece of each row. */
#if KB_SUB_GROUP == 8
typedef int dpas_piece;
typedef int8 dpas_rows;
#else
typedef short dpas_piece;
typedef short8 dpas_rows;
#endif

#define DPAS_BUILT_IN __attribute__((overloadable, convergent))
DPAS_BUILT_IN float8 intel_sub_group_f16_f16_matrix_mad_k16(dpas_rows a, int8 b, float8 sums);
DPAS_BUILT_IN float8 intel_sub_group_bf16_bf16_matrix_mad_k16(dpas_rows a, int8 b, float8 sums);
DPAS_BUILT_IN int8 intel_sub_group_i8_i8_matrix_mad_k32(dpas_rows a, int8 b, int8 sums);

#endif
