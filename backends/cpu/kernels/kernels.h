/* The inner loops of the CPU plugin, as a table for each family. Portable C fills them, and each
 * tier overwrites what it does better. Kernels are single-threaded, and take any count and element
 * alignment. */
#ifndef KBIT_CPU_KERNELS_H
#define KBIT_CPU_KERNELS_H

#include "backends/cpu/kernels/codec.h"
#include "backends/cpu/kernels/int8.h"
#include "backends/cpu/kernels/optimizer.h"
#include "backends/cpu/kernels/product.h"

typedef struct {
    const char *tier;
    cpu_value_kernels values;
    cpu_codec_kernels codec;
    cpu_product_kernels product;
    cpu_int8_kernels int8;
    cpu_optimizer_kernels optimizer;
} cpu_kernels;

enum { CPU_MAX_TIERS = 6 };

/* This architecture's tiers, from "portable" upwards; ends with NULL. It does not change once the
 * plugin is loaded. */
extern const char *cpu_tier_names[];

/* Fills one table for each tier that runs on this processor, and returns how many do. */
int cpu_kernels_init(cpu_kernels tiers[CPU_MAX_TIERS]);

/* A source that is built for several tiers gets CPU_TIER, and names its entry with this. */
#define TIERED(name) TIERED_(name, CPU_TIER)
#define TIERED_(name, tier) TIERED__(name, tier)
#define TIERED__(name, tier) name##_##tier

#endif
