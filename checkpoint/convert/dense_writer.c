#include "checkpoint/convert/dense_writer.h"

#include <math.h>

#include "checkpoint/convert/row_reader.h"

/* The least magnitude that rounds to infinity in f16. */
static const float F16_OVERFLOW = 65520.0F;

/* One tensor, and the buffers on its way. A stack of experts is taken a matrix at a time. */
typedef struct {
    dense_writer *writer;
    conversion *job;
    const dense_request *request;
    const lora_change *change;
    const lora_entry *factors; /* or NULL */

    row_reader reader;       /* its rows end with the matrix in hand */
    int64_t start, height;   /* that matrix's first row, and how many it has */
    float *values, *scratch; /* a panel each */
    float *gains;            /* DoRA: what each output's weights are multiplied by */
    double *squares;
    device_pool pool;
    const float *left,
        *right; /* on the device: the update is left[height, r] * right[r, columns] */
    float *product;
} dense_tensor;

static kbit_status read_floats(const kbit_checkpoint *model, const stored_tensor *tensor,
                               int64_t first, int64_t count, float **values) {
    *values = malloc(count * sizeof **values + 1);
    return *values ? model_read_values(model, tensor, first, count, KBIT_F32, *values)
                   : OUT_OF_MEMORY();
}

/* Leaves the values of lora_B in the writer's first place. */
static kbit_status keep_b(dense_writer *writer, const kbit_checkpoint *adapter,
                          const stored_tensor *b) {
    if (writer->kept[0].tensor != b) {
        const dense_writer old = *writer;
        writer->kept[0] = old.kept[1];
        writer->kept[1] = old.kept[0];
    }
    if (writer->kept[0].tensor == b)
        return KBIT_OK;
    free(writer->kept[0].values);
    writer->kept[0].tensor = b;
    return read_floats(adapter, b, 0, b->count, &writer->kept[0].values);
}

/* Uploads a matrix whose value [i, j] is values[i * row_step + j * column_step]. */
static kbit_status upload_strided(device_pool *pool, const float *values, int64_t rows,
                                  int64_t row_step, int64_t columns, int64_t column_step,
                                  const float **uploaded) {
    float *packed = malloc(rows * columns * sizeof *packed + 1);
    if (!packed)
        return OUT_OF_MEMORY();
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j++)
            packed[i * columns + j] = values[i * row_step + j * column_step];
    const kbit_status status =
        device_pool_upload(pool, packed, rows * columns * sizeof *packed, uploaded);
    free(packed);
    return status;
}

static kbit_status upload_factors(dense_tensor *dense, const float *a, const float *b) {
    device_pool *pool = &dense->pool;
    const int64_t rank = (int64_t)dense->factors->rank;
    const int64_t width = dense->factors->b->shape[1];
    const int64_t experts = width / rank;
    const int64_t columns = dense->reader.columns;
    if (dense->change->transposed) {
        TRY(upload_strided(pool, a, dense->height, 1, rank, dense->height, &dense->left));
        TRY(upload_strided(pool, b, rank, experts, columns, width, &dense->right));
    } else {
        TRY(upload_strided(pool, b, dense->height, width, rank, experts, &dense->left));
        TRY(upload_strided(pool, a, rank, columns, columns, 1, &dense->right));
    }
    return device_pool_alloc(pool, dense->reader.step * columns * sizeof(float), &dense->product);
}

static kbit_status load_factors(dense_tensor *dense, int64_t expert) {
    const lora_entry *factors = dense->factors;
    const int64_t count = (int64_t)factors->rank * factors->a->shape[1];
    device_pool_release(&dense->pool);
    TRY(keep_b(dense->writer, dense->job->adapter, factors->b));
    const float *b =
        dense->writer->kept[0].values + dense->change->first_row * factors->b->shape[1];
    float *a;
    kbit_status status = read_floats(dense->job->adapter, factors->a, expert * count, count, &a);
    if (status == KBIT_OK)
        status = upload_factors(dense, a, b + expert);
    free(a);
    return status;
}

/* Leaves the panel's update, not yet scaled, in `scratch`. */
static kbit_status compute_update(dense_tensor *dense, int64_t first, int64_t rows) {
    const conversion *job = dense->job;
    const int64_t columns = dense->reader.columns;
    if (dense->change->is_bias)
        return model_read_values(job->adapter, dense->factors->b_bias, first * columns,
                                 rows * columns, KBIT_F32, dense->scratch);
    const int64_t rank = (int64_t)dense->factors->rank;
    TRY(device_run(job->device, KBIT_OP_MATMUL,
                   KBIT_ARGS(kbit_matmul_args, .dtype = KBIT_F32, .layout = KBIT_LAYOUT_KN,
                             .m = rows, .n = columns, .k = rank,
                             .x = dense->left + (first - dense->start) * rank, .w = dense->right,
                             .y = dense->product)));
    return kbit_download(job->device, dense->scratch, dense->product,
                         rows * columns * sizeof(float), NULL);
}

/* Leaves the panel in `values`. */
static kbit_status read_updated(dense_tensor *dense, int64_t first) {
    const int64_t rows = row_reader_count(&dense->reader, first);
    TRY(row_reader_read(&dense->reader, first, KBIT_F32, dense->values));
    if (!dense->factors)
        return KBIT_OK;
    TRY(compute_update(dense, first, rows));
    for (int64_t i = 0; i < rows * dense->reader.columns; i++)
        dense->values[i] += dense->scratch[i] * dense->factors->scale;
    return KBIT_OK;
}

static int64_t output_of(const dense_tensor *dense, int64_t row, int64_t column) {
    return dense->change->transposed ? column : row - dense->start;
}

