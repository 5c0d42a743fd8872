/* Products of many rows.
 *
 * The activations are transposed once, so that a vector holds one word from each of several rows.
 * The weights are then never reordered: a thread decodes a few rows of them into a panel that fits
 * its first-level cache, and the tile kernel multiplies that by every vector of activations. Sums
 * come out transposed too, and are turned back as they are stored.
 *
 * Each sum takes K in slices of PANEL_WORDS, in order, on one thread. So the sizes of the
 * blocks, which depend on the threads and the cache, change no bit of the result. A low-rank term
 * is a few more slices. */
#include "backends/cpu/product/panel.h"

enum {
    MAX_BLOCK_ROWS = 256,
    NARROW_COLUMNS = 48,     /* whole vectors, so that storing the sums needs no scalar code */
    MIN_TASK_WORK = 1 << 18, /* multiplications of words that are worth a thread */
};

typedef struct {
    const cpu_kernels *kernels;
    const cpu_tile_kernel *kernel;
    cpu_products products;
    const cpu_product *product; /* the first, for what they share */
    int64_t slice_k, slices;
    int64_t panel_rows;
    int64_t block_rows, block_columns; /* of the result, for one task */
    int64_t pass_rows;                 /* whose activations are packed at a time */
    bool rounds, wide;
    bool too_deep; /* for even one vector: each task packs for itself */
    int64_t shared_bytes, thread_bytes;
    int64_t excess_at; /* in the shared scratch: what WORD_OFFSET_I8 adds to each row's sums */
    int64_t notes_at;  /* there too: those of rounded activations */
    int64_t sums_at, panel_at, packed_at; /* in a thread's scratch */

    char *scratch;
    int64_t row, rows, vectors; /* of this pass */
} tiles_job;

static const cpu_tile_kernel *kernel_for(const cpu_kernels *kernels, const cpu_operand *x) {
    if (x->kind == OPERAND_INT8)
        return &kernels->product.tile_int8;
    return x->dtype == KBIT_BF16 ? &kernels->product.tile_bf16 : &kernels->product.tile_f32;
}

/* The size of equal parts, in whole units, that are no larger than `limit` if one unit is not. */
static int64_t even_part(int64_t total, int64_t limit, int64_t unit, int64_t parts_multiple) {
    const int64_t units = ceil_div(total, unit);
    const int64_t parts = round_up(ceil_div(units, max64(limit / unit, 1)), parts_multiple);
    return ceil_div(units, parts) * unit;
}

static void choose_blocks(tiles_job *job, const cpu_run *run) {
    const cpu_product *product = job->product;
    const int64_t n = cpu_column_blocks(job->products, 1);
    const int64_t word_bytes = sizeof(uint32_t);
    const int64_t lanes = job->kernel->lanes;
    const int64_t row_bytes = max64(job->slices, 1) * PANEL_WORDS * word_bytes;
    const int64_t cache = run->device->private_cache_bytes;
    const int64_t budget = ALL_THREADS_SCRATCH / run->threads / 4;

    job->too_deep = row_bytes * lanes > SHARED_SCRATCH;
    job->pass_rows = even_part(product->m, SHARED_SCRATCH / row_bytes, lanes, 1);
    /* With few columns, only shorter blocks give every thread some. */
    const int64_t stacked = ceil_div(run->threads, ceil_div(n, job->panel_rows));
    /* Rounding a panel costs more than decoding it, and multiplying it less. */
    const int64_t most_rows =
        min64(MAX_BLOCK_ROWS << job->rounds, budget / (job->panel_rows * word_bytes));
    job->block_rows =
        min64(even_part(job->pass_rows, most_rows, 2 * lanes, stacked), job->pass_rows);

    /* While the activations stay in the cache, narrow blocks read the weights in their stored
     * order. Beyond that, a wide block reuses each slice of the activations. */
    job->wide = job->too_deep || job->block_rows * row_bytes > cache * 5 / 8;
    int64_t widest = min64(NARROW_COLUMNS, budget / (job->block_rows * word_bytes));
    if (job->wide)
        widest = min64(MAX_SUMS_COLUMNS, min64(cache / 3, budget) / (job->block_rows * word_bytes));
    job->block_columns = even_part(n, widest, job->panel_rows, run->threads);
}

