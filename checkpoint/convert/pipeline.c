/* A diffusers pipeline: a folder of models, of which some are quantized and the rest copied. */
#include "checkpoint/convert/selection.h"
#include "checkpoint/convert/side_files.h"

typedef struct {
    kbit_checkpoint folder; /* no tensors, but the bytes of all parts */
    const kbit_checkpoint *const *parts;
    int64_t part_count;
    char **names; /* of the parts' folders */
    kbit_device *device;
    kbit_quantize_options options;
    staged_output output;
    int64_t current;
    uint64_t bytes_done;
} pipeline;

static kbit_status has_file(const char *folder, const char *part, const char *name, bool *has) {
    char *path;
    TRY(format_text(&path, "%s/%s/%s", folder, part, name));
    *has = path_kind_of(path) == PATH_FILE;
    free(path);
    return KBIT_OK;
}

static kbit_status name_listed_parts(const char *folder, const folder_listing *listing,
                                     const json_t *index, kbit_part_fn found, void *user) {
    bool any = false;
    for (size_t i = 0; i < listing->count; i++) {
        bool is_model = json_is_array(json_object_get(index, listing->names[i]));
        if (is_model)
            TRY(has_file(folder, listing->names[i], CONFIG_NAME, &is_model));
        if (is_model)
            found(user, listing->names[i]);
        any = any || is_model;
    }
    return any ? KBIT_OK
               : MALFORMED("%s has no sub-folder with a model that " PIPELINE_INDEX_NAME " lists",
                           folder);
}

static kbit_status name_parts(const char *folder, const folder_listing *listing, kbit_part_fn found,
                              void *user) {
    char *path;
    TRY(path_join(folder, PIPELINE_INDEX_NAME, &path));
    json_text text = {0};
    json_t *index = NULL;
    kbit_status status = json_text_read(path, MAX_CONFIG_BYTES, &text);
    if (status == KBIT_OK)
        status = json_text_decode_settings(&text, &index);
    if (status == KBIT_OK)
        status = name_listed_parts(folder, listing, index, found, user);
    json_decref(index);
    json_text_free(&text);
    free(path);
    return status;
}

kbit_status kbit_pipeline_find_parts(const char *folder, kbit_part_fn found, void *user) {
    REQUIRE(folder);
    REQUIRE(found);
    if (path_kind_of(folder) != PATH_FOLDER)
        return KBIT_OK;
    folder_listing listing;
    TRY(folder_list(folder, &listing));
    const kbit_status status = folder_listing_has(&listing, PIPELINE_INDEX_NAME)
                                   ? name_parts(folder, &listing, found, user)
                                   : KBIT_OK;
    folder_listing_free(&listing);
    return status;
}

static int pass_on_progress(void *user, uint64_t done, uint64_t total, const char *item) {
    const pipeline *job = user;
    const double share = total ? (double)done / (double)total : 0;
    const uint64_t bytes = (uint64_t)(share * (double)job->parts[job->current]->bytes);
    return output_progress(&job->output, item, job->bytes_done + bytes) != KBIT_OK;
}

static void pass_on_left_out(void *user, const char *name) {
    const pipeline *job = user;
    const kbit_destination *destination = &job->output.destination;
    char *path;
    format_text(&path, "%s/%s", job->names[job->current], name);
    if (destination->left_out)
        destination->left_out(destination->user, path ? path : name);
    free(path);
}

static kbit_status check_entries(const pipeline *job, const char *const *entries, int64_t count) {
    if (count < 0 || (count && !entries))
        return FAIL(KBIT_ERROR_ARGUMENT, "a count is %lld, but there is no such list",
                    (long long)count);
    for (int64_t i = 0; i < count; i++) {
        REQUIRE(entries[i]);
        bool matched = false;
        for (int64_t part = 0; part < job->part_count; part++)
            matched = matched || names_a_module(job->parts[part], entries[i]);
        if (!matched)
            return FAIL(KBIT_ERROR_ARGUMENT, "%s has no module '%s' in the parts to be quantized",
                        job->folder.path, entries[i]);
    }
    return KBIT_OK;
}

