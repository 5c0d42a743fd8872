#include "common/struct_size.h"

#include <string.h>

#define REFUSE(...) (kbit_set_error(KBIT_ERROR_ARGUMENT, __VA_ARGS__), KBIT_ERROR_ARGUMENT)

static size_t size_of(const void *given) {
    size_t size;
    memcpy(&size, given, sizeof size);
    return size;
}

static void copy_fields(void *to, const void *from, size_t size, size_t known) {
    const size_t shared = size < known ? size : known;
    if (shared > sizeof size)
        memcpy((char *)to + sizeof size, (const char *)from + sizeof size, shared - sizeof size);
}

bool is_zero(const void *bytes, size_t from, size_t to) {
    for (size_t i = from; i < to; i++)
        if (((const unsigned char *)bytes)[i])
            return false;
    return true;
}

kbit_status struct_check_size(const void *given, const char *name) {
    if (!given)
        return REFUSE("%s is NULL; pass a struct", name);
    const size_t size = size_of(given);
    if (size < sizeof size || size > LARGEST_STRUCT || size % sizeof(uint32_t))
        return REFUSE("%s.struct_size is %zu; set it to the struct's sizeof", name, size);
    return KBIT_OK;
}

kbit_status struct_read(void *zeroed, size_t known, const void *given, const char *name) {
    if (struct_check_size(given, name) != KBIT_OK)
        return KBIT_ERROR_ARGUMENT;
    const size_t size = size_of(given);
    if (!is_zero(given, known, size))
        return REFUSE("%s.struct_size is %zu, and it sets a field past the %zu bytes that kbit %s "
                      "knows; leave the newer fields zero, or use a newer libkbit",
                      name, size, known, kbit_version());
    table_read(zeroed, known, given);
    return KBIT_OK;
}

kbit_status struct_write(void *given, const void *source, size_t known, const char *name) {
    if (struct_check_size(given, name) != KBIT_OK)
        return KBIT_ERROR_ARGUMENT;
    const size_t size = size_of(given);
    copy_fields(given, source, size, known);
    if (size > known)
        memset((char *)given + known, 0, size - known);
    return KBIT_OK;
}

void table_read(void *zeroed, size_t known, const void *table) {
    memcpy(zeroed, &known, sizeof known);
    copy_fields(zeroed, table, size_of(table), known);
}
