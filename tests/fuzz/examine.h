/* For the targets that parse what a machine shows: its files and its variables. */
#ifndef KBIT_TESTS_FUZZ_EXAMINE_H
#define KBIT_TESTS_FUZZ_EXAMINE_H

#include "tests/fuzz/target.h"

/* Does the doctor's work in this process, with only the cpu plugin loaded. Gives the number of
 * GPUs below `sysroot`, or -1 if no device opens. */
int examine_machine(const char *sysroot);

#endif
