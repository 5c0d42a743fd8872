/* The part of files.h that asks nothing of the system. */
#include "checkpoint/os/files.h"

static bool is_separator(char letter) {
    return letter && strchr(path_separators, letter);
}

/* Where the name that ends at `end` starts. */
static size_t name_start(const char *path, size_t end) {
    const size_t drive = path_drive_length(path);
    while (end > drive && !is_separator(path[end - 1]))
        end--;
    return end;
}

kbit_status path_join(const char *folder, const char *name, char **path) {
    const size_t length = strlen(folder);
    const bool closed =
        length && (is_separator(folder[length - 1]) || length == path_drive_length(folder));
    return format_text(path, "%s%.*s%s", folder, !closed, path_separators, name);
}

const char *path_name(const char *path) {
    return path + name_start(path, strlen(path));
}

kbit_status path_split(const char *path, char **folder, char **name) {
    size_t end = strlen(path);
    while (end > path_drive_length(path) + 1 && is_separator(path[end - 1]))
        end--;
    const size_t start = name_start(path, end);
    *name = NULL;
    TRY(start ? format_text(folder, "%.*s", (int)start, path) : format_text(folder, "."));
    return format_text(name, "%.*s", (int)(end - start), path + start);
}

kbit_status folder_listing_add(folder_listing *listing, const char *name) {
    TRY(grow_array(&listing->names, listing->count, sizeof *listing->names));
    TRY(format_text(&listing->names[listing->count], "%s", name));
    listing->count++;
    return KBIT_OK;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

kbit_status folder_list(const char *path, folder_listing *listing) {
    *listing = (folder_listing){0};
    const kbit_status status = folder_read_names(path, listing);
    if (status != KBIT_OK)
        folder_listing_free(listing);
    else if (listing->count)
        qsort(listing->names, listing->count, sizeof *listing->names, compare_names);
    return status;
}

bool folder_listing_has(const folder_listing *listing, const char *name) {
    return listing->count &&
           bsearch(&name, listing->names, listing->count, sizeof *listing->names, compare_names);
}

void folder_listing_free(folder_listing *listing) {
    for (size_t i = 0; i < listing->count; i++)
        free(listing->names[i]);
    free(listing->names);
    *listing = (folder_listing){0};
}
