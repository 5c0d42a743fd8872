/* Every call to the operating system that this library makes. Errors name the path. */
#ifndef KBIT_CHECKPOINT_FILES_H
#define KBIT_CHECKPOINT_FILES_H

#include "checkpoint/support.h"

typedef enum { PATH_MISSING, PATH_FILE, PATH_FOLDER, PATH_OTHER } path_kind;

/* Follows links; one that leads nowhere is PATH_OTHER. */
path_kind path_kind_of(const char *path);

kbit_status path_join(const char *folder, const char *name, char **path);

/* The part after the last separator. */
const char *path_name(const char *path);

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

typedef struct {
    char **names; /* sorted */
    size_t count;
} folder_listing;

kbit_status folder_list(const char *path, folder_listing *listing);
void folder_listing_free(folder_listing *listing);

#endif
