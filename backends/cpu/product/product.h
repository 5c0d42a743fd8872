/* Every matrix product is result[m, n] = activations[m, K] · weights[n, K]ᵀ, and runs in
 * tiles (tiles.c). A few rows run as dot products (dots.c), or with transposed weights, in strips
 * (strips.c). */
#ifndef KBIT_CPU_PRODUCT_H
#define KBIT_CPU_PRODUCT_H

#include "backends/cpu/threads/run.h"

enum {
    MAX_SUMS_COLUMNS = 576,         /* of one cpu_sums */
    MAX_USUAL_K = 1 << 16,          /* for dots, and for rounding */
    SHARED_SCRATCH = 32 << 20,      /* the most for rearranged activations */
    ALL_THREADS_SCRATCH = 28 << 20, /* the most for all threads' own buffers */
};

typedef enum { OPERAND_FLOAT, OPERAND_INT8, OPERAND_CODES4 } cpu_operand_kind;

typedef struct {
    cpu_operand_kind kind;
    kbit_dtype dtype;      /* for OPERAND_FLOAT */
    const void *data;      /* a cpu_weight4 for OPERAND_CODES4 */
    int64_t first, stride; /* in values */
    bool transposed;       /* stored as [K, n]; not for activations or int8 */
} cpu_operand;

/* Finished sums of a rectangle of the result: int32 for int8 operands, or else f32. The receiver
 * may overwrite them. */
typedef struct {
    void *values;
    int64_t stride;
    int64_t row, rows; /* at most MAX_LANES */
    int64_t column, columns;
} cpu_sums;

typedef struct {
    int64_t m, n, k;
    cpu_operand activations, weights;
    /* low[m, rank] · up[n, rank]ᵀ is added, for floating-point products. */
    int64_t rank;
    cpu_operand low, up;
    bool may_round; /* both operands to int8; only for 4-bit weights that are not transposed */
    void (*finish)(const void *context, const cpu_sums *sums);
    const void *context;
} cpu_product;

/* Where a floating-point result goes. */
typedef struct {
    const cpu_kernels *kernels;
    kbit_dtype dtype;
    const void *bias; /* optional */
    void *values;
    int64_t stride;
    bool accumulate;
} cpu_result;

/* A `finish` for f32 sums, whose context is a cpu_result. */
void cpu_store_sums(const void *context, const cpu_sums *sums);

/* Adds a product's low-rank term to sums that are still in the cache. */
void cpu_add_low_rank(const cpu_kernels *kernels, const cpu_product *product, const cpu_sums *sums);

/* A product's own operands, or those of its low-rank term. */
typedef struct {
    const cpu_operand *activations, *weights;
    int64_t k;
    bool is_first;
} product_term;

CPU_INLINE product_term main_term(const cpu_product *product) {
    return (product_term){&product->activations, &product->weights, product->k, true};
}

CPU_INLINE product_term low_rank_term(const cpu_product *product) {
    return (product_term){&product->low, &product->up, product->rank, false};
}

/* Products with the same activations, m and k. */
typedef struct {
    const cpu_product *each;
    int64_t count;
} cpu_products;

/* The columns of each product are cut into blocks, which are numbered through all the products. */
int64_t cpu_column_blocks(cpu_products products, int64_t block_columns);
/* Returns the product of a block, and sets its first column. */
const cpu_product *cpu_find_block(cpu_products products, int64_t block_columns, int64_t block,
                                  int64_t *column);

/* What the activations are prepared for. Products that agree in it run as one. */
typedef struct {
    const void *kernel;
    bool swaps_pairs, has_halves;
    int sums_shift; /* of the runs of x that are summed, for zero points; or else 0 */
} cpu_input_form;

typedef struct {
    const char *kernel;
    int64_t scratch_bytes;
    cpu_input_form form;
    void (*run)(const cpu_run *run, cpu_products products, char *scratch);
} cpu_product_plan;

/* Planning reads no operand's values, and depends on none of the weights' pointers. */
cpu_product_plan cpu_product_plan_for(const cpu_run *run, const cpu_product *product);
void cpu_product_run(const cpu_run *run, const cpu_product *product, char *scratch);

/* An op that is up to KBIT_MOST_PRODUCTS products: plans them, and unless the call is a query, runs
 * them. */
kbit_status cpu_products_op(cpu_run *run, cpu_products products);

/* Whether the product uses cpu_kernels.rounded. */
bool cpu_product_rounds(const cpu_kernels *kernels, const cpu_product *product);

/* The scales of a region as [rows][count], and unless `zeros` is NULL, its zeros. Each needs room
 * for SPARE_SCALES more, of which MAX_LANES become 0. The region's stride is the row length, and it
 * starts on the grid or lies within one of its cells. Returns `count`. */
int64_t cpu_decode_scales(const cpu_kernels *kernels, float *scales, float *zeros,
                          const cpu_weight4 *weight, const weight4_grid *grid,
                          const cpu_region *region);

/* These take products that are not empty, and have one input form. */
cpu_product_plan cpu_tiles_plan(const cpu_run *run, cpu_products products);

/* The plan's kernel is NULL if dot products do not suit. */
cpu_product_plan cpu_dots_plan(const cpu_run *run, cpu_products products);

/* The same for strips. A transposed product is always alone. */
cpu_product_plan cpu_strips_plan(const cpu_run *run, cpu_products products);

#endif
