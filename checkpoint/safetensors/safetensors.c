#include "checkpoint/safetensors/safetensors.h"

#include "checkpoint/support/foreign.h"

enum { MAX_TYPE_BYTES = 32 };

static const struct {
    const char *name;
    unsigned size;
    kbit_dtype dtype;
} types[] = {
    {"F32", 4, KBIT_F32}, {"F16", 2, KBIT_F16}, {"BF16", 2, KBIT_BF16}, {"F64", 8, 0},
    {"U8", 1, 0},         {"I8", 1, 0},         {"U16", 2, 0},          {"I16", 2, 0},
    {"U32", 4, 0},        {"I32", 4, 0},        {"U64", 8, 0},          {"I64", 8, 0},
    {"BOOL", 1, 0},       {"F8_E4M3", 1, 0},    {"F8_E5M2", 1, 0},      {"C64", 8, 0},
};

size_t safetensors_type_size(const char *type) {
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (same_text(types[i].name, type))
            return types[i].size;
    return 0;
}

const char *safetensors_type_of(kbit_dtype dtype) {
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i].dtype == dtype)
            return types[i].name;
    return "";
}

static kbit_dtype dtype_of(const char *type) {
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (same_text(types[i].name, type))
            return types[i].dtype;
    return 0;
}

typedef struct {
    kbit_checkpoint *model;
    const open_file *file;
    json_text header;
    uint64_t data_start;
} header_reader;

static kbit_status keep_metadata(header_reader *reader, json_t *metadata) {
    if (json_is_null(metadata))
        return KBIT_OK;
    if (!json_is_object(metadata))
        return MALFORMED("%s: its metadata is not an object", reader->file->path);
    const char *key;
    json_t *value;
    json_object_foreach(metadata, key, value) {
        if (!json_is_string(value))
            return MALFORMED("%s: the metadata under '%s' is not text", reader->file->path, key);
    }
    kbit_checkpoint *model = reader->model;
    if (model->shard_count > 1 || model->metadata)
        return KBIT_OK;
    metadata_entry *entry = calloc(json_object_size(metadata) + 1, sizeof *entry);
    if (!entry)
        return OUT_OF_MEMORY();
    model->metadata = json_incref(metadata);
    model->metadata_entries = entry;
    json_object_foreach(metadata, key, value) {
        *entry++ = (metadata_entry){key, json_string_value(value)};
    }
    return KBIT_OK;
}

/* Appends a copy of `tensor` that owns its shape and strings. */
static kbit_status keep_tensor(header_reader *reader, stored_tensor tensor) {
    kbit_checkpoint *model = reader->model;
    const size_t shape_bytes = tensor.rank * sizeof *tensor.shape;
    const size_t name_bytes = strlen(tensor.name) + 1;
    const size_t type_bytes = strlen(tensor.type) + 1;
    model->name_bytes += shape_bytes + name_bytes;
    if (model->tensor_count == MAX_TENSORS || model->name_bytes > MAX_JSON_BYTES)
        return MALFORMED("%s has more than %d tensors, or %d MiB of names and shapes", model->path,
                         MAX_TENSORS, MAX_JSON_BYTES >> 20);
    TRY(grow_array(&model->tensors, model->tensor_count, sizeof *model->tensors));
    void *block = malloc(shape_bytes + name_bytes + type_bytes);
    if (!block)
        return OUT_OF_MEMORY();
    char *strings = (char *)block + shape_bytes;
    tensor.shape = memcpy(block, tensor.shape, shape_bytes);
    tensor.name = memcpy(strings, tensor.name, name_bytes);
    tensor.type = memcpy(strings + name_bytes, tensor.type, type_bytes);
    model->tensors[model->tensor_count++] = tensor;
    model->bytes += tensor.bytes;
    return KBIT_OK;
}

