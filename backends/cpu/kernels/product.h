/* The kernels of the products: tiles for many rows, and dot products and strips for a few. */
#ifndef KBIT_CPU_KERNELS_PRODUCT_H
#define KBIT_CPU_KERNELS_PRODUCT_H

#include "backends/cpu/kernels/weight4.h"

enum {
    INT8_OFFSET = 128,
    PANEL_WORDS = 256,                           /* K of one tile product, in 32-bit words */
    PANEL_STRIDE = PANEL_WORDS + CACHE_LINE / 4, /* so that rows fall into different cache sets */
    BLEND_COLUMNS = 3 * MAX_LANES,
    USUAL_SCALE_SHIFT = 6,
    DOT_ROWS = 4,        /* the most rows of activations in one call of a dot kernel */
    ROUNDED_GROUP = 256, /* values that share a scale in tiles with int8 activations */
};

/* What a 32-bit word of a tile product's operands holds: neighbours along K. */
typedef enum {
    WORD_F32,
    WORD_BF16,
    WORD_I16,
    WORD_I8,
    WORD_OFFSET_I8, /* as WORD_I8, with INT8_OFFSET added to the weights to make them unsigned */
} cpu_word;

CPU_INLINE int64_t values_per_word(cpu_word word) {
    if (word == WORD_F32)
        return 1;
    return word == WORD_BF16 || word == WORD_I16 ? 2 : 4;
}

/* A row of a panel that was rounded to int8 has notes after its words: for each group the f32
 * scale, and for activations also INT8_OFFSET times their sum. */
enum { NOTE_SCALES = 0, NOTE_EXCESS = 8, NOTE_WORDS = PANEL_STRIDE - PANEL_WORDS };

/* One call of a tile kernel: sums[v][r][l] (+)= weights[r][..] . activations[v][..][l], for each
 * of its rows r and lanes l, and one or two vectors v. Sums are f32 or int32. */
typedef struct {
    const uint32_t *weights;     /* [rows][PANEL_STRIDE] */
    const uint32_t *activations; /* [vectors][PANEL_WORDS][lanes] */
    void *sums;                  /* [vectors][sums_stride], which starts with [rows][lanes] */
    int64_t sums_stride;
    int64_t words; /* a multiple of word_step */
    int vectors;
    bool accumulate;
    /* For a kernel that outruns the last-level cache: what to prefetch meanwhile. */
    const uint32_t *upcoming;
    int64_t upcoming_lines;           /* for each word_step */
    const uint32_t *activation_notes; /* [vectors][NOTE_WORDS][lanes], if they were rounded */
} cpu_tile;

typedef struct {
    const char *name;
    cpu_word word;
    int64_t rows, lanes, word_step;
    void (*multiply)(const cpu_tile *tile);
    /* Optional: a thread calls these round its calls of `multiply`. */
    void (*begin)(void);
    void (*end)(void);
} cpu_tile_kernel;

/* One call of a dot kernel: sums[i][r] += x[i][..] . weights[r][..] */
typedef struct {
    const float *values; /* the codebook */
    const uint8_t *codes;
    int64_t code_stride; /* bytes */
    const float *scales; /* one for each 2^scale_shift values; MAX_LANES more can be read */
    const float *zeros;  /* the same, or NULL; only a kernel on a matrix unit reads them */
    int64_t scale_stride;
    int scale_shift;
    int64_t rows;
    int64_t k;     /* a multiple of CODE_GROUP */
    const void *x; /* [steps][x_rows][step], as `arrange` left each step */
    int x_rows;
    float *sums;
    int64_t sums_stride;
    const uint8_t *upcoming; /* as many bytes as this call reads are prefetched from here */
    /* In place of `scales`, for a kernel that takes nested ones as they are stored. */
    const cpu_weight4 *nested;
    /* The same for any that cpu_codec_kernels.scales takes, and for `zeros`, on a matrix unit. The
     * kernel then also prefetches those of the next rows. */
    const cpu_weight4 *stored;
    int64_t first_block;
} cpu_dot4;

