#include "checkpoint/convert/side_files.h"

#include "checkpoint/model/stages.h"
#include "checkpoint/schemes/packed.h"
#include "checkpoint/support/foreign.h"

#define TOKENIZER_CONFIG_NAME "tokenizer_config.json"

typedef struct {
    const kbit_checkpoint *source;
    staged_output *output;
    void *chunk;
    bool is_pipeline, has_other_tokenizer;
} side_copy;

/* A folder or file of the source. */
typedef struct {
    const char *path;
    const char *name; /* from the top of the model's folder; "" for that */
    int depth;
    bool with_weights;
} source_entry;

static kbit_status copy_entry(const side_copy *job, source_entry entry);

static kbit_status copy_bytes(const side_copy *job, const char *name, const open_file *from,
                              open_file *to) {
    for (uint64_t done = 0; done < from->stamp.size; done += CHUNK_BYTES) {
        const size_t size = smaller(from->stamp.size - done, CHUNK_BYTES);
        TRY(output_progress(job->output, name, 0));
        TRY(file_read(from, done, size, job->chunk));
        TRY(file_write(to, done, job->chunk, size));
    }
    return file_finish(to);
}

static kbit_status copy_file(const side_copy *job, source_entry entry) {
    open_file from;
    open_file to;
    TRY(file_open(entry.path, &from));
    kbit_status status = output_create_file(job->output, entry.name, from.stamp.size, &to);
    if (status == KBIT_OK)
        status = copy_bytes(job, entry.name, &from, &to);
    file_close(&to);
    file_close(&from);
    return status;
}

static kbit_status leave_out(const side_copy *job, source_entry entry) {
    if (job->output->destination.left_out)
        job->output->destination.left_out(job->output->destination.user, entry.name);
    return KBIT_OK;
}

static kbit_status copy_child(const side_copy *job, source_entry folder, const char *child) {
    char *path = NULL;
    char *name = NULL;
    kbit_status status = path_join(folder.path, child, &path);
    if (status == KBIT_OK)
        status = format_text(&name, "%s%s%s", folder.name, folder.depth ? "/" : "", child);
    if (status == KBIT_OK)
        status = copy_entry(job, (source_entry){path, name, folder.depth + 1, folder.with_weights});
    free(path);
    free(name);
    return status;
}

static kbit_status copy_listed(const side_copy *job, source_entry folder,
                               const folder_listing *listing) {
    /* Any other folder with weights is an export, a training checkpoint or an earlier result. */
    if (folder.depth == 1 && job->is_pipeline)
        folder.with_weights = folder_listing_has(listing, CONFIG_NAME) &&
                              !folder_listing_has(listing, PIPELINE_INDEX_NAME);
    else if (folder.depth == 1)
        TRY(is_model_stage(job->source->path, folder.name, &folder.with_weights));
    for (size_t i = 0; folder.depth && !folder.with_weights && i < listing->count; i++)
        if (is_weights_name(listing->names[i]) || same_text(listing->names[i], PIPELINE_INDEX_NAME))
            return leave_out(job, folder);
    if (folder.depth)
        TRY(output_create_folder(job->output, folder.name));
    for (size_t i = 0; i < listing->count; i++)
        TRY(copy_child(job, folder, listing->names[i]));
    return KBIT_OK;
}

static kbit_status copy_folder(const side_copy *job, source_entry folder) {
    folder_listing listing;
    TRY(folder_list(folder.path, &listing));
    const kbit_status status = copy_listed(job, folder, &listing);
    folder_listing_free(&listing);
    return status;
}

static int compare_shard_path(const void *path, const void *shard) {
    return strcmp(path, ((const shard_file *)shard)->path);
}

/* Shards are in the order of their names. */
static bool is_rewritten(const kbit_checkpoint *source, source_entry entry) {
    return same_text(entry.name, CONFIG_NAME) ||
           (source->index_path && same_text(entry.path, source->index_path)) ||
           bsearch(entry.path, source->shards, source->shard_count, sizeof *source->shards,
                   compare_shard_path);
}

static kbit_status is_in_output(const side_copy *job, source_entry entry, bool *is_there) {
    char *path;
    TRY(path_join(job->output->staged, entry.name, &path));
    *is_there = path_kind_of(path) != PATH_MISSING;
    free(path);
    return KBIT_OK;
}

/* They are taken as a set: an old file among new ones would overrule them. */
static bool is_tokenizer_file(const char *name) {
    static const char *const names[] = {TOKENIZER_CONFIG_NAME, "tokenizer.json",
                                        "added_tokens.json", "special_tokens_map.json",
                                        "chat_template.jinja"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (same_text(name, names[i]))
            return true;
    return false;
}

static kbit_status copy_entry(const side_copy *job, source_entry entry) {
    bool is_done = !job->is_pipeline && is_rewritten(job->source, entry);
    if (job->is_pipeline && entry.depth == 1)
        TRY(is_in_output(job, entry, &is_done));
    if (is_done || (job->has_other_tokenizer && is_tokenizer_file(entry.name)))
        return KBIT_OK;
    if (job->source->is_unpacked && is_packed_settings_name(entry.name))
        return leave_out(job, entry);
    const path_kind kind = path_kind_of(entry.path);
    /* Where transformers finds an adapter's settings, it demands the adapter's weights. */
    const bool is_other_model =
        is_weights_name(entry.name) || same_text(entry.name, ADAPTER_CONFIG_NAME);
    if (kind == PATH_FILE && (entry.with_weights || !is_other_model))
        return copy_file(job, entry);
    if (kind != PATH_FOLDER)
        return leave_out(job, entry);
    /* .git, .cache, and the new or old output if it lies inside the source. */
    if (path_name(entry.path)[0] == '.' || path_contains(job->output->path, entry.path))
        return KBIT_OK;
    /* Pipelines are often put together from links to the parts of others. */
    const bool is_part = job->is_pipeline && entry.depth == 1;
    if ((path_is_link(entry.path) && !is_part) || entry.depth > MAX_FOLDER_DEPTH)
        return leave_out(job, entry);
    return copy_folder(job, entry);
}

static kbit_status copy_tokenizer(side_copy *job, const char *folder) {
    folder_listing listing;
    TRY(folder_list(folder, &listing));
    const bool has_one = folder_listing_has(&listing, TOKENIZER_CONFIG_NAME);
    kbit_status status = KBIT_OK;
    for (size_t i = 0; has_one && status == KBIT_OK && i < listing.count; i++)
        if (is_tokenizer_file(listing.names[i]))
            status = copy_child(job, (source_entry){.path = folder, .name = ""}, listing.names[i]);
    job->has_other_tokenizer = has_one;
    folder_listing_free(&listing);
    return status;
}

kbit_status copy_side_files(const kbit_checkpoint *source, const char *tokenizer_folder,
                            staged_output *output, void *chunk) {
    side_copy job = {.source = source, .output = output, .chunk = chunk};
    if (tokenizer_folder)
        TRY(copy_tokenizer(&job, tokenizer_folder));
    return copy_folder(&job, (source_entry){.path = source->path, .name = ""});
}

kbit_status copy_rest_of_pipeline(const kbit_checkpoint *folder, staged_output *output,
                                  void *chunk) {
    return copy_folder(&(side_copy){folder, output, chunk, .is_pipeline = true},
                       (source_entry){.path = folder->path, .name = ""});
}