static tiles_job plan_job(const cpu_run *run, cpu_products products) {
    const cpu_product *product = products.each;
    tiles_job job = {.kernels = run->kernels, .products = products, .product = product};
    job.rounds = cpu_product_rounds(run->kernels, product);
    job.kernel = job.rounds ? &run->kernels->product.rounded.tile
                            : kernel_for(run->kernels, &product->activations);
    job.slice_k = PANEL_WORDS * values_per_word(job.kernel->word);
    job.slices = ceil_div(product->k, job.slice_k);
    job.panel_rows = product->weights.transposed ? TRANSPOSED_PANEL_ROWS : job.kernel->rows;
    choose_blocks(&job, run);

    const int64_t word_bytes = sizeof(uint32_t);
    const int64_t slice_bytes = PANEL_WORDS * word_bytes;
    /* The panel also serves to transpose activations and sums. */
    const int64_t panel_words = max64(max64(job.panel_rows, job.kernel->lanes) * PANEL_STRIDE,
                                      job.kernel->lanes * job.block_columns);
    job.shared_bytes = job.too_deep ? 0 : job.slices * job.pass_rows * slice_bytes;
    job.excess_at = scratch_part(&job.shared_bytes, job.pass_rows * word_bytes);
    job.notes_at = scratch_part(
        &job.shared_bytes, job.rounds ? job.slices * job.pass_rows * NOTE_WORDS * word_bytes : 0);
    job.panel_at = scratch_part(&job.thread_bytes, panel_words * word_bytes);
    job.sums_at = scratch_part(&job.thread_bytes, job.block_rows * job.block_columns * word_bytes);
    bool packs = job.too_deep;
    for (int64_t i = 0; i < products.count; i++)
        packs |= products.each[i].rank > 0;
    job.packed_at =
        scratch_part(&job.thread_bytes, packs ? 2 * job.kernel->lanes * slice_bytes : 0);
    return job;
}

/* With very many threads, their smallest buffers would pass the limit on scratch. */
static int threads_for(const cpu_run *run, const tiles_job *job) {
    return (int)min64(run->threads, ALL_THREADS_SCRATCH / job->thread_bytes);
}

static uint32_t *thread_buffer(const tiles_job *job, int thread, int64_t offset) {
    return (uint32_t *)(job->scratch + job->shared_bytes + thread * job->thread_bytes + offset);
}

static uint32_t *shared_vector(const tiles_job *job, int64_t slice, int64_t vector) {
    return (uint32_t *)job->scratch +
           (slice * job->vectors + vector) * PANEL_WORDS * job->kernel->lanes;
}

static uint32_t *vector_notes(const tiles_job *job, int64_t slice, int64_t vector) {
    return (uint32_t *)(job->scratch + job->notes_at) +
           (slice * job->vectors + vector) * NOTE_WORDS * job->kernel->lanes;
}

static cpu_panel_part slice_part(const tiles_job *job, product_term term, int64_t slice) {
    cpu_panel_part part = {.k_first = slice * job->slice_k};
    part.k = min64(job->slice_k, term.k - part.k_first);
    part.padded_words =
        round_up(ceil_div(part.k, values_per_word(job->kernel->word)), job->kernel->word_step);
    return part;
}

static void pack_vector(const tiles_job *job, product_term term, uint32_t *packed, int64_t slice,
                        int64_t vector, uint32_t *panel) {
    const int64_t lanes = job->kernel->lanes;
    const cpu_word word = job->kernel->word == WORD_OFFSET_I8 ? WORD_I8 : job->kernel->word;
    cpu_panel_part part = slice_part(job, term, slice);
    part.row = job->row + vector * lanes;
    part.rows = min64(lanes, job->rows - vector * lanes);
    part.padded_rows = lanes;
    if (job->rounds) {
        cpu_panel_round(job->kernels, panel, term.activations, &part);
        job->kernels->values.transpose(vector_notes(job, slice, vector), lanes, panel + PANEL_WORDS,
                                       PANEL_STRIDE, lanes, NOTE_WORDS);
    } else {
        cpu_panel_fetch(job->kernels, panel, word, term.activations, &part);
    }
    job->kernels->values.transpose(packed, lanes, panel, PANEL_STRIDE, lanes, part.padded_words);
}

static uint32_t *row_excess(const tiles_job *job) {
    return job->kernel->word == WORD_OFFSET_I8 && !job->rounds
               ? (uint32_t *)(job->scratch + job->excess_at)
               : NULL;
}