static kbit_status read_tensor(header_reader *reader, const char *name, const json_t *entry) {
    const char *path = reader->file->path;
    if (strlen(name) > MAX_NAME_BYTES)
        return MALFORMED("%s: a tensor's name is longer than %d bytes", path, MAX_NAME_BYTES);
    int64_t shape[MAX_RANK];
    stored_tensor tensor = {.name = name,
                            .type = json_text_of(entry, "dtype"),
                            .shape = shape,
                            .shard = (int)reader->model->shard_count - 1,
                            .module = -1};
    if (!*tensor.type || strlen(tensor.type) > MAX_TYPE_BYTES)
        return MALFORMED("%s: tensor '%s' has no valid dtype", path, name);
    if (!json_to_shape(json_object_get(entry, "shape"), shape, &tensor.rank, &tensor.count))
        return MALFORMED("%s: the shape of tensor '%s' overflows, or is no list of up to %d sizes",
                         path, name, MAX_RANK);
    const json_t *offsets = json_object_get(entry, "data_offsets");
    const json_int_t start = json_integer_value(json_array_get(offsets, 0));
    const json_int_t end = json_integer_value(json_array_get(offsets, 1));
    if (json_array_size(offsets) != 2 || !json_is_integer(json_array_get(offsets, 0)) ||
        !json_is_integer(json_array_get(offsets, 1)) || start < 0 || end < start)
        return MALFORMED("%s: tensor '%s' has no valid data_offsets", path, name);
    tensor.dtype = dtype_of(tensor.type);
    tensor.offset = reader->data_start + (uint64_t)start;
    tensor.bytes = (uint64_t)(end - start);
    const uint64_t size = safetensors_type_size(tensor.type);
    if (size && tensor.bytes != size * (uint64_t)tensor.count)
        return MALFORMED("%s: tensor '%s' has %llu bytes, but its shape holds %lld values of %s",
                         path, name, (unsigned long long)tensor.bytes, (long long)tensor.count,
                         tensor.type);
    if (tensor.offset + tensor.bytes > reader->file->stamp.size)
        return MALFORMED("%s is cut short: it has %llu bytes, and tensor '%s' ends at %llu", path,
                         (unsigned long long)reader->file->stamp.size, name,
                         (unsigned long long)(tensor.offset + tensor.bytes));
    return keep_tensor(reader, tensor);
}

static kbit_status read_entry(void *user, const char *key, const json_member *member) {
    header_reader *reader = user;
    json_t *entry;
    TRY(json_text_decode(&reader->header, member->value, &entry));
    const kbit_status status = same_text(key, METADATA_KEY) ? keep_metadata(reader, entry)
                                                            : read_tensor(reader, key, entry);
    json_decref(entry);
    return status;
}

