#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/tune/tune.h"

/* A folder that cannot be made shows when the file is created. */
static void make_folders(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, S_IRWXU);
        *slash = '/';
    }
}

static bool write_and_close(const route_profile *profile, int descriptor) {
    FILE *file = fdopen(descriptor, "wb");
    if (!file) {
        close(descriptor);
        return false;
    }
    route_profile_print(profile, file);
    const bool written = fflush(file) == 0 && !ferror(file) && fsync(descriptor) == 0;
    return fclose(file) == 0 && written;
}

bool tune_store(const route_profile *profile) {
    char draft[ROUTE_PATH_SIZE + sizeof ".XXXXXX"];
    snprintf(draft, sizeof draft, "%s.XXXXXX", profile->path);
    make_folders(draft);
    const int descriptor = mkstemp(draft);
    if (descriptor < 0)
        return false;
    if (write_and_close(profile, descriptor) && rename(draft, profile->path) == 0)
        return true;
    const int error = errno;
    unlink(draft);
    errno = error;
    return false;
}
