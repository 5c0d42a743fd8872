/* A CPU device and a scratch folder, as cmocka's group state. */
#ifndef KBIT_TESTS_CHECKPOINT_FIXTURE_H
#define KBIT_TESTS_CHECKPOINT_FIXTURE_H

#include "kbit/checkpoint.h"
#include "tests/unit.h"

#define CHECKPOINTS TEST_DATA "/checkpoints/"

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != KBIT_OK)                                                                     \
            fail_msg("%s", kbit_last_error());                                                     \
    } while (0)

typedef struct {
    char text[512];
} scratch_path;

typedef struct {
    kbit_context *context;
    kbit_device *device;
    char folder[256];
} fixture;

int fixture_setup(void **state);
int fixture_teardown(void **state);

scratch_path in_scratch(const fixture *test, const char *name);
kbit_checkpoint *open_checkpoint(const char *path);

/* A whole tensor, in a new buffer. */
void *read_tensor(const kbit_checkpoint *checkpoint, const char *name, kbit_tensor_info *info);

#endif