static int compare_places(const void *left, const void *right) {
    const stored_tensor *a = left;
    const stored_tensor *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

/* The tensors from `first` on must cover the data exactly. */
static kbit_status check_coverage(const header_reader *reader, size_t first) {
    kbit_checkpoint *model = reader->model;
    if (model->tensor_count > first)
        qsort(model->tensors + first, model->tensor_count - first, sizeof *model->tensors,
              compare_places);
    uint64_t covered = reader->data_start;
    for (size_t i = first; i < model->tensor_count; i++) {
        const stored_tensor *tensor = &model->tensors[i];
        if (tensor->offset != covered)
            return MALFORMED("%s: tensor '%s' %s", reader->file->path, tensor->name,
                             tensor->offset < covered ? "overlaps another" : "follows a gap");
        covered += tensor->bytes;
    }
    if (covered != reader->file->stamp.size)
        return MALFORMED("%s has %llu bytes after its last tensor", reader->file->path,
                         (unsigned long long)(reader->file->stamp.size - covered));
    return KBIT_OK;
}

static kbit_status read_header_length(const open_file *file, uint64_t *length) {
    char start[SIGNATURE_BYTES] = {0};
    const size_t known = smaller(sizeof start, file->stamp.size);
    TRY(file_read(file, 0, known, start));
    *length = 0;
    for (int i = HEADER_LENGTH_BYTES - 1; i >= 0; i--)
        *length = *length << 8 | (unsigned char)start[i];
    const bool whole =
        known >= HEADER_LENGTH_BYTES && *length <= file->stamp.size - HEADER_LENGTH_BYTES;
    if (whole && *length <= MAX_JSON_BYTES)
        return KBIT_OK;
    /* Either brace may be chance: the low byte of a length, or of a GGUF file's tensor count. */
    const bool has_header = start[HEADER_LENGTH_BYTES] == '{';
    if (!has_header || start[0] != '{')
        TRY(refuse_foreign_weights(file->path, start, known));
    if (!has_header && known > HEADER_LENGTH_BYTES)
        return MALFORMED("%s is not a safetensors file", file->path);
    if (*length > MAX_JSON_BYTES)
        return MALFORMED("%s has a header of %llu bytes; the limit is %d MiB", file->path,
                         (unsigned long long)*length, MAX_JSON_BYTES >> 20);
    return MALFORMED("%s is cut short inside its header", file->path);
}

static kbit_status use_header(const open_file *file, uint64_t length,
                              kbit_status (*use)(const json_text *header, void *user), void *user) {
    char *label;
    TRY(format_text(&label, "the header of %s", file->path));
    char *text = malloc(length + 1);
    kbit_status status =
        text ? file_read(file, HEADER_LENGTH_BYTES, length, text) : OUT_OF_MEMORY();
    if (status == KBIT_OK)
        status = use(&(json_text){.label = label, .all = {text, text + length}}, user);
    free(text);
    free(label);
    return status;
}

static kbit_status read_entries(const json_text *header, void *user) {
    header_reader *reader = user;
    reader->header = *header;
    return json_text_each_key(header, header->all, MAX_TENSORS, read_entry, reader);
}

static kbit_status read_header(kbit_checkpoint *model, const open_file *file) {
    uint64_t length;
    TRY(read_header_length(file, &length));
    header_reader reader = {model, file, .data_start = HEADER_LENGTH_BYTES + length};
    const size_t first = model->tensor_count;
    TRY(use_header(file, length, read_entries, &reader));
    return check_coverage(&reader, first);
}

static kbit_status count_entry(void *user, const json_member *member) {
    shard_totals *totals = user;
    static const char metadata[] = "\"" METADATA_KEY "\"";
    const size_t size = member->key.end - member->key.start;
    totals->tensors += size != strlen(metadata) || memcmp(member->key.start, metadata, size) != 0;
    if (totals->tensors > MAX_TENSORS)
        return MALFORMED("%s has more than %d tensors", totals->label, MAX_TENSORS);
    return KBIT_OK;
}

static kbit_status count_entries(const json_text *header, void *totals) {
    return json_text_each_member(header, header->all, MAX_TENSORS, count_entry, totals);
}

static kbit_status survey_header(const open_file *file, shard_totals *totals) {
    uint64_t length;
    TRY(read_header_length(file, &length));
    totals->header_bytes += length;
    if (totals->header_bytes > MAX_ALL_HEADER_BYTES)
        return MALFORMED("%s has more than %d MiB of headers", totals->label,
                         MAX_ALL_HEADER_BYTES >> 20);
    return use_header(file, length, count_entries, totals);
}

kbit_status safetensors_survey(const char *path, shard_totals *totals) {
    open_file file;
    TRY(file_open(path, &file));
    const kbit_status status = survey_header(&file, totals);
    file_close(&file);
    return status;
}

kbit_status safetensors_add_shard(kbit_checkpoint *model, char *path) {
    kbit_status status = grow_array(&model->shards, model->shard_count, sizeof *model->shards);
    if (status != KBIT_OK) {
        free(path);
        return status;
    }
    shard_file *shard = &model->shards[model->shard_count++];
    shard->path = path;
    open_file file;
    TRY(file_open(path, &file));
    shard->stamp = file.stamp;
    status = read_header(model, &file);
    file_close(&file);
    return status;
}
