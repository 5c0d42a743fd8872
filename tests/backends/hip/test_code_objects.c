/* Every embedded code object is whole, and fits the hardware. */
#include <stdlib.h>
#include <string.h>

#include "backends/hip/device.h"
#include "tests/backends/hip/metadata.h"
#include "tests/unit.h"

enum { MOST_SHARED_BYTES = 64 << 10, MOST_SEGMENT_BYTES = 4096 };

typedef struct {
    const char *name;
    size_t argument_bytes;
} expected_kernel;

#define EXPECTED(name, type) {"kbit_" #name, sizeof(type)},
static const expected_kernel kernels[] = {GPU_KERNELS(EXPECTED) HIP_DOT_KERNELS(EXPECTED)
                                              HIP_MATRIX_KERNELS(EXPECTED)};

static bool has_matrix_units(const char *target) {
    static const char *const beginnings[] = {"gfx908", "gfx90a", "gfx94",   "gfx95", "gfx9-4",
                                             "gfx11",  "gfx120", "gfx12-g", NULL};
    for (const char *const *beginning = beginnings; *beginning; beginning++)
        if (strncmp(target, *beginning, strlen(*beginning)) == 0)
            return true;
    return false;
}

static void check_kernel(const hip_code_object *code, const kernel_metadata *kernel,
                         size_t argument_bytes) {
    if (kernel->scratch_bytes || kernel->spilled_vgprs || kernel->has_dynamic_stack)
        fail_msg("%s spills or uses scratch memory on %s", kernel->name, code->target);
    assert_int_equal(kernel->arguments, 1);
    assert_int_equal(kernel->argument_bytes, argument_bytes);
    assert_in_range(kernel->segment_bytes, argument_bytes, MOST_SEGMENT_BYTES);
    assert_in_range(kernel->shared_bytes, 0, MOST_SHARED_BYTES);
    assert_int_equal(kernel->wave_size, code->wave_size);
    assert_int_equal(kernel->most_threads, GPU_GROUP);
}

static void object_is_whole(void **state) {
    const hip_code_object *code = *state;
    static object_metadata object;
    void *image = hip_code_object_unpack(code);
    assert_non_null(image);
    assert_true(metadata_read(image, &object));
    free(image);
    assert_string_equal(object.target, code->target);
    assert_int_equal(object.version, strstr(code->target, "generic") ? 6 : 4);
    assert_int_equal(object.undefined_symbols, 0);
    assert_int_equal(code->has_matrix_kernels, has_matrix_units(code->target));
    assert_int_equal(object.kernel_count,
                     code->has_matrix_kernels ? HIP_KERNEL_COUNT : HIP_KERNEL_matrix_short_f16);
    for (int i = 0; i < object.kernel_count; i++) {
        const kernel_metadata *kernel = metadata_find(&object, kernels[i].name);
        if (kernel)
            check_kernel(code, kernel, kernels[i].argument_bytes);
        else
            fail_msg("%s lacks %s", code->target, kernels[i].name);
    }
    assert_ptr_equal(hip_code_object_for(code->target), code);
}

static void damage_is_noticed(void **state) {
    hip_code_object cut = hip_code_objects[0];
    (void)state;
    cut.packed_bytes--;
    assert_null(hip_code_object_unpack(&cut));
}

int main(void) {
    enum { MOST_TESTS = 64 };
    struct CMUnitTest tests[MOST_TESTS] = {cmocka_unit_test(damage_is_noticed)};
    size_t count = 1;
    for (const hip_code_object *code = hip_code_objects; code->target && count < MOST_TESTS; code++)
        tests[count++] = (struct CMUnitTest){
            .name = code->target, .test_func = object_is_whole, .initial_state = (void *)code};
    return _cmocka_run_group_tests("code objects", tests, count, NULL, NULL);
}
