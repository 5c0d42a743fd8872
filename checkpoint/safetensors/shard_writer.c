#include "checkpoint/safetensors/shard_writer.h"

#include "checkpoint/json/text_buffer.h"

enum { WIDEST_TYPE_BYTES = 8 };

kbit_status shard_writer_declare(shard_writer *writer, const char *stem, size_t length,
                                 const char *suffix, const char *type, const int64_t *shape,
                                 int rank) {
    TRY(grow_array(&writer->tensors, writer->count, sizeof *writer->tensors));
    planned_tensor *tensor = &writer->tensors[writer->count++];
    *tensor = (planned_tensor){.shape = calloc(rank + 1, sizeof *shape),
                               .type = type,
                               .rank = rank,
                               .bytes = safetensors_type_size(type)};
    if (!tensor->shape)
        return OUT_OF_MEMORY();
    for (int i = 0; i < rank; i++) {
        tensor->shape[i] = shape[i];
        tensor->bytes *= (uint64_t)shape[i];
    }
    return format_text(&tensor->name, "%.*s%s", (int)length, stem, suffix);
}

kbit_status shard_writer_declare_copy(shard_writer *writer, const stored_tensor *tensor) {
    TRY(shard_writer_declare(writer, tensor->name, strlen(tensor->name), "", tensor->type,
                             tensor->shape, tensor->rank));
    writer->tensors[writer->count - 1].bytes = tensor->bytes;
    return KBIT_OK;
}

static void add_entry(text_buffer *header, const planned_tensor *tensor) {
    text_add_quoted(header, tensor->name);
    text_add(header, ":{\"dtype\":");
    text_add_quoted(header, tensor->type);
    text_add(header, ",\"shape\":[");
    for (int i = 0; i < tensor->rank; i++) {
        text_add(header, i ? "," : "");
        text_add_number(header, (uint64_t)tensor->shape[i]);
    }
    text_add(header, "],\"data_offsets\":[");
    text_add_number(header, tensor->offset);
    text_add(header, ",");
    text_add_number(header, tensor->offset + tensor->bytes);
    text_add(header, "]}");
}

/* Wider types come first, so that each tensor is aligned for a reader that maps the file. */
static void lay_out(shard_writer *writer, const json_t *metadata, text_buffer *header) {
    text_add(header, "{\"" METADATA_KEY "\":");
    text_add_json(header, metadata, JSON_COMPACT);
    for (int width = WIDEST_TYPE_BYTES; width >= 0; width--)
        for (size_t i = 0; i < writer->count; i++) {
            planned_tensor *tensor = &writer->tensors[i];
            if (safetensors_type_size(tensor->type) != (size_t)width)
                continue;
            tensor->offset = writer->data_bytes;
            writer->data_bytes += tensor->bytes;
            text_add(header, ",");
            add_entry(header, tensor);
        }
    text_add(header, "}");
    while (!header->failed && header->size % WIDEST_TYPE_BYTES)
        text_add(header, " ");
}

static kbit_status write_header(shard_writer *writer, staged_output *output, const char *name,
                                const text_buffer *header) {
    TRY(text_status(header));
    writer->data_start = HEADER_LENGTH_BYTES + header->size;
    TRY(output_create_file(output, name, writer->data_start + writer->data_bytes, &writer->file));
    writer->started = true;
    unsigned char length[HEADER_LENGTH_BYTES];
    for (size_t i = 0; i < sizeof length; i++)
        length[i] = (unsigned char)((uint64_t)header->size >> 8 * i);
    TRY(file_write(&writer->file, 0, length, sizeof length));
    return file_write(&writer->file, sizeof length, header->bytes, header->size);
}

static void pass_full_tensors(shard_writer *writer) {
    while (writer->current < writer->count &&
           writer->filled == writer->tensors[writer->current].bytes) {
        writer->current++;
        writer->filled = 0;
    }
}

kbit_status shard_writer_start(shard_writer *writer, staged_output *output, const char *name,
                               const json_t *metadata) {
    text_buffer header = {0};
    lay_out(writer, metadata, &header);
    const kbit_status status = write_header(writer, output, name, &header);
    free(header.bytes);
    pass_full_tensors(writer);
    return status;
}

static kbit_status mismatch(const shard_writer *writer) {
    return FAIL(KBIT_ERROR_IO, "the data of %s does not match its header", writer->file.path);
}

kbit_status shard_writer_append(shard_writer *writer, const void *bytes, size_t size) {
    if (size == 0)
        return KBIT_OK;
    const planned_tensor *tensor = &writer->tensors[writer->current];
    if (writer->current == writer->count || size > tensor->bytes - writer->filled)
        return mismatch(writer);
    TRY(file_write(&writer->file, writer->data_start + tensor->offset + writer->filled, bytes,
                   size));
    writer->filled += size;
    pass_full_tensors(writer);
    return KBIT_OK;
}

kbit_status shard_writer_finish(shard_writer *writer) {
    return writer->current == writer->count ? file_finish(&writer->file) : mismatch(writer);
}

void shard_writer_free(shard_writer *writer) {
    if (writer->started)
        file_close(&writer->file);
    for (size_t i = 0; i < writer->count; i++) {
        free(writer->tensors[i].name);
        free(writer->tensors[i].shape);
    }
    free(writer->tensors);
    *writer = (shard_writer){0};
}
