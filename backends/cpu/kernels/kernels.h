/* The inner loops of the CPU plugin, as one table. Portable C fills it, and each tier overwrites
 * what it does better. Kernels are single-threaded, and take any count and element alignment. */
#ifndef KBIT_CPU_KERNELS_H
#define KBIT_CPU_KERNELS_H

#include "common/numerics/blockwise.h"
#include "common/numerics/code_table.h"
#include "common/numerics/optimizer_rule.h"
#include "kbit/plugin.h"

#define CPU_INLINE static inline __attribute__((always_inline))

enum {
    CACHE_LINE = 64,
    CODES4 = 16,
    FP4_SIGN = 8,
    INT8_OFFSET = 128,
    ANY_CODE = CODE_TABLE_SIZE - 1, /* as last_negative: no limit */
    CODE_GROUP = KBIT_BLOCK4_MIN,   /* values that share a scale whatever the block size */
    PANEL_WORDS = 256,              /* the depth of one tile product, in 32-bit words */
    PANEL_STRIDE = PANEL_WORDS + CACHE_LINE / 4, /* so that rows fall into different cache sets */
    MAX_LANES = 16,
    BLEND_COLUMNS = 3 * MAX_LANES,
    DOT_ROWS = 4,        /* the most rows of activations in one call of a dot kernel */
    ROUNDED_GROUP = 256, /* values that share a scale in tiles with int8 activations */
};

CPU_INLINE int64_t min64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

CPU_INLINE int64_t max64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

CPU_INLINE int64_t ceil_div(int64_t value, int64_t divisor) {
    return value / divisor + (value % divisor != 0);
}

CPU_INLINE int64_t round_up(int64_t value, int64_t multiple) {
    return ceil_div(value, multiple) * multiple;
}

CPU_INLINE int64_t dtype_bytes(kbit_dtype dtype) {
    return dtype == KBIT_F32 ? 4 : 2;
}

CPU_INLINE const void *input_at(const void *values, kbit_dtype dtype, int64_t index) {
    return (const char *)values + index * dtype_bytes(dtype);
}

CPU_INLINE void *output_at(void *values, kbit_dtype dtype, int64_t index) {
    return (char *)values + index * dtype_bytes(dtype);
}

CPU_INLINE float load_value(const void *src, kbit_dtype dtype, int64_t index) {
    if (dtype == KBIT_F32)
        return ((const float *)src)[index];
    const uint16_t bits = ((const uint16_t *)src)[index];
    return dtype == KBIT_BF16 ? bf16_to_f32(bits) : f16_to_f32(bits);
}

/* Into the second-level cache. The address may lie outside every buffer. */
CPU_INLINE void prefetch_at(const void *base, int64_t bytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave its object
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)bytes), 0, 2);
}

/* A kbit_weight4 with its options resolved. */
typedef struct {
    const uint8_t *codes;
    const float *absmax; /* NULL with nested scales */
    const uint8_t *scale_codes;
    const float *nested_absmax;
    const float *nested_values;
    float nested_offset;
    int block_shift;
    float values[CODES4];
} cpu_weight4;

CPU_INLINE float weight4_scale(const cpu_weight4 *weight, int64_t block) {
    if (weight->absmax)
        return weight->absmax[block];
    return nested_scale(weight->nested_values[weight->scale_codes[block]],
                        weight->nested_absmax[(uint64_t)block / KBIT_NESTED_BLOCK],
                        weight->nested_offset);
}

/* Whole rows and whole blocks both hold a multiple of 2^this values. */
CPU_INLINE int weight4_scale_shift(const cpu_weight4 *weight, int64_t row_values) {
    return (int)min64(weight->block_shift, __builtin_ctzll((unsigned long long)row_values));
}

CPU_INLINE void weight4_prefetch_scale(const cpu_weight4 *weight, int64_t value) {
    const int64_t block = value >> weight->block_shift;
    if (weight->absmax)
        prefetch_at(weight->absmax, block * (int64_t)sizeof *weight->absmax);
    else
        prefetch_at(weight->scale_codes, block);
}