static void find_excess(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const tiles_job *job = context;
    const cpu_operand *x = &job->product->activations;
    for (int64_t row = first; row < end; row++) {
        const int8_t *codes = (const int8_t *)x->data + x->first + (job->row + row) * x->stride;
        row_excess(job)[row] =
            INT8_OFFSET * (uint32_t)job->kernels->int8.sum(codes, job->product->k);
    }
}

static void remove_excess(const cpu_sums *sums, const uint32_t *excess) {
    const int64_t columns = sums->columns;
    for (int64_t row = 0; row < sums->rows; row++) {
        uint32_t *restrict values = (uint32_t *)sums->values + row * sums->stride;
        for (int64_t column = 0; column < columns; column++)
            values[column] -= excess[row];
    }
}

static void pack_tasks(const void *context, int64_t first, int64_t end, int thread) {
    const tiles_job *job = context;
    for (int64_t task = first; task < end; task++) {
        const int64_t slice = task % job->slices;
        const int64_t vector = task / job->slices;
        pack_vector(job, main_term(job->product), shared_vector(job, slice, vector), slice, vector,
                    thread_buffer(job, thread, job->panel_at));
    }
}

typedef struct {
    const cpu_product *product;
    int64_t vector, vectors, column, columns;
    uint32_t *sums; /* [vectors][block_columns][lanes] */
    uint32_t *panel;
} result_block;

static void aim_prefetch(const tiles_job *job, const result_block *block, int64_t stride,
                         cpu_panel_part *part) {
    const int64_t above = part->row - block->column;
    part->ahead = part->rows * stride;
    part->ahead_stride = stride;
    if (!job->wide) {
        /* The next block is one run of memory: each slice prefetches its share, in order. */
        part->ahead = (block->columns - above) * stride + (block->columns - 1) * part->k_first +
                      above * part->k;
        part->ahead_stride = part->k;
    } else if (above + part->rows == block->columns) {
        part->ahead = job->slice_k - above * stride;
    }
}

static void multiply_slice(const tiles_job *job, const result_block *block, product_term term,
                           int64_t slice, const uint32_t *packed) {
    const cpu_tile_kernel *kernel = job->kernel;
    const cpu_operand *weights = term.weights;
    cpu_panel_part part = slice_part(job, term, slice);
    cpu_tile tile = {.sums_stride = job->block_columns * kernel->lanes,
                     .words = part.padded_words,
                     .accumulate = slice > 0 || !term.is_first};
    const int64_t steps = PANEL_WORDS / kernel->word_step;
    if (job->wide && !job->too_deep && term.is_first) {
        /* Between them, this slice's tiles prefetch the next slice of the activations. */
        const int64_t pair_bytes = 2 * kernel->lanes * PANEL_WORDS * (int64_t)sizeof(uint32_t);
        tile.upcoming = shared_vector(job, (slice + 1) % job->slices, block->vector);
        tile.upcoming_lines =
            pair_bytes / CACHE_LINE / (steps * ceil_div(block->columns, kernel->rows));
    }
    for (int64_t column = 0; column < block->columns; column += job->panel_rows) {
        part.row = block->column + column;
        part.rows = min64(job->panel_rows, block->columns - column);
        part.padded_rows = round_up(part.rows, kernel->rows);
        aim_prefetch(job, block, weights->stride, &part);
        if (job->rounds)
            cpu_panel_round(job->kernels, block->panel, weights, &part);
        else
            cpu_panel_fetch(job->kernels, block->panel, kernel->word, weights, &part);
        for (int64_t row = 0; row < part.rows; row += kernel->rows) {
            tile.weights = block->panel + row * PANEL_STRIDE;
            for (int64_t vector = 0; vector < block->vectors; vector += 2) {
                tile.activations = packed + vector * PANEL_WORDS * kernel->lanes;
                tile.sums =
                    block->sums + vector * tile.sums_stride + (column + row) * kernel->lanes;
                tile.vectors = (int)min64(2, block->vectors - vector);
                if (job->rounds)
                    tile.activation_notes = vector_notes(job, slice, block->vector + vector);
                kernel->multiply(&tile);
                if (tile.upcoming)
                    tile.upcoming += steps * tile.upcoming_lines * (CACHE_LINE / sizeof(uint32_t));
            }
        }
    }
}

