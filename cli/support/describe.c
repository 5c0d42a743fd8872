#include "cli/support/describe.h"

#include <stdlib.h>

#include "cli/os/python.h"
#include "cli/os/system.h"

kbit_status cli_describe(kbit_checkpoint *model, const char *path) {
    if (!cli_variable(PYTHON_VARIABLE))
        return KBIT_OK;
    int64_t guesses;
    kbit_status status = kbit_checkpoint_count_guesses(model, &guesses);
    json_t *answer =
        status == KBIT_OK && guesses ? cli_python_json("kbit._architectures", path) : NULL;
    if (!answer)
        return status;
    char *text = json_dumps(answer, JSON_COMPACT);
    status = text ? kbit_checkpoint_describe(model, text)
                  : kbit_set_error(KBIT_ERROR_MEMORY, "out of memory");
    free(text);
    json_decref(answer);
    return status;
}
