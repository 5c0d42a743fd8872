#include "checkpoint/os/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define NANOSECONDS_PER_SECOND 1000000000U

/* The umask narrows these. */
enum { FILE_MODE = 0666, FOLDER_MODE = 0777 };
enum { MAX_REMOVED_DEPTH = 256, MAX_ACL_BYTES = 8192 };

const char path_separators[] = "/";

size_t path_drive_length(const char *path) {
    (void)path;
    return 0;
}

static kbit_status system_failure(const char *action, const char *path) {
    if (errno == ENOMEM)
        return OUT_OF_MEMORY();
    return FAIL(KBIT_ERROR_IO, "cannot %s %s: %s", action, path, strerror(errno));
}

path_kind path_kind_of(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0)
        return path_is_link(path) ? PATH_OTHER : PATH_MISSING;
    if (S_ISDIR(status.st_mode))
        return PATH_FOLDER;
    return S_ISREG(status.st_mode) ? PATH_FILE : PATH_OTHER;
}

bool path_is_link(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0 && S_ISLNK(status.st_mode);
}

kbit_status path_resolve(const char *link, char **target) {
    char path[PATH_MAX];
    *target = NULL;
    return realpath(link, path) ? format_text(target, "%s", path) : system_failure("follow", link);
}

/* Compares identities, since one folder may have several names. */
bool path_contains(const char *outer, const char *inner) {
    char path[PATH_MAX];
    struct stat wanted;
    if (stat(outer, &wanted) != 0 || !realpath(inner, path))
        return false;
    for (;;) {
        struct stat status;
        if (stat(*path ? path : "/", &status) == 0 && status.st_dev == wanted.st_dev &&
            status.st_ino == wanted.st_ino)
            return true;
        char *separator = strrchr(path, '/');
        if (!separator)
            return false;
        *separator = '\0';
    }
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

kbit_status file_create(const char *path, const char *label, uint64_t size, open_file *file) {
    *file = (open_file){.path = label};
    file->descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, FILE_MODE);
    if (file->descriptor < 0)
        return system_failure("create", label);
    if (size == 0 || fallocate(file->descriptor, 0, 0, (off_t)size) == 0 ||
        (errno != ENOSPC && errno != EDQUOT && errno != EFBIG))
        return KBIT_OK;
    const kbit_status status = system_failure("write", label);
    file_close(file);
    return status;
}

kbit_status file_write(const open_file *file, uint64_t offset, const void *src, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        const ssize_t put = pwrite(file->descriptor, (const char *)src + done, bytes - done,
                                   (off_t)(offset + done));
        if (put > 0)
            done += (size_t)put;
        else if (put == 0 || errno != EINTR)
            return system_failure("write", file->path);
    }
    return KBIT_OK;
}

kbit_status file_finish(open_file *file) {
    if (fsync(file->descriptor) != 0 && errno != EINVAL)
        return system_failure("write", file->path);
    const int result = close(file->descriptor);
    file->descriptor = -1;
    return result == 0 ? KBIT_OK : system_failure("write", file->path);
}

kbit_status folder_create(const char *path) {
    return mkdir(path, FOLDER_MODE) == 0 ? KBIT_OK : system_failure("create", path);
}

