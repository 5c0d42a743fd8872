/* The input is the values of the variables below, in their order, with a bar between two. "-"
 * leaves one unset. The machine has one AMD GPU. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/fuzz/examine.h"

static const char *const names[] = {
    "KBIT_BACKEND",         "BNB_BACKEND",        "KBIT_KERNELS",
    "KBIT_NUM_THREADS",     "KBIT_LOG",           "KBIT_PLUGIN_PATH",
    "HIP_VISIBLE_DEVICES",  "GPU_DEVICE_ORDINAL", "HSA_OVERRIDE_GFX_VERSION",
    "CUDA_VISIBLE_DEVICES",
};

static void enter_machine(void) {
    static const char node[] = "simd_count 80\ngfx_target_version 110501\n";
    scratch_write("sys/class/kfd/kfd/topology/nodes/1/properties", node, strlen(node));
    scratch_write("p/kbit-cpu-text.so", node, strlen(node));
    EXPECT(chdir(in_scratch(".").text) == 0);
}

/* Paths must stay inside the scratch folder, since plugins in them are loaded. */
static void confine(char *list) {
    for (char *at = list; (at = strpbrk(at, "/.~"));)
        *at = '_';
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *start = getcwd(NULL, 0);
    enter_machine();
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        char *value = size ? take_text(&data, &size, "|") : NULL;
        if (value && strstr(names[i], "PATH"))
            confine(value);
        if (value && strcmp(value, "-") != 0)
            setenv(names[i], value, true);
        free(value);
    }
    input_was_accepted = examine_machine(".") == 1;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        unsetenv(names[i]);
    EXPECT(start && chdir(start) == 0);
    free(start);
    return 0;
}
