/* What the host passes to each portable kernel. Both sides compile this file. */
#ifndef KBIT_GPU_PARAMS_H
#define KBIT_GPU_PARAMS_H

#include "common/numerics/blockwise.h"
#include "common/numerics/code_table.h"
#include "common/numerics/formats.h"
#include "common/numerics/optimizer_rule.h"

#ifndef KB_DEVICE_CODE
#define KB_GLOBAL
#endif

#define GPU_GROUP 256 /* threads in every group */
#define GPU_TEAM 16   /* threads that can shuffle among themselves on any GPU */

/* The values of kbit_dtype. */
#define GPU_F32 1
#define GPU_F16 2
#define GPU_BF16 3

/* Codecs and optimizers: a thread takes a run of values, and a group a tile. */
#define GPU_RUN 16
#define GPU_TILE 4096
#define GPU_DECODE_TILE 8192

/* kernels/weight4.h decodes a weight within these traits, and kernels/packed.h any other. */
#define FLAT_TRAITS (TRAIT_LOW_NIBBLE_FIRST | TRAIT_BYTE_SCALES | TRAIT_NESTED_OFFSETS)
#define IS_PACKED(weight) (((weight).traits & ~FLAT_TRAITS) != 0)

/* A kbit_weight4. */
typedef struct {
    KB_GLOBAL const uint8_t *codes;
    KB_GLOBAL const float *absmax; /* NULL unless the scales are f32 */
    KB_GLOBAL const uint8_t *scale_codes;
    KB_GLOBAL const float *nested_absmax; /* NULL with TRAIT_BYTE_SCALES */
    KB_GLOBAL const float *nested_values; /* what each byte of scale_codes stands for */
    KB_GLOBAL const float *device_offset;
    /* Each of these four is NULL without its trait. */
    KB_GLOBAL const float *nested_offsets;
    KB_GLOBAL const uint16_t *half_scales;
    KB_GLOBAL const uint8_t *zero_points;
    KB_GLOBAL const float *factors;
    float offset;
    uint32_t block_shift; /* not with TRAIT_ROW_BLOCKS */
    uint32_t traits;
    int32_t scale_dtype;     /* of half_scales */
    uint32_t factor_per_row; /* 0 or 1 */
    /* In a product or with TRAIT_ROW_BLOCKS, the values of a row. With that trait, or wherever
     * blocks divide the rows, column c of row r is in block r * row_blocks + c / block_size. */
    uint32_t row_length, block_size, row_blocks;
    /* c / block_size is the high word of c / 8 times this, if exact_reciprocal is set. That needs a
     * row of one block, or blocks of a multiple of 16 in a row that is not very long. */
    uint32_t block_reciprocal, exact_reciprocal;
    float values[CODES4];
} weight_params;

/* Bucket round(15 v) + 15 holds at most one threshold of an encoder. */
#define RANK_BUCKETS 32
#define RANK_BUCKETS_PER_UNIT 15

typedef struct {
    KB_GLOBAL const void *input;
    KB_GLOBAL uint8_t *codes; /* either output may be NULL */
    KB_GLOBAL float *absmax;
    int64_t count;
    uint32_t block_shift;
    uint32_t has_sign_bit, codes_by_rank, zero_code; /* as in encoder4 */
    float threshold[RANK_BUCKETS];                   /* the first that is not below the bucket */
    uint32_t rank[RANK_BUCKETS];                     /* how many are */
} quantize4_params;

/* Adds up `count` absmax values and `partial_count` earlier sums. With `partials_out` each group
 * writes its share there; without, the one group writes the results. */
typedef struct {
    KB_GLOBAL const float *absmax;
    int64_t count;
    KB_GLOBAL const absmax_sum *partials;
    int64_t partial_count;
    KB_GLOBAL absmax_sum *partials_out;
    int64_t blocks;
    KB_GLOBAL float *mean;        /* optional */
    KB_GLOBAL int64_t *nonfinite; /* optional */
} absmax_sum_params;

typedef struct {
    weight_params weight;
    KB_GLOBAL void *output;
    int64_t first, count;
} dequantize4_params;

/* On a device the buckets run from the most negative value up; see kernels/encode8.h. */
typedef struct {
    KB_GLOBAL const code_table *table;
    code_search search;
    float to_key;           /* a power of two that puts search.smallest at exponent zero */
    int32_t negative_bytes; /* of the buckets that come before those of positive values */
    /* The bits, nearest to zero, of a value times to_key that gets a code of that sign; or 0. */
    uint32_t negative_key, positive_key;
} codebook_params;

typedef struct {
    codebook_params codebook;
    KB_GLOBAL void *values; /* read by quantize8, written by dequantize8 */
    KB_GLOBAL uint8_t *codes;
    KB_GLOBAL float *absmax;
    KB_GLOBAL const float *offset; /* nest_scales only */
    int64_t count, block_size;
    uint32_t block_shift; /* 0 unless the block is a power of two from GPU_RUN to GPU_TILE */
    uint32_t team;        /* quantize8_any: threads per block */
    int32_t dtype;
    uint32_t reserved;
} codec8_params;

#define MATMUL_TILE 64
#define RAGGED_WIDTH 16
#define RAGGED_BATCH 4

/* kernels/gemv4.h: the most rows, and the columns, of a group's tile of y. */
#define GEMV_MOST_BATCH 16
#define GEMV_WIDTH(batch) ((batch) <= 4 ? 16 : 32)

