/* JSON from files. jansson decodes every key and value; this adds the limits, and Python's NaN and
 * Infinity. A header at the limits would take jansson twice a conversion's bound on memory, so
 * objects can be cut at their commas and decoded one member at a time. */
#ifndef KBIT_CHECKPOINT_JSON_TEXT_H
#define KBIT_CHECKPOINT_JSON_TEXT_H

#include <jansson.h>

#include "checkpoint/support/support.h"

typedef struct {
    const char *start, *end;
} text_span;

typedef struct {
    const char *label; /* borrowed: what messages call this text */
    text_span all;
    char *buffer; /* owned, if json_text_read made it */
} json_text;

/* Reads a file of at most `limit` bytes, without its byte-order mark. */
kbit_status json_text_read(const char *path, size_t limit, json_text *text);
void json_text_free(json_text *text);

kbit_status json_text_decode(const json_text *text, text_span span, json_t **value);

/* Decodes an object as Python writes it. Every number becomes a real, so that none is too large;
 * NaN and Infinity become empty arrays, so that they pass for no number. */
kbit_status json_text_decode_settings(const json_text *text, json_t **object);

/* Neither is checked until it is decoded. */
typedef struct {
    text_span key, value;
} json_member;

typedef kbit_status (*json_member_fn)(void *user, const json_member *member);
typedef kbit_status (*json_keyed_fn)(void *user, const char *key, const json_member *member);

/* Visits the members of an object, if there are at most `limit`. `visit` may be NULL. */
kbit_status json_text_each_member(const json_text *text, text_span object, size_t limit,
                                  json_member_fn visit, void *user);

/* The same, with each key decoded. */
kbit_status json_text_each_key(const json_text *text, text_span object, size_t limit,
                               json_keyed_fn visit, void *user);

/* The string under that key, or "". */
const char *json_text_of(const json_t *object, const char *key);

/* Reads an array of at most MAX_RANK sizes whose product, `count`, does not overflow. */
bool json_to_shape(const json_t *array, int64_t *shape, int *rank, int64_t *count);

#endif
