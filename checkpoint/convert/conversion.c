#include "checkpoint/convert/conversion.h"

#include "checkpoint/convert/side_files.h"
#include "checkpoint/model/architecture.h"
#include "checkpoint/schemes/config.h"

/* What lasts from one shard to the next. */
typedef struct {
    const stored_tensor **order; /* the source's tensors, as they lie in its files */
    json_t *metadata;
    text_buffer index;
    uint64_t bytes_written;
    bool has_entries;
} shard_walk;

kbit_status conversion_progress(const conversion *job, const char *item, uint64_t bytes) {
    return output_progress(&job->output, item, job->bytes_done + bytes);
}

kbit_status conversion_copy_tensor(conversion *job, const stored_tensor *tensor) {
    for (uint64_t done = 0; done < tensor->bytes; done += CHUNK_BYTES) {
        const size_t size = smaller(tensor->bytes - done, CHUNK_BYTES);
        TRY(model_read(job->source, tensor, done, size, job->chunk));
        TRY(shard_writer_append(&job->writer, job->chunk, size));
        TRY(conversion_progress(job, tensor->name, done + size));
    }
    return KBIT_OK;
}

kbit_status conversion_download(conversion *job, const void *device_bytes, size_t size) {
    for (size_t done = 0; done < size; done += CHUNK_BYTES) {
        const size_t part = smaller(size - done, CHUNK_BYTES);
        TRY(kbit_download(job->device, job->chunk, (const char *)device_bytes + done, part, NULL));
        TRY(shard_writer_append(&job->writer, job->chunk, part));
    }
    return KBIT_OK;
}

static void add_to_index(shard_walk *walk, const shard_writer *writer, const char *shard) {
    for (size_t i = 0; i < writer->count; i++) {
        text_add(&walk->index, walk->has_entries ? ",\n    " : "\n    ");
        text_add_quoted(&walk->index, writer->tensors[i].name);
        text_add(&walk->index, ": ");
        text_add_quoted(&walk->index, shard);
        walk->has_entries = true;
    }
    walk->bytes_written += writer->data_bytes;
}

/* A shard that held only scales has nothing left once they are applied, and is not written. */
static kbit_status convert_shard(conversion *job, shard_walk *walk, size_t first, size_t end) {
    const char *name = path_name(job->source->shards[walk->order[first]->shard].path);
    for (size_t i = first; i < end; i++)
        TRY(job->declare(job, walk->order[i]));
    if (job->writer.count)
        TRY(shard_writer_start(&job->writer, &job->output, name, walk->metadata));
    for (size_t i = first; i < end; i++) {
        TRY(conversion_progress(job, walk->order[i]->name, 0));
        TRY(job->write(job, walk->order[i]));
        job->bytes_done += walk->order[i]->bytes;
    }
    if (job->source->index_path)
        add_to_index(walk, &job->writer, name);
    return job->writer.count ? shard_writer_finish(&job->writer) : KBIT_OK;
}

static int compare_places(const void *left, const void *right) {
    const stored_tensor *a = *(const stored_tensor *const *)left;
    const stored_tensor *b = *(const stored_tensor *const *)right;
    if (a->shard != b->shard)
        return a->shard - b->shard;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return strcmp(a->name, b->name);
}

static kbit_status make_metadata(const conversion *job, json_t *metadata) {
    /* Older releases of transformers refuse a file without a format. */
    if (json_object_set_new(metadata, "format", json_string("pt")) != 0 ||
        (job->source->metadata && json_object_update(metadata, job->source->metadata) != 0))
        return OUT_OF_MEMORY();
    json_object_del(metadata, CONV1D_METADATA_KEY);
    if (job->mark_conv1d && json_object_set_new(metadata, CONV1D_METADATA_KEY, json_string("true")))
        return OUT_OF_MEMORY();
    return KBIT_OK;
}

