#include "checkpoint/safetensors/folder.h"

#include "checkpoint/safetensors/safetensors.h"

#define DIFFUSERS_STEM "diffusion_pytorch_model"
#define INDEX_ENDING ".safetensors.index.json"

typedef struct {
    kbit_checkpoint *model;
    json_text text;
    text_span weight_map;
    json_t *shard_names; /* a set */
} index_reader;

static kbit_status add_shard_named(kbit_checkpoint *model, const char *name) {
    char *path;
    TRY(path_join(model->path, name, &path));
    return safetensors_add_shard(model, path);
}

static kbit_status find_weight_map(void *user, const char *key, const json_member *member) {
    index_reader *reader = user;
    if (same_text(key, "weight_map"))
        reader->weight_map = member->value;
    return KBIT_OK;
}

/* Both systems' separators are refused everywhere, so that a folder means the same on each. */
static bool is_plain_name(const char *name) {
    return name && *name && strlen(name) <= MAX_NAME_BYTES && !strpbrk(name, "/\\:") &&
           !same_text(name, ".") && !same_text(name, "..");
}

static kbit_status note_shard(void *user, const char *key, const json_member *member) {
    index_reader *reader = user;
    json_t *value;
    TRY(json_text_decode(&reader->text, member->value, &value));
    const char *name = json_string_value(value);
    kbit_status status = KBIT_OK;
    if (!is_plain_name(name))
        status = MALFORMED("%s puts tensor '%s' in '%s', which is no file name inside the folder",
                           reader->text.label, key, name ? name : "");
    else if (json_object_set_new(reader->shard_names, name, json_true()) != 0)
        status = OUT_OF_MEMORY();
    else if (json_object_size(reader->shard_names) > MAX_SHARDS)
        status = MALFORMED("%s names more than %d shards", reader->text.label, MAX_SHARDS);
    json_decref(value);
    return status;
}

static kbit_status check_present(void *user, const char *key, const json_member *member) {
    (void)member;
    const index_reader *reader = user;
    if (model_tensor(reader->model, key))
        return KBIT_OK;
    return MALFORMED("%s lists tensor '%s', which is in none of its shards", reader->text.label,
                     key);
}

/* The index is read anew each time, so that it is not held while the headers are. */
static kbit_status each_listed_tensor(index_reader *reader, json_keyed_fn visit) {
    json_text *text = &reader->text;
    TRY(json_text_read(reader->model->index_path, MAX_JSON_BYTES, text));
    reader->weight_map = (text_span){0};
    kbit_status status =
        json_text_each_key(text, text->all, MAX_JSON_VALUES, find_weight_map, reader);
    if (status == KBIT_OK)
        status = reader->weight_map.start
                     ? json_text_each_key(text, reader->weight_map, MAX_TENSORS, visit, reader)
                     : MALFORMED("%s has no weight_map", text->label);
    json_text_free(text);
    return status;
}

static kbit_status survey_shards(const index_reader *reader, const folder_listing *listing) {
    shard_totals totals = {.label = reader->model->path};
    for (size_t i = 0; i < listing->count; i++) {
        if (!json_object_get(reader->shard_names, listing->names[i]))
            continue;
        char *path;
        TRY(path_join(reader->model->path, listing->names[i], &path));
        const kbit_status status = safetensors_survey(path, &totals);
        free(path);
        TRY(status);
    }
    return KBIT_OK;
}

/* Takes shards in the folder's order, so that the order of the index's keys changes nothing. */
static kbit_status add_indexed_shards(index_reader *reader, const folder_listing *listing) {
    const char *index = reader->model->index_path;
    TRY(each_listed_tensor(reader, note_shard));
    if (json_object_size(reader->shard_names) == 0)
        return MALFORMED("%s lists no tensors", index);
    TRY(survey_shards(reader, listing));
    for (size_t i = 0; i < listing->count; i++)
        if (json_object_del(reader->shard_names, listing->names[i]) == 0)
            TRY(add_shard_named(reader->model, listing->names[i]));
    const char *missing = json_object_iter_key(json_object_iter(reader->shard_names));
    if (missing)
        return FAIL(KBIT_ERROR_IO, "%s names the shard %s, which is missing", index, missing);
    TRY(model_sort_tensors(reader->model));
    return each_listed_tensor(reader, check_present);
}

static kbit_status read_index(kbit_checkpoint *model, const folder_listing *listing,
                              const char *name) {
    TRY(path_join(model->path, name, &model->index_path));
    index_reader reader = {.model = model, .shard_names = json_object()};
    const kbit_status status =
        reader.shard_names ? add_indexed_shards(&reader, listing) : OUT_OF_MEMORY();
    json_decref(reader.shard_names);
    return status;
}

