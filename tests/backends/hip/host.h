/* What the stand-in asks of the operating system. */
#ifndef KBIT_TESTS_HIP_HOST_H
#define KBIT_TESTS_HIP_HOST_H

#include <stdbool.h>
#include <stddef.h>

size_t host_page_bytes(void);

/* Pages that fault until they are opened; NULL on failure. */
char *host_reserve_pages(size_t bytes);
bool host_open_pages(char *start, size_t bytes);
void host_release_pages(char *start, size_t bytes);

/* Makes open pages zero without touching them. */
void host_drop_pages(char *start, size_t bytes);

/* From the library kernels-LIBRARY in STAND_IN_KERNEL_DIR; NULL if either is missing. */
void *host_kernel_symbol(const char *library, const char *name);

#endif
