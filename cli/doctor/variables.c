/* The variables that the report shows, and those that hide a GPU or disguise its chip. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "cli/doctor/doctor.h"
#include "cli/os/system.h"
#include "common/platform/shell.h"

#define OVERRIDE "HSA_OVERRIDE_GFX_VERSION"

enum { LONGEST_VALUE = 1000, GFX_VERSION_PARTS = 3, LARGEST_GFX_PART = 99 };

/* People paste the report in public, so it shows no variable but these. */
static const char *const known_variables[] = {
    "KBIT_BACKEND",
    "BNB_BACKEND",
    "KBIT_PLUGIN_PATH",
    "KBIT_KERNELS",
    "KBIT_NUM_THREADS",
    "KBIT_ACTIVATIONS",
    "KBIT_LOG",
    "KBIT_SYSROOT",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
    "ROCM_PATH",
    "HIP_PATH",
    "HSA_OVERRIDE_GFX_VERSION",
    "OMP_NUM_THREADS",
    "LD_LIBRARY_PATH",
    NULL,
};

/* HIP reads CUDA's variable too, unless it has its own. */
static const struct {
    const char *vendor, *name, *unless_set;
} filters[] = {
    {"amd", "ROCR_VISIBLE_DEVICES", NULL},
    {"amd", "HIP_VISIBLE_DEVICES", NULL},
    {"amd", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"},
    {"amd", "GPU_DEVICE_ORDINAL", NULL},
    {"nvidia", "CUDA_VISIBLE_DEVICES", NULL},
    {"intel", "ZE_AFFINITY_MASK", NULL},
};

typedef struct {
    char arch[16];
} gfx_version;

/* Exactly three numbers with dots between them. */
static bool parse_gfx_version(const char *text, gfx_version *version) {
    long parts[GFX_VERSION_PARTS];
    for (int i = 0; i < GFX_VERSION_PARTS; i++) {
        char *end;
        parts[i] = strtol(text, &end, 10);
        if (end == text || parts[i] < 0 || parts[i] > LARGEST_GFX_PART ||
            *end != (i + 1 < GFX_VERSION_PARTS ? '.' : '\0'))
            return false;
        text = end + 1;
    }
    snprintf(version->arch, sizeof version->arch, "gfx%ld%ld%lx", parts[0], parts[1], parts[2]);
    return true;
}

/* A runtime stops at the first entry that is neither an index nor a UUID. */
static bool names_no_gpu(const char *value) {
    value += strspn(value, " ");
    return !isdigit((unsigned char)*value) && strncmp(value, "GPU-", 4) != 0 &&
           strncmp(value, "MIG-", 4) != 0;
}

static bool hides_every_gpu(const char *name, const char *value) {
    return strstr(name, "_VISIBLE_DEVICES") && names_no_gpu(value);
}

const char *doctor_sysroot(void) {
    const char *sysroot = cli_variable("KBIT_SYSROOT");
    return sysroot ? sysroot : "";
}

static void warn_of(json_t *report, const char *name, const char *value) {
    json_t *warnings = json_object_get(report, "warnings");
    gfx_version version;
    if (hides_every_gpu(name, value))
        json_array_append_new(
            warnings,
            json_sprintf("%s is %s, which hides every GPU; to use one, run: " SHELL_UNSET("%s"),
                         name, *value ? value : "empty", name));
    if (strcmp(name, OVERRIDE) == 0 && !parse_gfx_version(value, &version))
        json_array_append_new(warnings,
                              json_sprintf(OVERRIDE " is '%s', and ROCm takes only three numbers, "
                                                    "as in 11.0.0; run: " SHELL_UNSET(OVERRIDE),
                                           value));
    if (strcmp(name, "KBIT_SYSROOT") == 0 && *value && doctor_lacks_sysfs(doctor_sysroot()))
        json_array_append_new(warnings,
                              json_string("KBIT_SYSROOT has no sys directory, so no GPU is shown; "
                                          "to see this machine's, run: unset KBIT_SYSROOT"));
}

void doctor_report_variables(json_t *report) {
    json_t *variables = json_object_get(report, "variables");
    for (const char *const *name = known_variables; *name; name++) {
        const char *value = cli_variable(*name);
        if (!value)
            continue;
        member_format(variables, *name, "%.*s%s", LONGEST_VALUE, value,
                      strlen(value) > LONGEST_VALUE ? "..." : "");
        warn_of(report, *name, member_text(variables, *name));
    }
}

static int64_t count_like(const gpu_diagnosis *subject) {
    int64_t count = 0;
    size_t i;
    const json_t *gpu;
    json_array_foreach(json_object_get(subject->report, "gpus"), i, gpu) {
        const int64_t partitions = member_number(gpu, "partitions");
        if (member_is(gpu, "vendor", member_text(subject->gpu, "vendor")))
            count += partitions > 1 ? partitions : 1;
    }
    return count;
}

/* For a GPU that has no device. NULL if the variable is not to blame. */
static const char *effect_of(const gpu_diagnosis *subject, const char *name, const char *value) {
    if (hides_every_gpu(name, value))
        return "hides every GPU";
    if (strtoll(value, NULL, 10) >= count_like(subject))
        return "is past the last GPU, since they count from 0";
    /* Which GPU an index means is the runtime's choice, so only its result can tell. */
    const bool others_work = member_is(subject->plugin, "state", "ready");
    return *value && others_work && !member_count(subject->gpu, "findings") ? "leaves this GPU out"
                                                                            : NULL;
}

bool doctor_check_visibility(const gpu_diagnosis *subject) {
    const json_t *variables = json_object_get(subject->report, "variables");
    bool hidden = false;
    for (size_t i = 0; i < sizeof filters / sizeof *filters; i++) {
        const char *name = filters[i].name;
        if (!member_is(subject->gpu, "vendor", filters[i].vendor) ||
            !json_object_get(variables, name) ||
            (filters[i].unless_set && *member_text(variables, filters[i].unless_set)))
            continue;
        const char *value = member_text(variables, name);
        const char *effect = effect_of(subject, name, value);
        if (!effect)
            continue;
        json_t *finding = doctor_add_finding(subject, "hidden");
        member_format(finding, "reason", "%s is %s, which %s", name, *value ? value : "empty",
                      effect);
        member_format(finding, "remedy", "run: " SHELL_UNSET("%s"), name);
        hidden = true;
    }
    return hidden;
}

/* Within gfx10.3 or gfx11.0, say, only the last digit differs. Each gfx9 chip is its own kind. */
static bool are_alike(const char *arch, const char *other) {
    const size_t length = strlen(arch);
    return length == strlen(other) && strncmp(arch, "gfx9", 4) != 0 &&
           strncmp(arch, other, length - 1) == 0;
}

void doctor_check_override(const gpu_diagnosis *subject) {
    const char *value = cli_variable(OVERRIDE);
    const char *arch = member_text(subject->gpu, "arch");
    gfx_version claimed;
    if (!value || !*arch || !parse_gfx_version(value, &claimed) || !strcmp(claimed.arch, arch))
        return;
    json_t *finding = doctor_add_finding(subject, "arch-overridden");
    member_format(finding, "reason", OVERRIDE " makes this %s pass for a %s, %s", arch,
                  claimed.arch,
                  are_alike(arch, claimed.arch)
                      ? "a chip of the same family"
                      : "a different design, whose code can crash or give wrong results on it");
    member_format(finding, "remedy", "%s, run: " SHELL_UNSET(OVERRIDE),
                  member_lists(subject->plugin, "targets", arch)
                      ? "kbit has code for the real chip, so unless another library needs it"
                      : "unless a library needs it");
}
