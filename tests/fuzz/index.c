/* The input is a shard index, and then, after a line of "--", config.json. The shards are a and b.
 * The file c lies outside the folder, so no index may reach it. */
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/model.h"

static void write_shards(void) {
    write_tensors("model/a", (sample_tensor[]){{"h.c_fc.weight", "F32", 4, 2, 32, NULL}, {0}});
    write_tensors("model/b", (sample_tensor[]){{"wte.weight", "F16", 2, 2, 2, NULL}, {0}});
    write_tensors("c", (sample_tensor[]){{"outside", "U8", 1, 1, 1, NULL}, {0}});
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static bool has_shards;
    if (!has_shards)
        write_shards();
    has_shards = true;
    char *index = take_text(&data, &size, "\n--\n");
    scratch_write("model/model.safetensors.index.json", index, strlen(index));
    free(index);
    if (size)
        scratch_write("model/config.json", data, size);
    else
        scratch_remove("model/config.json");
    kbit_checkpoint *model = use_model("model");
    EXPECT(kbit_checkpoint_find_tensor(model, "outside") < 0);
    kbit_checkpoint_close(model);
    return 0;
}
