/* The input is a plugin's DLL. Every name that its imports give must end inside the file. */
#include <string.h>

#include "core/os/pe_check.h"
#include "tests/fuzz/target.h"

static bool holds_name(const pe_image *image, const char *name) {
    const uintptr_t offset = (uintptr_t)name - (uintptr_t)image->bytes;
    return offset < image->size && *name && memchr(name, '\0', image->size - offset);
}

static kbit_status check_import(void *image, const pe_import *import) {
    EXPECT(holds_name(image, import->library));
    EXPECT(!import->symbol || holds_name(image, import->symbol));
    return KBIT_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    pe_image image;
    input_was_accepted = accepted(pe_check("plugin", data, size, &image)) &&
                         accepted(pe_each_import(&image, check_import, &image));
    return 0;
}
