#ifndef KBIT_CORE_TEXT_H
#define KBIT_CORE_TEXT_H

#include <stdbool.h>

#include "kbit/base.h"

/* The longest backend or tier name, with a device index and the terminator. */
enum { WORD_CAPACITY = 64 };

/* Appends to a string of `capacity` bytes, and cuts what does not fit. */
void text_append(char *text, size_t capacity, const char *format, ...) KBIT_PRINTF(3);

/* Takes the next non-empty word of a comma-separated list, in lower case and without spaces or
 * quotes. False at the end. A word that does not fit ends in "...", which matches no name. */
bool text_next_word(const char **list, char word[WORD_CAPACITY]);

/* Reads a string of digits whose value is at most `most`. */
bool text_to_count(const char *text, int32_t most, int32_t *count);

/* Unlike tolower, it ignores the locale. */
char ascii_lower(char letter);

#endif
