/* Turns the chosen matrices into bitsandbytes' tensors, one at a time. */
#include <math.h>

#include "checkpoint/convert/conversion.h"
#include "checkpoint/convert/head.h"
#include "checkpoint/convert/selection.h"
#include "checkpoint/convert/skip_list.h"
#include "checkpoint/model/device.h"
#include "checkpoint/model/expert_matrices.h"
#include "checkpoint/model/transpose.h"
#include "checkpoint/schemes/bnb4.h"
#include "checkpoint/schemes/bnb8.h"
#include "checkpoint/schemes/config.h"

enum {
    DEFAULT_BLOCK_SIZE = 64,
    ALL_FLAGS = KBIT_QUANTIZE_PLAIN_SCALES | KBIT_QUANTIZE_EXPERTS | KBIT_QUANTIZE_HEAD
};

/* No f32 prints longer. The header fixes a state's length before its offset is known. */
static const double LONGEST_OFFSET = 1.1754943508222875e-38;

typedef struct {
    kbit_quantize_options options;
    bool nested;
    kbit_choice *choices;
} quantizer;

/* One chosen matrix, as [n, k]. */
typedef struct {
    const quantizer *settings;
    const stored_tensor *tensor;
    bool transposed;
    int64_t n, k, blocks, nested_blocks;
} matrix;

typedef kbit_status (*matrix_step)(conversion *job, const matrix *weights);

static kbit_choice choice_of(const conversion *job, const stored_tensor *tensor) {
    const quantizer *settings = job->state;
    return settings->choices[tensor - job->source->tensors];
}

static matrix matrix_of(const conversion *job, const stored_tensor *tensor, bool transposed) {
    const quantizer *settings = job->state;
    const int64_t blocks = ceil_div(tensor->count, settings->options.block_size);
    return (matrix){.settings = settings,
                    .tensor = tensor,
                    .transposed = transposed,
                    .n = tensor->shape[transposed],
                    .k = tensor->shape[!transposed],
                    .blocks = blocks,
                    .nested_blocks = ceil_div(blocks, KBIT_NESTED_BLOCK)};
}

/* A chosen tensor is one matrix, or a stack of experts. */
static kbit_status each_matrix(conversion *job, const stored_tensor *tensor, matrix_step step) {
    stack_layout stack;
    if (!stack_layout_of(job->source, tensor, &stack)) {
        const matrix weights = matrix_of(job, tensor, choice_of(job, tensor) == KBIT_CHOICE_CONV1D);
        return step(job, &weights);
    }
    for (int64_t i = 0; i < stack.count; i++) {
        expert_matrix part;
        expert_matrix_at(job->source, &stack, i, &part);
        const matrix weights = matrix_of(job, &part.tensor, false);
        TRY(step(job, &weights));
        if (job->writer.started)
            TRY(conversion_progress(job, tensor->name, (i + 1) * part.tensor.bytes));
    }
    return KBIT_OK;
}

static void add_state(text_buffer *text, const matrix *weights, double offset) {
    const kbit_quantize_options *options = &weights->settings->options;
    json_t *state = json_pack(
        "{s:s, s:I, s:s, s:[II]}", "quant_type", kbit_format_name(options->format), "blocksize",
        (json_int_t)options->block_size, "dtype", dtype_torch_name(weights->tensor->dtype), "shape",
        (json_int_t)weights->n, (json_int_t)weights->k);
    if (weights->settings->nested) {
        json_t *nested = json_pack("{s:i, s:s, s:f}", "nested_blocksize", KBIT_NESTED_BLOCK,
                                   "nested_dtype", "float32", "nested_offset", offset);
        text->failed |= json_object_update(state, nested) != 0;
        json_decref(nested);
    }
    text_add_json(text, state, 0);
    json_decref(state);
}

static kbit_status measure_state(const matrix *weights, size_t *size) {
    text_buffer text = {0};
    add_state(&text, weights, LONGEST_OFFSET);
    free(text.bytes);
    *size = text.size;
    return text_status(&text);
}

static kbit_status declare_vector(conversion *job, const matrix *weights, const char *suffix,
                                  const char *type, int64_t count) {
    const char *name = weights->tensor->name;
    return shard_writer_declare(&job->writer, name, strlen(name), suffix, type, &count, 1);
}

