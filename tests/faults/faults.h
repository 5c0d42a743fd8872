/* Makes one of the calls that a program makes to the C library go wrong. Linking it into the
 * program replaces those functions for every library in the process. For one thread only. */
#ifndef KBIT_TESTS_FAULTS_FAULTS_H
#define KBIT_TESTS_FAULTS_FAULTS_H

#include <stdbool.h>

typedef enum {
    FAIL_ALLOCATION = 1,
    FAIL_FILE_CALL, /* open, read, reserve, write, flush, close, lock, mkdir or rename */
    KILL_AT_FILE_CALL,
} fault_kind;

typedef struct {
    fault_kind kind;
    long number;       /* of the call, from 1; 0 spares all */
    bool lasting;      /* every later call fails too */
    bool without_swap; /* as on NFS, renameat2 takes no flags */
} fault_plan;

typedef struct {
    long calls;         /* of the plan's kind */
    const char *failed; /* the first function that failed, or NULL */
    bool lost_data;     /* a write, a flush or the closing of a written file failed */
    long leaked_blocks, leaked_files;
} fault_outcome;

/* In between, reads and writes are also short, and flushes return at once. */
void faults_begin(fault_plan plan);
fault_outcome faults_end(void);

/* For the replaced functions: counts a call, and says whether it is to fail. */
bool faults_strike(fault_kind kind, const char *function);
extern fault_plan faults_plan;
extern fault_outcome faults_outcome;

/* allocations.c: the blocks allocated under a plan and not yet freed; it then forgets them. */
long allocations_take_count(void);

#endif
