/* The input is the JSON state of a 4-bit module that has 128 codes and two scales. */
#include <string.h>

#include "tests/fuzz/model.h"

static bool mentions(const uint8_t *data, size_t size, const char *word) {
    return memmem(data, size, word, strlen(word)) != NULL;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const bool nested = mentions(data, size, "nested");
    const char *state = mentions(data, size, "fp4") ? "m.weight.quant_state.bitsandbytes__fp4"
                                                    : "m.weight.quant_state.bitsandbytes__nf4";
    const sample_tensor tensors[] = {
        {state, "U8", 1, 1, size, data},
        {"m.weight", "U8", 1, 64, 1, NULL},
        {"m.weight.quant_map", "F32", 4, 1, 16, kbit_codebook_values(KBIT_CODEBOOK_NF4, NULL)},
        {"m.weight.absmax", nested ? "U8" : "F32", nested ? 1 : 4, 1, 2, NULL},
        {nested ? "m.weight.nested_absmax" : NULL, "F32", 4, 1, 1, NULL},
        {"m.weight.nested_quant_map", "F32", 4, 1, 256,
         kbit_codebook_values(KBIT_CODEBOOK_DYNAMIC_SIGNED, NULL)},
        {0},
    };
    write_tensors("file", tensors);
    kbit_checkpoint *model = use_model("file");
    kbit_module_info module = {.struct_size = sizeof module};
    EXPECT(!model || kbit_checkpoint_get_module(model, 0, &module) == KBIT_OK);
    EXPECT(!model || (module.n * module.k + 1) / 2 == 64);
    kbit_checkpoint_close(model);
    return 0;
}
