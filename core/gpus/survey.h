/* Between gpus.c and the file that finds the GPUs on each system. */
#ifndef KBIT_CORE_SURVEY_H
#define KBIT_CORE_SURVEY_H

#include <stdbool.h>

#include "kbit/gpus.h"

typedef enum { GPU_AMD, GPU_NVIDIA, GPU_INTEL, GPU_OTHER } gpu_vendor;

gpu_vendor gpu_vendor_with_id(int64_t pci_id);

typedef struct found_gpu {
    struct found_gpu *next;
    kbit_gpu_info info; /* its texts are those below */
    kbit_device_usage usage;
    char name[384], arch[32], bus_id[64], pci_id[24], driver[64], driver_version[128];
    char render_node[64];
    char key[]; /* tells it from the others */
} found_gpu;

typedef struct {
    const char *sysroot;
    found_gpu *first;
    bool lacked_memory;
} survey;

/* Appends a GPU of which nothing else is known; NULL if memory ran out. A negative `device_id` is
 * unknown. */
found_gpu *survey_add(survey *found, gpu_vendor maker, int64_t device_id, const char *key);

/* Sets one of a GPU's texts to the first line of `text`, unless that is empty. */
#define SET_TEXT(field, text) survey_set_text(field, sizeof(field), text)
void survey_set_text(char *field, size_t capacity, const char *text);

static inline kbit_device_kind gpu_kind(bool unified) {
    return unified ? KBIT_DEVICE_INTEGRATED_GPU : KBIT_DEVICE_DISCRETE_GPU;
}

/* The system's part. */
void survey_system(survey *found);

#endif
