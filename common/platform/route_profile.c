#include "common/platform/route_profile.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include "common/platform/utf8_windows.h"
#define SEPARATOR "\\"
#else
#include <fcntl.h>
#include <unistd.h>
#define SEPARATOR "/"
#endif

#define HEADING "kbit " KBIT_VERSION " routes\n"
#define ENDING "end\n"

enum { LINE_SIZE = 256, LONGEST_MODEL = 100, MOST_DIGITS = 18 };

#define OP_NAME(constant, name) #name,
static const char *const op_names[] = {KBIT_OPS(OP_NAME) NULL};
static const char *const dtype_names[] = {
    [0] = "int8", [KBIT_F32] = "f32", [KBIT_F16] = "f16", [KBIT_BF16] = "bf16", NULL};

const char *route_dtype_name(kbit_dtype dtype) {
    return dtype_names[dtype];
}

/* In lower case, with one hyphen for each run of anything but ASCII letters and digits. */
static void simplify(char *text) {
    char *end = text;
    for (const char *letter = text; *letter; letter++) {
        if (*letter >= 'A' && *letter <= 'Z')
            *end++ = (char)(*letter - 'A' + 'a');
        else if ((*letter >= 'a' && *letter <= 'z') || (*letter >= '0' && *letter <= '9'))
            *end++ = *letter;
        else if (end > text && end[-1] != '-')
            *end++ = '-';
    }
    end[end > text && end[-1] == '-' ? -1 : 0] = '\0';
}

void route_profile_start(route_profile *profile, const char *cache_folder,
                         const kbit_device_info *device) {
    char model[LONGEST_MODEL];
    if (snprintf(model, sizeof model, "%s %s %s", device->backend, device->arch, device->name) < 0)
        model[0] = '\0';
    simplify(model);
    profile->fault = NULL;
    profile->count = 0;
    if (!cache_folder || !*cache_folder ||
        snprintf(profile->path, ROUTE_PATH_SIZE, "%s" SEPARATOR "library-routes-%s.txt",
                 cache_folder, model) >= ROUTE_PATH_SIZE)
        profile->path[0] = '\0';
}

static int index_of(const char *const *names, const char *name) {
    for (int i = 0; names[i]; i++)
        if (strcmp(names[i], name) == 0)
            return i;
    return -1;
}

static bool parse_limit(const char *line, route_limit *limit) {
    _Static_assert(ROUTE_NAME_SIZE == 48, "the format below has the size");
    char op[ROUTE_NAME_SIZE], dtype[ROUTE_NAME_SIZE], rows[ROUTE_NAME_SIZE];
    int end = 0;
    if (sscanf(line, "%47s %47s %47s %47s%n", op, dtype, limit->kernel, rows, &end) != 4 ||
        strcmp(line + end, "\n") != 0 || index_of(op_names, op) < 0 ||
        index_of(dtype_names, dtype) < 0)
        return false;
    limit->op = (kbit_op)index_of(op_names, op);
    limit->dtype = (kbit_dtype)index_of(dtype_names, dtype);
    const size_t digits = strspn(rows, "0123456789");
    const bool is_count = !rows[digits] && digits <= MOST_DIGITS;
    limit->most_rows = is_count ? strtoll(rows, NULL, 10) : ROUTE_ANY_ROWS;
    return is_count || strcmp(rows, "any") == 0;
}

/* Returns the fault. */
static const char *parse(route_profile *profile, FILE *file) {
    static const char damaged[] = "is damaged";
    char line[LINE_SIZE];
    if (!fgets(line, sizeof line, file) || strncmp(line, "kbit ", strlen("kbit ")) != 0 ||
        !strstr(line, " routes\n"))
        return damaged;
    if (strcmp(line, HEADING) != 0)
        return "was measured with another version of kbit";
    while (fgets(line, sizeof line, file)) {
        if (strcmp(line, ENDING) == 0)
            return fgetc(file) == EOF ? NULL : damaged;
        if (profile->count == ROUTE_MOST_LIMITS ||
            !parse_limit(line, &profile->limits[profile->count++]))
            break;
    }
    return damaged;
}

static FILE *open_for_reading(const char *path) {
#ifdef _WIN32
    wchar_t *wide = windows_path(path);
    FILE *file = wide ? _wfopen(wide, L"rb") : NULL;
    free(wide);
#else
    /* A pipe at that path must not block a product. */
    const int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "rb");
    if (!file && descriptor >= 0)
        close(descriptor);
#endif
    return file;
}

void route_profile_load(route_profile *profile, const char *cache_folder,
                        const kbit_device_info *device) {
    route_profile_start(profile, cache_folder, device);
    if (!profile->path[0])
        return;
    FILE *file = open_for_reading(profile->path);
    if (!file) {
        profile->fault = errno == ENOENT || errno == ENOTDIR ? NULL : "cannot be read";
        return;
    }
    profile->fault = parse(profile, file);
    fclose(file);
    if (profile->fault)
        profile->count = 0;
}

void route_profile_print(const route_profile *profile, FILE *file) {
    fputs(HEADING, file);
    for (const route_limit *limit = profile->limits; limit < profile->limits + profile->count;
         limit++) {
        fprintf(file, "%s %s %s ", op_names[limit->op], dtype_names[limit->dtype], limit->kernel);
        if (limit->most_rows == ROUTE_ANY_ROWS)
            fputs("any\n", file);
        else
            fprintf(file, "%" PRId64 "\n", limit->most_rows);
    }
    fputs(ENDING, file);
}

const route_limit *route_profile_find(const route_profile *profile, kbit_op op, kbit_dtype dtype,
                                      const char *kernel) {
    const route_limit *best = NULL;
    for (const route_limit *limit = profile->limits; limit < profile->limits + profile->count;
         limit++)
        if (limit->op == op && limit->dtype == dtype &&
            strncmp(kernel, limit->kernel, strlen(limit->kernel)) == 0 &&
            (!best || strlen(limit->kernel) > strlen(best->kernel)))
            best = limit;
    return best;
}
