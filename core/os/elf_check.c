/* dlopen hangs on a FIFO, dies of SIGBUS on a file that is cut short, and says "No such file" of
 * one for another architecture. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <link.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"
#include "core/os/loader.h"

#define REJECT(...) FAIL(KBIT_ERROR_PLUGIN, __VA_ARGS__)

typedef ElfW(Ehdr) elf_header;
typedef ElfW(Phdr) elf_segment;

/* The linker's name for libkbit's own header, which says what this process can load. */
extern const elf_header __ehdr_start __attribute__((visibility("hidden")));

static const char *machine_name(unsigned machine) {
    switch (machine) {
    case EM_386:
        return "x86";
    case EM_X86_64:
        return "x86-64";
    case EM_ARM:
        return "arm";
    case EM_AARCH64:
        return "aarch64";
    case EM_PPC64:
        return "ppc64";
    case EM_RISCV:
        return "riscv";
    default:
        return "another machine";
    }
}

static kbit_status reject_foreign_format(const char *path, const unsigned char *start,
                                         size_t length) {
    bool text = true;
    for (size_t i = 0; i < length; i++)
        text = text && (start[i] >= ' ' || (start[i] >= '\t' && start[i] <= '\r'));
    if (text)
        return REJECT("%s is a text file, not a shared object", path);
    if (start[0] == 'M' && start[1] == 'Z')
        return REJECT("%s is a Windows file, not an ELF shared object", path);
    return REJECT("%s is not an ELF shared object", path);
}

static kbit_status check_target(const char *path, const elf_header *header) {
    const elf_header *own = &__ehdr_start;
    if (header->e_ident[EI_DATA] != own->e_ident[EI_DATA])
        return REJECT("%s is for another architecture: its byte order differs", path);
    if (header->e_machine != own->e_machine)
        return REJECT("%s is for another architecture: %s (ELF machine %u), not %s", path,
                      machine_name(header->e_machine), header->e_machine,
                      machine_name(own->e_machine));
    if (header->e_ident[EI_CLASS] != own->e_ident[EI_CLASS])
        return REJECT("%s is for another architecture: it is not %zu-bit", path,
                      sizeof(void *) * 8);
    if (header->e_type != ET_DYN || header->e_phentsize != sizeof(elf_segment))
        return REJECT("%s is an ELF file, but not a shared object", path);
    return KBIT_OK;
}

static kbit_status check_inside(const char *path, uint64_t size, uint64_t offset, uint64_t bytes) {
    if (bytes == 0 || (offset <= size && bytes <= size - offset))
        return KBIT_OK;
    return REJECT("%s is cut short: it has %" PRIu64 " bytes, and needs %" PRIu64
                  " at offset %" PRIu64,
                  path, size, bytes, offset);
}

static kbit_status check_extents(const char *path, int file, uint64_t size,
                                 const elf_header *header) {
    TRY(check_inside(path, size, header->e_phoff, header->e_phnum * sizeof(elf_segment)));
    for (size_t i = 0; i < header->e_phnum; i++) {
        elf_segment segment;
        const off_t offset = (off_t)(header->e_phoff + i * sizeof segment);
        if (pread(file, &segment, sizeof segment, offset) != sizeof segment)
            return REJECT("cannot read the segments of %s", path);
        TRY(check_inside(path, size, segment.p_offset, segment.p_filesz));
    }
    return check_inside(path, size, header->e_shoff,
                        (uint64_t)header->e_shnum * header->e_shentsize);
}

static kbit_status check_contents(const char *path, int file, uint64_t size) {
    elf_header header = {0};
    const ssize_t length = pread(file, &header, sizeof header, 0);
    if (length < 0)
        return REJECT("cannot read %s: %s", path, strerror(errno));
    if (length == 0)
        return REJECT("%s is empty", path);
    if (memcmp(header.e_ident, ELFMAG, length < SELFMAG ? (size_t)length : SELFMAG) != 0)
        return reject_foreign_format(path, (const unsigned char *)&header, (size_t)length);
    TRY(check_inside(path, size, 0, sizeof header));
    TRY(check_target(path, &header));
    return check_extents(path, file, size, &header);
}

kbit_status loader_check_file(const char *path) {
    struct stat facts;
    if (stat(path, &facts) != 0) {
        const int error = errno;
        if (error == ENOENT && lstat(path, &facts) == 0)
            return REJECT("%s is a link to a file that does not exist", path);
        return REJECT("cannot open %s: %s", path, strerror(error));
    }
    if (!S_ISREG(facts.st_mode))
        return REJECT("%s is not a regular file", path);
    const int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file < 0)
        return REJECT("cannot open %s: %s", path, strerror(errno));
    const kbit_status status = check_contents(path, file, (uint64_t)facts.st_size);
    close(file);
    return status;
}
