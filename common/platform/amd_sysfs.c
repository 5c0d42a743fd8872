/* KFD's topology has a node for each CPU socket and each partition of a GPU. A node's render minor
 * leads to the PCI device, which has the memory figures and the sensors. */
#include "common/platform/amd_sysfs.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MI300A_DEVICE_ID = 0x74a0, /* an APU, though it is a gfx942 like the MI300X */
    METRICS_FORMAT_BYTE = 2,
    FIRST_APU_METRICS_FORMAT = 2,
    LONGEST_NUMBER = 1 << 24, /* of anything in a node; it keeps sums from overflowing */
};

/* The version of the graphics core is readable where the KFD node is not. Both numbers here are
 * major * 10000 + minor * 100 + revision. */
static const struct {
    int core, target;
} targets_by_core[] = {
    {90001, 90000},   {90300, 90012},   {90400, 90006},   {90401, 90008},   {90402, 90010},
    {90403, 90402},   {90404, 90402},   {90500, 90500},   {100101, 100102}, {100102, 100101},
    {100110, 100100}, {100300, 100300}, {100301, 100303}, {100302, 100301}, {100303, 100305},
    {100304, 100302}, {100305, 100304}, {100306, 100306}, {100307, 100306}, {110000, 110000},
    {110001, 110003}, {110002, 110002}, {110003, 110001}, {110004, 110003}, {110500, 110500},
    {110501, 110501}, {110502, 110502}, {110503, 110503}, {120000, 120000}, {120001, 120001},
};

typedef struct {
    const char *sysroot;
    amd_gpu *gpus;
    int count;
} gpu_list;

static int64_t bounded(int64_t number) {
    return number < LONGEST_NUMBER ? number : SYSFS_UNKNOWN;
}

static int64_t target_of_core(const char *directory) {
    const sysfs_path core = sysfs_join("%s/ip_discovery/die/0/GC/0", directory);
    const int64_t version = bounded(sysfs_read_number(core.text, "major")) * 10000 +
                            bounded(sysfs_read_number(core.text, "minor")) * 100 +
                            bounded(sysfs_read_number(core.text, "revision"));
    for (size_t i = 0; i < sizeof targets_by_core / sizeof *targets_by_core; i++)
        if (targets_by_core[i].core == version)
            return targets_by_core[i].target;
    return SYSFS_UNKNOWN;
}

static bool is_known_target(int64_t target) {
    for (size_t i = 0; i < sizeof targets_by_core / sizeof *targets_by_core; i++)
        if (targets_by_core[i].target == target)
            return true;
    return false;
}

/* For chips newer than the tables only, since reading this file can wake a sleeping card. */
static bool has_apu_metrics(const char *directory) {
    char header[METRICS_FORMAT_BYTE + 2] = "";
    return sysfs_read_text(directory, "gpu_metrics", header, sizeof header) &&
           header[METRICS_FORMAT_BYTE] >= FIRST_APU_METRICS_FORMAT;
}

static bool uses_shared_pool(const amd_gpu *gpu) {
    return gpu->unified && gpu->gtt_total > gpu->vram_total;
}

/* `properties` is the text of the GPU's KFD node, or "". */
static amd_gpu describe(const char *directory, const char *properties) {
    amd_gpu gpu = {
        .directory = sysfs_resolve(directory),
        .device_id = sysfs_read_number(directory, "device"),
        .render_minor = sysfs_field_number(properties, "drm_render_minor"),
        .compute_units = SYSFS_UNKNOWN,
        .wave_size = sysfs_field_number(properties, "wave_front_size"),
        .vram_total = sysfs_read_number(directory, "mem_info_vram_total"),
        .gtt_total = sysfs_read_number(directory, "mem_info_gtt_total"),
    };
    if (gpu.device_id < 0)
        gpu.device_id = sysfs_field_number(properties, "device_id");
    const char *name = sysfs_last_part(gpu.directory.text);
    if (strchr(name, ':'))
        snprintf(gpu.bus_id, sizeof gpu.bus_id, "%.*s", (int)sizeof gpu.bus_id - 1, name);

    int target = (int)bounded(sysfs_field_number(properties, "gfx_target_version"));
    if (target <= 0)
        target = (int)target_of_core(directory);
    if (target > 0)
        snprintf(gpu.arch, sizeof gpu.arch, "gfx%d%d%x", target / 10000, target / 100 % 100,
                 (unsigned)target % 100);
    gpu.unified = amd_arch_is_unified(gpu.arch) || gpu.device_id == MI300A_DEVICE_ID ||
                  sysfs_field_number(properties, "cpu_cores_count") > 0 ||
                  (!is_known_target(target) && has_apu_metrics(directory));
    gpu.memory_total = uses_shared_pool(&gpu) ? gpu.gtt_total : gpu.vram_total;
    return gpu;
}

