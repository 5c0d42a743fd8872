#include "cli/support/hub.h"

#include <stdarg.h>
#include <string.h>

#include "cli/os/system.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

enum { MAX_NAME_BYTES = 255 };

typedef struct {
    int length;           /* of ORGANIZATION/NAME */
    int owner_length;     /* of ORGANIZATION/, or 0 */
    const char *revision; /* NULL unless given */
} hub_name;

/* Such parts cannot lead out of the cache. */
static bool has_plain_parts(const char *text, size_t length) {
    for (size_t at = 0;; at++) {
        const size_t part = strspn(text + at, NAME_CHARACTERS);
        if (part == 0 || text[at] == '.' || text[at] == '-')
            return false;
        at += part;
        if (at == length || text[at] != '/')
            return at == length;
    }
}

static bool parse_name(const char *text, hub_name *name) {
    const size_t length = strcspn(text, "@");
    const char *slash = memchr(text, '/', length);
    *name = (hub_name){(int)length, slash ? (int)(slash + 1 - text) : 0,
                       text[length] ? text + length + 1 : NULL};
    return strlen(text) <= MAX_NAME_BYTES && has_plain_parts(text, length) &&
           !memchr(text + name->owner_length, '/', length - name->owner_length) &&
           !strstr(text, ".safetensors") &&
           (!name->revision || has_plain_parts(name->revision, strlen(name->revision)));
}

/* A path that is too long becomes empty, and so is not found. */
KBIT_PRINTF(1) static cli_model_path path_of(const char *format, ...) {
    cli_model_path path;
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(path.text, sizeof path.text, format, arguments) >= (int)sizeof path.text)
        *path.text = '\0';
    va_end(arguments);
    return path;
}

static const char *home_folder(void) {
    const char *home = cli_variable(CLI_HOME_VARIABLE);
    return home ? home : "";
}

/* In huggingface_hub's order. */
static cli_model_path cache_folder(void) {
    static const char *const places[][2] = {{"HF_HUB_CACHE", ""},
                                            {"HUGGINGFACE_HUB_CACHE", ""},
                                            {"HF_HOME", "/hub"},
                                            {"XDG_CACHE_HOME", "/huggingface/hub"}};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        const char *value = cli_variable(places[i][0]);
        if (value && *value == '~' && strchr("/\\", value[1]))
            return path_of("%s%s%s", home_folder(), value + 1, places[i][1]);
        if (value && *value)
            return path_of("%s%s", value, places[i][1]);
    }
    return path_of("%s/.cache/huggingface/hub", home_folder());
}

/* A branch or tag is a file that holds its commit's hash. */
static cli_model_path snapshot_of(const char *repository, const char *revision) {
    char commit[65];
    FILE *reference = cli_open_file(path_of("%s/refs/%s", repository, revision).text);
    const bool found = reference && fscanf(reference, "%64[0-9a-f]", commit) == 1;
    if (reference)
        fclose(reference);
    return path_of("%s/snapshots/%s", repository, found ? commit : revision);
}

/* A program that only read the model's config or tokenizer leaves a snapshot too. */
static bool has_weights(const char *snapshot) {
    static const char *const names[] = {
        "model.safetensors",         "model.safetensors.index.json",
        "adapter_model.safetensors", "diffusion_pytorch_model.safetensors",
        "model_index.json",          "diffusion_pytorch_model.safetensors.index.json"};
    for (size_t i = 0; *snapshot && i < COUNT_OF(names); i++)
        if (cli_path_exists(path_of("%s/%s", snapshot, names[i]).text))
            return true;
    return false;
}

kbit_status cli_locate_model(const char **model, cli_model_path *room) {
    const char *text = *model;
    hub_name name;
    if (!text || cli_path_exists(text) || !parse_name(text, &name))
        return KBIT_OK;
    const cli_model_path cache = cache_folder();
    const int owner = name.owner_length;
    const cli_model_path repository =
        path_of("%s/models--%.*s%s%.*s", cache.text, owner ? owner - 1 : 0, text, owner ? "--" : "",
                name.length - owner, text + owner);
    *room = snapshot_of(repository.text, name.revision ? name.revision : "main");
    if (has_weights(room->text)) {
        *model = room->text;
        return KBIT_OK;
    }
    return kbit_set_error(
        KBIT_ERROR_IO,
        "cannot open %s: No such file or folder, and %s in the Hugging Face cache at %s. If it is "
        "on the hub, download it with: hf download %.*s%s%s",
        text, cli_path_exists(room->text) ? "no safetensors of that model" : "no such model",
        cache.text, name.length, text, name.revision ? " --revision " : "",
        name.revision ? name.revision : "");
}

kbit_status cli_open_model(const char *model, kbit_checkpoint **checkpoint) {
    cli_model_path room;
    const kbit_status status = cli_locate_model(&model, &room);
    return status == KBIT_OK ? kbit_checkpoint_open(model, checkpoint) : status;
}
