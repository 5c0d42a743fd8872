#include "checkpoint/model/description.h"

#include "checkpoint/model/path_template.h"

#define DIFFUSERS_CLASS_KEY "_class_name"
#define VOCABULARY_NAME "*"

enum { MAX_SUB_CONFIG_DEPTH = 3 };

#pragma GCC diagnostic ignored "-Woverlength-strings"
#define ARCHITECTURE(name, ...) {name, #__VA_ARGS__},

static const struct {
    const char *name, *description;
} table[] = {
#include "checkpoint/model/architectures.inc"
};

/* Leaves *description NULL if the table has none. */
static kbit_status look_up(const char *name, json_t **description) {
    *description = NULL;
    for (size_t i = 0; i < COUNT_OF(table); i++)
        if (same_text(table[i].name, name)) {
            const json_text text = {.label = name, .all = span_of(table[i].description)};
            return json_text_decode(&text, text.all, description);
        }
    return KBIT_OK;
}

static kbit_status look_up_type(const char *name, json_t **description) {
    return look_up(same_text(name, VOCABULARY_NAME) ? "" : name, description);
}

bool is_diffusers_model(const kbit_checkpoint *model) {
    return *json_text_of(model->config, DIFFUSERS_CLASS_KEY) &&
           !*json_text_of(model->config, "model_type");
}

static const char *class_name(const kbit_checkpoint *model) {
    return is_diffusers_model(model) ? json_text_of(model->config, DIFFUSERS_CLASS_KEY)
                                     : model_class_name(model);
}

bool names_a_class(const kbit_checkpoint *model) {
    return *class_name(model) || json_object_get(model->config, "auto_map");
}

/* A model of text and images may hold a text model of any type. */
static kbit_status add_inner_models(architecture *known, json_t *config, int depth) {
    const char *key;
    json_t *sub_config;
    json_object_foreach(config, key, sub_config) {
        if (!json_is_object(sub_config) || known->inner_count == MAX_INNER_MODELS)
            continue;
        json_t **inner = &known->inner[known->inner_count];
        TRY(look_up_type(json_text_of(sub_config, "model_type"), inner));
        known->inner_count += *inner != NULL;
        if (depth < MAX_SUB_CONFIG_DEPTH)
            TRY(add_inner_models(known, sub_config, depth + 1));
    }
    return KBIT_OK;
}

static json_t *changes_for_class(json_t *description, const char *name) {
    const char *names;
    json_t *changes;
    json_object_foreach(json_object_get(description, "classes"), names, changes) {
        if (lists_path(names, name))
            return changes;
    }
    return NULL;
}

kbit_status model_set_description(kbit_checkpoint *model, json_t *description) {
    json_t *changes = changes_for_class(description, class_name(model));
    architecture *known = malloc(sizeof *known);
    if (!known) {
        json_decref(description);
        return OUT_OF_MEMORY();
    }
#define HOLDER(key) (json_object_get(changes, key) ? changes : description)
#define TEXT(key) json_text_of(HOLDER(key), key)
#define VALUE(key) json_object_get(HOLDER(key), key)
    *known = (architecture){.prefix = TEXT("prefix"),
                            .kinds = VALUE("kinds"),
                            .renames = VALUE("renames"),
                            .heads = TEXT("heads"),
                            .tied_to = TEXT("tied_to"),
                            .last = TEXT("last"),
                            .dense = TEXT("dense"),
                            .dense_in_int8 = TEXT("dense_in_int8"),
                            .experts = TEXT("experts"),
                            .is_explicit = json_is_true(VALUE("explicit")),
                            .usual_heads = json_text_of(description, "heads"),
                            .is_for_class = changes != NULL,
                            .description = description};
    architecture_free(model->architecture);
    model->architecture = known;
    return add_inner_models(known, model->config, 1);
}

kbit_status model_look_up_architecture(kbit_checkpoint *model) {
    if (!model->config)
        return KBIT_OK;
    TRY(look_up(VOCABULARY_NAME, &model->vocabulary));
    const char *type = json_text_of(model->config, "model_type");
    json_t *description;
    TRY(look_up_type(is_diffusers_model(model) ? class_name(model) : type, &description));
    return description ? model_set_description(model, description) : KBIT_OK;
}

void architecture_free(architecture *known) {
    if (!known)
        return;
    for (size_t i = 0; i < known->inner_count; i++)
        json_decref(known->inner[i]);
    json_decref(known->description);
    free(known);
}