/* Multiplies a few rows of activations by codes that it decodes in registers. */
typedef struct {
    const char *name;
    int64_t max_rows;   /* more rows are faster in tiles; 0 if there is no such kernel */
    int64_t step;       /* values in one vector of codes */
    int64_t step_bytes; /* of the arranged activations */
    int finest_scale_shift;
    bool takes_all_rows; /* in one call over the whole K, if they are more than DOT_ROWS */
    /* Up to these many rows of x it takes cpu_dot4.nested, for MAX_LANES rows of whole steps of a
     * weight with no traits and blocks of 2^USUAL_SCALE_SHIFT values. */
    int64_t max_nested_rows;
    /* Puts one step of activations into the order in which the codes are decoded. */
    void (*arrange)(void *arranged, const float *x);
    void (*multiply)(const cpu_dot4 *dot);
    /* Set if a lane would mix the halves of a group. Where those have scales of their own, the
     * kernel takes the bytes of a group in this order, and the activations must be moved likewise.
     */
    const uint8_t *order_for_halves;
    /* Optional: what the kernel is exact enough for. The rest goes to dot4_f32. */
    bool (*takes_codebook)(const float *values);
    bool (*takes_row)(const void *x, kbit_dtype dtype, int64_t count);
} cpu_dot4_kernel;

/* A dot kernel on a matrix unit. One call takes the whole K and every row of x, whose steps
 * are transposed to [words][x_rows], and overwrites MAX_LANES sums for each. */
typedef struct {
    cpu_dot4_kernel dots;
    /* A thread calls these round its calls of `multiply`. */
    void (*begin)(int x_rows);
    void (*end)(void);
} cpu_matrix_dot4_kernel;

/* Some rows of floats that each stand for 2^shift values, as the scales of cpu_dot4 do. */
typedef struct {
    const float *values;
    int64_t stride;
    int shift;
} cpu_scale_rows;

#define ROUNDED_TRAITS                                                                             \
    (TRAIT_LOW_NIBBLE_FIRST | TRAIT_BYTE_SCALES | TRAIT_NESTED_OFFSETS | TRAIT_ROW_BLOCKS |        \
     TRAIT_HALF_SCALES)

/* 4-bit products whose operands are rounded to int8, for weights within ROUNDED_TRAITS whose K and
 * blocks are multiples of CODE_GROUP. Both roundings fill rows of a panel up to a whole word_step,
 * in an order of their own. */
typedef struct {
    cpu_dot4_kernel dots;
    cpu_tile_kernel tile; /* its name is NULL if there are no such kernels */
    void (*round_values)(uint32_t *row, cpu_word word, const float *x, int64_t count);
    void (*round_codes)(uint32_t *panel, cpu_word word, const cpu_weight4 *weight,
                        const cpu_region *region, const cpu_scale_rows *scales);
    int64_t bf16_first, bf16_last; /* between these many rows, rounding bf16 gains nothing */
} cpu_rounded_kernels;

enum { STRIP_UNIT = 8 * MAX_LANES };

/* One call of a strip kernel: sums[i][..] += x[i][t] * weights[t][..], for each term t in turn. */
typedef struct {
    const float *weights; /* [terms][PANEL_STRIDE] */
    const float *x;       /* [x_rows][PANEL_STRIDE] */
    float *sums;
    int64_t sums_stride;
    int64_t terms, columns; /* a multiple of STRIP_UNIT */
    int x_rows;             /* at most DOT_ROWS */
} cpu_strip;

typedef struct {
    const char *name;
    int64_t max_rows, max_bf16_rows; /* more are faster in tiles; 0 if there is no such kernel */
    void (*multiply)(const cpu_strip *strip);
} cpu_strip_kernel;

/* sums[i * sums_stride] = x[i][..] . w[..], for up to DOT_ROWS rows of x. */
typedef struct {
    const char *name; /* NULL if there is no such kernel */
    void (*multiply)(int32_t *sums, int64_t sums_stride, const int8_t *x, int64_t x_stride,
                     int x_rows, const int8_t *w, int64_t count);
} cpu_dot_int8_kernel;

typedef struct {
    cpu_tile_kernel tile_f32, tile_bf16, tile_int8;
    cpu_dot4_kernel dot4_f32, dot4_f16, dot4_bf16;
    cpu_dot4_kernel dot_fp8_codes, dot_int8_codes; /* for any dtype */
    /* Takes the zeros off dot->sums, given the sum of x under each scale as [x_rows][scale_stride].
     */
    void (*subtract_zeros)(const cpu_dot4 *dot, const float *x_sums);
    cpu_dot_int8_kernel dot_int8;
    cpu_strip_kernel strip;
    /* Optional. */
    cpu_matrix_dot4_kernel matrix_dot4_bf16;
    cpu_rounded_kernels rounded;

    void (*add)(float *sums, const float *values, int64_t count);
    /* Adds each of `terms` rows times its factor to up to BLEND_COLUMNS sums. */
    void (*add_blend)(float *sums, int64_t count, const float (*rows)[BLEND_COLUMNS],
                      const float *factors, int64_t terms);
} cpu_product_kernels;

#endif
