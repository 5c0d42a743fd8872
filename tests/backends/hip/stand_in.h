/* A HIP runtime for tests, which runs the kernels' source on the CPU.
 *
 * It is stricter than a real one: device memory cannot be read from the host, a stream runs nothing
 * until it is waited for, and each launch must match the real code object's metadata. A misuse
 * that a GPU would punish with wrong results aborts. These variables set it up:
 *
 *   STAND_IN_GPUS     chips, separated by commas, as the runtime names them; gfx1151 by default
 *   STAND_IN_VERSION  what hipRuntimeGetVersion gives
 *   STAND_IN_FAULT    load: no module loads; wave64: every GPU claims that wave size;
 *                     planted_wave, planted_tuned: those kernels replace the real ones */
#ifndef KBIT_TESTS_HIP_STAND_IN_H
#define KBIT_TESTS_HIP_STAND_IN_H

#include "backends/hip/api.h"
#include "tests/backends/hip/metadata.h"

#define DECLARE_FUNCTION(result, name, ...) result name(__VA_ARGS__);
HIP_FUNCTIONS(DECLARE_FUNCTION)

enum {
    HIP_ERROR_NO_DEVICE = 100,
    HIP_ERROR_NO_BINARY = 209,
    HIP_ERROR_NOT_FOUND = 500,
    HIP_ERROR_CAPTURE_UNSUPPORTED = 900,
};

typedef struct {
    char name[METADATA_NAME_SIZE], chip[METADATA_NAME_SIZE]; /* with and without its features */
    int wave_size;
    bool is_apu;
    size_t memory_bytes;
} fake_gpu;

/* NULL past the last one. */
const fake_gpu *gpu_at(int ordinal);
int current_gpu(void);
int runtime_version(void);
bool has_fault(const char *name);

/* Records the thread's last error, and returns it. */
hip_error fail_with(hip_error error);
KBIT_PRINTF(1) _Noreturn void misuse(const char *format, ...);

/* Every function that touches shared state holds one lock to its end. */
int lock_runtime(void);
void unlock_runtime(const int *held);
#define LOCKED __attribute__((cleanup(unlock_runtime), unused)) const int held = lock_runtime()

/* Where the CPU can reach a device address. Any other is returned as it is. */
void *backing_of(const void *pointer);

typedef struct fake_function fake_function;

typedef struct {
    enum { COMMAND_COPY, COMMAND_FILL, COMMAND_LAUNCH, COMMAND_RECORD, COMMAND_WAIT } kind;
    void *target; /* of a copy or fill; a launch's function; an event */
    const void *source;
    size_t bytes;
    uint32_t number; /* a fill's value; a launch's groups */
    uint64_t params[4096 / sizeof(uint64_t)];
} command;

hip_error enqueue(void *stream, const command *work);
void finish_all_streams(void);
bool is_any_stream_capturing(void);
void run_fill(void *target, int value, size_t bytes);

struct fake_function {
    const kernel_metadata *metadata;
    int ordinal;
    void *code; /* for execute_kernel */
};

/* In execute.c, which alone knows how kernels run. */
void *find_kernel(const void *image, const object_metadata *object, const kernel_metadata *kernel);
void execute_kernel(const fake_function *function, const void *params, uint32_t groups);

#endif
