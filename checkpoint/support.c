#include "checkpoint/support.h"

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
