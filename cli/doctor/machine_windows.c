/* DXGI lists a GPU only once its driver runs, every user may open it, and Windows sizes the shared
 * pool itself, so the machine has none of the faults that machine_linux.c looks for. */
#include <string.h>

#include "cli/doctor/doctor.h"

const char doctor_driver_log_advice[] = "see the System log in Event Viewer";

bool doctor_can_build(const char *backend) {
    return strcmp(backend, "hip") == 0;
}

bool doctor_lacks_sysfs(const char *sysroot) {
    (void)sysroot;
    return false;
}

bool doctor_in_container(const char *sysroot) {
    (void)sysroot;
    return false;
}

bool doctor_check_driver(const gpu_diagnosis *subject) {
    (void)subject;
    return false;
}

bool doctor_check_access(const gpu_diagnosis *subject) {
    (void)subject;
    return false;
}

void doctor_check_shared_pool(const gpu_diagnosis *subject) {
    (void)subject;
}
