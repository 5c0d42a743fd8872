#include "checkpoint/model/stages.h"

#include <ctype.h>

#include "checkpoint/json/json_text.h"
#include "checkpoint/os/files.h"

static kbit_status find_in_list(const char *path, const char *name, bool *listed) {
    json_text text;
    json_t *stages = NULL;
    kbit_status status = json_text_read(path, MAX_CONFIG_BYTES, &text);
    if (status == KBIT_OK)
        status = json_text_decode(&text, text.all, &stages);
    json_text_free(&text);
    for (size_t i = 0; i < json_array_size(stages); i++)
        *listed |= same_text(json_text_of(json_array_get(stages, i), "path"), name);
    json_decref(stages);
    /* It is only a side file, so a damaged one lists nothing and stops nothing. */
    return status == KBIT_ERROR_FORMAT ? KBIT_OK : status;
}

kbit_status is_model_stage(const char *folder, const char *name, bool *is_stage) {
    const bool numbered = isdigit((unsigned char)name[0]);
    *is_stage = numbered && ends_with(name, "_Dense");
    if (*is_stage || !numbered)
        return KBIT_OK;
    char *path;
    TRY(path_join(folder, "modules.json", &path));
    const kbit_status status =
        path_kind_of(path) == PATH_FILE ? find_in_list(path, name, is_stage) : KBIT_OK;
    free(path);
    return status;
}
