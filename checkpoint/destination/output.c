#include "checkpoint/destination/output.h"

/* Keeps the hidden folder's name within the 255 bytes that file systems allow. */
enum { STAGING_STEM_BYTES = 200 };

static kbit_status name_paths(staged_output *output, const char *folder, const char *name) {
    if (!*name || same_text(name, ".") || same_text(name, ".."))
        return FAIL(KBIT_ERROR_ARGUMENT, "the destination must end in a name of its own, not '%s'",
                    name);
    if (path_kind_of(folder) != PATH_FOLDER)
        return FAIL(KBIT_ERROR_IO, "cannot create %s: there is no folder %s", name, folder);
    const char *lead = same_text(folder, ".") ? "" : folder;
    TRY(format_text(&output->path, "%s%s", lead, name));
    TRY(format_text(&output->staging, "%s.%.*s.kbit-partial", lead, STAGING_STEM_BYTES, name));
    TRY(path_join(output->staging, "new", &output->staged));
    return path_join(output->staging, "old", &output->displaced);
}

static bool holds_model(const char *path, const kbit_checkpoint *model) {
    for (size_t i = 0; i < model->shard_count; i++)
        if (path_contains(path, model->shards[i].path))
            return true;
    return path_contains(path, model->path);
}

static kbit_status check_existing(const staged_output *output, const kbit_checkpoint *source,
                                  const kbit_checkpoint *adapter) {
    const char *path = output->path;
    const path_kind kind = path_kind_of(path);
    if (kind == PATH_MISSING)
        return KBIT_OK;
    if (holds_model(path, source) || (adapter && holds_model(path, adapter)))
        return FAIL(KBIT_ERROR_ARGUMENT,
                    "%s is the source, or holds it: choose another destination", path);
    if (kind != (output->is_folder ? PATH_FOLDER : PATH_FILE))
        return FAIL(KBIT_ERROR_ARGUMENT, "%s exists and is not a %s, as the result would be", path,
                    output->is_folder ? "folder" : "regular file");
    if (!output->replace)
        return FAIL(KBIT_ERROR_ARGUMENT, "%s already exists; --force replaces it", path);
    if (path_contains(path, "."))
        return FAIL(KBIT_ERROR_ARGUMENT, "%s holds the current folder, so it cannot be replaced",
                    path);
    return KBIT_OK;
}

/* Puts the old output back if the swap in two steps got no further than the first. */
static kbit_status restore_displaced(const staged_output *output) {
    if (path_kind_of(output->displaced) == PATH_MISSING ||
        path_kind_of(output->path) != PATH_MISSING)
        return KBIT_OK;
    return path_move(output->displaced, output->path);
}

kbit_status output_open(staged_output *output, const kbit_destination *destination,
                        const kbit_checkpoint *source, const kbit_checkpoint *adapter) {
    *output = (staged_output){.is_folder = source->is_folder, .source_bytes = source->bytes};
    TRY(take_struct(&output->destination, sizeof output->destination, destination,
                    "kbit_destination"));
    if (!output->destination.path ||
        output->destination.flags & ~(uint64_t)KBIT_DESTINATION_REPLACE)
        return FAIL(KBIT_ERROR_ARGUMENT, "the kbit_destination has no path, or an unknown flag");
    output->replace = output->destination.flags & KBIT_DESTINATION_REPLACE;
    char *folder;
    char *name;
    kbit_status status = path_split(output->destination.path, &folder, &name);
    if (status == KBIT_OK)
        status = name_paths(output, folder, name);
    free(folder);
    free(name);
    TRY(status);
    TRY(check_existing(output, source, adapter));
    if (holds_model(output->staging, source))
        return FAIL(KBIT_ERROR_ARGUMENT, "%s is an unfinished output", source->path);
    TRY(folder_claim(output->staging, output->path, &output->lock));
    output->claimed = true;
    TRY(restore_displaced(output));
    TRY(check_existing(output, source, adapter)); /* again, for what was just put back */
    path_remove(output->displaced);
    path_remove(output->staged);
    return output->is_folder ? folder_create(output->staged) : KBIT_OK;
}

kbit_status output_progress(const staged_output *output, const char *item, uint64_t done) {
    const kbit_destination *destination = &output->destination;
    if (destination->progress &&
        destination->progress(destination->user, done, output->source_bytes, item))
        return FAIL(KBIT_ERROR_CANCELLED, "interrupted at '%s'; %s was not written", item,
                    output->path);
    return KBIT_OK;
}

kbit_status output_create_file(staged_output *output, const char *name, uint64_t size,
                               open_file *file) {
    *file = (open_file){.descriptor = -1};
    if (!output->is_folder)
        return file_create(output->staged, output->path, size, file);
    free(output->file_label);
    TRY(path_join(output->path, name, &output->file_label));
    char *path;
    TRY(path_join(output->staged, name, &path));
    const kbit_status status = file_create(path, output->file_label, size, file);
    free(path);
    return status;
}

kbit_status output_write_file(staged_output *output, const char *name, const void *bytes,
                              size_t size) {
    open_file file;
    TRY(output_create_file(output, name, size, &file));
    kbit_status status = file_write(&file, 0, bytes, size);
    if (status == KBIT_OK)
        status = file_finish(&file);
    file_close(&file);
    return status;
}

kbit_status output_create_folder(const staged_output *output, const char *name) {
    char *path;
    TRY(path_join(output->staged, name, &path));
    const kbit_status status = folder_create(path);
    free(path);
    return status;
}

kbit_status output_commit(staged_output *output) {
    if (output->replace && path_kind_of(output->path) != PATH_MISSING) {
        if (path_exchange(output->staged, output->path))
            return KBIT_OK;
        TRY(path_move(output->path, output->displaced));
    }
    return path_move(output->staged, output->path);
}

void output_close(staged_output *output) {
    if (output->claimed) {
        if (restore_displaced(output) == KBIT_OK)
            path_remove(output->staging);
        folder_release(output->staging, &output->lock);
    }
    free(output->path);
    free(output->staging);
    free(output->staged);
    free(output->displaced);
    free(output->file_label);
}
