/* The input's first line is a quantization_config. Each later line is a tensor: its name, type and
 * sizes, and after a "=" some whole numbers, which are repeated as the bits of its values. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/model.h"

enum { MOST_BYTES = 1 << 12, MOST_NUMBERS = 64 };

static size_t size_of_type(const char *type) {
    return strstr(type, "64") ? 8 : strstr(type, "32") ? 4 : strstr(type, "16") ? 2 : 1;
}

static void add_tensor(char *line, FILE *header, FILE *data) {
    char *numbers = strchrnul(line, '=');
    if (*numbers)
        *numbers++ = '\0';
    const char *name = strsep(&line, " ");
    const char *type = strsep(&line, " ");
    if (!line)
        return;
    fprintf(header, "%c\"%s\":{\"dtype\":\"%s\",\"shape\":[", ftell(header) ? ',' : '{', name,
            type);
    const size_t size = size_of_type(type);
    size_t count = 1;
    for (char *end, *at = line;; at = end) {
        const size_t length = strtoul(at, &end, 10) % (MOST_BYTES / size / (count ? count : 1) + 1);
        if (end == at)
            break;
        fprintf(header, "%s%zu", at == line ? "" : ",", length);
        count *= length;
    }
    long long values[MOST_NUMBERS] = {0};
    size_t period = 0;
    for (char *end; period < MOST_NUMBERS; numbers = end, period++) {
        values[period] = strtoll(numbers, &end, 0);
        if (end == numbers)
            break;
    }
    fprintf(header, "],\"data_offsets\":[%ld,%zu]}", ftell(data), ftell(data) + count * size);
    for (size_t i = 0; i < count; i++)
        fwrite(&values[period ? i % period : 0], size, 1, data);
}

static void write_model(const uint8_t *input, size_t size) {
    char *settings = take_text(&input, &size, "\n");
    char *config, *header, *data;
    EXPECT(asprintf(&config, "{\"quantization_config\":%s}", settings) > 0);
    scratch_write("model/config.json", config, strlen(config));
    size_t header_size, data_size;
    FILE *header_stream = open_memstream(&header, &header_size);
    FILE *data_stream = open_memstream(&data, &data_size);
    while (size) {
        char *line = take_text(&input, &size, "\n");
        add_tensor(line, header_stream, data_stream);
        free(line);
    }
    fputc('}', header_stream);
    EXPECT(fclose(header_stream) == 0 && fclose(data_stream) == 0);
    write_framed("model/model.safetensors", header, data, data_size);
    free(settings);
    free(config);
    free(header);
    free(data);
}

/* The backward product with a row of the identity picks that row of the decoded weights. */
static void use_layer(const kbit_layer *layer) {
    const int64_t n = layer->n;
    const int64_t k = layer->k;
    float *weights = calloc(n * k + n + k, sizeof *weights);
    EXPECT(weights);
    float *y = weights + n * k;
    float *x = y + n;
    EXPECT(!kbit_layer_decode(
        layer, KBIT_ARGS(kbit_layer_decode_args, KBIT_F32, .rows = n, .output = weights), NULL));
    bool are_ordinary = true;
    for (int64_t i = 0; i < n * k; i++)
        are_ordinary &= weights[i] == 0 || (fabsf(weights[i]) > 1e-9F && fabsf(weights[i]) < 1e9F);
    y[n - 1] = 1;
    EXPECT(!kbit_layer_backward(
        layer, KBIT_ARGS(kbit_layer_backward_args, KBIT_F32, .m = 1, .dy = y, .dx = x), NULL));
    for (int64_t i = 0; are_ordinary && i < k; i++)
        EXPECT(fabsf(x[i] - weights[(n - 1) * k + i]) <= 1e-5F * fabsf(x[i]));
    EXPECT(!kbit_layer_multiply(
        layer, KBIT_ARGS(kbit_layer_multiply_args, KBIT_F32, .m = 1, .x = x, .y = y), NULL));
    free(weights);
}

static bool use_modules(const kbit_checkpoint *model) {
    kbit_checkpoint_info info = {.struct_size = sizeof info};
    EXPECT(kbit_checkpoint_get_info(model, &info) == KBIT_OK);
    bool all_load = info.module_count > 0;
    for (int64_t i = 0; i < info.module_count; i++) {
        kbit_module_info module = {.struct_size = sizeof module};
        EXPECT(kbit_checkpoint_get_module(model, i, &module) == KBIT_OK);
        if (module.format <= KBIT_FORMAT_INT8)
            continue;
        EXPECT(!*info.refusal);
        const kbit_layer *layer;
        all_load &= accepted(kbit_layer_load(model, i, cpu_device(), KBIT_F32, &layer));
        if (layer)
            use_layer(layer);
        kbit_layer_destroy(layer);
    }
    return all_load;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    write_model(data, size);
    kbit_checkpoint *model = use_model("model");
    input_was_accepted = model && use_modules(model);
    kbit_checkpoint_close(model);
    return 0;
}
