/* What kbit quantize says about its choices and its result. */
#ifndef KBIT_CLI_QUANTIZE_REPORT_H
#define KBIT_CLI_QUANTIZE_REPORT_H

#include "cli/support/conversion.h"

enum { LAST_CHOICE = KBIT_CHOICE_EXPERT_LINEAR };

typedef struct {
    char *name;
    int64_t *shape;
    uint64_t bytes;
    int rank;
    kbit_choice choice;
} tensor_choice;

/* Not JSON values, which would take a kilobyte for each of very many tensors. */
typedef struct {
    const cli_conversion *conversion;
    tensor_choice *list;
    size_t count;
    int name_width;
    int64_t counts[LAST_CHOICE + 1];
    uint64_t bytes[LAST_CHOICE + 1];
    bool failed; /* memory ran out */
} choice_record;

/* Sets the options' callback. Call choice_record_free whatever the result. */
bool choice_record_start(choice_record *record, const cli_conversion *conversion,
                         kbit_quantize_options *options);
void choice_record_free(choice_record *record);

/* Returns an exit status. */
int print_quantize_report(const choice_record *record, const kbit_quantize_options *options,
                          bool json);

#endif
