/* The keys of peft's rank_pattern and alpha_pattern: Python regular expressions that must match a
 * module's whole path, or its end from just after a dot. */
#ifndef KBIT_CHECKPOINT_PATTERN_H
#define KBIT_CHECKPOINT_PATTERN_H

#include <regex.h>

#include "checkpoint/support.h"

typedef struct {
    const char *plain; /* borrowed; NULL if `compiled` is in use */
    regex_t compiled;
} module_pattern;

/* Refuses what POSIX expressions would read differently. `label` names the file. */
kbit_status pattern_compile(module_pattern *pattern, const char *key, const char *label);
kbit_status pattern_match(const module_pattern *pattern, const char *path, bool *matches);
void pattern_free(module_pattern *pattern);

#endif
