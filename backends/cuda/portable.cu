/* One family of the portable kernels, and their addresses. The build names the family. */
#include KB_FAMILY_SOURCE

#define KERNEL_ADDRESS(name, type)                                                                 \
    extern "C" const void *const cuda_kernel_##name = (const void *)kbit_##name;
KB_FAMILY_KERNELS(KERNEL_ADDRESS)
