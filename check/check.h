/* Runs every op of one device against a plain reference. It uses only the public headers and
 * shares no code with the kernels. `kbit check` and the test suites both call it. */
#ifndef KBIT_CHECK_CHECK_H
#define KBIT_CHECK_CHECK_H

#include <stdbool.h>
#include <stdio.h>

#include "kbit/kbit.h"

enum { CHECK_NAME_SIZE = 96, CHECK_LINE_SIZE = 512 };

typedef enum {
    CHECK_DEFAULT = 0,
    CHECK_QUICK,  /* the few default cases that between them reach every kernel */
    CHECK_LARGE,  /* each op on more than 2^31 values */
    CHECK_SPARSE, /* a small and a larger case for each kernel and type, in as few modes as can be
                   */
} check_set;

typedef enum { CHECK_FAILURE, CHECK_SKIP } check_event;

typedef struct {
    kbit_context_options context; /* all zero for the defaults; `backend` picks the device */
    const char *ops;              /* names separated by commas; NULL is all */
    const char *tiers;            /* likewise */
    const char *formats;          /* likewise, such as "int4"; cases without a weight then go */
    check_set set;
    uint64_t seed;
    int64_t large_values; /* for CHECK_LARGE, in place of 2^31; 0 keeps that */
    /* Optional. Hears of each skip, and of the first few failures of each kernel. */
    void (*listen)(void *user, check_event event, const char *line);
    void *user;
} check_options;

/* The runs of one kernel under one tier. A case runs several times: with workspace, in a graph. */
typedef struct {
    kbit_op op;
    char tier[CHECK_NAME_SIZE];
    char kernel[CHECK_NAME_SIZE];
    int64_t passed, failed;
} check_row;

typedef struct {
    char device[CHECK_NAME_SIZE];
    char device_name[CHECK_NAME_SIZE];
    check_row *rows;
    int row_count;
    int64_t passed, failed;
} check_report;

/* Wrong results are counted in the report. An error means that checking could not start:
 * KBIT_ERROR_ARGUMENT for an unknown op, tier or format. Free the report either way. */
kbit_status check_run(const check_options *options, check_report *report);
void check_report_free(check_report *report);

/* The table of kernels, then "N passed, N failed". */
void check_report_print(const check_report *report, FILE *out);

#endif
