#include <math.h>

#include "checkpoint/convert/row_reader.h"
#include "checkpoint/model/expert_matrices.h"
#include "checkpoint/schemes/modules.h"

static bool holds_weights(const kbit_checkpoint *model, const stored_tensor *tensor) {
    return tensor->module >= 0 ? model->modules[tensor->module].codes == tensor
                               : tensor->dtype != 0;
}

/* The tensor of that name, or the codes of the module whose weights would have it. */
static const stored_tensor *find_weights(const kbit_checkpoint *model, const char *path,
                                         const char *suffix) {
    const stored_module *module = model_module(model, path);
    return module ? module->codes : model_tensor_beside(model, path, strlen(path), suffix);
}

static const stored_tensor *find_counterpart(const kbit_checkpoint *model,
                                             const stored_tensor *tensor,
                                             const kbit_checkpoint *original) {
    module_paths paths;
    module_paths_of(model->architecture ? model : original, tensor, &paths);
    const char *suffix = ends_with(tensor->name, WEIGHT_SUFFIX) ? WEIGHT_SUFFIX : "";
    const stored_tensor *found = NULL;
    for (int i = 0; !found && i < MODULE_PATH_FORMS; i++)
        found = find_weights(original, paths.forms[i], suffix);
    const architecture *known = original->architecture;
    return !found && known && is_module_listed(known->heads, &paths) ? tied_embeddings(original)
                                                                     : found;
}

/* Whether its matrices are [k, n] in a dense model. */
static bool is_turned(const kbit_checkpoint *model, const stored_tensor *tensor) {
    const stored_tensor dense = model_as_dense(model, tensor);
    return (tensor->module >= 0 && model->modules[tensor->module].is_transposed) ||
           is_conv1d(model, &dense);
}

static kbit_status add_errors(const row_reader *readers, float *const *values,
                              kbit_comparison *sums) {
    for (int64_t row = 0; row < readers->rows; row += readers->step) {
        TRY(row_reader_read(&readers[0], row, KBIT_F32, values[0]));
        TRY(row_reader_read(&readers[1], row, KBIT_F32, values[1]));
        const int64_t count = row_reader_count(readers, row) * readers->columns;
        for (int64_t i = 0; i < count; i++) {
            const double original = values[1][i];
            const double error = fabs(values[0][i] - original);
            sums->error_squares += error * error;
            sums->original_squares += original * original;
            sums->max_error = error > sums->max_error ? error : sums->max_error;
        }
    }
    if (isnan(sums->error_squares))
        sums->max_error = NAN;
    return KBIT_OK;
}

static kbit_status compare_rows(const row_reader *readers, kbit_comparison *sums) {
    const row_reader *original = &readers[1];
    if (readers->rows != original->rows || readers->columns != original->columns)
        return MALFORMED(
            "tensor '%s' is %lld x %lld in %s, but %lld x %lld in %s", readers->tensor->name,
            (long long)readers->rows, (long long)readers->columns, readers->model->path,
            (long long)original->rows, (long long)original->columns, original->model->path);
    float *values[] = {row_reader_new_buffer(readers), row_reader_new_buffer(original)};
    const kbit_status status =
        values[0] && values[1] ? add_errors(readers, values, sums) : OUT_OF_MEMORY();
    free(values[0]);
    free(values[1]);
    return status;
}

kbit_status kbit_checkpoint_compare(const kbit_checkpoint *checkpoint, int64_t tensor,
                                    const kbit_checkpoint *original, kbit_device *device,
                                    kbit_comparison *comparison) {
    REQUIRE(checkpoint);
    REQUIRE(original);
    REQUIRE(device);
    TRY(check_number("tensor", tensor, checkpoint->tensor_count));
    const stored_tensor *ours = &checkpoint->tensors[tensor];
    if (!holds_weights(checkpoint, ours))
        return FAIL(KBIT_ERROR_ARGUMENT, "tensor '%s' is not floating-point, nor a module's codes",
                    ours->name);
    const stored_tensor dense = model_as_dense(checkpoint, ours);
    const stored_tensor *theirs = find_counterpart(checkpoint, &dense, original);
    expert_matrix part;
    if (!theirs && find_expert_matrix(original, &dense, &part))
        theirs = &part.tensor;
    if (!theirs || !holds_weights(original, theirs))
        return MALFORMED("%s has no weights named '%s': is it the same model?", original->path,
                         dense.name);
    const bool turned = is_turned(checkpoint, ours) || is_turned(original, theirs);
    row_reader readers[2] = {0};
    kbit_comparison sums = {0};
    kbit_status status =
        row_reader_open(&readers[0], checkpoint, ours, turned && ours->rank >= 2, device);
    if (status == KBIT_OK)
        status =
            row_reader_open(&readers[1], original, theirs, turned && theirs->rank >= 2, device);
    if (status == KBIT_OK)
        status = compare_rows(readers, &sums);
    row_reader_close(&readers[0]);
    row_reader_close(&readers[1]);
    return status == KBIT_OK ? struct_write(comparison, &sums, sizeof sums, "kbit_comparison")
                             : status;
}