/* How many visible names end so, and the first of them. */
static size_t find_ending(const folder_listing *listing, const char *ending, const char **name) {
    size_t count = 0;
    for (size_t i = 0; i < listing->count; i++)
        if (listing->names[i][0] != '.' && ends_with(listing->names[i], ending) && count++ == 0)
            *name = listing->names[i];
    return count;
}

static kbit_status explain_no_weights(const kbit_checkpoint *model, const folder_listing *listing) {
    const char *name = NULL;
    if (find_ending(listing, ".gguf", &name))
        return MALFORMED("%s holds a GGUF file, %s, and no safetensors: use the model's "
                         "safetensors release",
                         model->path, name);
    if (find_ending(listing, ".bin", &name) || find_ending(listing, ".pth", &name))
        return MALFORMED("%s holds a PyTorch pickle, %s, and no safetensors: load the model in "
                         "transformers and write it again with save_pretrained",
                         model->path, name);
    if (folder_listing_has(listing, "snapshots"))
        return MALFORMED("%s is a Hugging Face cache entry: give one of the folders in its "
                         "snapshots folder",
                         model->path);
    return MALFORMED("%s holds no " SINGLE_FILE_NAME " and no " INDEX_NAME, model->path);
}

/* Whether a name from a file, with slashes between its parts, stays inside the folder. */
static bool stays_inside(const char *name) {
    return *name && *name != '/' && !strpbrk(name, "\\:") && !starts_with(name, "../") &&
           !strstr(name, "/../");
}

/* Leaves *name NULL unless config.json names safetensors that are there. */
static kbit_status find_named_weights(const kbit_checkpoint *model, const char **name) {
    const char *named = json_text_of(model->config, WEIGHTS_NAME_KEY);
    *name = NULL;
    if (!stays_inside(named) ||
        !(ends_with(named, ".safetensors") || ends_with(named, INDEX_ENDING)))
        return KBIT_OK;
    char *path;
    TRY(path_join(model->path, named, &path));
    if (path_kind_of(path) == PATH_FILE)
        *name = named;
    free(path);
    return KBIT_OK;
}

/* In transformers' order: what config.json names, and then the standard names. */
static kbit_status read_weights(kbit_checkpoint *model, const folder_listing *listing) {
    const char *name;
    TRY(find_named_weights(model, &name));
    if (name && ends_with(name, INDEX_ENDING))
        return read_index(model, listing, name);
    if (!name && folder_listing_has(listing, SINGLE_FILE_NAME))
        name = SINGLE_FILE_NAME;
    if (!name) {
        if (folder_listing_has(listing, INDEX_NAME))
            return read_index(model, listing, INDEX_NAME);
        /* diffusers' own names come before those of its variants, such as fp16. */
        if (folder_listing_has(listing, DIFFUSERS_STEM INDEX_ENDING))
            return read_index(model, listing, DIFFUSERS_STEM INDEX_ENDING);
        if (folder_listing_has(listing, DIFFUSERS_STEM ".safetensors")) {
            TRY(add_shard_named(model, DIFFUSERS_STEM ".safetensors"));
            return model_sort_tensors(model);
        }
        if (find_ending(listing, INDEX_ENDING, &name) == 1)
            return read_index(model, listing, name);
        const size_t count = find_ending(listing, ".safetensors", &name);
        if (count == 0)
            return explain_no_weights(model, listing);
        if (count > 1 || strstr(name, "-of-0"))
            return MALFORMED("%s holds %s, but not the " INDEX_NAME " that lists the shards",
                             model->path, name);
    }
    TRY(add_shard_named(model, name));
    return model_sort_tensors(model);
}

static kbit_status read_config(kbit_checkpoint *model) {
    TRY(path_join(model->path, CONFIG_NAME, &model->config_path));
    TRY(json_text_read(model->config_path, MAX_CONFIG_BYTES, &model->config_text));
    return json_text_decode_settings(&model->config_text, &model->config);
}

kbit_status model_read_folder(kbit_checkpoint *model) {
    folder_listing listing;
    TRY(folder_list(model->path, &listing));
    kbit_status status = folder_listing_has(&listing, CONFIG_NAME) ? read_config(model) : KBIT_OK;
    if (status == KBIT_OK)
        status = read_weights(model, &listing);
    folder_listing_free(&listing);
    return status;
}
