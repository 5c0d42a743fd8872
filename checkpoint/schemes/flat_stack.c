#include "checkpoint/schemes/flat_stack.h"

#include "checkpoint/model/expert_checks.h"
#include "checkpoint/model/expert_matrices.h"
#include "checkpoint/schemes/bnb4.h"

#define ABSMAX_BITS_SUFFIX ".absmax_bits"

enum { SAMPLE_BYTES = 1 << 15, CODE_COUNT = 16 };

static const stored_tensor *part_beside(const kbit_checkpoint *model, const stored_tensor *codes,
                                        const char *suffix) {
    return model_tensor_beside(model, codes->name, length_without(codes->name, CODES_SUFFIX),
                               suffix);
}

static bool is_stack(const kbit_checkpoint *model, const stored_tensor *codes) {
    return ends_with(codes->name, "_proj" CODES_SUFFIX) && same_text(codes->type, "U8") &&
           part_beside(model, codes, ABSMAX_BITS_SUFFIX);
}

/* In NF4, codes 8 and 9 are neighbours, and about as common as each other. In FP4, 8 is a zero that
 * takes at most a thirtieth of the range that 9 does. */
static kbit_status infer_format(const kbit_checkpoint *model, stored_module *module) {
    uint8_t sample[SAMPLE_BYTES];
    const size_t size = smaller(sizeof sample, module->codes->bytes);
    TRY(model_read(model, module->codes, 0, size, sample));
    int counts[CODE_COUNT] = {0};
    for (size_t i = 0; i < size; i++) {
        counts[sample[i] / CODE_COUNT]++;
        counts[sample[i] % CODE_COUNT]++;
    }
    module->format = 4 * counts[8] < counts[9] ? KBIT_FORMAT_FP4 : KBIT_FORMAT_NF4;
    return KBIT_OK;
}

static kbit_status claim_scales(kbit_checkpoint *model, stored_module *module) {
    const stored_tensor *scale_codes = part_beside(model, module->codes, ".scale_codes");
    const int64_t blocks =
        (scale_codes ? scale_codes : part_beside(model, module->codes, ABSMAX_BITS_SUFFIX))->count;
    const int64_t count = module->n * module->k;
    module->block_size = KBIT_BLOCK4_MIN;
    while (module->block_size < KBIT_BLOCK4_MAX && ceil_div(count, module->block_size) > blocks)
        module->block_size *= 2;
    const int64_t needed = ceil_div(count, module->block_size);
    if (!scale_codes)
        return module_claim_part(model, module, module->name, ABSMAX_BITS_SUFFIX, "I32", needed,
                                 &module->absmax);
    const stored_tensor *offset;
    TRY(module_claim_part(model, module, module->name, ".scale_codes", "U8", needed,
                          &module->absmax));
    TRY(module_claim_part(model, module, module->name, ABSMAX_BITS_SUFFIX, "I32",
                          ceil_div(needed, KBIT_NESTED_BLOCK), &module->nested_absmax));
    TRY(module_claim_part(model, module, module->name, ".offset_bits", "I32", 1, &offset));
    return model_read(model, offset, 0, sizeof module->nested_offset, &module->nested_offset);
}

static kbit_status recognise(kbit_checkpoint *model, const stored_tensor *codes) {
    if (!is_stack(model, codes))
        return KBIT_OK;
    const int64_t experts = model_expert_count(model);
    const int64_t latent = model_config_size(model, "moe_latent_size");
    const int64_t hidden = latent ? latent : model_config_size(model, "hidden_size");
    const int64_t count = 2 * codes->count;
    if (!experts || !hidden || !count || count % (experts * hidden))
        return KBIT_OK;
    stored_module *module;
    TRY(module_add(model, &flat_stack_scheme, codes, CODES_SUFFIX, "", &module));
    module->dtype = model->dtype;
    module->is_transposed = same_text(experts_layout(model), "transposed");
    const int64_t inner = count / (experts * hidden);
    const bool is_down = ends_with(module->name, "down_proj");
    const int64_t shape[] = {experts, is_down ? hidden : inner, is_down ? inner : hidden};
    TRY(module_set_shape(model, module, shape, COUNT_OF(shape)));
    TRY(claim_scales(model, module));
    return infer_format(model, module);
}

static bool is_part_name(const char *name) {
    (void)name;
    return false;
}

const scheme flat_stack_scheme = {recognise, is_part_name, load_weight4};

kbit_status refuse_unread_stacks(const kbit_checkpoint *model) {
    for (size_t i = 0; i < model->tensor_count; i++)
        if (model->tensors[i].module < 0 && is_stack(model, &model->tensors[i]))
            return MALFORMED("%s: tensor '%s' holds 4-bit experts, whose shape needs the "
                             "hidden_size and the number of experts from the model's " CONFIG_NAME,
                             model->path, model->tensors[i].name);
    return KBIT_OK;
}
