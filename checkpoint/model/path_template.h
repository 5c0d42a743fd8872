/* Templates of module paths, in which # stands for any number. Lists are words between spaces. */
#ifndef KBIT_CHECKPOINT_PATH_TEMPLATE_H
#define KBIT_CHECKPOINT_PATH_TEMPLATE_H

#include "checkpoint/json/json_text.h"

static inline text_span span_of(const char *text) {
    return (text_span){text, text + strlen(text)};
}

/* Takes the first word off a list; false if there is none. */
bool next_word(const char **list, text_span *word);

/* How well the best word fits whole parts at the path's end, or 0 if none does. A longer ending
 * fits better, and of two as long, one with its numbers spelled out. */
size_t ending_fit(const char *list, text_span path);

/* Whether a word is all of the path. */
bool lists_path(const char *list, const char *path);

/* `renames` maps starts of paths to what they become. Applies the longest that fits, if any does
 * and there is room for the result. */
bool rename_path(json_t *renames, const char *path, char *renamed, size_t room);

#endif
