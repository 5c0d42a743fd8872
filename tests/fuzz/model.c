#include "tests/fuzz/model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

kbit_device *cpu_device(void) {
    static kbit_context *context;
    static kbit_device *device;
    if (!context)
        EXPECT(!kbit_context_create(KBIT_ARGS(kbit_context_options, .num_threads = 1), &context) &&
               !kbit_device_open(context, "cpu", &device));
    return device;
}

void write_framed(const char *name, const char *header, const void *data, size_t size) {
    const uint64_t length = strlen(header);
    char *file = malloc(sizeof length + length + size);
    EXPECT(file);
    memcpy(mempcpy(mempcpy(file, &length, sizeof length), header, length), data, size);
    scratch_write(name, file, sizeof length + length + size);
    free(file);
}

void write_tensors(const char *name, const sample_tensor *tensors) {
    char *header, *data;
    size_t header_size, size = 0;
    FILE *header_stream = open_memstream(&header, &header_size);
    FILE *data_stream = open_memstream(&data, &size);
    for (const sample_tensor *tensor = tensors; tensor->name; tensor++) {
        const size_t bytes = tensor->value_bytes * tensor->rows * tensor->columns;
        fprintf(header_stream,
                "%c\"%s\":{\"dtype\":\"%s\",\"shape\":[%zu,%zu],\"data_offsets\":[%zu,%zu]}",
                tensor == tensors ? '{' : ',', tensor->name, tensor->type, tensor->rows,
                tensor->columns, size, size + bytes);
        void *zeros = calloc(bytes + 1, 1);
        fwrite(tensor->data ? tensor->data : zeros, 1, bytes, data_stream);
        fflush(data_stream);
        free(zeros);
    }
    fputc('}', header_stream);
    EXPECT(fclose(header_stream) == 0 && fclose(data_stream) == 0);
    write_framed(name, header, data, size);
    free(header);
    free(data);
}

static kbit_checkpoint_info info_of(const kbit_checkpoint *model) {
    kbit_checkpoint_info info = {.struct_size = sizeof info};
    EXPECT(kbit_checkpoint_get_info(model, &info) == KBIT_OK);
    return info;
}

bool convert_model(const kbit_checkpoint *model, const char *adapter) {
    const scratch_path out = in_scratch("out");
    const kbit_destination *destination = KBIT_ARGS(kbit_destination, .path = out.text);
    const kbit_dequantize_options *options =
        KBIT_ARGS(kbit_dequantize_options, .lora_adapter = adapter);
    const bool written =
        accepted(adapter || info_of(model).module_count
                     ? kbit_checkpoint_dequantize(model, cpu_device(), destination, options)
                     : kbit_checkpoint_quantize(model, cpu_device(), destination, NULL));
    EXPECT(written == (access(out.text, F_OK) == 0));
    EXPECT(access(in_scratch(".out.kbit-partial").text, F_OK) != 0);
    scratch_remove("out");
    return written;
}

static uint64_t read_tensor(const kbit_checkpoint *model, int64_t number) {
    kbit_tensor_info tensor = {.struct_size = sizeof tensor};
    EXPECT(kbit_checkpoint_get_tensor(model, number, &tensor) == KBIT_OK);
    EXPECT(kbit_checkpoint_find_tensor(model, tensor.name) == number);
    EXPECT(!tensor.dtype || tensor.bytes == tensor.count * kbit_dtype_size(tensor.dtype));
    void *bytes = malloc(tensor.bytes + 1);
    EXPECT(kbit_checkpoint_read_tensor(model, number, 0, tensor.bytes, bytes) == KBIT_OK);
    free(bytes);
    kbit_comparison sums = {.struct_size = sizeof sums};
    accepted(kbit_checkpoint_compare(model, number, model, cpu_device(), &sums));
    return tensor.bytes;
}

kbit_checkpoint *use_model(const char *name) {
    kbit_checkpoint *model;
    input_was_accepted = accepted(kbit_checkpoint_open(in_scratch(name).text, &model));
    if (!input_was_accepted)
        return NULL;
    const kbit_checkpoint_info info = info_of(model);
    uint64_t bytes = 0;
    for (int64_t i = 0; i < info.tensor_count; i++)
        bytes += read_tensor(model, i);
    EXPECT(bytes == info.bytes);
    for (int64_t i = 0; i < info.metadata_count; i++) {
        const char *key, *value;
        EXPECT(kbit_checkpoint_get_metadata(model, i, &key, &value) == KBIT_OK);
        EXPECT(kbit_checkpoint_find_metadata(model, key) == value);
    }
    convert_model(model, NULL);
    return model;
}
