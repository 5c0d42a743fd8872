/* jansson's parser, made safe for when memory runs out. */
#ifndef KBIT_CHECKPOINT_JSON_LOAD_H
#define KBIT_CHECKPOINT_JSON_LOAD_H

#include "checkpoint/json/json_text.h"

/* Decodes one value, none of whose tokens is longer than `longest_token`. Gives KBIT_ERROR_MEMORY,
 * or KBIT_ERROR_FORMAT with `error` set and no message. */
kbit_status json_load_span(text_span span, size_t longest_token, size_t flags, json_t **value,
                           json_error_t *error);

#endif
