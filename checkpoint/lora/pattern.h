/* The keys of peft's rank_pattern and alpha_pattern: Python regular expressions that must match a
 * module's whole path, or its end from just after a dot. */
#ifndef KBIT_CHECKPOINT_PATTERN_H
#define KBIT_CHECKPOINT_PATTERN_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "checkpoint/support/support.h"

typedef struct {
    const char *key, *label; /* borrowed */
    pcre2_code *code;
    pcre2_match_context *limits;
    pcre2_match_data *scratch;
} module_pattern;

/* `label` names the file. Call pattern_free whatever the result. */
kbit_status pattern_compile(module_pattern *pattern, const char *key, const char *label);

/* Fails if the match passes the limits on steps or memory. */
kbit_status pattern_match(const module_pattern *pattern, const char *path, bool *matches);
void pattern_free(module_pattern *pattern);

#endif