/* Points *entries to those that the part has, in `room`. */
static void narrow_entries(const kbit_checkpoint *part, const char *const **entries, int64_t *count,
                           const char **room) {
    int64_t kept = 0;
    for (int64_t i = 0; i < *count; i++)
        if (names_a_module(part, (*entries)[i]))
            room[kept++] = (*entries)[i];
    *entries = room;
    *count = kept;
}

static kbit_status quantize_part(pipeline *job) {
    const kbit_checkpoint *part = job->parts[job->current];
    kbit_quantize_options options = job->options;
    const char **room = calloc(options.skip_count + options.include_count + 1, sizeof *room);
    char *path = NULL;
    kbit_status status =
        room ? path_join(job->output.staged, job->names[job->current], &path) : OUT_OF_MEMORY();
    if (status == KBIT_OK) {
        narrow_entries(part, &options.skip, &options.skip_count, room);
        narrow_entries(part, &options.include, &options.include_count, room + options.skip_count);
        const kbit_destination destination = {.struct_size = sizeof destination,
                                              .path = path,
                                              .progress = pass_on_progress,
                                              .left_out = pass_on_left_out,
                                              .user = job};
        status = kbit_checkpoint_quantize(part, job->device, &destination, &options);
    }
    free(path);
    free((void *)room);
    job->bytes_done += part->bytes;
    return status == KBIT_ERROR_CANCELLED
               ? FAIL(status, "interrupted in %s; %s was not written", part->path, job->output.path)
               : status;
}

static kbit_status name_part(pipeline *job, int64_t number) {
    const kbit_checkpoint *part = job->parts[number];
    REQUIRE(part);
    char *parent;
    kbit_status status = path_split(part->path, &parent, &job->names[number]);
    if (status == KBIT_OK && !(part->is_folder && path_contains(parent, job->folder.path) &&
                               path_contains(job->folder.path, parent)))
        status =
            FAIL(KBIT_ERROR_ARGUMENT, "%s is no sub-folder of %s", part->path, job->folder.path);
    free(parent);
    job->folder.bytes += part->bytes;
    return status;
}

static kbit_status convert(pipeline *job, const kbit_destination *destination, void *chunk) {
    if (job->options.flags & KBIT_QUANTIZE_HEAD)
        return FAIL(KBIT_ERROR_ARGUMENT, "%s is a pipeline, which has no output head",
                    job->folder.path);
    for (int64_t i = 0; i < job->part_count; i++)
        TRY(name_part(job, i));
    TRY(check_entries(job, job->options.skip, job->options.skip_count));
    TRY(check_entries(job, job->options.include, job->options.include_count));
    TRY(output_open(&job->output, destination, &job->folder, NULL));
    for (job->current = 0; job->current < job->part_count; job->current++)
        TRY(quantize_part(job));
    TRY(copy_rest_of_pipeline(&job->folder, &job->output, chunk));
    TRY(output_progress(&job->output, job->output.path, job->bytes_done));
    return output_commit(&job->output);
}

kbit_status kbit_pipeline_quantize(const char *folder, const kbit_checkpoint *const *parts,
                                   int64_t part_count, kbit_device *device,
                                   const kbit_destination *destination,
                                   const kbit_quantize_options *options) {
    REQUIRE(folder);
    REQUIRE(parts);
    REQUIRE(device);
    if (part_count < 1)
        return FAIL(KBIT_ERROR_ARGUMENT, "no part of %s is to be quantized", folder);
    pipeline job = {.folder = {.path = (char *)folder, .is_folder = true},
                    .parts = parts,
                    .part_count = part_count,
                    .device = device};
    if (options)
        TRY(struct_read(&job.options, sizeof job.options, options, "kbit_quantize_options"));
    job.options.struct_size = sizeof job.options;
    job.names = calloc(part_count, sizeof *job.names);
    void *chunk = malloc(CHUNK_BYTES);
    const kbit_status status =
        job.names && chunk ? convert(&job, destination, chunk) : OUT_OF_MEMORY();
    output_close(&job.output);
    for (int64_t i = 0; job.names && i < part_count; i++)
        free(job.names[i]);
    free((void *)job.names);
    free(chunk);
    return status;
}
