/* Versions, errors and element types: what every other kbit header needs.
 *
 * Structs that begin with `struct_size` only grow at the end, where zero means the old behaviour.
 * Zero a struct, set struct_size to its sizeof, and fill in what you need; KBIT_ARGS does that.
 * The library refuses non-zero bytes past the fields that it knows, and fills an output struct
 * only up to its struct_size. */
#ifndef KBIT_BASE_H
#define KBIT_BASE_H

#include <stddef.h>
#include <stdint.h>

/* A new minor version only appends. A program or plugin needs the same major version. */
#define KBIT_ABI_MAJOR 1
#define KBIT_ABI_MINOR 1

#if defined(_WIN32)
#define KBIT_EXPORT __declspec(dllexport)
#define KBIT_PRINTF(format_index)
#else
#define KBIT_EXPORT __attribute__((visibility("default")))
#define KBIT_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#endif

#if defined(KBIT_BUILDING_CORE) || !defined(_WIN32)
#define KBIT_API KBIT_EXPORT
#else
#define KBIT_API __declspec(dllimport)
#endif

#ifdef __cplusplus
#define KBIT_BEGIN_DECLS extern "C" {
#define KBIT_END_DECLS }
#else
#define KBIT_BEGIN_DECLS
#define KBIT_END_DECLS
#endif

/* C only: a pointer to a temporary struct, as in KBIT_ARGS(kbit_exec, .stream = stream). */
#define KBIT_ARGS(type, ...) (&(type){.struct_size = sizeof(type), __VA_ARGS__})

KBIT_BEGIN_DECLS

/* Later versions may add errors: treat any non-zero status as a failure. */
typedef enum kbit_status {
    KBIT_OK = 0,
    KBIT_ERROR_ARGUMENT = 1,    /* the call was refused and has written nothing */
    KBIT_ERROR_UNSUPPORTED = 2, /* valid, but this device cannot do it; nothing was written */
    KBIT_ERROR_NO_DEVICE = 3,
    KBIT_ERROR_PLUGIN = 4, /* a plugin could not be loaded or started */
    KBIT_ERROR_MEMORY = 5,
    KBIT_ERROR_DEVICE = 6, /* the driver reported a failure */
    KBIT_ERROR_IO = 7,
    KBIT_ERROR_FORMAT = 8, /* a file is malformed, or holds values that cannot be stored */
    KBIT_ERROR_CANCELLED = 9,
} kbit_status;

/* The floating-point types of inputs and outputs. Zero is invalid, so an unset type is refused. */
typedef enum kbit_dtype { KBIT_F32 = 1, KBIT_F16 = 2, KBIT_BF16 = 3 } kbit_dtype;

/* The release, such as "0.1.0". */
KBIT_API const char *kbit_version(void);

/* The library's ABI version. Either pointer may be NULL. */
KBIT_API void kbit_abi_version(int *major, int *minor);

/* "ok", "argument", "unsupported", ...; never NULL. */
KBIT_API const char *kbit_status_name(kbit_status status);

/* Why this thread's last failing call failed. Never NULL; valid until its next kbit call. */
KBIT_API const char *kbit_last_error(void);

/* Sets this thread's message and returns `status`, for libraries built on kbit. The arguments may
 * include kbit_last_error(). */
KBIT_API kbit_status kbit_set_error(kbit_status status, const char *format, ...) KBIT_PRINTF(2);

/* "f32", "f16" or "bf16"; NULL for anything else. */
KBIT_API const char *kbit_dtype_name(kbit_dtype dtype);

/* Bytes per value; 0 for an invalid type. */
KBIT_API size_t kbit_dtype_size(kbit_dtype dtype);

/* Converts `count` values in host memory, rounding to nearest even. The buffers may have any
 * alignment and must not overlap. */
KBIT_API kbit_status kbit_convert(void *dst, kbit_dtype dst_dtype, const void *src,
                                  kbit_dtype src_dtype, int64_t count);

KBIT_END_DECLS

#endif