amd_gpu amd_gpu_from_directory(const char *directory) {
    return describe(directory, "");
}

/* A partition's number takes the place of the function in its PCI address. */
static sysfs_path directory_at(const char *sysroot, const char *bus_id) {
    const sysfs_path exact = sysfs_join("%s/sys/bus/pci/devices/%s", sysroot, bus_id);
    if (sysfs_has(exact.text, "mem_info_vram_total"))
        return exact;
    return sysfs_join("%s/sys/bus/pci/devices/%.*s.0", sysroot, (int)strcspn(bus_id, "."), bus_id);
}

static amd_gpu describe_node(const char *sysroot, const char *properties) {
    const int64_t location = sysfs_field_number(properties, "location_id");
    const int64_t domain = sysfs_field_number(properties, "domain");
    char bus_id[32] = "";
    if (location > 0)
        snprintf(bus_id, sizeof bus_id, "%04x:%02x:%02x.%x", domain > 0 ? (unsigned)domain : 0,
                 (unsigned)(location >> 8) & 0xffU, (unsigned)(location >> 3) & 0x1fU,
                 (unsigned)location & 0x7U);
    sysfs_path directory =
        sysfs_join("%s/sys/class/drm/renderD%lld/device", sysroot,
                   (long long)sysfs_field_number(properties, "drm_render_minor"));
    /* The render node of a partition after the first belongs to an empty platform device. */
    if (!sysfs_has(directory.text, "mem_info_vram_total") && bus_id[0] &&
        sysfs_has(directory_at(sysroot, bus_id).text, "."))
        directory = directory_at(sysroot, bus_id);
    amd_gpu gpu = describe(directory.text, properties);
    if (!gpu.bus_id[0])
        memcpy(gpu.bus_id, bus_id, sizeof bus_id);
    return gpu;
}

/* The entry for the same physical GPU, or else a new one. */
static amd_gpu *entry_for(gpu_list *list, const amd_gpu *gpu) {
    for (int i = 0; gpu->directory.text[0] && i < list->count; i++)
        if (strcmp(list->gpus[i].directory.text, gpu->directory.text) == 0)
            return &list->gpus[i];
    amd_gpu *grown = realloc(list->gpus, ((size_t)list->count + 1) * sizeof *grown);
    if (!grown)
        return NULL;
    list->gpus = grown;
    grown[list->count] = *gpu;
    return &grown[list->count++];
}

static void add_node(const char *node, void *user) {
    gpu_list *list = user;
    char properties[SYSFS_PAGE];
    sysfs_read_text(node, "properties", properties, sizeof properties);
    const int64_t simds = bounded(sysfs_field_number(properties, "simd_count"));
    if (simds <= 0 && sysfs_field_number(properties, "gfx_target_version") <= 0)
        return;
    const amd_gpu partition = describe_node(list->sysroot, properties);
    amd_gpu *gpu = entry_for(list, &partition);
    if (!gpu)
        return;
    gpu->partitions++;
    const int64_t simds_per_unit = sysfs_field_number(properties, "simd_per_cu");
    if (simds > 0 && simds_per_unit > 0)
        gpu->compute_units = simds / simds_per_unit * gpu->partitions;
}

int amd_gpu_list(const char *sysroot, amd_gpu **gpus) {
    gpu_list list = {.sysroot = sysroot};
    sysfs_each(sysfs_join("%s/sys/class/kfd/kfd/topology/nodes", sysroot).text, "", add_node,
               &list);
    *gpus = list.gpus;
    return list.count;
}

bool amd_gpu_find(const char *sysroot, const char *bus_id, amd_gpu *gpu) {
    const sysfs_path directory = sysfs_resolve(directory_at(sysroot, bus_id).text);
    amd_gpu *gpus;
    const int count = amd_gpu_list(sysroot, &gpus);
    int i = 0;
    while (i < count && strcmp(gpus[i].bus_id, bus_id) != 0 &&
           !(directory.text[0] && strcmp(gpus[i].directory.text, directory.text) == 0))
        i++;
    *gpu = i < count ? gpus[i] : amd_gpu_from_directory(directory.text);
    free(gpus);
    return i < count || gpu->memory_total >= 0;
}

void amd_gpu_read_usage(const amd_gpu *gpu, kbit_device_usage *usage) {
    const char *directory = gpu->directory.text;
    const int64_t used = sysfs_read_number(directory, uses_shared_pool(gpu) ? "mem_info_gtt_used"
                                                                            : "mem_info_vram_used");
    if (used >= 0 && gpu->memory_total >= 0)
        usage->memory_free = used < gpu->memory_total ? gpu->memory_total - used : 0;
    sysfs_read_sensors(directory, usage);
}
