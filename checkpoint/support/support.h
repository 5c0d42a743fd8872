/* Errors, strings and size-prefixed structs: what every file of this library uses. */
#ifndef KBIT_CHECKPOINT_SUPPORT_H
#define KBIT_CHECKPOINT_SUPPORT_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "common/struct_size.h"
#include "kbit/checkpoint.h"

/* The comma shows the compiler and the analyzer that the result is not KBIT_OK. */
#define FAIL(status, ...) (kbit_set_error(status, __VA_ARGS__), status)
#define MALFORMED(...) FAIL(KBIT_ERROR_FORMAT, __VA_ARGS__)
#define OUT_OF_MEMORY() FAIL(KBIT_ERROR_MEMORY, "out of memory")

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const kbit_status tried_ = (call);                                                         \
        if (tried_ != KBIT_OK)                                                                     \
            return tried_;                                                                         \
    } while (0)

#define REQUIRE(pointer)                                                                           \
    do {                                                                                           \
        if (!(pointer))                                                                            \
            return FAIL(KBIT_ERROR_ARGUMENT, "%s: `%s` is NULL", __func__, #pointer);              \
    } while (0)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* docs/checkpoints.md states these limits. */
enum {
    MAX_JSON_BYTES = 64 << 20,  /* a safetensors header or a shard index; all tensor names too */
    MAX_CONFIG_BYTES = 8 << 20, /* config.json or adapter_config.json */
    MAX_ALL_HEADER_BYTES = 128 << 20,
    MAX_JSON_DEPTH = 64,
    MAX_JSON_VALUES = 1 << 18, /* decoded at one time */
    MAX_TENSORS = 1 << 19,
    MAX_SHARDS = 1 << 14,
    MAX_NAME_BYTES = 1024,
    MAX_RANK = 32,
    MAX_FOLDER_DEPTH = 8,
};

/* How much of a tensor moves at a time. */
enum { CHUNK_BYTES = 8 << 20 };

static inline int64_t ceil_div(int64_t value, int64_t divisor) {
    return value / divisor + (value % divisor != 0);
}

static inline uint64_t smaller(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline bool same_text(const char *a, const char *b) {
    return strcmp(a, b) == 0;
}

bool starts_with(const char *text, const char *prefix);
bool ends_with(const char *text, const char *suffix);

/* The length of `text` without that suffix, if it has it. */
size_t length_without(const char *text, const char *suffix);

/* Sets *text to a new string, which the caller frees. */
kbit_status format_text(char **text, const char *format, ...) KBIT_PRINTF(2);

/* Makes room for one more item. `items` is the address of the array's pointer. */
kbit_status grow_array(void *items, size_t count, size_t item_size);

/* Gives -1, and leaves a message that names what was sought. `detail` follows the name. */
int64_t not_found(const char *what, const char *name, const char *detail);

/* For the -1 of a failed look-up, that look-up's message stays. */
kbit_status check_number(const char *what, int64_t number, size_t count);

static inline kbit_status check_optional_dtype(kbit_dtype dtype) {
    if (dtype == 0 || kbit_dtype_size(dtype))
        return KBIT_OK;
    return FAIL(KBIT_ERROR_ARGUMENT, "dtype is %d, not 0, KBIT_F32, KBIT_F16 or KBIT_BF16", dtype);
}

static inline bool is_block4_size(int64_t size) {
    return size >= KBIT_BLOCK4_MIN && size <= KBIT_BLOCK4_MAX && (size & (size - 1)) == 0;
}

#define BLOCK4_SIZES "32, 64, 128, 256, 512, 1024, 2048 or 4096"

#endif
