/* The stand-in's modules, which hold every launch to the real code object's metadata. */
#include <stdlib.h>
#include <string.h>

#include "tests/backends/hip/fibers.h"
#include "tests/backends/hip/stand_in.h"

enum { NEWEST_VERSION_OF_HIP_5 = 5 };

typedef struct {
    const void *image;
    int ordinal;
    object_metadata metadata;
    fake_function functions[MOST_KERNELS];
} fake_module;

/* "gfx10-3-generic" runs on "gfx103...". */
static bool runs_on(const char *target, const char *chip) {
    if (!strstr(target, "-generic"))
        return strcmp(target, chip) == 0;
    for (; *target != 'g' || target[1] != 'e'; target++)
        if (*target != '-' && *target != *chip++)
            return false;
    return runtime_version() >= HIP_VERSION_OF(6, 4);
}

hip_error hipModuleLoadData(void **module, const void *image) {
    fake_module *made = calloc(1, sizeof *made);
    if (!made)
        return fail_with(HIP_ERROR_OUT_OF_MEMORY);
    if (has_fault("load") || !metadata_read(image, &made->metadata) ||
        !runs_on(made->metadata.target, gpu_at(current_gpu())->chip) ||
        (STAND_IN_MAJOR == 5 && made->metadata.version > NEWEST_VERSION_OF_HIP_5) ||
        made->metadata.undefined_symbols) {
        free(made);
        return fail_with(HIP_ERROR_NO_BINARY);
    }
    made->image = image;
    made->ordinal = current_gpu();
    *module = made;
    return HIP_SUCCESS;
}

hip_error hipModuleUnload(void *module) {
    LOCKED;
    finish_all_streams();
    free(module);
    return HIP_SUCCESS;
}

hip_error hipModuleGetFunction(void **function, void *module, const char *name) {
    LOCKED;
    fake_module *owner = module;
    const kernel_metadata *kernel = metadata_find(&owner->metadata, name);
    if (!kernel)
        return fail_with(HIP_ERROR_NOT_FOUND);
    fake_function *found = &owner->functions[kernel - owner->metadata.kernels];
    *found = (fake_function){kernel, owner->ordinal,
                             find_kernel(owner->image, &owner->metadata, kernel)};
    *function = found;
    return HIP_SUCCESS;
}

hip_error hipModuleLaunchKernel(void *function, unsigned groups_x, unsigned groups_y,
                                unsigned groups_z, unsigned threads_x, unsigned threads_y,
                                unsigned threads_z, unsigned shared_bytes, void *stream,
                                void **arguments, void **extra) {
    LOCKED;
    const fake_function *launched = function;
    const kernel_metadata *kernel = launched->metadata;
    if (arguments || extra[0] != HIP_LAUNCH_BUFFER || extra[2] != HIP_LAUNCH_BUFFER_SIZE ||
        extra[4] != HIP_LAUNCH_END)
        misuse("%s: the arguments are not one buffer", kernel->name);
    command work = {.kind = COMMAND_LAUNCH,
                    .target = function,
                    .number = groups_x,
                    .bytes = *(size_t *)extra[3]};
    if (kernel->arguments != 1 || !kernel->by_value || kernel->argument_offset != 0 ||
        kernel->argument_bytes != work.bytes || work.bytes > sizeof work.params)
        misuse("%s does not take one struct of %zu bytes", kernel->name, work.bytes);
    if (groups_x == 0 || groups_x > UINT32_MAX / FIBERS_PER_GROUP || groups_y * groups_z != 1 ||
        threads_x != FIBERS_PER_GROUP || threads_x > kernel->most_threads ||
        threads_y * threads_z != 1 || shared_bytes)
        misuse("%s cannot run as %u groups of %u threads", kernel->name, groups_x, threads_x);
    if (launched->ordinal != current_gpu() ||
        kernel->wave_size != (uint64_t)gpu_at(current_gpu())->wave_size)
        misuse("%s was loaded for another GPU than the current one", kernel->name);
    memcpy(work.params, extra[1], work.bytes);
    return enqueue(stream, &work);
}