static kbit_status walk_shards(conversion *job, shard_walk *walk) {
    const kbit_checkpoint *source = job->source;
    TRY(make_metadata(job, walk->metadata));
    for (size_t i = 0; i < source->tensor_count; i++)
        walk->order[i] = &source->tensors[i];
    qsort(walk->order, source->tensor_count, sizeof(const stored_tensor *), compare_places);
    text_add(&walk->index, "{\n  \"weight_map\": {");
    for (size_t first = 0, end = 0; first < source->tensor_count; first = end) {
        while (end < source->tensor_count && walk->order[end]->shard == walk->order[first]->shard)
            end++;
        const kbit_status status = convert_shard(job, walk, first, end);
        shard_writer_free(&job->writer);
        TRY(status);
    }
    if (!source->index_path)
        return KBIT_OK;
    text_add(&walk->index, "\n  },\n  \"metadata\": {\n    \"total_size\": ");
    text_add_number(&walk->index, walk->bytes_written);
    text_add(&walk->index, "\n  }\n}\n");
    TRY(text_status(&walk->index));
    return output_write_file(&job->output, path_name(source->index_path), walk->index.bytes,
                             walk->index.size);
}

static kbit_status write_shards(conversion *job) {
    shard_walk walk = {.order = calloc(job->source->tensor_count + 1, sizeof(stored_tensor *)),
                       .metadata = json_object()};
    const kbit_status status =
        walk.order && walk.metadata ? walk_shards(job, &walk) : OUT_OF_MEMORY();
    free(walk.index.bytes);
    json_decref(walk.metadata);
    free(walk.order);
    return status;
}

/* config.json may name weights that lay in a sub-folder, or that were not there. */
static kbit_status name_weights_in_config(conversion *job) {
    const kbit_checkpoint *source = job->source;
    const char *named = json_text_of(source->config, WEIGHTS_NAME_KEY);
    const char *written = path_name(source->index_path ? source->index_path : source->shards->path);
    if (!*named || same_text(named, written))
        return KBIT_OK;
    const bool is_standard = same_text(written, SINGLE_FILE_NAME) || same_text(written, INDEX_NAME);
    json_t *value = is_standard ? json_null() : json_string(written);
    return json_object_set_new(job->config_changes, WEIGHTS_NAME_KEY, value) ? OUT_OF_MEMORY()
                                                                             : KBIT_OK;
}

static kbit_status write_config(conversion *job) {
    TRY(name_weights_in_config(job));
    text_buffer text = {0};
    kbit_status status = config_rewrite(job->source, job->config_changes, &text);
    if (status == KBIT_OK)
        status = output_write_file(&job->output, CONFIG_NAME, text.bytes, text.size);
    free(text.bytes);
    return status;
}

/* Catches a result past the reader's limits, or a new name that the source already had. */
static kbit_status check_readable(const staged_output *output) {
    kbit_checkpoint *written;
    const kbit_status status = kbit_checkpoint_open(output->staged, &written);
    if (status != KBIT_OK)
        return kbit_set_error(status, "%s would not be valid: %s", output->path, kbit_last_error());
    kbit_checkpoint_close(written);
    return KBIT_OK;
}

static kbit_status write_output(conversion *job, const kbit_destination *destination) {
    if (job->source->is_folder && starts_with(path_name(job->source->shards->path), ADAPTER_STEM))
        return FAIL(KBIT_ERROR_ARGUMENT,
                    "%s is a peft adapter, not a model: add it to its base model with `kbit "
                    "dequantize BASE DST --merge-lora %s`",
                    job->source->path, job->source->path);
    TRY(output_open(&job->output, destination, job->source, job->adapter));
    if (job->source->is_folder)
        TRY(copy_side_files(job->source, job->tokenizer_folder, &job->output, job->chunk));
    TRY(write_shards(job));
    if (job->source->config)
        TRY(write_config(job));
    TRY(check_readable(&job->output));
    TRY(conversion_progress(job, job->output.path, 0));
    return output_commit(&job->output);
}

kbit_status conversion_run(conversion *job, const kbit_destination *destination) {
    job->chunk = malloc(CHUNK_BYTES);
    const kbit_status status = job->chunk ? write_output(job, destination) : OUT_OF_MEMORY();
    output_close(&job->output);
    free(job->chunk);
    return status;
}