/* A rectangle of a flattened tensor, in values. */
typedef struct {
    int64_t first, stride, rows, columns;
    /* One of the same size, from first + ahead, is prefetched meanwhile. */
    int64_t ahead, ahead_stride;
} cpu_region;

/* What a 32-bit word of a tile product's operands holds: neighbours along the depth. */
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
    int64_t scale_stride;
    int scale_shift;
    int64_t rows;
    int64_t depth; /* a multiple of CODE_GROUP */
    const void *x; /* [steps][x_rows][step], as `arrange` left each step */
    int x_rows;
    float *sums;
    int64_t sums_stride;
    const uint8_t *upcoming; /* as many bytes as this call reads are prefetched from here */
    /* In place of `scales`, for a kernel that takes nested ones as they are stored. */
    const cpu_weight4 *nested;
    int64_t first_block;
} cpu_dot4;

/* Multiplies a few rows of activations by codes that it decodes in registers. */
typedef struct {
    const char *name;
    int64_t max_rows; /* more rows are faster in tiles; 0 if there is no such kernel */
    int64_t step;     /* values in one vector of codes */
    kbit_dtype dtype; /* of the arranged activations */
    /* Puts one step of activations into the order in which the codes are decoded. */
    void (*arrange)(void *arranged, const float *x);
    void (*multiply)(const cpu_dot4 *dot);
} cpu_dot4_kernel;

/* A dot kernel on a matrix unit. One call takes the whole depth and every row of x, whose steps
 * are transposed to [words][x_rows], and overwrites MAX_LANES sums for each. */
typedef struct {
    cpu_dot4_kernel dots;
    /* It takes cpu_dot4.nested for blocks of 2^this values, in MAX_LANES rows of whole steps. */
    int nested_block_shift;
    /* A thread calls these round its calls of `multiply`. */
    void (*begin)(int x_rows);
    void (*end)(void);
} cpu_matrix_dot4_kernel;

/* The scales of some rows of weights, as in cpu_dot4. */
typedef struct {
    const float *values;
    int64_t stride;
    int shift;
} cpu_scale_rows;

/* 4-bit products whose operands are rounded to int8, for depths that are multiples of CODE_GROUP.
 * Both roundings fill rows of a panel up to a whole word_step, in an order of their own. */
typedef struct {
    cpu_dot4_kernel dots;
    cpu_tile_kernel tile; /* its name is NULL if there are no such kernels */
    void (*round_values)(uint32_t *row, cpu_word word, const float *x, int64_t count);
    void (*round_codes)(uint32_t *panel, cpu_word word, const cpu_weight4 *weight,
                        const cpu_region *region, const cpu_scale_rows *scales);
    int64_t bf16_first, bf16_last; /* between these many rows, rounding bf16 gains nothing */
} cpu_rounded_kernels;

/* sums[i * sums_stride] = x[i][..] . w[..], for up to DOT_ROWS rows of x. */
typedef struct {
    const char *name; /* NULL if there is no such kernel */
    void (*multiply)(int32_t *sums, int64_t sums_stride, const int8_t *x, int64_t x_stride,
                     int x_rows, const int8_t *w, int64_t count);
} cpu_dot_int8_kernel;

/* Up to KBIT_STATE_BLOCK values of an optimizer step. */
typedef struct {
    int64_t count;
    float *p, *m, *v, *s;
    const float *grad;
    float *u;       /* receives the update, or 0 where the parameter is left alone */
    float rate;     /* lr * clip */
    bool quantized; /* the state must stay finite */
} cpu_step_span;

typedef struct {
    uint8_t *codes;
    float *absmax;
    const code_table *table;
} cpu_state8;

/* One whole block of an Adam step on 8-bit state. */
typedef struct {
    cpu_state8 m, v;
    float *p;
    const float *grad;
    float rate; /* lr * clip */
} cpu_adam8_block;

/* A run of values to be coded as int8. Magnitudes from `limit` to infinity are outliers. */
typedef struct {
    const float *x;
    int64_t count;
    uint32_t limit;
} cpu_int8_span;

