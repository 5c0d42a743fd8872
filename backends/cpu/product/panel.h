/* Brings part of an operand into the form that tile kernels read: [rows][PANEL_STRIDE] words. */
#ifndef KBIT_CPU_PANEL_H
#define KBIT_CPU_PANEL_H

#include "backends/cpu/product/product.h"

/* A transposed operand is fetched this many rows at a time: whole groups of codes, and whole tiles
 * of every kernel. */
enum { TRANSPOSED_PANEL_ROWS = 96 };

typedef struct {
    int64_t row, rows, padded_rows;
    int64_t k_first, k, padded_words;
    int64_t ahead, ahead_stride; /* as in cpu_region */
} cpu_panel_part;

/* The padding is zero bytes. */
void cpu_panel_fetch(const cpu_kernels *kernels, uint32_t *panel, cpu_word word,
                     const cpu_operand *operand, const cpu_panel_part *part);

/* The same for cpu_kernels.rounded.tile, with each row's notes. */
void cpu_panel_round(const cpu_kernels *kernels, uint32_t *panel, const cpu_operand *operand,
                     const cpu_panel_part *part);

#endif
