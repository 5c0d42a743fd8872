#include <errno.h>
#include <stdlib.h>
#include <wchar.h>

#include "cli/tune/tune.h"
#include "common/platform/utf8_windows.h"

/* A folder that cannot be made shows when the file is created. */
static void make_folders(wchar_t *path) {
    for (wchar_t *slash = wcschr(path, L'\\'); slash; slash = wcschr(slash + 1, L'\\')) {
        *slash = L'\0';
        CreateDirectoryW(path, NULL);
        *slash = L'\\';
    }
}

static bool write_and_move(const route_profile *profile, wchar_t *draft, const wchar_t *path) {
    make_folders(draft);
    FILE *file = _wfopen(draft, L"wb");
    if (!file)
        return false;
    route_profile_print(profile, file);
    const bool written = !ferror(file);
    if (fclose(file) == 0 && written &&
        MoveFileExW(draft, path, MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH))
        return true;
    DeleteFileW(draft);
    errno = EIO;
    return false;
}

bool tune_store(const route_profile *profile) {
    char name[ROUTE_PATH_SIZE + sizeof ".4294967295"];
    snprintf(name, sizeof name, "%s.%lu", profile->path, GetCurrentProcessId());
    wchar_t *draft = windows_path(name);
    wchar_t *path = windows_path(profile->path);
    errno = EINVAL;
    const bool stored = draft && path && write_and_move(profile, draft, path);
    free(draft);
    free(path);
    return stored;
}
