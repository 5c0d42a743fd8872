#include "cli/support/members.h"

#include <stdarg.h>
#include <string.h>

#include "cli/support/output.h"

enum { TEXT_CAPACITY = 8192 };

const char *member_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

int64_t member_number(const json_t *object, const char *key) {
    const json_t *number = json_object_get(object, key);
    return json_is_integer(number) ? json_integer_value(number) : -1;
}

bool member_flag(const json_t *object, const char *key) {
    return json_is_true(json_object_get(object, key));
}

size_t member_count(const json_t *object, const char *key) {
    return json_array_size(json_object_get(object, key));
}

bool member_is(const json_t *object, const char *key, const char *text) {
    return strcmp(member_text(object, key), text) == 0;
}

bool member_lists(const json_t *object, const char *key, const char *text) {
    size_t i;
    const json_t *item;
    json_array_foreach(json_object_get(object, key), i, item) {
        if (json_is_string(item) && strcmp(json_string_value(item), text) == 0)
            return true;
    }
    return false;
}

void member_format(json_t *object, const char *key, const char *format, ...) {
    char text[TEXT_CAPACITY];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    json_object_set_new(object, key, cli_json_text(text));
}

void member_set_figure(json_t *object, const char *key, int64_t figure) {
    if (figure >= 0)
        json_object_set_new(object, key, json_integer(figure));
}
