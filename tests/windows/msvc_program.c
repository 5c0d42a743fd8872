/* A program as Microsoft's compiler would build it, with no C library: its exit status is 0 if the
 * DLL quantizes as it should. */
#include <kbit/checkpoint.h>
#include <kbit/kbit.h>

int _fltused;

__declspec(dllimport) void ExitProcess(unsigned status);
void start(void);

static unsigned quantize(void) {
    static const float values[] = {1, -1, 1};
    uint8_t codes[2];
    float absmax;
    kbit_context *context;
    kbit_device *device;
    kbit_checkpoint *absent;
    if (kbit_context_create(KBIT_ARGS(kbit_context_options, .backend = "cpu"), &context) ||
        kbit_device_open(context, NULL, &device))
        return 1;
    if (kbit_quantize4(device,
                       KBIT_ARGS(kbit_quantize4_args, .dtype = KBIT_F32, .type = KBIT_NF4,
                                 .count = 3, .block_size = 64, .input = values, .codes = codes,
                                 .absmax = &absmax),
                       NULL))
        return 2;
    if (codes[0] != 0xf0 || codes[1] != 0xf7 || absmax != 1)
        return 3;
    return kbit_checkpoint_open("absent", &absent) == KBIT_ERROR_IO ? 0 : 4;
}

void start(void) {
    ExitProcess(quantize());
}
