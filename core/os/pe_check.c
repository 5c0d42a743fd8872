#include "core/os/pe_check.h"

#include <inttypes.h>
#include <stdbool.h>
#include <string.h>

#include "core/error.h"

#define REJECT(...) FAIL(KBIT_ERROR_PLUGIN, __VA_ARGS__)

/* Sizes of the format's structures, and the offsets of their fields. */
enum { DOS_BYTES = 64, DOS_NEXT_HEADER = 60 };
enum { FILE_BYTES = 24, FILE_MACHINE = 4, FILE_SECTIONS = 6, FILE_OPTIONAL = 20, FILE_FLAGS = 22 };
enum { OPTIONAL_DIRECTORY_COUNT = 108, OPTIONAL_DIRECTORIES = 112, DIRECTORY_BYTES = 8 };
enum { SECTION_BYTES = 40, SECTION_ADDRESS = 12, SECTION_SIZE = 16, SECTION_OFFSET = 20 };
enum { LIBRARY_BYTES = 20, LIBRARY_LOOKUPS = 0, LIBRARY_NAME = 12, LIBRARY_SLOTS = 16 };
enum { LOOKUP_BYTES = 8, LOOKUP_FLAGS = 4, HINT_BYTES = 2 };

enum { MACHINE_X86 = 0x14c, MACHINE_ARM = 0x1c4, MACHINE_X86_64 = 0x8664, MACHINE_ARM64 = 0xaa64 };
enum { FLAG_DLL = 0x2000, MAGIC_64_BIT = 0x20b, IMPORT_DIRECTORY = 1 };
#define BY_ORDINAL 0x80000000U

/* Tables may overlap, so the file's size alone would not bound the work. */
enum { MAX_SECTIONS = 96, MAX_IMPORTS = 1 << 16, MAX_NAME_BYTES = 4096 };

static uint16_t read16(const unsigned char *bytes) {
    return (uint16_t)(bytes[0] | bytes[1] << 8);
}

static uint32_t read32(const unsigned char *bytes) {
    return read16(bytes) | (uint32_t)read16(bytes + 2) << 16;
}

static const char *machine_name(unsigned machine) {
    switch (machine) {
    case MACHINE_X86:
        return "x86";
    case MACHINE_ARM:
        return "arm";
    case MACHINE_ARM64:
        return "aarch64";
    default:
        return "another machine";
    }
}

static kbit_status reject_foreign_format(const pe_image *image) {
    const unsigned char *start = image->bytes;
    bool text = true;
    for (size_t i = 0; i < image->size && i < DOS_BYTES; i++)
        text = text && (start[i] >= ' ' || (start[i] >= '\t' && start[i] <= '\r'));
    if (text)
        return REJECT("%s is a text file, not a DLL", image->path);
    if (image->size >= 4 && memcmp(start, "\177ELF", 4) == 0)
        return REJECT("%s is an ELF file, as Linux uses, not a DLL", image->path);
    return REJECT("%s is not a DLL", image->path);
}

static kbit_status check_inside(const pe_image *image, uint64_t offset, uint64_t bytes) {
    if (bytes == 0 || (offset <= image->size && bytes <= image->size - offset))
        return KBIT_OK;
    return REJECT("%s is cut short: it has %zu bytes, and needs %" PRIu64 " at offset %" PRIu64,
                  image->path, image->size, bytes, offset);
}

static kbit_status check_target(const pe_image *image, const unsigned char *header) {
    if (memcmp(header, "PE\0", 4) != 0)
        return REJECT("%s is not a DLL", image->path);
    const unsigned machine = read16(header + FILE_MACHINE);
    if (machine != MACHINE_X86_64)
        return REJECT("%s is for another architecture: %s (PE machine %#x), not x86-64",
                      image->path, machine_name(machine), machine);
    if (!(read16(header + FILE_FLAGS) & FLAG_DLL))
        return REJECT("%s is a program, not a DLL", image->path);
    return KBIT_OK;
}

static kbit_status read_optional_header(pe_image *image, uint64_t offset, size_t bytes) {
    TRY(check_inside(image, offset, bytes));
    const unsigned char *header = image->bytes + offset;
    if (bytes < OPTIONAL_DIRECTORIES || read16(header) != MAGIC_64_BIT)
        return REJECT("%s is damaged: it lacks the header of a 64-bit DLL", image->path);
    const size_t imports = OPTIONAL_DIRECTORIES + IMPORT_DIRECTORY * DIRECTORY_BYTES;
    if (read32(header + OPTIONAL_DIRECTORY_COUNT) > IMPORT_DIRECTORY &&
        bytes >= imports + DIRECTORY_BYTES)
        image->imports = read32(header + imports);
    return KBIT_OK;
}

