#include "cli/support/sources.h"

#include <string.h>

#include "cli/support/describe.h"

typedef struct {
    cli_conversion *conversion;
    const cli_list *chosen;
    char all_names[512];
    kbit_status status;
} part_search;

/* A new string, or NULL. `part` may be NULL. */
static char *path_of(const char *folder, const char *part) {
    char *path;
    return asprintf(&path, "%s%s%s", folder, part ? "/" : "", part ? part : "") < 0 ? NULL : path;
}

static kbit_status add_source(cli_conversion *conversion, const char *part) {
    if (conversion->source_count == MAX_SOURCES)
        return kbit_set_error(KBIT_ERROR_FORMAT, "%s has more than %d parts to quantize",
                              conversion->source_path, MAX_SOURCES);
    char *path = path_of(conversion->source_path, part);
    if (!path)
        return kbit_set_error(KBIT_ERROR_MEMORY, "out of memory");
    conversion->sources[conversion->source_count++] =
        (cli_source){.info = {.struct_size = sizeof(kbit_checkpoint_info)},
                     .path = path,
                     .part = part ? path + strlen(path) - strlen(part) : NULL};
    return KBIT_OK;
}

/* The others, such as the VAE, are small or convolutional, and their errors show in the image. */
static bool is_large_part(const char *name) {
    return strstr(name, "transformer") || strstr(name, "unet") || strstr(name, "text_encoder");
}

/* As a shell completes it, with a slash or without. */
static bool is_name_of(const char *typed, const char *part) {
    const size_t length = strlen(part);
    return strncmp(typed, part, length) == 0 &&
           typed[length + strspn(typed + length, "/\\")] == '\0';
}

static void consider_part(void *user, const char *name) {
    part_search *search = user;
    const size_t used = strlen(search->all_names);
    snprintf(search->all_names + used, sizeof search->all_names - used, "%s%s", used ? ", " : "",
             name);
    search->conversion->is_pipeline = true;
    bool wanted = search->chosen && search->chosen->count == 0 && is_large_part(name);
    for (int i = 0; search->chosen && i < search->chosen->count; i++)
        wanted = wanted || is_name_of(search->chosen->items[i], name);
    if (wanted && search->status == KBIT_OK)
        search->status = add_source(search->conversion, name);
}

static kbit_status check_parts(const part_search *search) {
    const cli_conversion *conversion = search->conversion;
    for (int i = 0; search->chosen && i < search->chosen->count; i++) {
        bool found = false;
        for (int j = 0; j < conversion->source_count; j++)
            found = found || is_name_of(search->chosen->items[i], conversion->sources[j].part);
        if (!found)
            return kbit_set_error(KBIT_ERROR_ARGUMENT, "%s has no part '%s' with weights, only %s",
                                  conversion->source_path, search->chosen->items[i],
                                  search->all_names);
    }
    if (conversion->source_count)
        return KBIT_OK;
    return kbit_set_error(
        KBIT_ERROR_ARGUMENT, "%s is a diffusers pipeline: %s one of %s", conversion->source_path,
        search->chosen ? "name with --part at least" : "give the sub-folder of", search->all_names);
}

static kbit_status find_sources(cli_conversion *conversion, const cli_list *parts) {
    part_search search = {.conversion = conversion, .chosen = parts};
    const kbit_status status =
        kbit_pipeline_find_parts(conversion->source_path, consider_part, &search);
    if (status != KBIT_OK || search.status != KBIT_OK)
        return status != KBIT_OK ? status : search.status;
    if (conversion->is_pipeline)
        return check_parts(&search);
    if (parts && parts->count)
        return kbit_set_error(KBIT_ERROR_ARGUMENT,
                              "--part is for a diffusers pipeline, and %s has no model_index.json",
                              conversion->source_path);
    return add_source(conversion, NULL);
}

kbit_status cli_open_sources(cli_conversion *conversion, const cli_request *request) {
    kbit_status status = find_sources(conversion, request->parts);
    for (int i = 0; status == KBIT_OK && i < conversion->source_count; i++) {
        cli_source *source = &conversion->sources[i];
        status = kbit_checkpoint_open(source->path, &source->model);
        if (status == KBIT_OK && request->needs_architecture)
            status = cli_describe(source->model, source->path);
        if (status == KBIT_OK)
            status = kbit_checkpoint_get_info(source->model, &source->info);
    }
    return status;
}

kbit_status cli_written_info(const cli_conversion *conversion, const cli_source *source,
                             kbit_checkpoint_info *info) {
    char *path = path_of(conversion->destination.path, source->part);
    if (!path)
        return kbit_set_error(KBIT_ERROR_MEMORY, "out of memory");
    kbit_checkpoint *written;
    kbit_status status = kbit_checkpoint_open(path, &written);
    if (status == KBIT_OK)
        status = kbit_checkpoint_get_info(written, info);
    kbit_checkpoint_close(written);
    free(path);
    return status;
}
