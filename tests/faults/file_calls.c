/* The calls that checkpoint/os/files_posix.c makes, under their names for 64-bit offsets. */
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/faults/faults.h"

enum { SHORT_TRANSFER = 700 };

typedef enum { READS, CHANGES, STORES_DATA } effect;

static bool fails(const char *function, int error, effect what) {
    /* A kill before a call that only reads leaves the same as one after it. */
    if ((what == READS && faults_plan.kind == KILL_AT_FILE_CALL) ||
        !faults_strike(FAIL_FILE_CALL, function))
        return false;
    faults_outcome.lost_data |= what == STORES_DATA;
    errno = error;
    return true;
}

static size_t shorten(size_t bytes) {
    return faults_plan.kind && bytes > SHORT_TRANSFER ? SHORT_TRANSFER : bytes;
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    const mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return fails(__func__, EIO, flags & O_CREAT ? CHANGES : READS)
               ? -1
               : (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

ssize_t pread64(int file, void *data, size_t bytes, off64_t offset) {
    return fails(__func__, EIO, READS) ? -1
                                       : syscall(SYS_pread64, file, data, shorten(bytes), offset);
}

ssize_t pwrite64(int file, const void *data, size_t bytes, off64_t offset) {
    return fails(__func__, ENOSPC, STORES_DATA)
               ? -1
               : syscall(SYS_pwrite64, file, data, shorten(bytes), offset);
}

int fallocate64(int file, int mode, off64_t offset, off64_t bytes) {
    return fails(__func__, ENOSPC, STORES_DATA)
               ? -1
               : (int)syscall(SYS_fallocate, file, mode, offset, bytes);
}

int fsync(int file) {
    (void)file;
    return fails(__func__, EIO, STORES_DATA) ? -1 : 0;
}

/* Linux releases the descriptor even when it fails. */
int close(int file) {
    const bool written = (fcntl(file, F_GETFL) & O_ACCMODE) != O_RDONLY;
    const int result = (int)syscall(SYS_close, file);
    return fails(__func__, EIO, written ? STORES_DATA : READS) ? -1 : result;
}

int flock(int file, int operation) {
    return fails(__func__, EIO, CHANGES) ? -1 : (int)syscall(SYS_flock, file, operation);
}

int mkdir(const char *path, mode_t mode) {
    return fails(__func__, ENOSPC, CHANGES) ? -1 : (int)syscall(SYS_mkdirat, AT_FDCWD, path, mode);
}

int renameat2(int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
    if (flags && faults_plan.without_swap) {
        errno = EINVAL;
        return -1;
    }
    return fails(__func__, EIO, CHANGES)
               ? -1
               : (int)syscall(SYS_renameat2, from_folder, from, to_folder, to, flags);
}

int rename(const char *from, const char *to) {
    return renameat2(AT_FDCWD, from, AT_FDCWD, to, 0);
}

/* Removing needs no room, so it never fails; but a process may be killed in the middle of it. */
int unlinkat(int folder, const char *name, int flags) {
    if (faults_plan.kind == KILL_AT_FILE_CALL)
        faults_strike(FAIL_FILE_CALL, __func__);
    return (int)syscall(SYS_unlinkat, folder, name, flags);
}
