#include "checkpoint/os/files.h"

#include "common/platform/utf8_windows.h"

#define LOCK_NAME "lock"

enum { SHARE_ALL = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE };
enum { LARGEST_TRANSFER = 1 << 30 };

/* A virus scanner or the indexer may hold a new file for a moment, and its folder cannot move. */
enum { MOVE_ATTEMPTS = 20, MOVE_PAUSE_MILLISECONDS = 100 };

const char path_separators[] = "\\/";

size_t path_drive_length(const char *path) {
    return path[0] && path[1] == ':' ? 2 : 0;
}

static kbit_status system_failure(const char *action, const char *path, DWORD error) {
    if (error == ERROR_NOT_ENOUGH_MEMORY)
        return OUT_OF_MEMORY();
    return FAIL(KBIT_ERROR_IO, "cannot %s %s: %s", action, path, windows_error(error).text);
}

/* A handle has 32 significant bits, and the invalid one is -1. */
static HANDLE handle_of(const open_file *file) {
    return LongToHandle(file->descriptor);
}

static uint64_t join_halves(DWORD high, DWORD low) {
    return (uint64_t)high << 32 | low;
}

/* The functions here that return a DWORD give the system's error, or 0. */
static DWORD open_handle(const char *path, DWORD access, DWORD sharing, DWORD creation, DWORD flags,
                         open_file *file) {
    wchar_t *wide = windows_path(path);
    file->descriptor =
        wide ? HandleToLong(CreateFileW(wide, access, sharing, NULL, creation, flags, NULL)) : -1;
    const DWORD error = file->descriptor < 0 ? GetLastError() : 0;
    free(wide);
    return error;
}

/* Follows links; false for a device or a pipe. */
static bool read_facts(const char *path, BY_HANDLE_FILE_INFORMATION *facts) {
    HANDLE handle = windows_peek(path, 0);
    if (handle == INVALID_HANDLE_VALUE)
        return false;
    const bool known =
        GetFileType(handle) == FILE_TYPE_DISK && GetFileInformationByHandle(handle, facts);
    CloseHandle(handle);
    return known;
}

static bool is_folder(const BY_HANDLE_FILE_INFORMATION *facts) {
    return facts->dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY;
}

path_kind path_kind_of(const char *path) {
    BY_HANDLE_FILE_INFORMATION facts;
    if (read_facts(path, &facts))
        return is_folder(&facts) ? PATH_FOLDER : PATH_FILE;
    HANDLE entry = windows_peek(path, FILE_FLAG_OPEN_REPARSE_POINT);
    if (entry == INVALID_HANDLE_VALUE)
        return PATH_MISSING;
    CloseHandle(entry);
    return PATH_OTHER;
}

/* Junctions count. A cloud drive's files are reparse points too, and do not. */
bool path_is_link(const char *path) {
    HANDLE entry = windows_peek(path, FILE_FLAG_OPEN_REPARSE_POINT);
    if (entry == INVALID_HANDLE_VALUE)
        return false;
    FILE_ATTRIBUTE_TAG_INFO facts;
    const bool link =
        GetFileInformationByHandleEx(entry, FileAttributeTagInfo, &facts, sizeof facts) &&
        facts.FileAttributes & FILE_ATTRIBUTE_REPARSE_POINT &&
        IsReparseTagNameSurrogate(facts.ReparseTag);
    CloseHandle(entry);
    return link;
}

kbit_status path_resolve(const char *link, char **target) {
    *target = windows_resolve(link);
    return *target ? KBIT_OK : system_failure("follow", link, GetLastError());
}

static bool is_same_file(const char *path, const BY_HANDLE_FILE_INFORMATION *wanted) {
    BY_HANDLE_FILE_INFORMATION facts;
    return read_facts(path, &facts) && facts.dwVolumeSerialNumber == wanted->dwVolumeSerialNumber &&
           facts.nFileIndexHigh == wanted->nFileIndexHigh &&
           facts.nFileIndexLow == wanted->nFileIndexLow;
}

/* Compares identities, since one folder may have several names. */
bool path_contains(const char *outer, const char *inner) {
    BY_HANDLE_FILE_INFORMATION wanted;
    char *path = read_facts(outer, &wanted) ? windows_resolve(inner) : NULL;
    bool found = path && is_same_file(path, &wanted);
    for (char *separator; path && !found && (separator = strrchr(path, '\\'));) {
        separator[1] = '\0'; /* C: without it would be that drive's current folder */
        found = is_same_file(path, &wanted);
        separator[0] = '\0';
    }
    free(path);
    return found;
}

