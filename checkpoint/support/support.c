#include "checkpoint/support/support.h"

#include <stdarg.h>
#include <stdio.h>

enum { FIRST_CAPACITY = 16 };

bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool ends_with(const char *text, const char *suffix) {
    const size_t length = strlen(text);
    const size_t tail = strlen(suffix);
    return length >= tail && same_text(text + length - tail, suffix);
}

size_t length_without(const char *text, const char *suffix) {
    return strlen(text) - (ends_with(text, suffix) ? strlen(suffix) : 0);
}

kbit_status format_text(char **text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vasprintf(text, format, arguments);
    va_end(arguments);
    if (length >= 0)
        return KBIT_OK;
    *text = NULL;
    return OUT_OF_MEMORY();
}

/* The capacity is implied: the next power of two. */
kbit_status grow_array(void *items, size_t count, size_t item_size) {
    if (count != 0 && (count < FIRST_CAPACITY || (count & (count - 1)) != 0))
        return KBIT_OK;
    void *array;
    memcpy(&array, items, sizeof array);
    array = realloc(array, (count ? 2 * count : FIRST_CAPACITY) * item_size);
    if (!array)
        return OUT_OF_MEMORY();
    memcpy(items, &array, sizeof array);
    return KBIT_OK;
}

#define NOT_FOUND "the checkpoint has no %s named '"

int64_t not_found(const char *what, const char *name, const char *detail) {
    kbit_set_error(KBIT_ERROR_ARGUMENT, NOT_FOUND "%s'%s", what, name ? name : "", detail);
    return -1;
}

kbit_status check_number(const char *what, int64_t number, size_t count) {
    if (number >= 0 && (uint64_t)number < count)
        return KBIT_OK;
    char lead[64];
    snprintf(lead, sizeof lead, NOT_FOUND, what);
    if (number == -1 && starts_with(kbit_last_error(), lead))
        return KBIT_ERROR_ARGUMENT;
    return FAIL(KBIT_ERROR_ARGUMENT, "there is no %s %lld: the checkpoint has %zu", what,
                (long long)number, count);
}
