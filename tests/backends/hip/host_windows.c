#include "tests/backends/hip/host.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/platform/utf8_windows.h"

size_t host_page_bytes(void) {
    SYSTEM_INFO machine;
    GetSystemInfo(&machine);
    return machine.dwPageSize;
}

char *host_reserve_pages(size_t bytes) {
    return VirtualAlloc(NULL, bytes, MEM_RESERVE, PAGE_NOACCESS);
}

bool host_open_pages(char *start, size_t bytes) {
    return bytes == 0 || VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE);
}

void host_release_pages(char *start, size_t bytes) {
    (void)bytes;
    VirtualFree(start, 0, MEM_RELEASE);
}

void host_drop_pages(char *start, size_t bytes) {
    if (!VirtualFree(start, bytes, MEM_DECOMMIT) || !host_open_pages(start, bytes))
        abort();
}

void *host_kernel_symbol(const char *library, const char *name) {
    char path[sizeof STAND_IN_KERNEL_DIR + MAX_PATH];
    snprintf(path, sizeof path, "%s/kernels-%s.dll", STAND_IN_KERNEL_DIR, library);
    wchar_t *wide = windows_path(path);
    HMODULE module = wide ? LoadLibraryW(wide) : NULL;
    free(wide);
    return module ? (void *)GetProcAddress(module, name) : NULL;
}
