/* A Level Zero driver for tests. It runs SPIR-V on an OpenCL CPU runtime, and is as unforgiving as
 * the specification allows:
 *
 * - Nothing runs until the host waits for it, and then only what the wait needs.
 * - In a list that is not in order, the commands between two barriers run backwards.
 * - Device memory is unreadable, except to a command that names it.
 * - Misuse of a handle ends the process with "stand-in: ...".
 *
 * STANDIN_DEVICES lists its devices, such as "dg2,pvc". STANDIN_FAULT plants a fault, and is read
 * each time. STANDIN_IN_ORDER makes it a driver that has in-order lists. STANDIN_CACHE is a folder
 * for compiled modules. */
#ifndef KBIT_TESTS_XPU_STANDIN_H
#define KBIT_TESTS_XPU_STANDIN_H

#include <level_zero/ze_ddi.h>
#include <stdbool.h>

#define GIB ((uint64_t)1 << 30)
#define LARGEST_PLAIN_ALLOCATION (4 * GIB - 1)
#define DEVICE_MEMORY (6 * GIB)

enum { MOST_ARGUMENT_BYTES = 2048, TICKS_PER_SECOND = 19200000, TIMESTAMP_BITS = 36 };

struct _ze_device_handle_t {
    const char *name;
    uint32_t pci_id;
    uint32_t smallest_sub_group; /* which XMX needs */
    bool integrated;
};

struct _ze_context_handle_t {
    int children; /* that are not yet destroyed */
};

/* A kernel with the arguments that it had when it was appended. */
typedef struct {
    ze_kernel_handle_t kernel;
    uint32_t groups;
    size_t size;
    void *arguments[MOST_ARGUMENT_BYTES / sizeof(void *)];
} launch;

/* One lock guards everything, to the end of the enclosing block. */
int standin_lock(void);
void standin_unlock(const int *held);
#define LOCKED const int held __attribute__((cleanup(standin_unlock), unused)) = standin_lock()

bool has_fault(const char *name);
_Noreturn void broken(const char *rule);
#define require(condition, rule) ((condition) ? (void)0 : broken(rule))
void *zeroed(size_t bytes);

/* Makes the allocation that holds the address usable until memory_close_all. Gives its type. */
ze_memory_type_t memory_open(ze_context_handle_t context, const void *pointer);
void memory_close_all(void);
void memory_fill(void *dst, uint8_t value, size_t bytes);

launch *launch_capture(ze_kernel_handle_t kernel, ze_context_handle_t context, uint32_t groups);
void launch_run(const launch *captured);

/* Defines the export that fills one table of functions. */
#define EXPORT_TABLE(Name, name, ...)                                                              \
    ze_result_t zeGet##Name##ProcAddrTable(ze_api_version_t version,                               \
                                           ze_##name##_dditable_t *table) {                        \
        *table = (ze_##name##_dditable_t){__VA_ARGS__};                                            \
        return ZE_RESULT_SUCCESS;                                                                  \
    }

#endif
