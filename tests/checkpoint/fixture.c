#include "tests/checkpoint/fixture.h"

#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/os/files.h"

int fixture_setup(void **state) {
    static fixture test;
    const char *temporary = getenv("TMPDIR");
    snprintf(test.folder, sizeof test.folder, "%s/kbit-test-XXXXXX",
             temporary ? temporary : "/tmp");
    *state = &test;
    return !mkdtemp(test.folder) ||
           kbit_context_create(KBIT_ARGS(kbit_context_options, .backend = "cpu", .num_threads = 1),
                               &test.context) ||
           kbit_device_open(test.context, NULL, &test.device);
}

int fixture_teardown(void **state) {
    fixture *test = *state;
    kbit_context_destroy(test->context);
    path_remove(test->folder);
    return 0;
}

scratch_path in_scratch(const fixture *test, const char *name) {
    scratch_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", test->folder, name);
    return path;
}

kbit_checkpoint *open_checkpoint(const char *path) {
    kbit_checkpoint *checkpoint;
    assert_ok(kbit_checkpoint_open(path, &checkpoint));
    return checkpoint;
}

void *read_tensor(const kbit_checkpoint *checkpoint, const char *name, kbit_tensor_info *info) {
    const int64_t tensor = kbit_checkpoint_find_tensor(checkpoint, name);
    *info = (kbit_tensor_info){.struct_size = sizeof *info};
    assert_ok(kbit_checkpoint_get_tensor(checkpoint, tensor, info));
    void *bytes = malloc(info->bytes + 1);
    assert_ok(kbit_checkpoint_read_tensor(checkpoint, tensor, 0, info->bytes, bytes));
    return bytes;
}
