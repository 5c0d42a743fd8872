#include "tests/backends/hip/metadata.h"

#include <elf.h>
#include <msgpack.h>
#include <stdio.h>
#include <string.h>

enum { METADATA_NOTE = 32, VERSION_OF_ABI_0 = 2 };

#define TARGET_PREFIX "amdgcn-amd-amdhsa--"

static bool starts_with(msgpack_object text, const char *prefix) {
    return text.type == MSGPACK_OBJECT_STR && text.via.str.size >= strlen(prefix) &&
           memcmp(text.via.str.ptr, prefix, strlen(prefix)) == 0;
}

/* All zero if the key is missing. */
static msgpack_object field(msgpack_object map, const char *key) {
    for (uint32_t i = 0; i < map.via.map.size; i++) {
        const msgpack_object_kv *entry = &map.via.map.ptr[i];
        if (starts_with(entry->key, key) && entry->key.via.str.size == strlen(key))
            return entry->val;
    }
    return (msgpack_object){0};
}

static void copy_text(char *out, msgpack_object text, size_t skipped) {
    if (text.type == MSGPACK_OBJECT_STR && text.via.str.size > skipped)
        snprintf(out, METADATA_NAME_SIZE, "%.*s", (int)(text.via.str.size - skipped),
                 text.via.str.ptr + skipped);
}

static kernel_metadata read_kernel(msgpack_object map) {
    kernel_metadata kernel = {
        .segment_bytes = field(map, ".kernarg_segment_size").via.u64,
        .shared_bytes = field(map, ".group_segment_fixed_size").via.u64,
        .scratch_bytes = field(map, ".private_segment_fixed_size").via.u64,
        .spilled_vgprs = field(map, ".vgpr_spill_count").via.u64,
        .wave_size = field(map, ".wavefront_size").via.u64,
        .most_threads = field(map, ".max_flat_workgroup_size").via.u64,
        .has_dynamic_stack = field(map, ".uses_dynamic_stack").via.boolean,
    };
    copy_text(kernel.name, field(map, ".name"), 0);
    const msgpack_object_array arguments = field(map, ".args").via.array;
    for (uint32_t i = 0; i < arguments.size; i++) {
        const msgpack_object kind = field(arguments.ptr[i], ".value_kind");
        if (starts_with(kind, "hidden_"))
            continue;
        kernel.arguments++;
        kernel.by_value = starts_with(kind, "by_value");
        kernel.argument_offset = field(arguments.ptr[i], ".offset").via.u64;
        kernel.argument_bytes = field(arguments.ptr[i], ".size").via.u64;
    }
    return kernel;
}

static void read_note(const Elf64_Nhdr *note, object_metadata *object) {
    const char *packed = (const char *)(note + 1) + (size_t)(note->n_namesz + 3) / 4 * 4;
    msgpack_unpacked root;
    msgpack_unpacked_init(&root);
    if (note->n_type == METADATA_NOTE &&
        msgpack_unpack_next(&root, packed, note->n_descsz, NULL) == MSGPACK_UNPACK_SUCCESS) {
        copy_text(object->target, field(root.data, "amdhsa.target"), strlen(TARGET_PREFIX));
        const msgpack_object_array kernels = field(root.data, "amdhsa.kernels").via.array;
        for (uint32_t i = 0; i < kernels.size && i < MOST_KERNELS; i++)
            object->kernels[object->kernel_count++] = read_kernel(kernels.ptr[i]);
    }
    msgpack_unpacked_destroy(&root);
}

bool metadata_read(const void *image, object_metadata *object) {
    const Elf64_Ehdr *header = image;
    memset(object, 0, sizeof *object);
    if (memcmp(header->e_ident, ELFMAG, SELFMAG) != 0 || header->e_machine != EM_AMDGPU ||
        header->e_type != ET_DYN)
        return false;
    object->version = header->e_ident[EI_ABIVERSION] + VERSION_OF_ABI_0;
    const Elf64_Shdr *sections = (const void *)((const char *)image + header->e_shoff);
    for (int i = 0; i < header->e_shnum; i++) {
        const void *contents = (const char *)image + sections[i].sh_offset;
        if (sections[i].sh_type == SHT_NOTE)
            read_note(contents, object);
        if (sections[i].sh_type != SHT_DYNSYM)
            continue;
        const Elf64_Sym *symbols = contents;
        for (size_t symbol = 1; symbol < sections[i].sh_size / sizeof *symbols; symbol++)
            object->undefined_symbols += symbols[symbol].st_shndx == SHN_UNDEF;
    }
    return object->kernel_count > 0;
}

const kernel_metadata *metadata_find(const object_metadata *object, const char *name) {
    for (int i = 0; i < object->kernel_count; i++)
        if (strcmp(object->kernels[i].name, name) == 0)
            return &object->kernels[i];
    return NULL;
}
