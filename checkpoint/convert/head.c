#include "checkpoint/convert/head.h"

#include "checkpoint/model/architecture.h"
#include "checkpoint/schemes/config.h"

#define TIE_KEY "tie_word_embeddings"

static kbit_status copy_embeddings(dense_view *view) {
    kbit_checkpoint *model = &view->model;
    const architecture *known = model->architecture;
    const stored_tensor *embeddings = tied_embeddings(model);
    if (!embeddings)
        return MALFORMED("%s stores neither '%s' nor '%s', to which it may be tied", model->path,
                         known->heads, known->tied_to);
    stored_tensor head = *embeddings;
    head.name = dense_view_name(view, known->heads, strlen(known->heads), WEIGHT_SUFFIX);
    TRY(head.name ? dense_view_add(view, head) : OUT_OF_MEMORY());
    return model_sort_tensors(model);
}

kbit_status untie_head(dense_view *view, json_t *config_changes) {
    const kbit_checkpoint *model = &view->model;
    const architecture *known = model->architecture;
    bool is_stored = false;
    for (size_t i = 0; i < model->tensor_count; i++)
        is_stored = is_stored || is_output_head(model, &model->tensors[i]);
    if (known && *known->tied_to) {
        TRY(is_stored ? KBIT_OK : copy_embeddings(view));
        return config_change(model, config_changes, TIE_KEY, json_false());
    }
    if (!is_stored && !(known && *known->heads))
        return FAIL(KBIT_ERROR_ARGUMENT, "%s has no output head to quantize", model->path);
    if (is_stored && (!model->config || json_is_false(json_object_get(model->config, TIE_KEY))))
        return KBIT_OK;
    return FAIL(KBIT_ERROR_UNSUPPORTED,
                "%s: the head cannot be quantized, since " TIE_KEY " is not false, and it may tie "
                "more than the head",
                model->path);
}
