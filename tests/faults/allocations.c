/* The allocator, in front of AddressSanitizer's where there is one, and else of glibc's. */
#include <dlfcn.h>
#include <errno.h>
#include <jansson.h>
#include <stdlib.h>

#include "tests/faults/faults.h"

#define DECLARE_NEXT(result, name, ...)                                                            \
    result __libc_##name(__VA_ARGS__);                                                             \
    __attribute__((weak)) result __interceptor_##name(__VA_ARGS__)
DECLARE_NEXT(void *, malloc, size_t);
DECLARE_NEXT(void *, calloc, size_t, size_t);
DECLARE_NEXT(void *, realloc, void *, size_t);
DECLARE_NEXT(void *, memalign, size_t, size_t);
DECLARE_NEXT(void, free, void *);
#define NEXT(name) (__interceptor_##name ? __interceptor_##name : __libc_##name)

enum { MOST_BLOCKS = 1 << 14 };

static void *blocks[MOST_BLOCKS];
static long block_count;
static bool in_jansson;

long allocations_take_count(void) {
    const long count = block_count;
    block_count = 0;
    return count;
}

static bool refuses(const char *function) {
    if (!faults_plan.kind || !faults_strike(FAIL_ALLOCATION, function))
        return false;
    errno = ENOMEM;
    return true;
}

static void *remember(void *block) {
    if (block_count == MOST_BLOCKS)
        abort();
    if (block && faults_plan.kind)
        blocks[block_count++] = block;
    return block;
}

static void forget(const void *block) {
    for (long i = block_count - 1; block && i >= 0; i--)
        if (blocks[i] == block) {
            blocks[i] = blocks[--block_count];
            return;
        }
}

void *malloc(size_t size) {
    const bool may_be_token_buffer = in_jansson && size > 16 && (size & (size - 1)) == 0;
    return !may_be_token_buffer && refuses(__func__) ? NULL : remember(NEXT(malloc)(size));
}

void *calloc(size_t count, size_t size) {
    return refuses(__func__) ? NULL : remember(NEXT(calloc)(count, size));
}

void *realloc(void *block, size_t size) {
    if (refuses(__func__))
        return NULL;
    forget(block);
    return remember(NEXT(realloc)(block, size));
}

void *aligned_alloc(size_t alignment, size_t size) {
    return refuses(__func__) ? NULL : remember(NEXT(memalign)(alignment, size));
}

int posix_memalign(void **block, size_t alignment, size_t size) {
    void *made = aligned_alloc(alignment, size);
    if (made)
        *block = made;
    return made ? 0 : ENOMEM;
}

void free(void *block) {
    forget(block);
    NEXT(free)(block);
}

/* jansson (2.14) drops a byte when it cannot double its buffer for tokens, and its caller cannot
 * tell. Every other allocation of its parser is failed. */
json_t *json_loadb(const char *text, size_t size, size_t flags, json_error_t *error) {
    json_t *(*next)(const char *, size_t, size_t, json_error_t *);
    *(void **)&next = dlsym(RTLD_NEXT, "json_loadb");
    in_jansson = true;
    json_t *value = next(text, size, flags, error);
    in_jansson = false;
    return value;
}
