/* What the fuzz targets share. Each defines LLVMFuzzerTestOneInput, which libFuzzer or replay.c
 * calls, and aborts where a promise is broken. */
#ifndef KBIT_TESTS_FUZZ_TARGET_H
#define KBIT_TESTS_FUZZ_TARGET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kbit/base.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define EXPECT(condition) ((condition) ? (void)0 : broken_promise(#condition, __FILE__, __LINE__))
_Noreturn void broken_promise(const char *condition, const char *file, int line);

/* True for KBIT_OK. Anything else must be a refusal of the input that says why. */
bool accepted(kbit_status status);

/* The target's verdict on the last input, which replay.c compares with the file's name. */
extern bool input_was_accepted;

typedef struct {
    char text[512];
} scratch_path;

/* A path in a folder of $TMPDIR that is removed at exit. */
scratch_path in_scratch(const char *name);

/* Creates or replaces a file there, and the folders above it. */
void scratch_write(const char *name, const void *data, size_t size);
void scratch_remove(const char *name);

/* Takes the bytes up to the next `separator`, or all, as a new string. */
char *take_text(const uint8_t **data, size_t *size, const char *separator);

#endif
