/* Prints the kernel of an NF4 product, and then the result of an MXFP4 one. */
#include <stdio.h>

#include <kbit/kbit.h>

int main(void) {
    const uint8_t codes[] = {0xf3}; /* as MXFP4: 1.5, -6 */
    const uint8_t scale = 128;      /* 2 */
    const float x[] = {10, 1}, absmax = 1;
    float y = 0;
    kbit_matmul4_args args = {sizeof args, KBIT_F32, .m = 1, .n = 1, .k = 2, .x = x, .y = &y};
    kbit_plan plan = {.struct_size = sizeof plan};
    kbit_context *context;
    kbit_device *device;
    if (kbit_context_create(NULL, &context) || kbit_device_open(context, NULL, &device))
        return 1;
    args.weight = KBIT_ARGS(kbit_weight4, .type = KBIT_NF4, .block_size = 32, .codes = codes,
                            .absmax = &absmax);
    const kbit_status asked = kbit_matmul4_query(device, &args, NULL, &plan);
    args.weight = KBIT_ARGS(kbit_weight4, .type = KBIT_MXFP4, .block_size = 32, .codes = codes,
                            .scale_codes = &scale);
    const kbit_status ran = kbit_matmul4(device, &args, NULL);
    printf("%s, %g\n", plan.kernel, y);
    kbit_context_destroy(context);
    return asked || ran;
}
