/* The parts of `kbit doctor`. Its report is built as JSON, and the text is printed from that. */
#ifndef KBIT_CLI_DOCTOR_H
#define KBIT_CLI_DOCTOR_H

#include "cli/inventory.h"

typedef struct {
    kbit_context *context; /* loads nothing in this process */
    int time_limit;
    json_t *warnings; /* where the context's warnings go; NULL drops them */
} examination;

/* doctor_probe.c: sets "plugins", "selected" and, if no device works, "error". */
void doctor_probe(examination *exam, json_t *report);

/* doctor_gpus.c: the GPUs that the operating system shows. */
json_t *doctor_list_gpus(const char *sysroot);

/* doctor_text.c */
void doctor_print(const json_t *report);

/* demangle.c: a C++ name, to be freed. NULL for any other, or where no C++ library is installed. */
char *demangle(const char *symbol);

#endif
