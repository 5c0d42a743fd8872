#include "core/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void text_append(char *text, size_t capacity, const char *format, ...) {
    const size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, capacity - used, format, arguments);
    va_end(arguments);
}

char ascii_lower(char letter) {
    return (char)(letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter);
}

bool text_next_word(const char **list, char word[WORD_CAPACITY]) {
    static const char cut[] = "...";
    size_t length = 0;
    for (; **list && (**list != ',' || length == 0); ++*list) {
        if (strchr(", \t\r\n\"'", **list))
            continue;
        if (length < WORD_CAPACITY - 1)
            word[length++] = ascii_lower(**list);
        else
            memcpy(word + WORD_CAPACITY - sizeof cut, cut, sizeof cut);
    }
    word[length] = '\0';
    return length > 0;
}

bool text_to_count(const char *text, int32_t most, int32_t *count) {
    int64_t value = 0;
    do {
        if (*text < '0' || *text > '9')
            return false;
        value = value * 10 + (*text - '0');
        if (value > most)
            return false;
    } while (*++text);
    *count = (int32_t)value;
    return true;
}
