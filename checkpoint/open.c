/* Opening a checkpoint: its shards, then its architecture, then its quantized modules. */
#include "checkpoint/model/architecture.h"
#include "checkpoint/safetensors/folder.h"
#include "checkpoint/safetensors/safetensors.h"
#include "checkpoint/schemes/modules.h"
#include "checkpoint/schemes/scheme.h"

static kbit_status read_model(kbit_checkpoint *model, const char *path) {
    TRY(format_text(&model->path, "%s", path));
    model->is_folder = path_kind_of(path) == PATH_FOLDER;
    if (model->is_folder) {
        TRY(model_read_folder(model));
    } else {
        char *shard;
        TRY(format_text(&shard, "%s", path));
        TRY(safetensors_add_shard(model, shard));
        TRY(model_sort_tensors(model));
    }
    TRY(model_identify_architecture(model));
    return model_find_modules(model);
}

kbit_status kbit_checkpoint_open(const char *path, kbit_checkpoint **checkpoint) {
    REQUIRE(checkpoint);
    *checkpoint = NULL;
    REQUIRE(path);
    kbit_checkpoint *model = calloc(1, sizeof *model);
    if (!model)
        return OUT_OF_MEMORY();
    const kbit_status status = read_model(model, path);
    if (status == KBIT_OK)
        *checkpoint = model;
    else
        kbit_checkpoint_close(model);
    return status;
}

void kbit_checkpoint_close(kbit_checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    model_drop_modules(checkpoint, 0);
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        free(checkpoint->tensors[i].shape);
    for (size_t i = 0; i < checkpoint->shard_count; i++)
        free(checkpoint->shards[i].path);
    free(checkpoint->modules);
    free(checkpoint->refusal);
    free(checkpoint->tensors);
    free(checkpoint->shards);
    free(checkpoint->metadata_entries);
    architecture_free(checkpoint->architecture);
    json_decref(checkpoint->vocabulary);
    json_decref(checkpoint->metadata);
    json_decref(checkpoint->config);
    json_text_free(&checkpoint->config_text);
    free(checkpoint->config_path);
    free(checkpoint->index_path);
    free(checkpoint->path);
    free(checkpoint);
}
