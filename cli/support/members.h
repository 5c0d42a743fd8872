#ifndef KBIT_CLI_MEMBERS_H
#define KBIT_CLI_MEMBERS_H

#include <jansson.h>
#include <stdbool.h>

#include "kbit/base.h"

/* Members of a JSON object, which may be NULL. One that is missing reads as "", -1, false or empty.
 */
const char *member_text(const json_t *object, const char *key);
int64_t member_number(const json_t *object, const char *key);
bool member_flag(const json_t *object, const char *key);
size_t member_count(const json_t *object, const char *key);
bool member_is(const json_t *object, const char *key, const char *text);
bool member_lists(const json_t *object, const char *key, const char *text);

void member_format(json_t *object, const char *key, const char *format, ...) KBIT_PRINTF(3);

/* A negative figure is unknown, and sets nothing. */
void member_set_figure(json_t *object, const char *key, int64_t figure);

#endif
