/* Finds a kernel's source, compiled for this CPU, in the libraries in STAND_IN_KERNEL_DIR. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/backends/hip/fibers.h"
#include "tests/backends/hip/host.h"
#include "tests/backends/hip/stand_in.h"

static void *find_in(const char *library, const kernel_metadata *kernel) {
    char text[METADATA_NAME_SIZE + sizeof "_argument_bytes"];
    snprintf(text, sizeof text, "%s_argument_bytes", kernel->name);
    const size_t *bytes = host_kernel_symbol(library, text);
    if (bytes && *bytes != kernel->argument_bytes)
        misuse("%s lays out its parameters differently on the GPU", kernel->name);
    return bytes ? host_kernel_symbol(library, kernel->name) : NULL;
}

void *find_kernel(const void *image, const object_metadata *object, const kernel_metadata *kernel) {
    const char *planted = getenv("STAND_IN_FAULT");
    void *code = planted ? find_in(planted, kernel) : NULL;
    (void)image;
    code = code ? code : find_in("portable", kernel);
    return code ? code : find_in(object->target, kernel);
}

void execute_kernel(const fake_function *function, const void *params, uint32_t groups) {
    if (!function->code)
        misuse("%s was not compiled for this CPU", function->metadata->name);
    fibers_run((kernel_function *)function->code, params, groups,
               (uint32_t)gpu_at(function->ordinal)->wave_size);
}
