#include "checkpoint/model/path_template.h"

#define DIGITS "0123456789"

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

bool next_word(const char **list, text_span *word) {
    word->start = *list + strspn(*list, " ");
    word->end = *list = word->start + strcspn(word->start, " ");
    return word->end > word->start;
}

/* Where the word starts in the path if it ends it, or NULL. */
static const char *find_ending(text_span word, text_span path) {
    const char *at = path.end;
    for (const char *letter = word.end; letter-- > word.start;) {
        if (at == path.start || (*letter == '#' ? !is_digit(at[-1]) : at[-1] != *letter))
            return NULL;
        at--;
        while (*letter == '#' && at > path.start && is_digit(at[-1]))
            at--;
    }
    return at == path.start || at[-1] == '.' ? at : NULL;
}

size_t ending_fit(const char *list, text_span path) {
    size_t best = 0;
    for (text_span word; next_word(&list, &word);) {
        const char *start = find_ending(word, path);
        if (!start)
            continue;
        const size_t fit = 2 * (path.end - start) + !memchr(word.start, '#', word.end - word.start);
        best = fit > best ? fit : best;
    }
    return best;
}

bool lists_path(const char *list, const char *path) {
    return *path && ending_fit(list, span_of(path)) >= 2 * strlen(path);
}

/* What follows in the path if the template starts it, or NULL. */
static const char *skip_start(const char *start, const char *path) {
    for (; *start; start++) {
        const size_t length = *start == '#' ? strspn(path, DIGITS) : *start == *path;
        if (length == 0)
            return NULL;
        path += length;
    }
    return *path == '.' || *path == '\0' ? path : NULL;
}

/* Moves along a template and its path to the next #, and takes that number off both. */
static text_span take_number(const char **start, const char **path) {
    const size_t before = strcspn(*start, "#");
    const char *number = *path + before;
    *start += before;
    *path = number;
    if (**start) {
        ++*start;
        *path += strspn(number, DIGITS);
    }
    return (text_span){number, *path};
}

static bool append(char **at, const char *end, text_span text) {
    if (text.end - text.start >= end - *at)
        return false;
    memcpy(*at, text.start, text.end - text.start);
    *at += text.end - text.start;
    **at = '\0';
    return true;
}

bool rename_path(json_t *renames, const char *path, char *renamed, size_t room) {
    const char *old_start = NULL;
    const char *new_start = NULL;
    const char *rest = path;
    const char *start;
    json_t *value;
    json_object_foreach(renames, start, value) {
        const char *after = json_is_string(value) ? skip_start(start, path) : NULL;
        if (after && after > rest) {
            old_start = start;
            new_start = json_string_value(value);
            rest = after;
        }
    }
    if (!new_start)
        return false;
    char *at = renamed;
    for (const char *letter = new_start; *letter; letter++)
        if (!append(&at, renamed + room,
                    *letter == '#' ? take_number(&old_start, &path)
                                   : (text_span){letter, letter + 1}))
            return false;
    return append(&at, renamed + room, span_of(rest + (!*new_start && *rest)));
}
