/* jansson (2.14) ignores a failure to grow its buffer for tokens. It drops a byte, and if that was
 * a closing quote it writes past a string. So a text with long tokens is given as ["xx…x", TEXT],
 * which grows the buffer beforehand, at a point where the failure can still be caught. */
#include "checkpoint/json/json_load.h"

#include <errno.h>

#define OPENING "[\""
#define SEPARATOR "\","

enum { FIRST_TOKEN_BUFFER = 16, ATTEMPTS = 3 };

typedef enum { PART_OPENING, PART_PADDING, PART_SEPARATOR, PART_TEXT, PART_CLOSING, PARTS } part;

typedef struct {
    const char *starts[PARTS]; /* NULL for the padding */
    size_t sizes[PARTS];
    part current;
    size_t given;
} feeder;

static size_t feed(void *buffer, size_t room, void *user) {
    feeder *source = user;
    for (; source->current < PARTS && source->given == source->sizes[source->current];
         source->current++)
        source->given = 0;
    if (source->current == PARTS || (source->current == PART_SEPARATOR && errno == ENOMEM))
        return 0;
    const char *start = source->starts[source->current];
    const size_t size = smaller(room, source->sizes[source->current] - source->given);
    if (start)
        memcpy(buffer, start + source->given, size);
    else
        memset(buffer, 'x', size);
    source->given += size;
    return size;
}

static json_t *load_padded(text_span span, size_t longest_token, size_t flags,
                           json_error_t *error) {
    /* The buffer grows at powers of two, so an odd length keeps the closing quote off them. */
    const size_t padding = longest_token | 1;
    const size_t size = span.end - span.start;
    feeder source = {.starts = {OPENING, NULL, SEPARATOR, span.start, "]"},
                     .sizes = {strlen(OPENING), padding, strlen(SEPARATOR), size, 1}};
    json_t *pair = json_load_callback(feed, &source, flags, error);
    json_t *value = json_incref(json_array_get(pair, 1));
    json_decref(pair);
    error->position -= (int)(strlen(OPENING SEPARATOR) + padding);
    if (error->position > (int)size) {
        error->position = (int)size;
        snprintf(error->text, sizeof error->text, "it ends too early");
    }
    return value;
}

/* Most long tokens are names without an escape, which need no parser. */
static json_t *load_plain_string(text_span span) {
    if (span.end - span.start < 2 || *span.start != '"' || span.end[-1] != '"')
        return NULL;
    for (const char *at = span.start + 1; at < span.end - 1; at++)
        if ((unsigned char)*at < ' ' || *at == '\\' || *at == '"')
            return NULL;
    return json_stringn(span.start + 1, span.end - span.start - 2);
}

kbit_status json_load_span(text_span span, size_t longest_token, size_t flags, json_t **value,
                           json_error_t *error) {
    *value = load_plain_string(span);
    /* Only errno tells a lack of memory from bad text, and a malloc that succeeds may set it. */
    for (int attempt = 0; !*value && attempt < ATTEMPTS; attempt++) {
        errno = 0;
        *value = longest_token < FIRST_TOKEN_BUFFER
                     ? json_loadb(span.start, span.end - span.start, flags | JSON_DECODE_ANY, error)
                     : load_padded(span, longest_token, flags, error);
        if (!*value && errno != ENOMEM && error->text[0])
            return KBIT_ERROR_FORMAT;
    }
    return *value ? KBIT_OK : OUT_OF_MEMORY();
}