kbit_status folder_claim(const char *path, const char *label, open_file *lock) {
    *lock = (open_file){.path = label, .descriptor = -1};
    const bool created = mkdir(path, S_IRWXU) == 0;
    if (!created && errno != EEXIST)
        return system_failure("create", label);
    lock->descriptor = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (lock->descriptor < 0) {
        const kbit_status failure = system_failure("open", path);
        if (created)
            rmdir(path);
        return failure;
    }
    struct stat status;
    const bool ours =
        created || (fstat(lock->descriptor, &status) == 0 && status.st_uid == geteuid());
    /* Any other failure means a file system without locks. */
    if (ours && (flock(lock->descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK))
        return KBIT_OK;
    file_close(lock);
    return FAIL(KBIT_ERROR_IO, "another %s is writing %s, in %s", ours ? "process" : "user", label,
                path);
}

void folder_release(const char *path, open_file *lock) {
    (void)path;
    file_close(lock);
}

static bool is_dots(const char *name) {
    return same_text(name, ".") || same_text(name, "..");
}

/* Not nftw or readdir, which allocate: this must also clean up after memory has run out. */
static void remove_at(int parent, const char *name, int depth) {
    if (unlinkat(parent, name, 0) == 0 || depth == MAX_REMOVED_DEPTH)
        return;
    if (errno == EISDIR)
        fchmodat(parent, name, S_IRWXU, 0);
    const int folder = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder >= 0) {
        _Alignas(struct dirent64) char entries[2 * sizeof(struct dirent64)];
        for (ssize_t size; (size = getdents64(folder, entries, sizeof entries)) > 0;)
            for (ssize_t at = 0; at < size;) {
                const struct dirent64 *entry = (const struct dirent64 *)(entries + at);
                if (!is_dots(entry->d_name))
                    remove_at(folder, entry->d_name, depth + 1);
                at += entry->d_reclen;
            }
        close(folder);
    }
    unlinkat(parent, name, AT_REMOVEDIR);
}

void path_remove(const char *path) {
    remove_at(AT_FDCWD, path, 0);
}

kbit_status path_copy_access(const char *from, const char *to) {
    static const char *const lists[] = {"system.posix_acl_access", "system.posix_acl_default"};
    struct stat old;
    struct stat made;
    if (stat(from, &old) != 0 || stat(to, &made) != 0)
        return system_failure("read the permissions of", from);
    mode_t mode = (old.st_mode & ALLPERMS) | (S_ISDIR(old.st_mode) ? S_IWUSR : 0);
    /* What the old group could do is not for another group. */
    if (chown(to, old.st_uid, old.st_gid) != 0 && chown(to, (uid_t)-1, old.st_gid) != 0 &&
        made.st_gid != old.st_gid)
        mode &= ~(mode_t)S_IRWXG | (mode & S_IRWXO) << 3;
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        char list[MAX_ACL_BYTES];
        const ssize_t size = getxattr(from, lists[i], list, sizeof list);
        if (size <= 0)
            removexattr(to, lists[i]);
        else if (setxattr(to, lists[i], list, (size_t)size, 0) != 0)
            return system_failure("keep the permissions of", from);
    }
    /* Some file systems have one mode for everything, and refuse any chmod. */
    if (chmod(to, mode) == 0 || (old.st_mode & ALLPERMS) == (made.st_mode & ALLPERMS))
        return KBIT_OK;
    return system_failure("keep the permissions of", from);
}

bool folder_unprotect(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && !(status.st_mode & S_IWUSR) &&
           chmod(path, (status.st_mode & ALLPERMS) | S_IWUSR) == 0;
}

void folder_protect(const char *path) {
    struct stat status;
    if (stat(path, &status) == 0)
        chmod(path, status.st_mode & ALLPERMS & ~(mode_t)S_IWUSR);
}

kbit_status path_move(const char *from, const char *to) {
    if (renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE) == 0)
        return KBIT_OK;
    const bool lacks_flag = errno == EINVAL || errno == ENOSYS;
    if (lacks_flag && path_kind_of(to) != PATH_MISSING)
        errno = EEXIST;
    else if (lacks_flag && rename(from, to) == 0)
        return KBIT_OK;
    return FAIL(KBIT_ERROR_IO, "cannot move %s to %s: %s", from, to, strerror(errno));
}

bool path_exchange(const char *a, const char *b) {
    return renameat2(AT_FDCWD, a, AT_FDCWD, b, RENAME_EXCHANGE) == 0;
}

static kbit_status read_entries(DIR *folder, const char *path, folder_listing *listing) {
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(folder);
        if (!entry)
            return errno ? system_failure("list", path) : KBIT_OK;
        if (is_dots(entry->d_name))
            continue;
        TRY(folder_listing_add(listing, entry->d_name));
    }
}

kbit_status folder_read_names(const char *path, folder_listing *listing) {
    DIR *folder = opendir(path);
    if (!folder)
        return system_failure("list", path);
    const kbit_status status = read_entries(folder, path, listing);
    closedir(folder);
    return status;
}