static kbit_status declare4(conversion *job, const matrix *weights) {
    const quantizer *settings = weights->settings;
    const char *name = weights->tensor->name;
    const int64_t codes[] = {ceil_div(weights->tensor->count, 2), 1};
    TRY(shard_writer_declare(&job->writer, name, strlen(name), "", "U8", codes, 2));
    TRY(declare_vector(job, weights, CODEBOOK_SUFFIX, "F32", CODEBOOK4_SIZE));
    TRY(declare_vector(job, weights, ABSMAX_SUFFIX, settings->nested ? "U8" : "F32",
                       weights->blocks));
    if (settings->nested) {
        TRY(declare_vector(job, weights, NESTED_ABSMAX_SUFFIX, "F32", weights->nested_blocks));
        TRY(declare_vector(job, weights, NESTED_CODEBOOK_SUFFIX, "F32", CODEBOOK8_SIZE));
    }
    size_t size;
    TRY(measure_state(weights, &size));
    return declare_vector(job, weights, bnb4_state_suffix(settings->options.format), "U8",
                          (int64_t)size);
}

static kbit_status declare8(conversion *job, const matrix *weights) {
    const char *name = weights->tensor->name;
    const size_t length = length_without(name, WEIGHT_SUFFIX);
    const int64_t shape[] = {weights->n, weights->k};
    TRY(shard_writer_declare(&job->writer, name, length, WEIGHT_SUFFIX, "I8", shape, 2));
    TRY(shard_writer_declare(&job->writer, name, length, INT8_ABSMAX_SUFFIX, "F32", shape, 1));
    return shard_writer_declare(&job->writer, name, length, INT8_LAYOUT_SUFFIX, "U8", NULL, 0);
}

/* The loader wants such experts apart even where they are left dense. */
static bool is_cut_up(const conversion *job, const stored_tensor *tensor) {
    return choice_of(job, tensor) == KBIT_CHOICE_SKIPPED && has_linear_experts(job->source);
}

static kbit_status declare_dense(conversion *job, const matrix *weights) {
    return shard_writer_declare_copy(&job->writer, weights->tensor);
}

static kbit_status write_dense(conversion *job, const matrix *weights) {
    return conversion_copy_tensor(job, weights->tensor);
}

static kbit_status declare_tensor(conversion *job, const stored_tensor *tensor) {
    const quantizer *settings = job->state;
    if (is_cut_up(job, tensor))
        return each_matrix(job, tensor, declare_dense);
    if (!is_quantized_choice(choice_of(job, tensor)))
        return shard_writer_declare_copy(&job->writer, tensor);
    return each_matrix(job, tensor,
                       settings->options.format == KBIT_FORMAT_INT8 ? declare8 : declare4);
}

static kbit_status refuse_nonfinite(const conversion *job, const stored_tensor *tensor) {
    return MALFORMED("%s: tensor '%s' holds a NaN or an infinity, so it cannot be quantized",
                     job->source->shards[tensor->shard].path, tensor->name);
}

static kbit_status append_codebook(conversion *job, kbit_codebook_id id) {
    int size;
    const float *values = kbit_codebook_values(id, &size);
    return shard_writer_append(&job->writer, values, size * sizeof *values);
}

static kbit_status append_state(conversion *job, const matrix *weights, float offset) {
    size_t size;
    TRY(measure_state(weights, &size));
    text_buffer text = {0};
    add_state(&text, weights, offset);
    while (!text.failed && text.size < size)
        text_add(&text, " ");
    const kbit_status status =
        text.failed ? OUT_OF_MEMORY() : shard_writer_append(&job->writer, text.bytes, text.size);
    free(text.bytes);
    return status;
}

