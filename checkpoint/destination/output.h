/* A file or folder that appears whole or not at all. It is built inside a hidden folder beside its
 * place, which a later run clears if this one is killed. */
#ifndef KBIT_CHECKPOINT_OUTPUT_H
#define KBIT_CHECKPOINT_OUTPUT_H

#include "checkpoint/model/model.h"

typedef struct {
    kbit_destination destination;
    const kbit_checkpoint *source, *adapter;
    char *path;       /* where it will be */
    char *staging;    /* the hidden folder */
    char *staged;     /* inside that: the new file or folder */
    char *displaced;  /* inside that: the old one, for a moment, where paths cannot be swapped */
    char *file_label; /* the final path of the file being written */
    open_file lock;
    bool claimed, is_folder, replace;
} staged_output;

/* Refuses a path that would harm `source`, or `adapter`, which may be NULL, or that holds
 * anything but an earlier model. Call output_close
 * whatever the result. */
kbit_status output_open(staged_output *output, const kbit_destination *destination,
                        const kbit_checkpoint *source, const kbit_checkpoint *adapter);

/* Reports the source bytes done so far, and fails if the caller cancels. */
kbit_status output_progress(const staged_output *output, const char *item, uint64_t done);

/* `name` is ignored if the output is one file. Finish each file before creating the next. */
kbit_status output_create_file(staged_output *output, const char *name, uint64_t size,
                               open_file *file);
kbit_status output_write_file(staged_output *output, const char *name, const void *bytes,
                              size_t size);
kbit_status output_create_folder(const staged_output *output, const char *name);

kbit_status output_commit(staged_output *output);

/* Removes whatever is not committed, or what the commit replaced. */
void output_close(staged_output *output);

#endif
