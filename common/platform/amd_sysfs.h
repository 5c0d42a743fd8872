/* What the amdgpu driver shows of a GPU, with no runtime: for the hip plugin and the doctor. */
#ifndef KBIT_COMMON_AMD_SYSFS_H
#define KBIT_COMMON_AMD_SYSFS_H

#include "common/platform/amd_arch.h"
#include "common/platform/sysfs.h"

/* One physical GPU. An unknown number is SYSFS_UNKNOWN, and an unknown text is "". */
typedef struct {
    sysfs_path directory; /* the device's own, without links */
    char bus_id[32];      /* "0000:03:00.0" */
    char arch[32];        /* the real chip, whatever HSA_OVERRIDE_GFX_VERSION says */
    bool unified;         /* an APU: its memory is the machine's RAM */
    int partitions;       /* its readable KFD nodes: 0 without access, up to 8 on an MI300X */
    int64_t device_id;
    int64_t render_minor;  /* of its first partition */
    int64_t compute_units; /* of all partitions */
    int64_t wave_size;
    int64_t vram_total;   /* on an APU, what the firmware carves out of RAM */
    int64_t gtt_total;    /* the RAM that it may share */
    int64_t memory_total; /* the pool that allocations come from: on an APU, the larger */
} amd_gpu;

/* The GPUs in KFD's topology, in its order. The caller frees the array. */
int amd_gpu_list(const char *sysroot, amd_gpu **gpus);

/* A GPU whose KFD node is missing or unreadable, from its device directory alone. */
amd_gpu amd_gpu_from_directory(const char *directory);

/* The GPU at a PCI address, which may be that of a partition. False if sysfs shows none. */
bool amd_gpu_find(const char *sysroot, const char *bus_id, amd_gpu *gpu);

/* Sets those of free memory, load, temperature and power that can be read. */
void amd_gpu_read_usage(const amd_gpu *gpu, kbit_device_usage *usage);

#endif
