/* The state of one check_run: a target for each tier, host images, and the tally. */
#ifndef KBIT_CHECK_SUITE_H
#define KBIT_CHECK_SUITE_H

#include "check/case.h"
#include "check/try.h"

enum { MAX_TIERS = 16, MAX_SEEN = 16384 };

/* Device memory that is kept from case to case and only grows. */
typedef struct {
    uint8_t *memory;
    size_t bytes;
} arena;

typedef enum {
    ARENA_IMAGE,
    ARENA_WORKSPACE,
    ARENA_STAGING, /* the image, waiting to be copied on the side stream */
    ARENA_BALLAST, /* filled to keep the side stream busy */
    ARENA_PAGED,
    ARENA_COUNT,
} arena_id;

/* The device under one tier. */
typedef struct {
    char tier[CHECK_NAME_SIZE];
    kbit_context *context;
    kbit_device *device;
    bool is_cpu;
    kbit_stream side_stream; /* NULL where there are no streams */
    bool has_graphs, has_paged_memory;
    const kbit_codebook *codebooks[BOOK_COUNT];
    arena arenas[ARENA_COUNT];
} target;

struct check_suite {
    const check_options *options;
    check_report *report;
    target targets[MAX_TIERS];
    int target_count;
    target cpu; /* the portable CPU kernels; its device is NULL if there are none */
    bool device_lost;
    bool formats[FORMAT_COUNT]; /* the chosen ones */

    check_case current;
    int64_t case_number; /* within its op */
    bool selected[MAX_TIERS];
    uint8_t *got, *first, *verified, *cpu_result; /* images of the current case */
    bool has_verified, has_cpu_result;

    uint64_t seen[MAX_SEEN]; /* for first_sight; cleared for each op */
    int seen_count;
};

/* `tier` caps the kernels. On failure, close it all the same. */
kbit_status target_open(target *t, const kbit_context_options *base, const char *device,
                        const char *tier);
void target_close(target *t);

/* Makes the arena hold `bytes`, without keeping its content. */
kbit_status target_reserve(target *t, arena_id id, size_t bytes);

/* Counts one run. `problem` is NULL if it passed. */
void suite_record(check_suite *suite, const target *t, kbit_op op, const char *kernel,
                  const char *parameters, const char *problem);
void suite_skip(check_suite *suite, const char *format, ...) KBIT_PRINTF(2);

/* Writes the failure of a call into `problem`, and notes whether the device has survived it. */
void suite_note_error(check_suite *suite, const target *t, kbit_status status, char *problem);

/* Points the case's arguments at the target's codebooks. */
void target_bind_codebooks(const target *t, const check_case *c);

/* Runs a tiled case at its full size. */
void run_large(check_case *c, target *t);

#endif
