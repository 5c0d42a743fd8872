#include "checkpoint/json/json_text.h"

#include <errno.h>

#include "checkpoint/os/files.h"
#include "checkpoint/support/foreign.h"

#define UTF8_MARK "\xEF\xBB\xBF"

/* Leaves room to multiply a count by any element size. */
#define MAX_VALUES (INT64_MAX / 16)

/* Scanning stops here, well past an index of MAX_TENSORS entries. */
enum { MAX_SCANNED_VALUES = 4 * MAX_TENSORS };

static kbit_status read_whole(const open_file *file, size_t limit, json_text *text) {
    if (file->stamp.size > limit)
        return MALFORMED("%s has %llu bytes; the limit is %zu MiB", file->path,
                         (unsigned long long)file->stamp.size, limit >> 20);
    const size_t size = file->stamp.size;
    text->buffer = calloc(size + 1, 1);
    if (!text->buffer)
        return OUT_OF_MEMORY();
    TRY(file_read(file, 0, size, text->buffer));
    text->all = (text_span){text->buffer, text->buffer + size};
    if (starts_with(text->buffer, UTF8_MARK))
        text->all.start += strlen(UTF8_MARK);
    return refuse_foreign_text(file->path, text->all.start, text->all.end - text->all.start);
}

kbit_status json_text_read(const char *path, size_t limit, json_text *text) {
    *text = (json_text){.label = path};
    open_file file;
    TRY(file_open(path, &file));
    const kbit_status status = read_whole(&file, limit, text);
    file_close(&file);
    if (status != KBIT_OK)
        json_text_free(text);
    return status;
}

void json_text_free(json_text *text) {
    free(text->buffer);
    *text = (json_text){0};
}

static kbit_status invalid_at(const json_text *text, const char *where, const char *problem) {
    size_t line = 1;
    const char *line_start = text->all.start;
    for (const char *at = text->all.start; at < where; at++)
        if (*at == '\n') {
            line++;
            line_start = at + 1;
        }
    return MALFORMED("%s is not valid JSON: %s (line %zu, column %zu)", text->label, problem, line,
                     (size_t)(where - line_start) + 1);
}

static text_span trimmed(const char *start, const char *end) {
    static const char space[] = {' ', '\n', '\r', '\t'};
    while (start < end && memchr(space, *start, sizeof space))
        start++;
    while (start < end && memchr(space, end[-1], sizeof space))
        end--;
    return (text_span){start, end};
}

/* Past one byte, or past a whole string. */
static const char *step(const char *at, const char *end) {
    if (*at++ != '"')
        return at;
    while (at < end && *at != '"')
        at += *at == '\\' && at + 1 < end ? 2 : 1;
    return at + (at < end);
}

/* The one scan that enforces the limits. It moves span->end back to the first comma, colon or
 * closing bracket outside the value, and estimates how many values that holds. */
static kbit_status measure(const json_text *text, text_span *span, size_t *values) {
    const char *at = span->start;
    *values = 1;
    for (int depth = 0; at < span->end; at = step(at, span->end)) {
        const bool opens = *at == '{' || *at == '[';
        const bool closes = *at == '}' || *at == ']';
        if (depth == 0 && (closes || *at == ',' || *at == ':'))
            break;
        depth += opens - closes;
        *values += opens || *at == ',';
        if (depth > MAX_JSON_DEPTH)
            return MALFORMED("%s is nested more than %d levels deep", text->label, MAX_JSON_DEPTH);
        if (*values > MAX_SCANNED_VALUES)
            return MALFORMED("%s has more than %d entries", text->label, MAX_TENSORS);
    }
    span->end = at;
    return KBIT_OK;
}

static kbit_status decode(const json_text *text, text_span span, size_t flags, json_t **value) {
    const size_t size = span.end - span.start;
    size_t values;
    TRY(measure(text, &(text_span){span.start, span.end}, &values));
    if (values > MAX_JSON_VALUES || size > MAX_CONFIG_BYTES)
        return MALFORMED("%s holds a value of more than %d items or %d MiB", text->label,
                         MAX_JSON_VALUES, MAX_CONFIG_BYTES >> 20);
    json_error_t error;
    errno = 0;
    *value = json_loadb(span.start, size, flags | JSON_DECODE_ANY, &error);
    if (*value)
        return KBIT_OK;
    /* jansson blames the text when memory runs out. */
    if (errno == ENOMEM)
        return OUT_OF_MEMORY();
    return invalid_at(text, span.start + (error.position > 0 ? error.position - 1 : 0), error.text);
}