typedef struct {
    const char *tier;

    void (*widen)(float *dst, const void *src, kbit_dtype dtype, int64_t count);
    void (*narrow)(void *dst, kbit_dtype dtype, const float *src, int64_t count);
    /* Of 32-bit words: src is [rows][columns]. */
    void (*transpose)(void *dst, int64_t dst_stride, const void *src, int64_t src_stride,
                      int64_t rows, int64_t columns);

    void (*quantize4)(uint8_t *codes, float *absmax, const void *src, kbit_dtype dtype,
                      int64_t count, int64_t block_size, kbit_type4 type);
    void (*decode4)(void *dst, kbit_dtype dtype, int64_t dst_stride, const cpu_weight4 *weight,
                    const cpu_region *region);
    /* For tiles of WORD_BF16: the same to bf16, but it may flush subnormals, as those tiles do. */
    void (*decode4_for_tiles)(void *dst, int64_t dst_stride, const cpu_weight4 *weight,
                              const cpu_region *region);
    /* Codes one block and returns its absmax. No negative value gets a code above last_negative. */
    float (*quantize8)(uint8_t *codes, const void *src, kbit_dtype dtype, int64_t count,
                       const code_table *table, uint32_t last_negative);
    void (*decode8)(void *dst, kbit_dtype dtype, const uint8_t *codes, int64_t count,
                    const float *values, float scale);
    /* weight4_scale of `count` blocks, for a weight with nested scales. */
    void (*nested_scales)(float *scales, const cpu_weight4 *weight, int64_t first, int64_t count);
    /* Optional: decode8, step and quantize8 in one, without skip_zeros. It also prefetches. For
     * unusual values or codebooks it writes nothing and returns false. */
    bool (*adam8)(const step_constants *constants, const cpu_adam8_block *block);

    cpu_tile_kernel tile_f32, tile_bf16, tile_int8;
    cpu_dot4_kernel dot4_f32, dot4_bf16;
    cpu_dot_int8_kernel dot_int8;
    /* Optional. */
    cpu_matrix_dot4_kernel matrix_dot4_bf16;
    cpu_rounded_kernels rounded;

    /* The rest are plain loops, which the compiler vectorises for each tier. */
    void (*add)(float *sums, const float *values, int64_t count);
    /* Adds each of `terms` rows times its factor to up to BLEND_COLUMNS sums. */
    void (*add_blend)(float *sums, int64_t count, const float (*rows)[BLEND_COLUMNS],
                      const float *factors, int64_t terms);
    float (*sum_squares)(const float *values, int64_t count);
    void (*step)(const step_constants *constants, const cpu_step_span *span);
    void (*round_randomly)(float *values, int64_t count, kbit_dtype dtype, uint32_t key,
                           int64_t first);
    void (*int8_mark_outliers)(uint8_t *outliers, cpu_int8_span span);
    uint32_t (*int8_largest)(cpu_int8_span span);
    void (*int8_largest_by_column)(uint32_t *largest, cpu_int8_span span);
    /* `dropped` is optional, and marks columns that are stored as 0. */
    void (*int8_encode)(int8_t *codes, cpu_int8_span span, float absmax, const uint8_t *dropped);
    void (*int8_encode_by_column)(int8_t *codes, cpu_int8_span span, const float *absmax);
    void (*int8_decode)(float *dst, const int8_t *codes, int64_t count, const float *absmax,
                        kbit_axis axis);
    void (*int8_rescale)(float *dst, const int32_t *product, int64_t count, float x_absmax,
                         const float *w_absmax);
    int32_t (*int8_sum)(const int8_t *codes, int64_t count);
    void (*int8_to_words)(void *dst, int64_t dst_stride, cpu_word word, const int8_t *codes,
                          const cpu_region *region);
} cpu_kernels;

enum { CPU_MAX_TIERS = 5 };

/* This architecture's tiers, from "portable" upwards; ends with NULL. */
extern const char *const cpu_tier_names[];

/* Fills one table for each tier that runs on this processor, and returns how many do. */
int cpu_kernels_init(cpu_kernels tiers[CPU_MAX_TIERS]);

/* A source that is built for several tiers gets CPU_TIER, and names its entry with this. */
#define TIERED(name) TIERED_(name, CPU_TIER)
#define TIERED_(name, tier) TIERED__(name, tier)
#define TIERED__(name, tier) name##_##tier

#endif
