/* A plugin that passes for a GPU, runs three ops through the CPU plugin, and spoils them as
 * $KBIT_TEST_FAULT says. Work on its side stream really waits until someone synchronizes. */
#ifndef KBIT_TESTS_CHECK_FAULTY_H
#define KBIT_TESTS_CHECK_FAULTY_H

#include <stdbool.h>

#include "kbit/plugin.h"

#define FAULT_VARIABLE "KBIT_TEST_FAULT"
#define CPU_PLUGIN_VARIABLE "KBIT_TEST_CPU_PLUGIN"

/* Stands for 2^31 in the "narrow-index" fault. */
enum { NARROW_INDEX_LIMIT = 1 << 18 };

typedef struct task {
    void (*run)(const struct task *task);
    void *device;
    kbit_call call;
    union {
        kbit_quantize8_args quantize8;
        kbit_matmul_args matmul;
        kbit_optimizer_step_args optimizer_step;
        struct {
            void *dst;
            const void *src; /* NULL to fill */
            uint8_t value;
            size_t bytes;
        } transfer;
        uint8_t padded[KBIT_STRUCT_CAPACITY];
    } args;
    void *owned; /* freed with the task */
    struct task *next;
} task;

/* Runs a copy of the task now on the default stream, and later on the other. */
kbit_status submit(const task *work, kbit_stream stream);

bool is_capturing(void);
bool is_paged(const void *pointer);

extern const kbit_runtime_table deferred_runtime;

#endif
