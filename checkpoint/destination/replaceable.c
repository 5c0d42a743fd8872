#include "checkpoint/destination/replaceable.h"

#include "checkpoint/json/text_buffer.h"
#include "checkpoint/model/stages.h"
#include "checkpoint/support/foreign.h"

#define NOT_REPLACED(path, format, ...)                                                            \
    FAIL(KBIT_ERROR_ARGUMENT,                                                                      \
         "%s already exists and is not one model, so it is never replaced: " format                \
         ". Choose another destination",                                                           \
         path, __VA_ARGS__)

enum { NAMES_SHOWN = 5 };

typedef struct {
    const char *top;
    const kbit_checkpoint *source;
    bool has_config, is_pipeline, has_weights;
    const char *stem; /* of the first weights at the top: any others must share it */
    size_t stem_length;
    text_buffer strangers; /* the first few of what belongs to no model */
    size_t stranger_count;
} survey;

typedef struct {
    const char *path;
    const char *name; /* from the top; "" for that */
    int depth;
    bool is_part; /* it is, or lies directly in, a sub-folder with weights of the same model */
} old_entry;

static bool is_side_file_name(const char *name) {
    static const char *const endings[] = {
        ".json", ".txt",      ".md",    ".model",         ".jinja",     ".spm",
        ".bpe",  ".tiktoken", ".vocab", ".gitattributes", ".gitignore", ".DS_Store",
    };
    static const char *const code_prefixes[] = {"configuration_", "modeling_", "processing_",
                                                "image_processing_", "tokenization_"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (ends_with(name, endings[i]))
            return true;
    for (size_t i = 0; i < COUNT_OF(code_prefixes); i++)
        if (starts_with(name, code_prefixes[i]) && ends_with(name, ".py"))
            return true;
    return !strchr(name, '.'); /* LICENSE */
}

static bool is_source_file(const kbit_checkpoint *source, const char *name) {
    for (size_t i = 0; i < source->shard_count; i++)
        if (same_text(name, path_name(source->shards[i].path)))
            return true;
    return source->index_path && same_text(name, path_name(source->index_path));
}

/* transformers and diffusers save one model's weights under these stems. */
static bool has_standard_stem(const char *name) {
    static const char *const stems[] = {"model", "pytorch_model", "tf_model", "flax_model",
                                        "diffusion_pytorch_model"};
    for (size_t i = 0; i < COUNT_OF(stems); i++) {
        if (!starts_with(name, stems[i]))
            continue;
        const char *rest = name + strlen(stems[i]);
        if (*rest == '.' || (starts_with(rest, "-0") && strstr(rest, "-of-0")))
            return true;
    }
    return false;
}

/* An export or an adapter is work of its own, even beside the model that it came from. */
static bool are_the_models_weights(survey *found, const char *name) {
    if (ends_with(name, ".gguf") || strstr(name, ".onnx") || starts_with(name, ADAPTER_STEM))
        return false;
    const bool standard = has_standard_stem(name) || is_source_file(found->source, name);
    if (!standard && !(found->has_config && strstr(name, ".safetensors")))
        return false;
    const char *stem = standard ? "" : name;
    const char *shard_number = strstr(stem, "-0");
    const size_t length = shard_number ? (size_t)(shard_number - stem)
                          : standard   ? 0
                                       : (size_t)(strstr(stem, ".safetensors") - stem);
    if (!found->stem) {
        found->stem = stem;
        found->stem_length = length;
    }
    return length == found->stem_length && strncmp(stem, found->stem, length) == 0;
}

static kbit_status note_stranger(survey *found, const char *name) {
    if (found->stranger_count++ < NAMES_SHOWN) {
        text_add(&found->strangers, found->strangers.size ? ", " : "");
        text_add(&found->strangers, name);
    }
    return text_status(&found->strangers);
}

/* `name` is the entry's own, and outlives the survey of its folder. */
static kbit_status survey_file(survey *found, old_entry file, const char *name) {
    /* Trainer saves its arguments beside every model. */
    if (same_text(name, "training_args.bin"))
        return KBIT_OK;
    if (is_weights_name(name)) {
        const bool belongs = file.depth == 1 ? are_the_models_weights(found, name) : file.is_part;
        found->has_weights |= belongs && (file.depth == 1 || found->is_pipeline);
        return belongs ? KBIT_OK : note_stranger(found, file.name);
    }
    if (is_side_file_name(name))
        return KBIT_OK;
    /* Whatever else the source holds, an earlier conversion has copied. */
    char *twin;
    TRY(path_join(found->source->path, file.name, &twin));
    const bool copied = path_kind_of(twin) == PATH_FILE;
    free(twin);
    return copied ? KBIT_OK : note_stranger(found, file.name);
}

static kbit_status survey_folder(survey *found, old_entry folder);

static kbit_status survey_entry(survey *found, old_entry entry, const char *name) {
    const path_kind kind = path_kind_of(entry.path);
    if (kind == PATH_FILE)
        return survey_file(found, entry, name);
    /* Only the link would go. The others are huggingface_hub's and Python's notes. */
    if (path_is_link(entry.path) || same_text(name, "__pycache__") ||
        (entry.depth == 1 && same_text(name, ".cache")))
        return KBIT_OK;
    if (kind != PATH_FOLDER || name[0] == '.' || entry.depth > MAX_FOLDER_DEPTH)
        return note_stranger(found, entry.name);
    entry.is_part = entry.depth == 1 && found->is_pipeline;
    if (entry.depth == 1 && !entry.is_part)
        TRY(is_model_stage(found->top, name, &entry.is_part));
    return survey_folder(found, entry);
}

static kbit_status survey_listed(survey *found, old_entry folder, const folder_listing *listing) {
    for (size_t i = 0; i < listing->count; i++) {
        const char *child = listing->names[i];
        char *path = NULL;
        char *name = NULL;
        kbit_status status = path_join(folder.path, child, &path);
        if (status == KBIT_OK)
            status = format_text(&name, "%s%s%s", folder.name, folder.depth ? "/" : "", child);
        if (status == KBIT_OK)
            status = survey_entry(found, (old_entry){path, name, folder.depth + 1, folder.is_part},
                                  child);
        free(path);
        free(name);
        TRY(status);
    }
    return KBIT_OK;
}

static kbit_status survey_folder(survey *found, old_entry folder) {
    folder_listing listing;
    TRY(folder_list(folder.path, &listing));
    const kbit_status status = survey_listed(found, folder, &listing);
    folder_listing_free(&listing);
    return status;
}

static kbit_status judge_folder(survey *found, const folder_listing *listing) {
    if (listing->count == (size_t)folder_listing_has(listing, ".DS_Store"))
        return KBIT_OK;
    found->has_config = folder_listing_has(listing, CONFIG_NAME);
    found->is_pipeline = folder_listing_has(listing, PIPELINE_INDEX_NAME);
    /* Without a model's own files at the top, it may be a whole home folder: do not walk it. */
    bool may_be_model = found->is_pipeline;
    for (size_t i = 0; i < listing->count; i++)
        may_be_model |=
            is_weights_name(listing->names[i]) && are_the_models_weights(found, listing->names[i]);
    if (may_be_model)
        TRY(survey_listed(found, (old_entry){.path = found->top, .name = ""}, listing));
    else
        for (size_t i = 0; i < listing->count; i++)
            TRY(note_stranger(found, listing->names[i]));
    const text_buffer *names = &found->strangers;
    if (found->stranger_count > NAMES_SHOWN)
        return NOT_REPLACED(found->top, "it holds %.*s and %zu more", (int)names->size,
                            names->bytes, found->stranger_count - NAMES_SHOWN);
    if (found->stranger_count)
        return NOT_REPLACED(found->top, "it holds %.*s", (int)names->size, names->bytes);
    return found->has_weights ? KBIT_OK : NOT_REPLACED(found->top, "it holds %s", "no weights");
}

static kbit_status check_file(const char *path) {
    /* A header's length, of which no real one fills the last four bytes, and its first byte. */
    static const char ending[] = {0, 0, 0, 0, '{'};
    char start[sizeof(uint64_t) + 1] = {0};
    open_file file;
    TRY(file_open(path, &file));
    const kbit_status status = file_read(&file, 0, smaller(sizeof start, file.stamp.size), start);
    file_close(&file);
    if (status != KBIT_OK || file.stamp.size == 0 || ends_with(path, ".safetensors") ||
        memcmp(start + sizeof start - sizeof ending, ending, sizeof ending) == 0)
        return status;
    return NOT_REPLACED(path, "it is no %s file", "safetensors");
}

kbit_status check_replaceable(const char *path, const kbit_checkpoint *source) {
    if (path_kind_of(path) != PATH_FOLDER)
        return check_file(path);
    folder_listing listing;
    TRY(folder_list(path, &listing));
    survey found = {.top = path, .source = source};
    const kbit_status status = judge_folder(&found, &listing);
    free(found.strangers.bytes);
    folder_listing_free(&listing);
    return status;
}