/* A pass of its own, since the norms of transposed weights run across all panels. */
static kbit_status work_out_gains(dense_tensor *dense) {
    const stored_tensor *magnitude = dense->factors->magnitude;
    const row_reader *reader = &dense->reader;
    free(dense->gains);
    free(dense->squares);
    dense->squares = calloc(magnitude->count, sizeof *dense->squares);
    TRY(read_floats(dense->job->adapter, magnitude, 0, magnitude->count, &dense->gains));
    if (!dense->squares)
        return OUT_OF_MEMORY();
    for (int64_t first = dense->start; first < reader->rows; first += reader->step) {
        TRY(read_updated(dense, first));
        const float *value = dense->values;
        for (int64_t row = first; row < first + row_reader_count(reader, first); row++)
            for (int64_t column = 0; column < reader->columns; column++, value++)
                dense->squares[output_of(dense, row, column)] += (double)*value * *value;
        TRY(conversion_progress(dense->job, reader->tensor->name, 0));
    }
    for (int64_t i = 0; i < magnitude->count; i++)
        dense->gains[i] = (float)(dense->gains[i] / sqrt(dense->squares[i]));
    return KBIT_OK;
}

static void apply_gains(dense_tensor *dense, int64_t first) {
    float *value = dense->values;
    for (int64_t row = first; row < first + row_reader_count(&dense->reader, first); row++)
        for (int64_t column = 0; column < dense->reader.columns; column++)
            *value++ *= dense->gains[output_of(dense, row, column)];
}

static kbit_status check_values(const dense_tensor *dense, int64_t count) {
    const bool to_f16 = dense->request->dtype == KBIT_F16;
    bool finite = true;
    bool overflows = false;
    for (int64_t i = 0; i < count; i++) {
        finite &= isfinite(dense->values[i]) != 0;
        overflows |= fabsf(dense->values[i]) >= F16_OVERFLOW && isfinite(dense->values[i]);
    }
    if (dense->factors && !finite)
        return MALFORMED("%s: merging module '%s' gives a NaN or an infinity",
                         dense->job->adapter->path, dense->factors->path);
    if (to_f16 && overflows)
        return MALFORMED("%s: tensor '%s' holds a value too large for f16: use bf16 or f32",
                         dense->reader.model->path, dense->reader.tensor->name);
    return KBIT_OK;
}

/* Leaves the panel in `scratch`, rounded once. */
static kbit_status compute_panel(dense_tensor *dense, int64_t first) {
    const row_reader *reader = &dense->reader;
    const kbit_dtype dtype = dense->request->dtype;
    if (!dense->factors && (dtype != KBIT_F16 || reader->tensor->dtype == KBIT_F16))
        return row_reader_read(reader, first, dtype, dense->scratch);
    const int64_t count = row_reader_count(reader, first) * reader->columns;
    TRY(read_updated(dense, first));
    if (dense->gains)
        apply_gains(dense, first);
    TRY(check_values(dense, count));
    return kbit_convert(dense->scratch, dtype, dense->values, KBIT_F32, count);
}

static kbit_status write_matrix(dense_tensor *dense, uint64_t bytes_per_row) {
    const row_reader *reader = &dense->reader;
    shard_writer *shard = &dense->job->writer;
    const size_t size = kbit_dtype_size(dense->request->dtype);
    if (dense->factors && !dense->change->is_bias) {
        TRY(load_factors(dense, dense->change->expert + dense->start / dense->height));
        if (dense->factors->magnitude)
            TRY(work_out_gains(dense));
    }
    for (int64_t first = dense->start; first < reader->rows; first += reader->step) {
        const int64_t rows = row_reader_count(reader, first);
        TRY(compute_panel(dense, first));
        TRY(shard_writer_append(shard, dense->scratch, rows * reader->columns * size));
        TRY(conversion_progress(dense->job, reader->tensor->name, bytes_per_row * (first + rows)));
    }
    return KBIT_OK;
}

static kbit_status write_matrices(dense_tensor *dense) {
    const dense_request *request = dense->request;
    const stored_tensor *saved = dense->change->replacement;
    const kbit_checkpoint *owner = saved ? dense->job->adapter : dense->job->source;
    const stored_tensor *tensor = saved ? saved : request->tensor;
    row_reader *reader = &dense->reader;
    TRY(row_reader_open(reader, owner, tensor, false, dense->job->device));
    const int64_t rows = reader->rows;
    const bool by_matrix = dense->factors && tensor->rank == 3;
    dense->height = by_matrix ? tensor->shape[1] : rows;
    dense->values = row_reader_new_buffer(reader);
    dense->scratch = row_reader_new_buffer(reader);
    if (!dense->values || !dense->scratch)
        return OUT_OF_MEMORY();
    for (; dense->start < rows; dense->start += dense->height) {
        reader->rows = dense->start + dense->height;
        TRY(write_matrix(dense, request->is_added ? 0 : request->tensor->bytes / rows));
    }
    return KBIT_OK;
}

kbit_status write_dense(dense_writer *writer, conversion *job, const dense_request *request) {
    dense_tensor dense = {.writer = writer,
                          .job = job,
                          .request = request,
                          .change = request->change,
                          .factors = request->change->factors,
                          .pool = {.device = job->device}};
    const kbit_status status = write_matrices(&dense);
    device_pool_release(&dense.pool);
    row_reader_close(&dense.reader);
    free(dense.values);
    free(dense.scratch);
    free(dense.gains);
    free(dense.squares);
    return status;
}

void dense_writer_free(dense_writer *writer) {
    for (int i = 0; i < KEPT_FACTORS; i++)
        free(writer->kept[i].values);
}
