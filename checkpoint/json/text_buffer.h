/* Builds JSON text. After a failed allocation it ignores further additions, so a caller checks
 * once, with text_status. Zero it to start, and free `bytes` at the end. */
#ifndef KBIT_CHECKPOINT_TEXT_BUFFER_H
#define KBIT_CHECKPOINT_TEXT_BUFFER_H

#include <jansson.h>

#include "checkpoint/support/support.h"

typedef struct {
    char *bytes; /* not terminated */
    size_t size, capacity;
    bool failed;
} text_buffer;

void text_add_bytes(text_buffer *text, const char *bytes, size_t size);
void text_add(text_buffer *text, const char *string);
void text_add_number(text_buffer *text, uint64_t number);

/* `value` may be NULL, from a failed allocation. `flags` are jansson's. */
void text_add_json(text_buffer *text, const json_t *value, size_t flags);
void text_add_quoted(text_buffer *text, const char *string);

kbit_status text_status(const text_buffer *text);

#endif