kbit_status file_open(const char *path, open_file *file) {
    *file = (open_file){.path = path};
    const DWORD error =
        open_handle(path, GENERIC_READ, SHARE_ALL, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, file);
    if (error)
        return system_failure("open", path, error);
    BY_HANDLE_FILE_INFORMATION facts;
    if (GetFileType(handle_of(file)) != FILE_TYPE_DISK ||
        !GetFileInformationByHandle(handle_of(file), &facts) || is_folder(&facts)) {
        file_close(file);
        return FAIL(KBIT_ERROR_IO, "%s is not a regular file", path);
    }
    const FILETIME written = facts.ftLastWriteTime;
    file->stamp = (file_stamp){
        .size = join_halves(facts.nFileSizeHigh, facts.nFileSizeLow),
        .identity = join_halves(facts.nFileIndexHigh, facts.nFileIndexLow),
        .modified = join_halves(written.dwHighDateTime, written.dwLowDateTime),
    };
    return KBIT_OK;
}

static OVERLAPPED position_at(uint64_t offset) {
    return (OVERLAPPED){.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
}

kbit_status file_read(const open_file *file, uint64_t offset, size_t bytes, void *dst) {
    for (size_t done = 0; done < bytes;) {
        OVERLAPPED position = position_at(offset + done);
        DWORD got = 0;
        if (!ReadFile(handle_of(file), (char *)dst + done,
                      (DWORD)smaller(bytes - done, LARGEST_TRANSFER), &got, &position) &&
            GetLastError() != ERROR_HANDLE_EOF)
            return system_failure("read", file->path, GetLastError());
        if (got == 0)
            return MALFORMED("%s is cut short", file->path);
        done += got;
    }
    return KBIT_OK;
}

void file_close(open_file *file) {
    if (file->descriptor >= 0)
        CloseHandle(handle_of(file));
    file->descriptor = -1;
}

kbit_status file_create(const char *path, const char *label, uint64_t size, open_file *file) {
    *file = (open_file){.path = label};
    const DWORD error = open_handle(path, GENERIC_WRITE, SHARE_ALL, CREATE_NEW, 0, file);
    if (error)
        return system_failure("create", label, error);
    FILE_ALLOCATION_INFO space = {.AllocationSize.QuadPart = (LONGLONG)size};
    if (SetFileInformationByHandle(handle_of(file), FileAllocationInfo, &space, sizeof space) ||
        GetLastError() != ERROR_DISK_FULL)
        return KBIT_OK;
    file_close(file);
    return system_failure("write", label, ERROR_DISK_FULL);
}

kbit_status file_write(const open_file *file, uint64_t offset, const void *src, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        OVERLAPPED position = position_at(offset + done);
        DWORD put = 0;
        if (!WriteFile(handle_of(file), (const char *)src + done,
                       (DWORD)smaller(bytes - done, LARGEST_TRANSFER), &put, &position))
            return system_failure("write", file->path, GetLastError());
        if (put == 0)
            return system_failure("write", file->path, ERROR_WRITE_FAULT);
        done += put;
    }
    return KBIT_OK;
}

kbit_status file_finish(open_file *file) {
    if (!FlushFileBuffers(handle_of(file)) && GetLastError() != ERROR_INVALID_FUNCTION)
        return system_failure("write", file->path, GetLastError());
    const BOOL closed = CloseHandle(handle_of(file));
    file->descriptor = -1;
    return closed ? KBIT_OK : system_failure("write", file->path, GetLastError());
}

static DWORD make_folder(const char *path) {
    wchar_t *wide = windows_path(path);
    const DWORD error = wide && CreateDirectoryW(wide, NULL) ? 0 : GetLastError();
    free(wide);
    return error;
}

kbit_status folder_create(const char *path) {
    const DWORD error = make_folder(path);
    return error ? system_failure("create", path, error) : KBIT_OK;
}

