/* The input is adapter_config.json, for an adapter of rank 2 on one module. */
#include "tests/fuzz/model.h"

#define MODULE "model.layers.0.self_attn.q_proj"

static kbit_checkpoint *write_model_and_factors(void) {
    write_tensors("model", (sample_tensor[]){{MODULE ".weight", "F32", 4, 4, 4, NULL}, {0}});
    write_tensors("adapter/adapter_model.safetensors",
                  (sample_tensor[]){{MODULE ".lora_A.weight", "F32", 4, 2, 4, NULL},
                                    {MODULE ".lora_B.weight", "F32", 4, 4, 2, NULL},
                                    {0}});
    kbit_checkpoint *model;
    EXPECT(kbit_checkpoint_open(in_scratch("model").text, &model) == KBIT_OK);
    return model;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static kbit_checkpoint *model;
    if (!model)
        model = write_model_and_factors();
    scratch_write("adapter/adapter_config.json", data, size);
    input_was_accepted = convert_model(model, in_scratch("adapter").text);
    return 0;
}
