/* With LD_AUDIT, this hides a HIP runtime in the system's own folders from the loader. */
#include <link.h>
#include <stdbool.h>
#include <string.h>

unsigned la_version(unsigned version) {
    return version;
}

char *la_objsearch(const char *name, uintptr_t *cookie, unsigned flag) {
    (void)cookie;
    const bool of_system = flag == LA_SER_CONFIG || flag == LA_SER_DEFAULT;
    return of_system && strstr(name, "/libamdhip64") ? NULL : (char *)name;
}
