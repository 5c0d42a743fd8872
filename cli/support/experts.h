/* Tells a mixture's experts by their names: P.experts.<number>.<matrix>, or a stack of them all. */
#ifndef KBIT_CLI_EXPERTS_H
#define KBIT_CLI_EXPERTS_H

#include <stdbool.h>
#include <string.h>

/* Where the expert's number starts in the name, or NULL. */
static inline const char *cli_expert_number(const char *name) {
    const char *experts = strstr(name, ".experts.");
    const char *number = experts ? experts + strlen(".experts.") : "";
    const size_t digits = strspn(number, "0123456789");
    return digits && number[digits] == '.' ? number : NULL;
}

static inline bool cli_is_expert(const char *name, int rank) {
    return rank == 3 ? strstr(name, "expert") || strstr(name, "moe")
                     : cli_expert_number(name) != NULL;
}

#endif
