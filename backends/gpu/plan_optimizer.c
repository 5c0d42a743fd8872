/* Launches of an optimizer step: GPU_STEP_TENSORS tensors at a time, passed as kernel parameters
 * so that nothing is copied to the device and a graph can hold the list. */
#include "backends/gpu/plan.h"

_Static_assert(GPU_RUN *GPU_TEAM == KBIT_STATE_BLOCK, "a team steps one block of 8-bit state");

enum {
    /* Every group adds up the sums of all its tensor's segments, so there must be few. */
    MOST_MEASURED_SEGMENTS = 1024,
    MOST_SEGMENTS = 1 << 22, /* keeps a launch's total within 32 bits */
    STEP32_RESIDENT = 64,
};

static void append_tensor(step_params *params, const kbit_optimizer_tensor *tensor,
                          int64_t most_segments) {
    const int64_t tiles = gpu_divide_up(tensor->count, GPU_TILE);
    const int64_t segment_tiles = tiles ? gpu_divide_up(tiles, most_segments) : 1;
    params->segments += (uint32_t)gpu_divide_up(tiles, segment_tiles);
    params->tensors[params->tensor_count++] = (step_tensor_params){
        .param = tensor->param,
        .grad = tensor->grad,
        .state1 = tensor->state1,
        .state2 = tensor->state2,
        .absmax1 = tensor->absmax1,
        .absmax2 = tensor->absmax2,
        .count = tensor->count,
        .segment_end = params->segments,
        .segment_tiles = (uint32_t)segment_tiles,
    };
}

static kbit_status launch_passes(gpu_device *device, const kbit_call *call, gpu_kernel kernel,
                                 step_params *params, uint32_t first_pass, uint32_t last_pass) {
    const int resident = kernel == GPU_KERNEL_step32  ? STEP32_RESIDENT
                         : kernel == GPU_KERNEL_step8 ? GPU_STEP_RESIDENT
                                                      : GPU_ADAM8_RESIDENT;
    params->first_pass = first_pass;
    params->last_pass = last_pass;
    GPU_LAUNCH(device, call, kernel, params->segments, resident, params);
    return KBIT_OK;
}

static kbit_status launch_list(gpu_device *device, const kbit_call *call, gpu_kernel kernel,
                               step_params *params) {
    uint32_t first_pass = params->constants.max_unorm > 0.0F ? STEP_PASS_MEASURE : STEP_PASS_UPDATE;
    if (params->norms) {
        const kbit_status status =
            launch_passes(device, call, kernel, params, STEP_PASS_MEASURE, STEP_PASS_MEASURE);
        if (status != KBIT_OK)
            return status;
        first_pass = STEP_PASS_UPDATE;
    }
    return launch_passes(device, call, kernel, params, first_pass, STEP_PASS_UPDATE);
}

kbit_status gpu_optimizer_step(void *device, const kbit_optimizer_step_args *args,
                               kbit_call *call) {
    step_params params = {
        .constants = step_constants_from(args),
        .device_step = args->device_step,
        .device_lr = args->device_lr,
        .beta1 = args->beta1,
        .beta2 = args->beta2,
        .step = args->step,
        .seed = args->seed,
        .round_randomly = (args->flags & KBIT_STEP_STOCHASTIC_ROUNDING) != 0,
        .dtype = args->dtype,
    };
    const bool measured = params.constants.max_unorm > 0.0F;
    int64_t most_segments = MOST_SEGMENTS;
    if (measured) {
        const int64_t tensors = gpu_min(args->tensor_count, GPU_STEP_TENSORS);
        params.norms =
            gpu_want_workspace(call, tensors * MOST_MEASURED_SEGMENTS * 2 * (int64_t)sizeof(float));
        most_segments = params.norms ? MOST_MEASURED_SEGMENTS : 1;
    }

    gpu_kernel kernel = GPU_KERNEL_step32;
    call->kernel = most_segments > 1 ? "step32" : "step32_whole_tensors";
    if (args->state_bits == 8) {
        params.codebook1 = gpu_codebook_params(args->codebook1->state);
        if (rule_has_v(params.constants.rule))
            params.codebook2 = gpu_codebook_params(args->codebook2->state);
        kernel = GPU_KERNEL_step8;
        call->kernel = most_segments > 1 ? "step8" : "step8_whole_tensors";
        const bool usual_codebooks = params.codebook1.search.bucket_count &&
                                     params.codebook1.search.lowest < 0.0F &&
                                     params.codebook2.search.bucket_count;
        if (params.constants.rule == RULE_ADAM && usual_codebooks && !measured &&
            !params.constants.skip_zeros) {
            kernel = gpu_for_dtype(GPU_KERNEL_adam8_f32, args->dtype);
            call->kernel = "adam8";
        }
    }

    for (int64_t position = 0; position < args->tensor_count;) {
        params.first_position = position;
        params.tensor_count = 0;
        params.segments = 0;
        while (position < args->tensor_count && params.tensor_count < GPU_STEP_TENSORS)
            append_tensor(&params, step_tensor(args, position++), most_segments);
        const kbit_status status = launch_list(device, call, kernel, &params);
        if (status != KBIT_OK)
            return status;
    }
    return KBIT_OK;
}