static kbit_status read_sections(pe_image *image, uint64_t offset, unsigned count) {
    if (count > MAX_SECTIONS)
        return REJECT("%s is damaged: it has %u sections", image->path, count);
    TRY(check_inside(image, offset, (uint64_t)count * SECTION_BYTES));
    image->sections = image->bytes + offset;
    image->section_count = count;
    for (size_t i = 0; i < count; i++) {
        const unsigned char *section = image->sections + i * SECTION_BYTES;
        TRY(check_inside(image, read32(section + SECTION_OFFSET), read32(section + SECTION_SIZE)));
    }
    return KBIT_OK;
}

kbit_status pe_check(const char *path, const void *bytes, size_t size, pe_image *image) {
    *image = (pe_image){.path = path, .bytes = bytes, .size = size};
    if (size == 0)
        return REJECT("%s is empty", path);
    if (memcmp(bytes, "MZ", size < 2 ? size : 2) != 0)
        return reject_foreign_format(image);
    TRY(check_inside(image, 0, DOS_BYTES));
    const uint64_t offset = read32(image->bytes + DOS_NEXT_HEADER);
    TRY(check_inside(image, offset, FILE_BYTES));
    const unsigned char *header = image->bytes + offset;
    TRY(check_target(image, header));
    const size_t optional_bytes = read16(header + FILE_OPTIONAL);
    TRY(read_optional_header(image, offset + FILE_BYTES, optional_bytes));
    return read_sections(image, offset + FILE_BYTES + optional_bytes,
                         read16(header + FILE_SECTIONS));
}

/* The stored bytes from an address in memory to the end of its section. */
typedef struct {
    const unsigned char *start;
    size_t size;
} extent;

static extent extent_at(const pe_image *image, uint64_t address) {
    for (size_t i = 0; i < image->section_count; i++) {
        const unsigned char *section = image->sections + i * SECTION_BYTES;
        const uint32_t first = read32(section + SECTION_ADDRESS);
        const uint32_t size = read32(section + SECTION_SIZE);
        if (address >= first && address - first < size)
            return (extent){image->bytes + read32(section + SECTION_OFFSET) + (address - first),
                            (size_t)(size - (address - first))};
    }
    return (extent){0};
}

/* NULL unless a whole, non-empty name is there. */
static const char *name_at(const pe_image *image, uint64_t address) {
    const extent rest = extent_at(image, address);
    const size_t room = rest.size < MAX_NAME_BYTES ? rest.size : MAX_NAME_BYTES;
    return room && rest.start[0] && memchr(rest.start, '\0', room) ? (const char *)rest.start
                                                                   : NULL;
}

typedef struct {
    const pe_image *image;
    pe_import_visitor *visit;
    void *user;
    int entries;
} import_walk;

static kbit_status reject_imports(const pe_image *image) {
    return REJECT("%s is damaged: its import table cannot be read", image->path);
}

static kbit_status take_entry(import_walk *walk, extent *table, size_t bytes,
                              const unsigned char **entry) {
    if (table->size < bytes)
        return reject_imports(walk->image);
    if (++walk->entries > MAX_IMPORTS)
        return REJECT("%s has more than %d imports", walk->image->path, MAX_IMPORTS);
    *entry = table->start;
    *table = (extent){table->start + bytes, table->size - bytes};
    return KBIT_OK;
}

static kbit_status visit_symbols(import_walk *walk, const char *library, extent lookups) {
    for (;;) {
        const unsigned char *lookup;
        TRY(take_entry(walk, &lookups, LOOKUP_BYTES, &lookup));
        pe_import import = {.library = library};
        if (read32(lookup + LOOKUP_FLAGS) & BY_ORDINAL) {
            import.ordinal = read16(lookup);
        } else if (read32(lookup) == 0) {
            return KBIT_OK;
        } else {
            import.symbol = name_at(walk->image, (uint64_t)read32(lookup) + HINT_BYTES);
            if (!import.symbol)
                return reject_imports(walk->image);
        }
        TRY(walk->visit(walk->user, &import));
    }
}

kbit_status pe_each_import(const pe_image *image, pe_import_visitor *visit, void *user) {
    if (!image->imports)
        return KBIT_OK;
    import_walk walk = {image, visit, user, 0};
    for (extent libraries = extent_at(image, image->imports);;) {
        const unsigned char *library;
        TRY(take_entry(&walk, &libraries, LIBRARY_BYTES, &library));
        const uint32_t lookups = read32(library + LIBRARY_LOOKUPS);
        const uint32_t slots = read32(library + LIBRARY_SLOTS);
        if (!read32(library + LIBRARY_NAME) || !slots)
            return KBIT_OK;
        const char *name = name_at(image, read32(library + LIBRARY_NAME));
        if (!name)
            return reject_imports(image);
        /* Some linkers write only the slots, which hold the same until the DLL is loaded. */
        TRY(visit_symbols(&walk, name, extent_at(image, lookups ? lookups : slots)));
    }
}
