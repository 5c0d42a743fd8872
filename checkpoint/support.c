#include "checkpoint/support.h"

#include <stdarg.h>
#include <stdio.h>

enum { FIRST_CAPACITY = 16, MAX_STRUCT_BYTES = 4096 };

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

static kbit_status size_of_theirs(const void *theirs, const char *type, size_t *size) {
    if (!theirs)
        return FAIL(KBIT_ERROR_ARGUMENT, "the %s is NULL", type);
    memcpy(size, theirs, sizeof *size);
    if (*size <= sizeof *size || *size > MAX_STRUCT_BYTES)
        return FAIL(KBIT_ERROR_ARGUMENT, "struct_size is %zu: set it to sizeof(%s)", *size, type);
    return KBIT_OK;
}

kbit_status take_struct(void *ours, size_t size, const void *theirs, const char *type) {
    size_t their_size;
    TRY(size_of_theirs(theirs, type, &their_size));
    for (size_t i = size; i < their_size; i++)
        if (((const unsigned char *)theirs)[i])
            return FAIL(KBIT_ERROR_ARGUMENT, "the %s sets a field that kbit %s does not know", type,
                        kbit_version());
    memset(ours, 0, size);
    memcpy(ours, theirs, smaller(size, their_size));
    return KBIT_OK;
}

kbit_status give_struct(void *theirs, const void *ours, size_t size, const char *type) {
    size_t their_size;
    TRY(size_of_theirs(theirs, type, &their_size));
    memset(theirs, 0, their_size);
    memcpy(theirs, ours, smaller(size, their_size));
    memcpy(theirs, &their_size, sizeof their_size);
    return KBIT_OK;
}
