/* The reader of Windows DLLs, on a small one that is made here. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/os/pe_check.h"
#include "tests/unit.h"

/* Offsets in the file. Its one section starts at DATA, and is loaded SHIFT bytes further on. */
enum { HEADER = 64, OPTIONAL = HEADER + 24, SECTION = OPTIONAL + 240, DATA = 512, BYTES = 768 };
enum { LOOKUPS = DATA + 64, LIBRARY_NAME = DATA + 128, HINT = DATA + 160, SHIFT = 4096 - DATA };
enum { TEXT_BYTES = 256 };

typedef struct {
    unsigned char bytes[BYTES];
} dll;

static void put(dll *file, size_t offset, uint64_t value, size_t width) {
    for (size_t i = 0; i < width; i++)
        file->bytes[offset + i] = (unsigned char)(value >> 8 * i);
}

static dll sound_dll(void) {
    dll file = {"MZ"};
    put(&file, 60, HEADER, 4);
    memcpy(file.bytes + HEADER, "PE", 3);
    put(&file, HEADER + 4, 0x8664, 2);
    put(&file, HEADER + 6, 1, 2);
    put(&file, HEADER + 20, SECTION - OPTIONAL, 2);
    put(&file, HEADER + 22, 0x2022, 2);
    put(&file, OPTIONAL, 0x20b, 2);
    put(&file, OPTIONAL + 108, 16, 4);
    put(&file, OPTIONAL + 120, DATA + SHIFT, 4);
    put(&file, SECTION + 12, DATA + SHIFT, 4);
    put(&file, SECTION + 16, BYTES - DATA, 4);
    put(&file, SECTION + 20, DATA, 4);
    put(&file, DATA, LOOKUPS + SHIFT, 4);
    put(&file, DATA + 12, LIBRARY_NAME + SHIFT, 4);
    put(&file, DATA + 16, LOOKUPS + SHIFT, 4);
    put(&file, LOOKUPS, HINT + SHIFT, 8);
    put(&file, LOOKUPS + 8, 1ULL << 63 | 7, 8);
    memcpy(file.bytes + LIBRARY_NAME, "needed.dll", sizeof "needed.dll");
    memcpy(file.bytes + HINT + 2, "wanted", sizeof "wanted");
    return file;
}

static kbit_status list_import(void *text, const pe_import *import) {
    const size_t used = strlen(text);
    snprintf((char *)text + used, TEXT_BYTES - used, "%s:%s#%u ", import->library,
             import->symbol ? import->symbol : "", import->ordinal);
    return KBIT_OK;
}

/* The imports, or the error. The copy has no slack, so that a sanitizer sees a stray read. */
static const char *verdict(const void *bytes, size_t size) {
    static char imports[TEXT_BYTES];
    imports[0] = '\0';
    void *copy = memcpy(malloc(size ? size : 1), bytes, size);
    pe_image image;
    kbit_status status = pe_check("a.dll", copy, size, &image);
    if (status == KBIT_OK)
        status = pe_each_import(&image, list_import, imports);
    free(copy);
    assert_true(status == KBIT_OK || status == KBIT_ERROR_PLUGIN);
    return status == KBIT_OK ? imports : kbit_last_error();
}

static const char *verdict_with(size_t offset, uint64_t value, size_t width) {
    dll file = sound_dll();
    put(&file, offset, value, width);
    return verdict(file.bytes, BYTES);
}

static void imports_are_listed(void **state) {
    (void)state;
    const char *both = "needed.dll:wanted#0 needed.dll:#7 ";
    assert_string_equal(verdict(sound_dll().bytes, BYTES), both);
    assert_string_equal(verdict_with(DATA, 0, 4), both);
    assert_string_equal(verdict_with(OPTIONAL + 120, 0, 4), "");
    assert_string_equal(verdict_with(OPTIONAL + 108, 1, 4), "");
}

static void other_files_are_named(void **state) {
    (void)state;
    assert_string_equal(verdict("", 0), "a.dll is empty");
    assert_string_equal(verdict("version 1\n", 10), "a.dll is a text file, not a DLL");
    assert_string_equal(verdict("\177ELF\2", 5), "a.dll is an ELF file, as Linux uses, not a DLL");
    assert_string_equal(verdict("\1\2", 2), "a.dll is not a DLL");
    assert_string_equal(verdict_with(HEADER, 'N', 1), "a.dll is not a DLL");
    assert_string_equal(verdict_with(HEADER + 22, 0x22, 2), "a.dll is a program, not a DLL");
    assert_string_equal(verdict_with(HEADER + 4, 0x14c, 2),
                        "a.dll is for another architecture: x86 (PE machine 0x14c), not x86-64");
}

static void every_cut_is_seen(void **state) {
    (void)state;
    for (size_t size = 1; size < BYTES; size++)
        assert_non_null(strstr(verdict(sound_dll().bytes, size), "a.dll is cut short"));
}

static void stray_addresses_are_refused(void **state) {
    (void)state;
    const size_t fields[] = {OPTIONAL + 120, DATA, DATA + 12, LOOKUPS};
    const uint32_t addresses[] = {1, BYTES + SHIFT - 1, BYTES + SHIFT, UINT32_MAX};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        for (size_t j = 0; j < sizeof addresses / sizeof *addresses; j++)
            assert_string_equal(verdict_with(fields[i], addresses[j], 4),
                                "a.dll is damaged: its import table cannot be read");
}

static void damage_gives_imports_or_names_the_file(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 20000; round++) {
        dll file = sound_dll();
        for (int i = 0; i < 4; i++)
            file.bytes[test_random(&seed) % BYTES] = (unsigned char)test_random(&seed);
        const char *said = verdict(file.bytes, BYTES);
        assert_true(said != kbit_last_error() || strncmp(said, "a.dll ", 6) == 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(imports_are_listed),
        cmocka_unit_test(other_files_are_named),
        cmocka_unit_test(every_cut_is_seen),
        cmocka_unit_test(stray_addresses_are_refused),
        cmocka_unit_test(damage_gives_imports_or_names_the_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