static kbit_status write4(conversion *job, const matrix *weights, const void *input,
                          device_pool *pool) {
    const quantizer *settings = weights->settings;
    const weight_format *format = bnb4_weight_format(settings->options.format);
    kbit_quantize4_args args = {.struct_size = sizeof args,
                                .dtype = weights->tensor->dtype,
                                .type = format->type,
                                .count = weights->tensor->count,
                                .block_size = settings->options.block_size,
                                .input = input};
    const size_t code_bytes = ceil_div(args.count, 2);
    const size_t scale_bytes = weights->blocks * (settings->nested ? 1 : sizeof(float));
    const size_t nested_bytes = weights->nested_blocks * sizeof(float);
    void *scales;
    TRY(device_pool_alloc(pool, code_bytes, &args.codes));
    TRY(device_pool_alloc(pool, scale_bytes, &scales));
    TRY(device_pool_alloc(pool, sizeof *args.nonfinite_blocks, &args.nonfinite_blocks));
    if (settings->nested) {
        args.scale_codes = scales;
        TRY(device_pool_alloc(pool, nested_bytes, &args.nested_absmax));
        TRY(device_pool_alloc(pool, sizeof *args.nested_offset, &args.nested_offset));
    } else {
        args.absmax = scales;
    }
    TRY(device_run(job->device, KBIT_OP_QUANTIZE4, &args));

    int64_t nonfinite;
    TRY(kbit_download(job->device, &nonfinite, args.nonfinite_blocks, sizeof nonfinite, NULL));
    if (nonfinite)
        return refuse_nonfinite(job, weights->tensor);
    TRY(conversion_download(job, args.codes, code_bytes));
    TRY(append_codebook(job, format->codebook));
    TRY(conversion_download(job, scales, scale_bytes));
    float offset = 0;
    if (settings->nested) {
        TRY(conversion_download(job, args.nested_absmax, nested_bytes));
        TRY(append_codebook(job, format->scale_codebook));
        TRY(kbit_download(job->device, &offset, args.nested_offset, sizeof offset, NULL));
    }
    return append_state(job, weights, offset);
}

static kbit_status append_finite_absmax(conversion *job, const matrix *weights,
                                        const float *device_absmax) {
    float *absmax = job->chunk;
    const int64_t step = rows_per_chunk(1);
    for (int64_t row = 0; row < weights->n; row += step) {
        const size_t count = smaller(step, weights->n - row);
        TRY(kbit_download(job->device, absmax, device_absmax + row, count * sizeof *absmax, NULL));
        for (size_t i = 0; i < count; i++)
            if (!isfinite(absmax[i]))
                return refuse_nonfinite(job, weights->tensor);
        TRY(shard_writer_append(&job->writer, absmax, count * sizeof *absmax));
    }
    return KBIT_OK;
}

static kbit_status write8(conversion *job, const matrix *weights, const void *input,
                          device_pool *pool) {
    kbit_int8_quantize_args args = {.struct_size = sizeof args,
                                    .dtype = weights->tensor->dtype,
                                    .axis = KBIT_PER_ROW,
                                    .rows = weights->n,
                                    .columns = weights->k,
                                    .x = input};
    TRY(device_pool_alloc(pool, weights->tensor->count, &args.codes));
    TRY(device_pool_alloc(pool, weights->n * sizeof(float), &args.absmax));
    TRY(device_run(job->device, KBIT_OP_INT8_QUANTIZE, &args));
    TRY(conversion_download(job, args.codes, weights->tensor->count));
    TRY(append_finite_absmax(job, weights, args.absmax));
    const uint8_t row_major = 0;
    return shard_writer_append(&job->writer, &row_major, sizeof row_major);
}

static kbit_status write_matrix(conversion *job, const matrix *weights) {
    device_pool pool = {.device = job->device};
    const void *input;
    kbit_status status = device_pool_load_values(
        &pool, job->source, weights->tensor, weights->tensor->dtype, weights->transposed, &input);
    if (status == KBIT_OK)
        status = weights->settings->options.format == KBIT_FORMAT_INT8
                     ? write8(job, weights, input, &pool)
                     : write4(job, weights, input, &pool);
    device_pool_release(&pool);
    return status;
}

static kbit_status write_tensor(conversion *job, const stored_tensor *tensor) {
    if (is_cut_up(job, tensor))
        return each_matrix(job, tensor, write_dense);
    return is_quantized_choice(choice_of(job, tensor)) ? each_matrix(job, tensor, write_matrix)
                                                       : conversion_copy_tensor(job, tensor);
}

/* With int8 the 4-bit keys hold transformers' defaults, as they do in the files that it writes. */
static json_t *make_config(const kbit_checkpoint *source, const quantizer *settings,
                           json_t *skip_list) {
    const bool int8 = settings->options.format == KBIT_FORMAT_INT8;
    // clang-format off
    return json_pack("{s:b, s:b, s:s, s:s, s:s, s:b, s:b, s:b, s:O, s:f, s:b, s:b, s:s}",
        "_load_in_4bit", !int8,
        "_load_in_8bit", int8,
        "bnb_4bit_compute_dtype", dtype_torch_name(int8 ? KBIT_F32 : source->dtype),
        "bnb_4bit_quant_storage", "uint8",
        "bnb_4bit_quant_type", kbit_format_name(int8 ? KBIT_FORMAT_FP4 : settings->options.format),
        "bnb_4bit_use_double_quant", settings->nested,
        "llm_int8_enable_fp32_cpu_offload", false,
        "llm_int8_has_fp16_weight", false,
        "llm_int8_skip_modules", skip_list,
        "llm_int8_threshold", INT8_OUTLIER_THRESHOLD,
        "load_in_4bit", !int8,
        "load_in_8bit", int8,
        "quant_method", "bitsandbytes");
    // clang-format on
}

