/* What quantize, dequantize and inspect share. */
#ifndef KBIT_CLI_CONVERSION_H
#define KBIT_CLI_CONVERSION_H

#include "cli/support/hub.h"
#include "cli/support/options.h"
#include "cli/support/output.h"
#include "cli/support/progress.h"
#include "kbit/checkpoint.h"

enum { MAX_SOURCES = 64 };

typedef struct {
    kbit_checkpoint *model;
    kbit_checkpoint_info info;
    char *path;
    const char *part; /* the end of `path` in a pipeline, and otherwise NULL */
} cli_source;

typedef struct {
    const char *label; /* for the progress */
    bool force;
    bool needs_architecture;
    const cli_list *parts; /* those chosen, if any; NULL if SRC may not be a pipeline */
} cli_request;

typedef struct {
    const char *source_name; /* as it was given */
    const char *source_path;
    cli_model_path room;             /* for that, if SRC is a hub name */
    cli_source sources[MAX_SOURCES]; /* one model, or the chosen parts of a pipeline */
    int source_count;
    bool is_pipeline;
    kbit_device *device;
    kbit_destination destination;
    cli_progress progress;
    json_t *left_out;
} cli_conversion;

/* Opens SRC and the device, and catches interrupts. Returns an exit status. Call
 * cli_conversion_close whatever the result. */
int cli_conversion_open(cli_conversion *conversion, const cli_arguments *arguments,
                        const cli_request *request);
void cli_conversion_close(cli_conversion *conversion);

/* After a conversion: the JSON keys that both commands give, or the same as closing lines. NULL
 * once the failure is reported. */
json_t *cli_conversion_report(const cli_conversion *conversion);
void cli_conversion_print(const json_t *report);

/* For a failure once DST is in place. Without a reason, it is that of a JSON value that could not
 * be built or printed. Returns EXIT_FAILURE. */
int cli_conversion_fail_report(const cli_conversion *conversion, const char *reason);

/* Members of a report that this command built. */
const char *cli_text_at(const json_t *object, const char *key);
double cli_number_at(const json_t *object, const char *key);

json_t *cli_json_shape(const int64_t *shape, int rank);

typedef struct {
    char text[64];
} cli_shape_text;

/* "576 x 1536" */
cli_shape_text cli_shape(const int64_t *sizes, int rank);

/* The width of a column once it holds `text` too, unless that is unreasonably long. */
int cli_widen_column(int width, const char *text);

#endif
