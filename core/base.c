/* Versions, names and the thread's error message. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"

static _Thread_local char last_error[MESSAGE_CAPACITY];

const char *kbit_version(void) {
    return KBIT_VERSION;
}

void kbit_abi_version(int *major, int *minor) {
    if (major)
        *major = KBIT_ABI_MAJOR;
    if (minor)
        *minor = KBIT_ABI_MINOR;
}

const char *kbit_status_name(kbit_status status) {
    static const char *const names[] = {
        [KBIT_OK] = "ok",
        [KBIT_ERROR_ARGUMENT] = "argument",
        [KBIT_ERROR_UNSUPPORTED] = "unsupported",
        [KBIT_ERROR_NO_DEVICE] = "no-device",
        [KBIT_ERROR_PLUGIN] = "plugin",
        [KBIT_ERROR_MEMORY] = "memory",
        [KBIT_ERROR_DEVICE] = "device",
        [KBIT_ERROR_IO] = "io",
        [KBIT_ERROR_FORMAT] = "format",
        [KBIT_ERROR_CANCELLED] = "cancelled",
    };
    return (size_t)status < COUNT_OF(names) ? names[status] : "unknown";
}

const char *kbit_last_error(void) {
    return last_error;
}

void error_clear(void) {
    last_error[0] = '\0';
}

kbit_status kbit_set_error(kbit_status status, const char *format, ...) {
    char message[MESSAGE_CAPACITY]; /* apart, since an argument may be the old message */
    va_list arguments;
    va_start(arguments, format);
    if (!format || vsnprintf(message, sizeof message, format, arguments) < 0)
        snprintf(message, sizeof message, "%s", kbit_status_name(status));
    va_end(arguments);
    memcpy(last_error, message, strlen(message) + 1);
    return status;
}

const char *kbit_dtype_name(kbit_dtype dtype) {
    static const char *const names[] = {
        [KBIT_F32] = "f32", [KBIT_F16] = "f16", [KBIT_BF16] = "bf16"};
    return (size_t)dtype < COUNT_OF(names) ? names[dtype] : NULL;
}

size_t kbit_dtype_size(kbit_dtype dtype) {
    static const size_t sizes[] = {[KBIT_F32] = 4, [KBIT_F16] = 2, [KBIT_BF16] = 2};
    return (size_t)dtype < COUNT_OF(sizes) ? sizes[dtype] : 0;
}
