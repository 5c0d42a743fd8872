/* What the operating system says about the machine. Files are read below `sysroot`. */
#ifndef KBIT_CPU_SYSTEM_H
#define KBIT_CPU_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The processors that this thread may run on, bounded by its cgroups' CPU quota. */
int system_usable_cpus(const char *sysroot);

void system_cpu_name(const char *sysroot, char *name, size_t size);

/* The size of a data cache; level 0 means the last. 0 if unknown. */
int64_t system_cache_bytes(const char *sysroot, int level);

/* Bounded by the cgroups' memory limit. -1 if unknown. */
int64_t system_memory_total(const char *sysroot);
int64_t system_memory_available(const char *sysroot);

/* Asks leave for this process to use the AMX registers. */
bool system_enable_amx(void);

/* Makes threads usable in the child of a later fork. */
void system_guard_fork(void);

#endif
