#include "tests/backends/hip/host.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

size_t host_page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

char *host_reserve_pages(size_t bytes) {
    char *start = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

bool host_open_pages(char *start, size_t bytes) {
    return mprotect(start, bytes, PROT_READ | PROT_WRITE) == 0;
}

void host_release_pages(char *start, size_t bytes) {
    munmap(start, bytes);
}

void host_drop_pages(char *start, size_t bytes) {
    madvise(start, bytes, MADV_DONTNEED);
}

void *host_kernel_symbol(const char *library, const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/kernels-%s.so", STAND_IN_KERNEL_DIR, library);
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    return handle ? dlsym(handle, name) : NULL;
}
