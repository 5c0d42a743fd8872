#include "core/os/os.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "core/error.h"

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20, HUGE_PAGES_FROM = 2 * HUGE_PAGE };

const char os_plugin_suffix[] = ".so";
const char os_directory_separator = '/';

static char library_directory[PATH_MAX];

/* At load time, because the loader's path may be relative to a directory that is later left. */
__attribute__((constructor)) static void find_library_directory(void) {
    Dl_info library;
    if (dladdr(library_directory, &library) && realpath(library.dli_fname, library_directory))
        *strrchr(library_directory, '/') = '\0';
    else
        library_directory[0] = '\0';
}

const char *os_library_directory(void) {
    return library_directory;
}

const char *os_variable(const char *name) {
    return secure_getenv(name);
}

char *os_cache_folder(void) {
    const char *cache = os_variable("XDG_CACHE_HOME");
    const bool is_set = cache && cache[0] == '/';
    const char *base = is_set ? cache : os_variable("HOME");
    char *folder;
    if (!base || base[0] != '/')
        return strdup("");
    return asprintf(&folder, "%s%s/kbit", base, is_set ? "" : "/.cache") < 0 ? NULL : folder;
}

char *os_next_path(char **list) {
    *list += strspn(*list, ":");
    char *entry = *list;
    *list += strcspn(entry, ":");
    if (**list)
        *(*list)++ = '\0';
    return *entry ? entry : NULL;
}

kbit_status os_each_file(const char *path, os_file_visitor *visit, void *user,
                         char reason[OS_REASON_CAPACITY]) {
    char *directory = realpath(path, NULL);
    DIR *listing = directory ? opendir(directory) : NULL;
    kbit_status status = KBIT_OK;
    if (listing) {
        for (const struct dirent *entry; status == KBIT_OK && (entry = readdir(listing));)
            status = visit(user, directory, entry->d_name);
        closedir(listing);
    } else if (errno == ENOMEM) {
        status = OUT_OF_MEMORY();
    } else {
        snprintf(reason, OS_REASON_CAPACITY, "%s", strerror(errno));
    }
    free(directory);
    return status;
}

void *os_alloc(size_t bytes) {
    /* Kernels stream through weights, and small pages cost them a TLB miss every 4 kB. */
    const int huge = bytes >= HUGE_PAGES_FROM;
    void *pointer;
    if (posix_memalign(&pointer, huge ? HUGE_PAGE : CACHE_LINE, bytes) != 0)
        return NULL;
    if (huge)
        madvise(pointer, bytes, MADV_HUGEPAGE);
    return pointer;
}

void os_free(void *pointer) {
    free(pointer);
}

double os_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