/* Every floating-point product: y[m, width] = x[m, k] times weights, plus bias. */
typedef struct {
    weight_params weight;
    KB_GLOBAL const void *dense; /* used instead of `weight` if is_dense */
    KB_GLOBAL const void *x;
    KB_GLOBAL const void *bias;
    KB_GLOBAL void *y;
    KB_GLOBAL const int64_t *offsets; /* NULL: one group of all the rows */
    int64_t groups;
    int64_t m, width, k;
    int64_t ld_x, ld_w, ld_y;
    int32_t dtype;
    uint32_t transposed; /* the weights are [k, width] rather than [width, k] */
    uint32_t is_dense;
    uint32_t span_shift;  /* for kernels/gemv4.h */
    uint32_t accumulates; /* a dense product adds to y */
    /* The low-rank term: low[m, rank] times `adapter`, which is laid out as the weights are. */
    uint32_t rank;
    KB_GLOBAL const void *low;
    KB_GLOBAL const void *adapter;
    int64_t ld_low, ld_adapter;
} matmul_params;

/* How many tiles of that height the rows can need; see kernels/groups.h. */
#define ROW_TILE_SLOTS(p, height)                                                                  \
    ((p)->offsets && (height) > 1 ? (p)->m / (height) + (p)->groups                                \
                                  : ((p)->m + (height)-1) / (height))

#define INT8_STRIP 2048      /* columns that a group covers at once */
#define INT8_COLUMN_STRIP 32 /* the same, for int8_quantize_columns */
#define INT8_DIRECT_WIDTH 64 /* outputs of one row that int8_linear_direct takes at once */
#define INT8_GEMV_WIDTH 16   /* columns of a group */
#define INT8_GEMV_MOST_BATCH 8
#define INT8_GEMV_MOST_ROWS 64
#define INT8_MAX_K 131072 /* KBIT_INT8_MAX_K */

/* For the int8 ops on one matrix. */
typedef struct {
    KB_GLOBAL void *values;
    KB_GLOBAL int8_t *codes;
    KB_GLOBAL float *absmax;
    KB_GLOBAL uint8_t *outliers;
    KB_GLOBAL int64_t *indices;
    KB_GLOBAL int64_t *outlier_count;
    int64_t rows, columns, ld_values, ld_codes;
    int64_t band; /* int8_flag: rows per group. With all of them it writes zeros too */
    float threshold;
    int32_t dtype;
    uint32_t per_column;
    uint32_t reserved;
} int8_params;

/* x_codes[m, k] · w[n, k]ᵀ, stored in `product`, or else rescaled into y. */
typedef struct {
    KB_GLOBAL const int8_t *x_codes;
    KB_GLOBAL const int8_t *w;
    KB_GLOBAL int32_t *product;
    KB_GLOBAL const float *x_absmax;
    KB_GLOBAL const float *w_absmax;
    KB_GLOBAL const void *bias;
    KB_GLOBAL void *y;
    KB_GLOBAL const void *x;                /* for the outlier columns */
    KB_GLOBAL const int64_t *indices;       /* those columns */
    KB_GLOBAL const int64_t *outlier_count; /* NULL without a threshold */
    int64_t m, n, k;
    int64_t ld_codes, ld_w, ld_product, ld_x, ld_y;
    float threshold;
    int32_t dtype;
    /* A low-rank term, as in matmul_params. Only without outliers, and with int8_adds_term. */
    uint32_t rank, transposed;
    KB_GLOBAL const void *low;
    KB_GLOBAL const void *adapter;
    int64_t ld_low, ld_adapter;
} int8_product_params;

#define ROTATION 64       /* values that are rotated together */
#define ROUNDING_STRIP 64 /* lines that a group takes at once */
#define ROUNDING_MOST_BANDS 32

/* Rounds lines [first, first + lines) of an operand to int8; see plan_rounded.c. */
typedef struct {
    weight_params weight;
    KB_GLOBAL const void *x; /* used instead of `weight` if it is set */
    KB_GLOBAL int8_t *codes; /* [lines, ld_codes], aligned; a line is padded to whole rotations */
    KB_GLOBAL float *absmax; /* lines */
    KB_GLOBAL uint32_t *partials; /* [bands, lines], between two launches */
    int64_t first, lines, length, ld, ld_codes;
    int32_t dtype;
    uint32_t transposed;      /* a line is a column */
    uint32_t follows_weights; /* the launch before rounds them, and has waited for x */
    uint32_t bands;           /* parts of a line that are worked on apart */
    uint32_t measures;        /* the first of two launches */
    uint32_t reserved;
} rounding_params;

/* Tensors per launch: as many as the backend's kernel parameters hold. */
#ifndef GPU_STEP_TENSORS
#define GPU_STEP_TENSORS 24
#endif

#define STEP_PASS_MEASURE 0
#define STEP_PASS_UPDATE 1

typedef struct {
    KB_GLOBAL void *param;
    KB_GLOBAL const void *grad;
    KB_GLOBAL void *state1;
    KB_GLOBAL void *state2;
    KB_GLOBAL float *absmax1;
    KB_GLOBAL float *absmax2;
    int64_t count;
    uint32_t segment_end;   /* segments of this tensor and those before it */
    uint32_t segment_tiles; /* a segment is this many tiles, which one group takes in turn */
} step_tensor_params;

typedef struct {
    step_constants constants;
    codebook_params codebook1, codebook2;
    KB_GLOBAL const int64_t *device_step;
    KB_GLOBAL const float *device_lr;
    KB_GLOBAL float *norms; /* |p|² and |u|² of each segment, between two launches */
    step_beta beta1, beta2;
    int64_t step;
    int64_t first_position; /* of tensors[0] in the caller's list */
    uint64_t seed;
    uint32_t first_pass, last_pass;
    uint32_t segments;
    uint32_t round_randomly;
    int32_t dtype;
    uint32_t tensor_count;
    step_tensor_params tensors[GPU_STEP_TENSORS];
} step_params;

#endif
