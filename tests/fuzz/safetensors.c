/* The input is a safetensors file. If it starts with a brace, its first line is the header and the
 * length is added here, so that a change to the header need not change the length too. */
#include <stdlib.h>

#include "tests/fuzz/model.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size > 0 && data[0] == '{') {
        char *header = take_text(&data, &size, "\n");
        write_framed("file", header, data, size);
        free(header);
    } else {
        scratch_write("file", data, size);
    }
    kbit_checkpoint_close(use_model("file"));
    return 0;
}
