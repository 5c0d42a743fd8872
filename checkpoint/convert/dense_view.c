#include "checkpoint/convert/dense_view.h"

#include "checkpoint/convert/restack.h"
#include "checkpoint/convert/transpose.h"
#include "checkpoint/model/architecture.h"
#include "checkpoint/schemes/flat_stack.h"

typedef struct {
    derivation reader; /* first, so that it leads back here */
    dense_view *view;
    const stored_tensor *codes; /* of a bitsandbytes module; or else `packed` serves */
    packed_module packed;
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
    packed_values_free(&view->packed);
    row_reader_close(&view->rows);
    view->rows = (row_reader){0};
    view->loaded = NULL;
}

static kbit_status load(const decoded_module *module) {
    dense_view *view = module->view;
    if (view->loaded == &module->reader)
        return KBIT_OK;
    unload(view);
    TRY(module->codes
            ? row_reader_open(&view->rows, view->source, module->codes, false, view->device)
            : packed_load(&module->packed, &view->packed));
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
                             reader.columns, row_reader_count(&reader, row), rows, dtype);
    }
    free(panel);
    return status;
}

static kbit_status read_bnb_rows(const derivation *self, int64_t first, int64_t rows,
                                 kbit_dtype dtype, void *dst) {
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

/* Returns how many rows it decoded, which is fewer than `rows` at the end of an expert. */
static int64_t decode_panel(const decoded_module *module, int64_t first, int64_t rows,
                            float *panel) {
    const packed_module *packed = &module->packed;
    const packed_values *values = &module->view->packed;
    if (!module->transposed) {
        for (int64_t row = 0; row < rows; row++)
            packed_decode(packed, values, first + row, 0, packed->k, panel + row * packed->k, 1);
        return rows;
    }
    const int64_t n = packed->experts ? packed->n / packed->experts : packed->n;
    const int64_t input = first % packed->k;
    rows = (int64_t)smaller(rows, packed->k - input);
    for (int64_t output = 0; output < n; output++)
        packed_decode(packed, values, first / packed->k * n + output, input, rows, panel + output,
                      n);
    return rows;
}

static kbit_status read_packed_rows(const derivation *self, int64_t first, int64_t rows,
                                    kbit_dtype dtype, void *dst) {
    /* Few enough rows that a transposed panel is written within the cache. */
    enum { PANEL_ROWS = 64 };
    const decoded_module *module = (const decoded_module *)self;
    TRY(load(module));
    const int64_t columns = module->shape[2];
    const int64_t step = (int64_t)smaller(PANEL_ROWS, rows_per_chunk(columns));
    float *panel = malloc(step * columns * sizeof *panel);
    kbit_status status = panel ? KBIT_OK : OUT_OF_MEMORY();
    for (int64_t done = 0, count; status == KBIT_OK && done < rows; done += count) {
        count = decode_panel(module, first + done, (int64_t)smaller(step, rows - done), panel);
        status = kbit_convert((char *)dst + done * columns * kbit_dtype_size(dtype), dtype, panel,
                              KBIT_F32, count * columns);
    }
    free(panel);
    return status;
}

static kbit_status add_bnb_module(dense_view *view, const stored_module *stored) {
    decoded_module *module = dense_view_alloc(view, sizeof *module);
    if (!module)
        return OUT_OF_MEMORY();
    if (stored->rank == 0)
        return MALFORMED("%s: module '%s' has no shape", view->source->path, stored->name);
    const bool transposed = stored->is_transposed || is_conv1d(view->source, stored->codes);
    *module = (decoded_module){
        .reader = {read_bnb_rows},
        .view = view,
        .codes = stored->codes,
        .transposed = transposed,
        .shape = {stored->shape[0], stored->k, transposed ? stored->shape[stored->rank - 2] : 0}};
    const char *name =
        ends_with(stored->codes->name, WEIGHT_SUFFIX) ? stored->codes->name : stored->name;
    int64_t *shape = transposed ? module->shape + 3 - stored->rank : stored->shape;
    return dense_view_add(view, derived_tensor(stored->codes, name, stored->dtype, shape,
                                               stored->rank, &module->reader));
}

static kbit_status add_packed_module(dense_view *view, const packed_module *packed) {
    decoded_module *module = dense_view_alloc(view, sizeof *module);
    const char *name = dense_view_name(view, packed->stem, packed->stem_length,
                                       packed->experts ? "" : WEIGHT_SUFFIX);
    if (!module || !name)
        return OUT_OF_MEMORY();
    const bool transposed =
        packed->experts ||
        is_conv1d(view->source, &(stored_tensor){.name = name, .rank = 2, .module = -1});
    const int64_t n = packed->experts ? packed->n / packed->experts : packed->n;
    *module = (decoded_module){
        .reader = {read_packed_rows},
        .view = view,
        .packed = *packed,
        .transposed = transposed,
        .shape = {packed->experts, transposed ? packed->k : n, transposed ? n : packed->k}};
    const int rank = packed->experts ? 3 : 2;
    return dense_view_add(view, derived_tensor(packed->codes, name, view->source->dtype,
                                               module->shape + 3 - rank, rank, &module->reader));
}

static kbit_status add_packed_modules(dense_view *view, bool *claimed) {
    const kbit_checkpoint *source = view->source;
    const json_t *settings = json_object_get(source->config, QUANTIZATION_KEY);
    packed_recogniser *recognise;
    TRY(packed_recogniser_for(source, &recognise));
    for (size_t i = 0; recognise && i < source->tensor_count; i++) {
        packed_module module = {.model = source, .claimed = claimed};
        TRY(recognise(&module, &source->tensors[i], settings));
        if (!module.codes)
            continue;
        claimed[i] = true;
        TRY(add_packed_module(view, &module));
    }
    if (!recognise || view->model.tensor_count)
        return KBIT_OK;
    /* With no tensor claimed, the source's own may name the form that it has instead. */
    TRY(refuse_stray_parts(source));
    return NOT_READ(&(packed_module){.model = source}, "%s", "any of its tensors as such");
}

kbit_status dense_view_open(dense_view *view, const kbit_checkpoint *source, kbit_device *device) {
    *view = (dense_view){.model = *source, .source = source, .device = device};
    kbit_checkpoint *model = &view->model;
    model->tensors = NULL;
    model->modules = NULL;
    model->tensor_count = model->module_count = model->bytes = 0;
    model->stored_bytes = source->bytes;
    model->is_unpacked = *model_quant_method(source);
    bool *claimed = dense_view_alloc(view, source->tensor_count + 1);
    if (!claimed)
        return OUT_OF_MEMORY();
    TRY(refuse_unread_stacks(source));
    TRY(add_packed_modules(view, claimed));
    for (size_t i = 0; i < source->module_count; i++)
        TRY(add_bnb_module(view, &source->modules[i]));
    for (size_t i = 0; i < source->tensor_count; i++)
        if (!claimed[i] && source->tensors[i].module < 0)
            TRY(dense_view_add(view, source->tensors[i]));
    /* Beside bitsandbytes' modules, tensors of unknown kinds pass through. */
    TRY(source->module_count ? KBIT_OK : refuse_stray_parts(model));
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
