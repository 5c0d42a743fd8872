/* The parts of `kbit doctor`. Its report is built as JSON, and the text is printed from that. */
#ifndef KBIT_CLI_DOCTOR_H
#define KBIT_CLI_DOCTOR_H

#include "cli/inventory/gpus.h"

typedef struct {
    const char *backend;   /* as the option gives it, or NULL */
    kbit_context *context; /* loads nothing in this process */
    int time_limit;
    json_t *warnings; /* where the context's warnings go; NULL drops them */
    bool silent;      /* drops the rest of its log too */
} probe_run;

/* probe.c: sets "gpus", "plugins", "selected" and, if no device works, "error". */
void doctor_probe(probe_run *probe, json_t *report);

/* One GPU under diagnosis. */
typedef struct {
    json_t *gpu;
    const json_t *plugin; /* the entry for its backend; NULL if there is no such plugin */
    const json_t *report;
    const char *sysroot;
} gpu_diagnosis;

/* diagnosis.c: joins the plugins' results to "gpus", and gives each GPU its "findings". */
void doctor_diagnose(json_t *report, const char *sysroot);

/* Adds a finding, whose "reason" and "remedy" are then to be set. */
json_t *doctor_add_finding(const gpu_diagnosis *subject, const char *code);

/* Whether the plugin says that it found its vendor's runtime. */
bool doctor_runtime_present(const gpu_diagnosis *subject);

/* machine_linux.c or machine_windows.c: the first two return whether they found a fault. */
bool doctor_check_driver(const gpu_diagnosis *subject);
bool doctor_check_access(const gpu_diagnosis *subject);
void doctor_check_shared_pool(const gpu_diagnosis *subject);
bool doctor_in_container(const char *sysroot);
bool doctor_lacks_sysfs(const char *sysroot);
bool doctor_can_build(const char *backend);
extern const char doctor_driver_log_advice[];

/* variables.c */
const char *doctor_sysroot(void);
void doctor_report_variables(json_t *report);
bool doctor_check_visibility(const gpu_diagnosis *subject);
void doctor_check_override(const gpu_diagnosis *subject);

/* text.c */
void doctor_print(const json_t *report);

/* A C++ name, to be freed. NULL for any other, or where no C++ library is installed. */
char *demangle(const char *symbol);

#endif