kbit_status json_text_decode(const json_text *text, text_span span, json_t **value) {
    return decode(text, span, JSON_REJECT_DUPLICATES, value);
}

static void blank_nonfinite(char *at, const char *end) {
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    for (; at < end; at += step(at, end) - at) {
        for (size_t i = 0; i < COUNT_OF(words); i++)
            if (starts_with(at, words[i])) {
                memset(at, ' ', strlen(words[i]));
                at[0] = '[';
                at[1] = ']';
            }
    }
}

kbit_status json_text_decode_settings(const json_text *text, json_t **object) {
    const size_t size = text->all.end - text->all.start;
    char *strict = calloc(size + 1, 1);
    if (!strict)
        return OUT_OF_MEMORY();
    memcpy(strict, text->all.start, size);
    blank_nonfinite(strict, strict + size);
    const json_text copy = {.label = text->label, .all = {strict, strict + size}};
    const kbit_status status =
        decode(&copy, copy.all, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, object);
    free(strict);
    TRY(status);
    return json_is_object(*object) ? KBIT_OK : MALFORMED("%s is not a JSON object", text->label);
}

kbit_status json_text_each_member(const json_text *text, text_span object, size_t limit,
                                  json_member_fn visit, void *user) {
    object = trimmed(object.start, object.end);
    if (object.start == object.end || *object.start != '{')
        return invalid_at(text, object.start, "an object expected");
    const char *at = trimmed(object.start + 1, object.end).start;
    for (size_t count = 0, values; at == object.end || *at != '}'; count++) {
        if (count == limit)
            return MALFORMED("%s has more than %zu entries", text->label, limit);
        if (count && (at == object.end || *at++ != ','))
            return invalid_at(text, at, "',' or '}' expected");
        text_span key = {at, object.end};
        TRY(measure(text, &key, &values));
        if (key.end == object.end || *key.end != ':')
            return invalid_at(text, key.end, "a key and ':' expected");
        text_span value = {key.end + 1, object.end};
        TRY(measure(text, &value, &values));
        at = value.end;
        if (visit)
            TRY(visit(user, &(json_member){trimmed(key.start, key.end), trimmed(value.start, at)}));
    }
    return at + 1 == object.end ? KBIT_OK : invalid_at(text, at + 1, "text after the end");
}

typedef struct {
    const json_text *text;
    json_keyed_fn visit;
    void *user;
} key_decoder;

static kbit_status visit_with_key(void *user, const json_member *member) {
    const key_decoder *decoder = user;
    json_t *key;
    TRY(decode(decoder->text, member->key, 0, &key));
    const kbit_status status = json_is_string(key)
                                   ? decoder->visit(decoder->user, json_string_value(key), member)
                                   : invalid_at(decoder->text, member->key.start, "a key expected");
    json_decref(key);
    return status;
}

kbit_status json_text_each_key(const json_text *text, text_span object, size_t limit,
                               json_keyed_fn visit, void *user) {
    /* The first pass decodes nothing, so a file past the limits is refused at once. */
    TRY(json_text_each_member(text, object, limit, NULL, NULL));
    return json_text_each_member(text, object, limit, visit_with_key,
                                 &(key_decoder){text, visit, user});
}

const char *json_text_of(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

bool json_to_shape(const json_t *array, int64_t *shape, int *rank, int64_t *count) {
    if (!json_is_array(array) || json_array_size(array) > MAX_RANK)
        return false;
    *rank = (int)json_array_size(array);
    int64_t product = 1;
    bool empty = false;
    for (int i = 0; i < *rank; i++) {
        const json_t *size = json_array_get(array, i);
        shape[i] = json_integer_value(size);
        if (!json_is_integer(size) || shape[i] < 0 || shape[i] > MAX_VALUES / product)
            return false;
        empty = empty || shape[i] == 0;
        product *= shape[i] ? shape[i] : 1;
    }
    *count = empty ? 0 : product;
    return true;
}
