#include "backends/cpu/product/panel.h"

enum {
    SLAB_WORDS = MAX_LANES,         /* of K, transposed at a time */
    MAX_PANEL_ROWS = 2 * MAX_LANES, /* of an operand that is not transposed */
    MAX_ROW_SCALES = 4 * PANEL_WORDS / CODE_GROUP,
};

/* `stride` is in words. */
static void fetch_region(const cpu_kernels *kernels, uint32_t *dst, int64_t stride, cpu_word word,
                         const cpu_operand *operand, const cpu_region *region) {
    if (operand->kind == OPERAND_INT8) {
        kernels->int8.to_words(dst, stride, word, operand->data, region);
        return;
    }
    if (operand->kind == OPERAND_CODES4) {
        if (word == WORD_F32)
            kernels->codec.decode4(dst, KBIT_F32, stride, operand->data, region);
        else
            kernels->codec.decode4_for_tiles(dst, 2 * stride, operand->data, region);
        return;
    }
    for (int64_t row = 0; row < region->rows; row++, dst += stride) {
        const void *src =
            input_at(operand->data, operand->dtype, region->first + row * region->stride);
        if (word == WORD_F32)
            kernels->values.widen((float *)dst, src, operand->dtype, region->columns);
        else
            memcpy(dst, src, (size_t)region->columns * sizeof(uint16_t));
    }
}

/* Makes two rows of 16-bit values into one of words. */
static void interleave(uint16_t *restrict pairs, const uint16_t *first, const uint16_t *second) {
    for (int64_t i = 0; i < TRANSPOSED_PANEL_ROWS; i++) {
        pairs[2 * i] = first[i];
        pairs[2 * i + 1] = second[i];
    }
}

static void fetch_transposed(const cpu_kernels *kernels, uint32_t *panel, cpu_word word,
                             const cpu_operand *operand, const cpu_panel_part *part) {
    const int64_t per_word = values_per_word(word);
    const int64_t slab_k = SLAB_WORDS * per_word;
    _Alignas(CACHE_LINE) uint32_t slab[SLAB_WORDS][TRANSPOSED_PANEL_ROWS] = {{0}};
    for (int64_t at = 0; at < part->k; at += slab_k) {
        const cpu_region region = {
            .first = operand->first + (part->k_first + at) * operand->stride + part->row,
            .stride = operand->stride,
            .rows = min64(slab_k, part->k - at),
            .columns = part->rows,
            .ahead = slab_k * operand->stride,
            .ahead_stride = operand->stride,
        };
        const int64_t words = ceil_div(region.rows, per_word);
        fetch_region(kernels, slab[0], TRANSPOSED_PANEL_ROWS / per_word, word, operand, &region);
        for (int64_t i = 0; per_word == 2 && i < words; i++) {
            uint16_t rows[2][TRANSPOSED_PANEL_ROWS];
            memcpy(rows, slab[i], sizeof rows);
            interleave((uint16_t *)slab[i], rows[0], rows[1]);
        }
        kernels->values.transpose(panel + at / per_word, PANEL_STRIDE, slab, TRANSPOSED_PANEL_ROWS,
                                  words, part->rows);
    }
}

static cpu_region region_of(const cpu_operand *operand, const cpu_panel_part *part) {
    return (cpu_region){operand->first + part->row * operand->stride + part->k_first,
                        operand->stride,
                        part->rows,
                        part->k,
                        part->ahead,
                        part->ahead_stride};
}

void cpu_panel_fetch(const cpu_kernels *kernels, uint32_t *panel, cpu_word word,
                     const cpu_operand *operand, const cpu_panel_part *part) {
    if (operand->transposed) {
        fetch_transposed(kernels, panel, word, operand, part);
    } else {
        const cpu_region region = region_of(operand, part);
        fetch_region(kernels, panel, PANEL_STRIDE, word, operand, &region);
    }
    const size_t padded = (size_t)part->padded_words * sizeof *panel;
    const size_t used = (size_t)part->k * sizeof *panel / (size_t)values_per_word(word);
    for (int64_t row = 0; used < padded && row < part->rows; row++)
        memset((char *)(panel + row * PANEL_STRIDE) + used, 0, padded - used);
    for (int64_t row = part->rows; row < part->padded_rows; row++)
        memset(panel + row * PANEL_STRIDE, 0, padded);
}

static void round_codes(const cpu_kernels *kernels, uint32_t *panel, const cpu_operand *operand,
                        const cpu_region *region) {
    const cpu_weight4 weight = *(const cpu_weight4 *)operand->data;
    float values[MAX_PANEL_ROWS * MAX_ROW_SCALES + SPARE_SCALES];
    const weight4_grid grid = weight4_grid_of(&weight, operand->stride);
    for (int64_t row = 0; row < region->rows; row++)
        weight4_prefetch_scale(&weight, region->first + region->ahead + row * region->ahead_stride);
    const int64_t count = cpu_decode_scales(kernels, values, NULL, &weight, &grid, region);
    kernels->product.rounded.round_codes(panel, kernels->product.rounded.tile.word, &weight, region,
                                         &(cpu_scale_rows){values, count, grid.shift});
}

void cpu_panel_round(const cpu_kernels *kernels, uint32_t *panel, const cpu_operand *operand,
                     const cpu_panel_part *part) {
    const cpu_region region = region_of(operand, part);
    if (operand->kind == OPERAND_CODES4)
        round_codes(kernels, panel, operand, &region);
    for (int64_t row = 0; operand->kind == OPERAND_FLOAT && row < part->rows; row++) {
        float buffer[SPAN_VALUES];
        kernels->product.rounded.round_values(
            panel + row * PANEL_STRIDE, kernels->product.rounded.tile.word,
            as_f32(kernels, buffer, operand->data, operand->dtype,
                   region.first + row * region.stride, region.columns),
            region.columns);
    }
    memset(panel + part->rows * PANEL_STRIDE, 0,
           (size_t)(part->padded_rows - part->rows) * PANEL_STRIDE * sizeof *panel);
}
