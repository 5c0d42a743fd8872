#include "checkpoint/json/text_buffer.h"

#include <inttypes.h>
#include <stdio.h>

void text_add_bytes(text_buffer *text, const char *bytes, size_t size) {
    if (text->failed || size == 0)
        return;
    if (size > text->capacity - text->size) {
        const size_t capacity = 2 * (text->size + size);
        char *grown = realloc(text->bytes, capacity);
        text->failed = !grown;
        if (!grown)
            return;
        text->bytes = grown;
        text->capacity = capacity;
    }
    memcpy(text->bytes + text->size, bytes, size);
    text->size += size;
}

void text_add(text_buffer *text, const char *string) {
    text_add_bytes(text, string, strlen(string));
}

void text_add_number(text_buffer *text, uint64_t number) {
    char digits[sizeof "18446744073709551615"];
    snprintf(digits, sizeof digits, "%" PRIu64, number);
    text_add(text, digits);
}

static int add_dumped(const char *bytes, size_t size, void *text) {
    text_add_bytes(text, bytes, size);
    return 0;
}

void text_add_json(text_buffer *text, const json_t *value, size_t flags) {
    if (!value || json_dump_callback(value, add_dumped, text, flags | JSON_ENCODE_ANY) != 0)
        text->failed = true;
}

void text_add_quoted(text_buffer *text, const char *string) {
    json_t *value = json_string(string);
    text_add_json(text, value, 0);
    json_decref(value);
}

kbit_status text_status(const text_buffer *text) {
    return text->failed ? OUT_OF_MEMORY() : KBIT_OK;
}