/* Nothing can be moved into a folder that is held itself, so a file in it is held instead. */
kbit_status folder_claim(const char *path, const char *label, open_file *lock) {
    *lock = (open_file){.path = label, .descriptor = -1};
    DWORD error = make_folder(path);
    if (error && error != ERROR_ALREADY_EXISTS)
        return system_failure("create", label, error);
    if (path_is_link(path))
        return FAIL(KBIT_ERROR_IO, "cannot write %s in %s, which is a link", label, path);
    char *lock_path;
    TRY(path_join(path, LOCK_NAME, &lock_path));
    error = open_handle(lock_path, GENERIC_WRITE, 0, OPEN_ALWAYS, FILE_FLAG_DELETE_ON_CLOSE, lock);
    free(lock_path);
    if (error == ERROR_SHARING_VIOLATION)
        return FAIL(KBIT_ERROR_IO, "another process is writing %s, in %s", label, path);
    return error ? system_failure("open", path, error) : KBIT_OK;
}

/* A file, a link or an empty folder. */
static void remove_entry(const char *path) {
    wchar_t *wide = windows_path(path);
    if (wide && !DeleteFileW(wide) && !RemoveDirectoryW(wide) && !path_is_link(path) &&
        GetFileAttributesW(wide) & FILE_ATTRIBUTE_READONLY &&
        SetFileAttributesW(wide, FILE_ATTRIBUTE_NORMAL) && !DeleteFileW(wide))
        RemoveDirectoryW(wide);
    free(wide);
}

void folder_release(const char *path, open_file *lock) {
    file_close(lock);
    remove_entry(path);
}

static BOOL remove_child(void *folder, const char *name) {
    char *path;
    if (path_join(folder, name, &path) == KBIT_OK)
        path_remove(path);
    free(path);
    return TRUE;
}

void path_remove(const char *path) {
    if (path_kind_of(path) == PATH_FOLDER && !path_is_link(path))
        windows_each_entry(path, remove_child, (void *)path);
    remove_entry(path);
}

static DWORD copy_access_list(const wchar_t *from, const wchar_t *to) {
    DWORD size = 0;
    GetFileSecurityW(from, DACL_SECURITY_INFORMATION, NULL, 0, &size);
    if (size == 0) /* FAT has no permissions */
        return 0;
    void *list = malloc(size);
    if (!list)
        return ERROR_NOT_ENOUGH_MEMORY;
    const DWORD error = GetFileSecurityW(from, DACL_SECURITY_INFORMATION, list, size, &size) &&
                                SetFileSecurityW(to, DACL_SECURITY_INFORMATION, list)
                            ? 0
                            : GetLastError();
    free(list);
    return error == ERROR_NOT_SUPPORTED || error == ERROR_INVALID_FUNCTION ? 0 : error;
}

kbit_status path_copy_access(const char *from, const char *to) {
    wchar_t *source = windows_path(from);
    wchar_t *target = source ? windows_path(to) : NULL;
    const DWORD error = target ? copy_access_list(source, target) : GetLastError();
    free(source);
    free(target);
    return error ? system_failure("keep the permissions of", from, error) : KBIT_OK;
}

/* Here a read-only folder moves like any other. */
bool folder_unprotect(const char *path) {
    (void)path;
    return false;
}

void folder_protect(const char *path) {
    (void)path;
}

static DWORD move_once(const char *from, const char *to) {
    wchar_t *source = windows_path(from);
    wchar_t *target = source ? windows_path(to) : NULL;
    const DWORD error =
        target && MoveFileExW(source, target, MOVEFILE_WRITE_THROUGH) ? 0 : GetLastError();
    free(source);
    free(target);
    return error;
}

kbit_status path_move(const char *from, const char *to) {
    DWORD error = move_once(from, to);
    for (int attempt = 1; attempt < MOVE_ATTEMPTS; attempt++) {
        if (error != ERROR_ACCESS_DENIED && error != ERROR_SHARING_VIOLATION)
            break;
        Sleep(MOVE_PAUSE_MILLISECONDS);
        error = move_once(from, to);
    }
    if (!error)
        return KBIT_OK;
    return FAIL(KBIT_ERROR_IO, "cannot move %s to %s: %s", from, to, windows_error(error).text);
}

bool path_exchange(const char *a, const char *b) {
    (void)a, (void)b;
    return false;
}

typedef struct {
    folder_listing *listing;
    kbit_status status;
} name_reader;

static BOOL add_name(void *user, const char *name) {
    name_reader *reader = user;
    reader->status = folder_listing_add(reader->listing, name);
    return reader->status == KBIT_OK;
}

kbit_status folder_read_names(const char *path, folder_listing *listing) {
    name_reader reader = {listing, KBIT_OK};
    const DWORD error = windows_each_entry(path, add_name, &reader);
    return error ? system_failure("list", path, error) : reader.status;
}
