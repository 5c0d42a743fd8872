/* What the XMX kernels and their planner agree on. */
#ifndef KBIT_XPU_XMX_H
#define KBIT_XPU_XMX_H

#define XMX_TILE_ROWS 64
#define XMX_TILE_COLUMNS 128

/* The planner counts on this order. */
/* clang-format off */
#define XMX_KERNELS(X) \
    X(xmx4_f16, matmul_params) X(xmx4_bf16, matmul_params) \
    X(xmx4_packed_f16, matmul_params) X(xmx4_packed_bf16, matmul_params) \
    X(xmx_int8, int8_product_params)
/* clang-format on */

#endif
