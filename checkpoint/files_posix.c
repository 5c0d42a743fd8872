#include "checkpoint/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#define NANOSECONDS_PER_SECOND 1000000000U

static kbit_status system_failure(const char *action, const char *path) {
    if (errno == ENOMEM)
        return OUT_OF_MEMORY();
    return FAIL(KBIT_ERROR_IO, "cannot %s %s: %s", action, path, strerror(errno));
}

path_kind path_kind_of(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0)
        return lstat(path, &status) != 0 && errno == ENOENT ? PATH_MISSING : PATH_OTHER;
    if (S_ISDIR(status.st_mode))
        return PATH_FOLDER;
    return S_ISREG(status.st_mode) ? PATH_FILE : PATH_OTHER;
}

kbit_status path_join(const char *folder, const char *name, char **path) {
    return format_text(path, "%s%s%s", folder, ends_with(folder, "/") ? "" : "/", name);
}

const char *path_name(const char *path) {
    const char *separator = strrchr(path, '/');
    return separator ? separator + 1 : path;
}

kbit_status file_open(const char *path, open_file *file) {
    /* Without O_NONBLOCK, opening a FIFO would wait for a writer. */
    *file = (open_file){.path = path, .descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    if (file->descriptor < 0)
        return system_failure("open", path);
    struct stat status;
    if (fstat(file->descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
        file_close(file);
        return FAIL(KBIT_ERROR_IO, "%s is not a regular file", path);
    }
    file->stamp = (file_stamp){
        .size = (uint64_t)status.st_size,
        .identity = status.st_ino,
        .modified = (uint64_t)status.st_mtim.tv_sec * NANOSECONDS_PER_SECOND +
                    (uint64_t)status.st_mtim.tv_nsec,
    };
    return KBIT_OK;
}

kbit_status file_read(const open_file *file, uint64_t offset, size_t bytes, void *dst) {
    for (size_t done = 0; done < bytes;) {
        const ssize_t got =
            pread(file->descriptor, (char *)dst + done, bytes - done, (off_t)(offset + done));
        if (got > 0)
            done += (size_t)got;
        else if (got == 0)
            return MALFORMED("%s is cut short", file->path);
        else if (errno != EINTR)
            return system_failure("read", file->path);
    }
    return KBIT_OK;
}

void file_close(open_file *file) {
    if (file->descriptor >= 0)
        close(file->descriptor);
    file->descriptor = -1;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static kbit_status read_entries(DIR *folder, const char *path, folder_listing *listing) {
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(folder);
        if (!entry)
            return errno ? system_failure("list", path) : KBIT_OK;
        if (same_text(entry->d_name, ".") || same_text(entry->d_name, ".."))
            continue;
        TRY(grow_array(&listing->names, listing->count, sizeof *listing->names));
        TRY(format_text(&listing->names[listing->count], "%s", entry->d_name));
        listing->count++;
    }
}

kbit_status folder_list(const char *path, folder_listing *listing) {
    *listing = (folder_listing){0};
    DIR *folder = opendir(path);
    if (!folder)
        return system_failure("list", path);
    const kbit_status status = read_entries(folder, path, listing);
    closedir(folder);
    if (status != KBIT_OK)
        folder_listing_free(listing);
    else if (listing->count)
        qsort(listing->names, listing->count, sizeof *listing->names, compare_names);
    return status;
}

void folder_listing_free(folder_listing *listing) {
    for (size_t i = 0; i < listing->count; i++)
        free(listing->names[i]);
    free(listing->names);
    *listing = (folder_listing){0};
}