static void finish_block(const tiles_job *job, const result_block *block) {
    const int64_t lanes = job->kernel->lanes;
    for (int64_t vector = 0; vector < block->vectors; vector++) {
        const int64_t row = (block->vector + vector) * lanes;
        const cpu_sums sums = {.values = block->panel,
                               .stride = job->block_columns,
                               .row = job->row + row,
                               .rows = min64(lanes, job->rows - row),
                               .column = block->column,
                               .columns = block->columns};
        job->kernels->values.transpose(sums.values, sums.stride,
                                       block->sums + vector * job->block_columns * lanes, lanes,
                                       sums.columns, lanes);
        if (row_excess(job))
            remove_excess(&sums, row_excess(job) + row);
        if (job->rounds)
            cpu_add_low_rank(job->kernels, block->product, &sums);
        block->product->finish(block->product->context, &sums);
    }
}

/* For activations that are not in the shared scratch. */
static void pack_and_multiply(const tiles_job *job, const result_block *block, product_term term,
                              uint32_t *packed) {
    const int64_t lanes = job->kernel->lanes;
    for (int64_t vector = 0; vector < block->vectors; vector += 2) {
        result_block pair = *block;
        pair.vector += vector;
        pair.vectors = min64(2, block->vectors - vector);
        pair.sums += vector * job->block_columns * lanes;
        for (int64_t slice = 0; slice * job->slice_k < term.k; slice++) {
            for (int64_t i = 0; i < pair.vectors; i++)
                pack_vector(job, term, packed + i * PANEL_WORDS * lanes, slice, pair.vector + i,
                            pair.panel);
            multiply_slice(job, &pair, term, slice, packed);
        }
    }
}

static void multiply_block(const tiles_job *job, const result_block *block, int thread) {
    const cpu_product *product = block->product;
    uint32_t *packed = thread_buffer(job, thread, job->packed_at);
    if (job->slices == 0)
        memset(block->sums, 0, (size_t)(job->block_rows * job->block_columns) * sizeof(uint32_t));
    if (job->too_deep)
        pack_and_multiply(job, block, main_term(product), packed);
    for (int64_t slice = 0; !job->too_deep && slice < job->slices; slice++)
        multiply_slice(job, block, main_term(product), slice,
                       shared_vector(job, slice, block->vector));
    if (!job->rounds)
        pack_and_multiply(job, block, low_rank_term(product), packed);
    finish_block(job, block);
}

static void multiply_tasks(const void *context, int64_t first, int64_t end, int thread) {
    const tiles_job *job = context;
    const int64_t across = cpu_column_blocks(job->products, job->block_columns);
    const int64_t block_vectors = job->block_rows / job->kernel->lanes;
    result_block block = {.sums = thread_buffer(job, thread, job->sums_at),
                          .panel = thread_buffer(job, thread, job->panel_at)};
    if (job->kernel->begin)
        job->kernel->begin();
    for (int64_t task = first; task < end; task++) {
        block.vector = task / across * block_vectors;
        block.vectors = min64(block_vectors, job->vectors - block.vector);
        block.product =
            cpu_find_block(job->products, job->block_columns, task % across, &block.column);
        block.columns = min64(job->block_columns, block.product->n - block.column);
        multiply_block(job, &block, thread);
    }
    if (job->kernel->end)
        job->kernel->end();
}

static void run_tiles(const cpu_run *run, cpu_products products, char *scratch) {
    const cpu_product *product = products.each;
    tiles_job job = plan_job(run, products);
    job.scratch = scratch;
    cpu_run team = *run;
    team.threads = threads_for(run, &job);
    const int64_t task_work =
        job.block_rows * job.block_columns * max64(job.slices, 1) * PANEL_WORDS;
    for (job.row = 0; job.row < product->m; job.row += job.pass_rows) {
        job.rows = min64(job.pass_rows, product->m - job.row);
        job.vectors = ceil_div(job.rows, job.kernel->lanes);
        if (row_excess(&job))
            cpu_parallel(&team, job.rows, grain_for(product->k), find_excess, &job);
        if (!job.too_deep)
            cpu_parallel(&team, job.vectors * job.slices,
                         grain_for(PANEL_WORDS * job.kernel->lanes), pack_tasks, &job);
        cpu_parallel(&team,
                     ceil_div(job.rows, job.block_rows) *
                         cpu_column_blocks(products, job.block_columns),
                     ceil_div(MIN_TASK_WORK, task_work), multiply_tasks, &job);
    }
}

cpu_product_plan cpu_tiles_plan(const cpu_run *run, cpu_products products) {
    const tiles_job job = plan_job(run, products);
    return (cpu_product_plan){job.kernel->name,
                              job.shared_bytes + threads_for(run, &job) * job.thread_bytes,
                              {.kernel = job.kernel},
                              run_tiles};
}
