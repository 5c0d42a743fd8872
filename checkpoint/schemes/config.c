#include "checkpoint/schemes/config.h"

#define INDENT "  "

typedef struct {
    const json_text *config;
    json_t *changes;
    const char *indent; /* a line break and the members' indentation */
    text_buffer *text;
    bool has_members;
} config_writer;

static void start_member(config_writer *writer) {
    text_add(writer->text, writer->has_members ? "," : "");
    text_add(writer->text, writer->indent);
    writer->has_members = true;
}

/* A bare carriage return or line feed in JSON can only be white space. */
static void add_lines(text_buffer *text, const char *at, const char *end, const char *line_break) {
    for (; at < end; at++) {
        if (*at == '\n')
            text_add(text, line_break);
        else if (*at != '\r')
            text_add_bytes(text, at, 1);
    }
}

static kbit_status write_object(config_writer writer, text_span object);

static kbit_status keep_member(void *user, const char *key, const json_member *member) {
    config_writer *writer = user;
    json_t *inner = same_text(key, TEXT_CONFIG_KEY) ? json_object_get(writer->changes, key) : NULL;
    if (inner) {
        start_member(writer);
        add_lines(writer->text, member->key.start, member->value.start, "\n");
        return write_object(
            (config_writer){writer->config, inner, "\n" INDENT INDENT, writer->text, false},
            member->value);
    }
    if (!json_object_get(writer->changes, key)) {
        start_member(writer);
        add_lines(writer->text, member->key.start, member->value.end, "\n");
    }
    return KBIT_OK;
}

static kbit_status add_member(config_writer *writer, const char *key, const json_t *value) {
    text_buffer dumped = {0};
    text_add_json(&dumped, value, JSON_INDENT(2) | JSON_SORT_KEYS | JSON_ENSURE_ASCII);
    if (!dumped.failed) {
        start_member(writer);
        text_add_quoted(writer->text, key);
        text_add(writer->text, ": ");
        add_lines(writer->text, dumped.bytes, dumped.bytes + dumped.size, writer->indent);
    }
    free(dumped.bytes);
    return text_status(&dumped);
}

static kbit_status write_object(config_writer writer, text_span object) {
    text_add(writer.text, "{");
    TRY(json_text_each_key(writer.config, object, MAX_JSON_VALUES, keep_member, &writer));
    const char *key;
    json_t *value;
    json_object_foreach(writer.changes, key, value) {
        if (!json_is_null(value) && !same_text(key, TEXT_CONFIG_KEY))
            TRY(add_member(&writer, key, value));
    }
    text_add_bytes(writer.text, writer.indent, strlen(writer.indent) - strlen(INDENT));
    text_add(writer.text, "}");
    return KBIT_OK;
}

kbit_status config_rewrite(const kbit_checkpoint *model, json_t *changes, text_buffer *text) {
    TRY(write_object((config_writer){&model->config_text, changes, "\n" INDENT, text, false},
                     model->config_text.all));
    text_add(text, "\n");
    return text_status(text);
}

/* Loaders differ in which of the two they read, so both get it. */
kbit_status config_change(const kbit_checkpoint *model, json_t *changes, const char *key,
                          json_t *value) {
    int failed = json_object_set_new(changes, key, value);
    if (!failed && json_is_object(json_object_get(model->config, TEXT_CONFIG_KEY))) {
        if (!json_object_get(changes, TEXT_CONFIG_KEY))
            json_object_set_new(changes, TEXT_CONFIG_KEY, json_object());
        failed = json_object_set(json_object_get(changes, TEXT_CONFIG_KEY), key, value);
    }
    return failed ? OUT_OF_MEMORY() : KBIT_OK;
}
