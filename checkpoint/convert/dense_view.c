#include "checkpoint/convert/dense_view.h"

#include "checkpoint/convert/restack.h"
#include "checkpoint/model/architecture.h"
#include "checkpoint/model/transpose.h"
#include "checkpoint/schemes/flat_stack.h"

typedef struct {
    derivation reader; /* first, so that it leads back here */
    dense_view *view;
    const stored_tensor *codes;
    bool transposed; /* the dense tensor is [k, n] */
    int64_t shape[3];
} decoded_module;

void *dense_view_alloc(dense_view *view, size_t bytes) {
    if (grow_array(&view->allocations, view->allocation_count, sizeof(void *)) != KBIT_OK)
        return NULL;
    return view->allocations[view->allocation_count++] = calloc(1, bytes);
}

const char *dense_view_name(dense_view *view, const char *stem, size_t length, const char *suffix) {
    const size_t rest = strlen(suffix) + 1;
    char *name = dense_view_alloc(view, length + rest);
    if (name) {
        memcpy(name, stem, length);
        memcpy(name + length, suffix, rest);
    }
    return name;
}

kbit_status dense_view_add(dense_view *view, stored_tensor tensor) {
    kbit_checkpoint *model = &view->model;
    TRY(grow_array(&model->tensors, model->tensor_count, sizeof tensor));
    model->tensors[model->tensor_count++] = tensor;
    model->bytes += tensor.bytes;
    return KBIT_OK;
}

static void unload(dense_view *view) {
    row_reader_close(&view->rows);
    view->rows = (row_reader){0};
    view->loaded = NULL;
}

static kbit_status load(const decoded_module *module) {
    dense_view *view = module->view;
    if (view->loaded == &module->reader)
        return KBIT_OK;
    unload(view);
    TRY(row_reader_open(&view->rows, view->source, module->codes, false, view->device));
    view->loaded = &module->reader;
    return KBIT_OK;
}

/* Rows [first, first + rows) of the transpose of one of the module's matrices. */
static kbit_status read_transposed_rows(row_reader reader, int64_t matrix, int64_t height,
                                        int64_t first, int64_t rows, kbit_dtype dtype, char *dst) {
    const size_t size = kbit_dtype_size(dtype);
    const int64_t start = matrix * height;
    reader.rows = start + height;
    char *panel = (char *)row_reader_new_buffer(&reader);
    kbit_status status = panel ? KBIT_OK : OUT_OF_MEMORY();
    for (int64_t row = start; status == KBIT_OK && row < reader.rows; row += reader.step) {
        status = row_reader_read(&reader, row, dtype, panel);
        if (status == KBIT_OK)
            transpose_window(dst + (row - start) * size, height, panel + first * size,
                             reader.columns, row_reader_count(&reader, row), rows, size);
    }
    free(panel);
    return status;
}

static kbit_status read_rows(const derivation *self, int64_t first, int64_t rows, kbit_dtype dtype,
                             void *dst) {
    const decoded_module *module = (const decoded_module *)self;
    TRY(load(module));
    row_reader reader = module->view->rows;
    const size_t size = kbit_dtype_size(dtype);
    if (!module->transposed) {
        /* A vector is one row here, and one column to the reader. */
        if (module->view->source->modules[module->codes->module].rank > 1)
            reader.rows = first + rows;
        for (int64_t row = first; row < reader.rows; row += reader.step)
            TRY(row_reader_read(&reader, row, dtype,
                                (char *)dst + (row - first) * reader.columns * size));
        return KBIT_OK;
    }
    const int64_t height = module->shape[2];
    for (int64_t done = 0, count; done < rows; done += count) {
        const int64_t row = (first + done) % reader.columns;
        count = (int64_t)smaller(rows - done, reader.columns - row);
        TRY(read_transposed_rows(reader, (first + done) / reader.columns, height, row, count, dtype,
                                 (char *)dst + done * height * size));
    }
    return KBIT_OK;
}

static kbit_status add_module(dense_view *view, const stored_module *stored) {
    decoded_module *module = dense_view_alloc(view, sizeof *module);
    if (!module)
        return OUT_OF_MEMORY();
    if (stored->rank == 0)
        return MALFORMED("%s: module '%s' has no shape", view->source->path, stored->name);
    const stored_tensor dense = model_as_dense(view->source, stored->codes);
    const bool transposed = stored->is_transposed || is_conv1d(view->source, &dense);
    *module = (decoded_module){
        .reader = {read_rows},
        .view = view,
        .codes = stored->codes,
        .transposed = transposed,
        .shape = {stored->shape[0], stored->k, transposed ? stored->shape[stored->rank - 2] : 0}};
    int64_t *shape = transposed ? module->shape + 3 - stored->rank : stored->shape;
    return dense_view_add(view, derived_tensor(stored->codes, dense.name, stored->dtype, shape,
                                               stored->rank, &module->reader));
}

kbit_status dense_view_open(dense_view *view, const kbit_checkpoint *source, kbit_device *device) {
    *view = (dense_view){.model = *source, .source = source, .device = device};
    kbit_checkpoint *model = &view->model;
    model->tensors = NULL;
    model->modules = NULL;
    model->tensor_count = model->module_count = model->packed_count = model->bytes = 0;
    model->stored_bytes = source->bytes;
    model->is_unpacked = *model_quant_method(source);
    TRY(refuse_unread_stacks(source));
    TRY(model_check_readable(source));
    for (size_t i = 0; i < source->module_count; i++)
        TRY(add_module(view, &source->modules[i]));
    for (size_t i = 0; i < source->tensor_count; i++)
        if (source->tensors[i].module < 0)
            TRY(dense_view_add(view, source->tensors[i]));
    TRY(model_sort_tensors(model));
    return restack_experts(view);
}

void dense_view_close(dense_view *view) {
    unload(view);
    for (size_t i = 0; i < view->allocation_count; i++)
        free(view->allocations[i]);
    free((void *)view->allocations);
    free(view->model.tensors);
}
