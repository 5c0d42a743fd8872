/* Every call to the operating system that this library makes. Errors name the path. */
#ifndef KBIT_CHECKPOINT_FILES_H
#define KBIT_CHECKPOINT_FILES_H

#include "checkpoint/support/support.h"

typedef enum { PATH_MISSING, PATH_FILE, PATH_FOLDER, PATH_OTHER } path_kind;

/* Follows links; one that leads nowhere is PATH_OTHER. */
path_kind path_kind_of(const char *path);

kbit_status path_join(const char *folder, const char *name, char **path);

/* The part after the last separator. */
const char *path_name(const char *path);

/* Splits a path, whatever separators end it, into two new strings. */
kbit_status path_split(const char *path, char **folder, char **name);

bool path_is_link(const char *path);

/* Sets *target to a new string: the path of what a link leads to in the end. */
kbit_status path_resolve(const char *link, char **target);

/* Whether `inner` is `outer` or lies below it, once links are followed. */
bool path_contains(const char *outer, const char *inner);

/* Differs once a file has been replaced or written to. */
typedef struct {
    uint64_t size, identity, modified;
} file_stamp;

typedef struct {
    const char *path; /* borrowed, for messages */
    int descriptor;
    file_stamp stamp;
} open_file;

/* Opens a regular file for reading. */
kbit_status file_open(const char *path, open_file *file);
kbit_status file_read(const open_file *file, uint64_t offset, size_t bytes, void *dst);
void file_close(open_file *file);

/* Creates a new file, and claims its space so that a full disk shows at once. `label` is what
 * messages call it. */
kbit_status file_create(const char *path, const char *label, uint64_t size, open_file *file);
kbit_status file_write(const open_file *file, uint64_t offset, const void *src, size_t bytes);

/* Flushes a written file to the disk and closes it. */
kbit_status file_finish(open_file *file);

kbit_status folder_create(const char *path);

/* Creates a folder, or takes over one that a killed process left, and holds it until
 * folder_release. `label` is what it is for. */
kbit_status folder_claim(const char *path, const char *label, open_file *lock);

/* Follows path_remove, and removes what the lock itself kept in being. */
void folder_release(const char *path, open_file *lock);

/* Removes a file, a link or a whole folder, read-only or not, as far as it can. It follows no
 * link. */
void path_remove(const char *path);

/* Gives `to`, which is new, the permissions of `from`, and its owner as far as this process may. A
 * folder stays writable for its owner. */
kbit_status path_copy_access(const char *from, const char *to);

/* A folder must be writable to be moved into another. The first says whether it had to change
 * that, and the second changes it back. */
bool folder_unprotect(const char *path);
void folder_protect(const char *path);

/* Fails if `to` exists. */
kbit_status path_move(const char *from, const char *to);

/* Swaps two paths in one step; false where the file system cannot. */
bool path_exchange(const char *a, const char *b);

typedef struct {
    char **names; /* sorted */
    size_t count;
} folder_listing;

kbit_status folder_list(const char *path, folder_listing *listing);
bool folder_listing_has(const folder_listing *listing, const char *name);
void folder_listing_free(folder_listing *listing);

/* Between paths.c and the file for each system. */
extern const char path_separators[];        /* the first is the one to write */
size_t path_drive_length(const char *path); /* of a leading C: */
kbit_status folder_read_names(const char *path, folder_listing *listing);
kbit_status folder_listing_add(folder_listing *listing, const char *name);

#endif
