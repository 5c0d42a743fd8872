/* The input is a plugin's file. Machine 0 stands for this one. What passes must hold every byte
 * that the loader would map. */
#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "core/os/loader.h"
#include "tests/fuzz/target.h"

extern const ElfW(Ehdr) __ehdr_start;

static void write_plugin(const uint8_t *data, size_t size) {
    ElfW(Ehdr) *file = calloc(1, size + sizeof *file);
    EXPECT(file);
    memcpy(file, data, size);
    if (file->e_machine == EM_NONE)
        file->e_machine = __ehdr_start.e_machine;
    scratch_write("plugin", file, size);
    free(file);
}

static void check_segments(const uint8_t *data, size_t size) {
    ElfW(Ehdr) header;
    EXPECT(size >= sizeof header);
    memcpy(&header, data, sizeof header);
    for (size_t i = 0; i < header.e_phnum; i++) {
        ElfW(Phdr) segment;
        memcpy(&segment, data + header.e_phoff + i * sizeof segment, sizeof segment);
        EXPECT(!segment.p_filesz || (unsigned __int128)segment.p_offset + segment.p_filesz <= size);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    write_plugin(data, size);
    input_was_accepted = accepted(loader_check_file(in_scratch("plugin").text));
    if (input_was_accepted)
        check_segments(data, size);
    return 0;
}