static kbit_status take_options(quantizer *settings, const kbit_quantize_options *given) {
    kbit_quantize_options *options = &settings->options;
    if (given)
        TRY(struct_read(options, sizeof *options, given, "kbit_quantize_options"));
    if (!options->format)
        options->format = KBIT_FORMAT_NF4;
    if (!kbit_format_name(options->format) || options->flags & ~ALL_FLAGS)
        return FAIL(KBIT_ERROR_ARGUMENT, "format %d or flags %#x are unknown", options->format,
                    options->flags);
    if (options->format > KBIT_FORMAT_INT8)
        return FAIL(KBIT_ERROR_ARGUMENT, "kbit does not write %s: choose nf4, fp4 or int8",
                    kbit_format_name(options->format));
    if (options->skip_count < 0 || (options->skip_count && !options->skip))
        return FAIL(KBIT_ERROR_ARGUMENT, "skip_count is %lld, but `skip` is no such list",
                    (long long)options->skip_count);
    if (options->include_count < 0 || (options->include_count && !options->include))
        return FAIL(KBIT_ERROR_ARGUMENT, "include_count is %lld, but `include` is no such list",
                    (long long)options->include_count);
    const bool int8 = options->format == KBIT_FORMAT_INT8;
    if (int8 && options->flags & KBIT_QUANTIZE_EXPERTS)
        return FAIL(KBIT_ERROR_ARGUMENT, "experts are quantized to 4 bits, not to int8");
    if (int8 && options->block_size)
        return FAIL(KBIT_ERROR_ARGUMENT, "int8 has one scale for each row, so no block_size");
    if (!options->block_size)
        options->block_size = DEFAULT_BLOCK_SIZE;
    if (!is_block4_size(options->block_size))
        return FAIL(KBIT_ERROR_ARGUMENT, "block_size is %lld, not " BLOCK4_SIZES,
                    (long long)options->block_size);
    settings->nested = !int8 && !(options->flags & KBIT_QUANTIZE_PLAIN_SCALES);
    return KBIT_OK;
}

/* Makes the job's source the view, where the model's own tensors will not do. */
static kbit_status prepare_source(conversion *job, dense_view *view, bool with_head) {
    if (!with_head && !*model_quant_method(job->source))
        return model_check_readable(job->source);
    TRY(dense_view_open(view, job->source, job->device));
    job->source = &view->model;
    return with_head ? untie_head(view, job->config_changes) : KBIT_OK;
}

static kbit_status plan(conversion *job, quantizer *settings, dense_view *view) {
    TRY(prepare_source(job, view, settings->options.flags & KBIT_QUANTIZE_HEAD));
    settings->choices = calloc(job->source->tensor_count + 1, sizeof *settings->choices);
    if (!settings->choices)
        return OUT_OF_MEMORY();
    TRY(choose_tensors(job->source, &settings->options, settings->choices));
    json_t *skip_list;
    kbit_status status =
        make_skip_list(job->source, &settings->options, settings->choices, &skip_list);
    if (status == KBIT_OK &&
        json_object_set_new(job->config_changes, QUANTIZATION_KEY,
                            make_config(job->source, settings, skip_list)) != 0)
        status = OUT_OF_MEMORY();
    json_decref(skip_list);
    return status;
}

kbit_status kbit_checkpoint_quantize(const kbit_checkpoint *source, kbit_device *device,
                                     const kbit_destination *destination,
                                     const kbit_quantize_options *options) {
    REQUIRE(source);
    REQUIRE(device);
    quantizer settings = {0};
    TRY(take_options(&settings, options));
    conversion job = {.source = source,
                      .device = device,
                      .declare = declare_tensor,
                      .write = write_tensor,
                      .state = &settings,
                      .config_changes = json_object(),
                      .mark_conv1d = source->has_conv1d && !source->architecture};
    dense_view view = {0};
    kbit_status status = job.config_changes ? plan(&job, &settings, &view) : OUT_OF_MEMORY();
    if (status == KBIT_OK)
        status = conversion_run(&job, destination);
    dense_view_close(&view);
    json_decref(job.config_changes);
    free(settings.choices);
    return status;
}
