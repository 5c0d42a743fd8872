#include "checkpoint/json/json_text.h"

#include "checkpoint/foreign.h"
#include "checkpoint/json/json_load.h"
#include "checkpoint/os/files.h"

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

static bool is_space(char c) {
    return c == ' ' || c == '\n' || c == '\r' || c == '\t';
}

static const char *skip_space(const char *at, const char *end) {
    while (at < end && is_space(*at))
        at++;
    return at;
}

/* From an opening quote to just past the closing one. */
static const char *skip_string(const char *at, const char *end) {
    for (at++; at < end; at++) {
        if (*at == '"')
            return at + 1;
        if (*at == '\\' && at + 1 < end)
            at++;
    }
    return end;
}

/* Moves span->end back to the end of the first value, and estimates how many values that holds. */
static kbit_status measure_value(const json_text *text, text_span *span, size_t *values) {
    const char *at = span->start;
    int depth = 0;
    *values = 1;
    while (at < span->end) {
        const char c = *at;
        if (depth == 0 && (c == ',' || c == '}' || c == ']' || is_space(c)))
            break;
        at = c == '"' ? skip_string(at, span->end) : at + 1;
        const bool opens = c == '{' || c == '[';
        depth += opens - (c == '}' || c == ']');
        *values += opens || c == ',';
        if (depth > MAX_JSON_DEPTH)
            return MALFORMED("%s is nested more than %d levels deep", text->label, MAX_JSON_DEPTH);
        if (*values > MAX_SCANNED_VALUES)
            return MALFORMED("%s has more than %d entries", text->label, MAX_TENSORS);
        if (depth == 0 && (c == '"' || c == '}' || c == ']'))
            break;
    }
    span->end = at;
    return KBIT_OK;
}

/* The most bytes that a lexer holds at once: a string, or a word and the byte that ends it. */
static size_t longest_token(text_span span) {
    size_t longest = 0;
    for (const char *at = span.start, *start = at; at < span.end; start = at) {
        const bool is_string = *at == '"';
        at = is_string ? skip_string(at, span.end) : at + 1;
        while (!is_string && at < span.end && !is_space(*at) && !strchr("\",:[]{}", *at))
            at++;
        const size_t length = (size_t)(at - start) + !is_string;
        longest = length > longest ? length : longest;
    }
    return longest;
}

static kbit_status decode(const json_text *text, text_span span, size_t flags, json_t **value) {
    text_span first = {skip_space(span.start, span.end), span.end};
    size_t values;
    TRY(measure_value(text, &first, &values));
    if (values > MAX_JSON_VALUES || span.end - span.start > MAX_CONFIG_BYTES)
        return MALFORMED("%s holds a value of more than %d items or %d MiB", text->label,
                         MAX_JSON_VALUES, MAX_CONFIG_BYTES >> 20);
    json_error_t error;
    const kbit_status status = json_load_span(first, longest_token(first), flags, value, &error);
    if (status == KBIT_ERROR_FORMAT)
        return invalid_at(text, first.start + (error.position > 0 ? error.position - 1 : 0),
                          error.text);
    const char *rest = skip_space(first.end, span.end);
    if (status != KBIT_OK || rest == span.end)
        return status;
    json_decref(*value);
    *value = NULL;
    return invalid_at(text, rest, "text after the end");
}

kbit_status json_text_decode(const json_text *text, text_span span, json_t **value) {
    return decode(text, span, JSON_REJECT_DUPLICATES, value);
}

static void blank_nonfinite(char *at, const char *end) {
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    while (at < end) {
        for (size_t i = 0; i < COUNT_OF(words); i++)
            if (starts_with(at, words[i])) {
                memset(at, ' ', strlen(words[i]));
                at[0] = '[';
                at[1] = ']';
            }
        at += *at == '"' ? skip_string(at, end) - at : 1;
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

/* Steps over `wanted`, and the space around it, if it comes next. */
static bool take(text_span *rest, char wanted) {
    rest->start = skip_space(rest->start, rest->end);
    if (rest->start == rest->end || *rest->start != wanted)
        return false;
    rest->start = skip_space(rest->start + 1, rest->end);
    return true;
}

static kbit_status take_member(const json_text *text, text_span *rest, json_member_fn visit,
                               void *user) {
    if (rest->start == rest->end || *rest->start != '"')
        return invalid_at(text, rest->start, "a key expected");
    const text_span quoted = {rest->start, skip_string(rest->start, rest->end)};
    rest->start = quoted.end;
    if (!take(rest, ':'))
        return invalid_at(text, rest->start, "':' expected");
    text_span value = *rest;
    size_t values;
    TRY(measure_value(text, &value, &values));
    rest->start = value.end;
    return visit ? visit(user, &(json_member){NULL, {quoted.start, value.end}, value}) : KBIT_OK;
}

kbit_status json_text_scan_members(const json_text *text, text_span object, size_t limit,
                                   json_member_fn visit, void *user) {
    text_span rest = object;
    if (!take(&rest, '{'))
        return invalid_at(text, rest.start, "an object expected");
    for (size_t count = 0; !take(&rest, '}'); count++) {
        if (count && !take(&rest, ','))
            return invalid_at(text, rest.start, "',' or '}' expected");
        if (count == limit)
            return MALFORMED("%s has more than %zu entries", text->label, limit);
        TRY(take_member(text, &rest, visit, user));
    }
    return rest.start == rest.end ? KBIT_OK : invalid_at(text, rest.start, "text after the end");
}

typedef struct {
    const json_text *text;
    json_member_fn visit;
    void *user;
} key_decoder;

static kbit_status visit_with_key(void *user, const json_member *member) {
    const key_decoder *decoder = user;
    const text_span whole = member->whole;
    json_t *key;
    TRY(decode(decoder->text, (text_span){whole.start, skip_string(whole.start, whole.end)}, 0,
               &key));
    const kbit_status status =
        decoder->visit(decoder->user, &(json_member){json_string_value(key), whole, member->value});
    json_decref(key);
    return status;
}

kbit_status json_text_each_member(const json_text *text, text_span object, size_t limit,
                                  json_member_fn visit, void *user) {
    /* The first pass decodes nothing, so a file past the limits is refused at once. */
    TRY(json_text_scan_members(text, object, limit, NULL, NULL));
    return json_text_scan_members(text, object, limit, visit_with_key,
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
