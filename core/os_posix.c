#include "core/os.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20, HUGE_PAGES_FROM = 2 * HUGE_PAGE };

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

char *os_resolve_path(const char *path) {
    return realpath(path, NULL);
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
