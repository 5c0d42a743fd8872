#include "checkpoint/destination/output.h"

#include <ctype.h>

#include "checkpoint/destination/replaceable.h"
#include "checkpoint/support/foreign.h"

/* Keeps the hidden folder's name within the 255 bytes that file systems allow. */
enum { STAGING_STEM_BYTES = 200 };

/* A name that promises another format is a misunderstanding. "x.pt/" does ask for a folder. */
static kbit_status check_ending(const staged_output *output) {
    const char *path = output->destination.path;
    const char *name = path_name(path);
    const char *dot = strrchr(name, '.');
    char ending[sizeof ".safetensors" + 1] = "";
    for (size_t i = 0; dot && dot[i] && i + 1 < sizeof ending; i++)
        ending[i] = (char)tolower((unsigned char)dot[i]);
    if (same_text(ending, ".gguf"))
        return FAIL(KBIT_ERROR_ARGUMENT,
                    "%s: kbit writes safetensors, not GGUF. Write a dense folder with `kbit "
                    "dequantize SRC FOLDER`, unless SRC is one, and then run llama.cpp's "
                    "`convert_hf_to_gguf.py FOLDER --outfile %s`",
                    path, name);
    const bool is_safetensors = same_text(ending, ".safetensors");
    if (!is_weights_name(ending) || (!output->is_folder && is_safetensors))
        return KBIT_OK;
    return FAIL(KBIT_ERROR_ARGUMENT, "%s: the result is a %s, not a %s file. %s", path,
                output->is_folder ? "folder of safetensors, as the source is" : "safetensors file",
                dot, output->is_folder ? "Name a folder" : "End its name in .safetensors");
}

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

static kbit_status place_output(staged_output *output, const char *path) {
    char *folder;
    char *name;
    kbit_status status = path_split(path, &folder, &name);
    if (status == KBIT_OK)
        status = name_paths(output, folder, name);
    free(folder);
    free(name);
    return status;
}

static void free_paths(staged_output *output) {
    free(output->path);
    free(output->staging);
    free(output->staged);
    free(output->displaced);
    output->path = output->staging = output->staged = output->displaced = NULL;
}

/* A link stays, and the output takes the place of its target, which may be on another disk. */
static kbit_status follow_link(staged_output *output) {
    if (!path_is_link(output->path) || path_kind_of(output->path) == PATH_OTHER)
        return KBIT_OK;
    char *target;
    TRY(path_resolve(output->path, &target));
    free_paths(output);
    const kbit_status status = place_output(output, target);
    free(target);
    return status;
}

static bool holds_model(const char *path, const kbit_checkpoint *model) {
    for (size_t i = 0; i < model->shard_count; i++)
        if (path_contains(path, model->shards[i].path))
            return true;
    return path_contains(path, model->path);
}

static kbit_status check_existing(const staged_output *output) {
    const char *path = output->path;
    const path_kind kind = path_kind_of(path);
    if (kind == PATH_MISSING)
        return check_ending(output);
    if (holds_model(path, output->source) ||
        (output->adapter && holds_model(path, output->adapter)))
        return FAIL(KBIT_ERROR_ARGUMENT,
                    "%s is the source, or holds it: choose another destination", path);
    TRY(check_ending(output));
    if (kind != (output->is_folder ? PATH_FOLDER : PATH_FILE))
        return FAIL(KBIT_ERROR_ARGUMENT, "%s exists and is not a %s, as the result would be", path,
                    output->is_folder ? "folder" : "regular file");
    if (path_contains(path, "."))
        return FAIL(KBIT_ERROR_ARGUMENT, "%s holds the current folder, so it cannot be replaced",
                    path);
    TRY(check_replaceable(path, output->source));
    if (!output->replace)
        return FAIL(KBIT_ERROR_ARGUMENT, "%s already exists; --force replaces it", path);
    return KBIT_OK;
}

/* What cannot be removed, such as another user's files, is put out of the way of later runs. */
static kbit_status discard(const staged_output *output, const char *path) {
    path_remove(path);
    for (int i = 0; path_kind_of(path) != PATH_MISSING; i++) {
        char *aside;
        TRY(format_text(&aside, "%s-remains-%d", output->displaced, i));
        const kbit_status status =
            path_kind_of(aside) == PATH_MISSING ? path_move(path, aside) : KBIT_OK;
        free(aside);
        TRY(status);
    }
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
    *output = (staged_output){.source = source, .adapter = adapter, .is_folder = source->is_folder};
    TRY(struct_read(&output->destination, sizeof output->destination, destination,
                    "kbit_destination"));
    if (!output->destination.path ||
        output->destination.flags & ~(uint64_t)KBIT_DESTINATION_REPLACE)
        return FAIL(KBIT_ERROR_ARGUMENT, "the kbit_destination has no path, or an unknown flag");
    output->replace = output->destination.flags & KBIT_DESTINATION_REPLACE;
    TRY(place_output(output, output->destination.path));
    TRY(follow_link(output));
    TRY(check_existing(output));
    if (holds_model(output->staging, source))
        return FAIL(KBIT_ERROR_ARGUMENT, "%s is an unfinished output", source->path);
    TRY(folder_claim(output->staging, output->path, &output->lock));
    output->claimed = true;
    TRY(restore_displaced(output));
    TRY(check_existing(output)); /* again, for what was just put back */
    TRY(discard(output, output->displaced));
    TRY(discard(output, output->staged));
    if (!output->is_folder)
        return KBIT_OK;
    TRY(folder_create(output->staged));
    /* Now, so that the new files inherit what the old ones did. */
    return path_kind_of(output->path) == PATH_FOLDER
               ? path_copy_access(output->path, output->staged)
               : KBIT_OK;
}

kbit_status output_progress(const staged_output *output, const char *item, uint64_t done) {
    const kbit_destination *destination = &output->destination;
    const kbit_checkpoint *source = output->source;
    const uint64_t total = source->stored_bytes ? source->stored_bytes : source->bytes;
    if (total != source->bytes && source->bytes)
        done = (uint64_t)((double)done / (double)source->bytes * (double)total);
    if (destination->progress && destination->progress(destination->user, done, total, item))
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

static kbit_status swap_with_old(const staged_output *output) {
    if (path_exchange(output->staged, output->path))
        return KBIT_OK;
    TRY(path_move(output->path, output->displaced));
    return path_move(output->staged, output->path);
}

kbit_status output_commit(staged_output *output) {
    if (!output->replace || path_kind_of(output->path) == PATH_MISSING)
        return path_move(output->staged, output->path);
    TRY(check_existing(output)); /* again, since a conversion may take minutes */
    TRY(path_copy_access(output->path, output->staged));
    const bool was_protected = output->is_folder && folder_unprotect(output->path);
    const kbit_status status = swap_with_old(output);
    if (was_protected)
        folder_protect(output->path);
    return status;
}

void output_close(staged_output *output) {
    if (output->claimed) {
        if (restore_displaced(output) == KBIT_OK) {
            /* Half of an old model must not be there for a later run to put back. */
            discard(output, output->displaced);
            path_remove(output->staging);
        }
        folder_release(output->staging, &output->lock);
    }
    free_paths(output);
    free(output->file_label);
}
