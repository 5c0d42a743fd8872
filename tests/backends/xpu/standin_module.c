/* Modules and kernels, on the first OpenCL CPU device. It shares the host's addresses. */
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <inttypes.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/backends/xpu/standin.h"

enum {
    SPIRV_HEADER_WORDS = 5,
    OP_EXECUTION_MODE = 16,
    OP_CAPABILITY = 17,
    MODE_SUBGROUP_SIZE = 35,
    CAPABILITY_FLOAT64 = 10,
    LOG_SIZE = 2048,
    MOST_PLATFORMS = 8,
    MOST_CACHED_BYTES = 64 << 20,
};

struct _ze_module_build_log_handle_t {
    char text[LOG_SIZE];
};

struct _ze_module_handle_t {
    ze_context_handle_t context;
    cl_program program;
    int kernels;
};

struct _ze_kernel_handle_t {
    ze_module_handle_t module;
    cl_kernel compiled;
    size_t group_size;
    ze_kernel_indirect_access_flags_t access;
    launch next;
};

static struct {
    cl_device_id device;
    cl_context context;
    cl_command_queue queue;
} cpu;

static void start_opencl(void) {
    cl_platform_id platforms[MOST_PLATFORMS];
    cl_uint count = 0;
    if (cpu.queue)
        return;
    clGetPlatformIDs(MOST_PLATFORMS, platforms, &count);
    for (cl_uint i = 0; i < count && i < MOST_PLATFORMS && !cpu.device; i++)
        clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_CPU, 1, &cpu.device, NULL);
    require(cpu.device, "OCL_ICD_VENDORS leads to an OpenCL CPU runtime");
    cpu.context = clCreateContext(NULL, 1, &cpu.device, NULL, NULL, NULL);
    cpu.queue = clCreateCommandQueueWithProperties(cpu.context, cpu.device, NULL, NULL);
    require(cpu.queue, "the OpenCL runtime starts");
}

/* What a real device would refuse, or run wrongly; NULL for nothing. */
static const char *objection(ze_device_handle_t device, const ze_module_desc_t *source, bool xmx) {
    if (has_fault("build") || (xmx && has_fault("xmx-build")))
        return "planted\nfailure";
    if (!strstr(source->pBuildFlags, "-ze-opt-greater-than-4GB-buffer-required"))
        return "32-bit offsets do not reach all of an allocation";
    const uint32_t *words = (const uint32_t *)source->pInputModule;
    for (size_t at = SPIRV_HEADER_WORDS; at < source->inputSize / 4; at += words[at] >> 16) {
        const uint32_t *op = &words[at];
        if ((uint16_t)op[0] == OP_CAPABILITY && op[1] == CAPABILITY_FLOAT64)
            return "double is not supported";
        if ((uint16_t)op[0] == OP_EXECUTION_MODE && op[2] == MODE_SUBGROUP_SIZE &&
            (xmx ? op[3] != device->smallest_sub_group : op[3] < device->smallest_sub_group))
            return "the sub-group size does not suit the device";
    }
    return NULL;
}

static uint64_t hash(uint64_t state, const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++)
        state = (state ^ ((const uint8_t *)data)[i]) * 0x100000001b3U;
    return state;
}

/* The file's bytes and a zero, or NULL. */
static char *read_file(const char *path, size_t *bytes) {
    FILE *file = fopen(path, "rb");
    if (!file)
        return NULL;
    char *data = zeroed(MOST_CACHED_BYTES);
    *bytes = fread(data, 1, MOST_CACHED_BYTES - 1, file);
    fclose(file);
    return data;
}

static cl_program load_cached(const char *path, const char *options) {
    size_t bytes = 0;
    char *binary = read_file(path, &bytes);
    if (!binary)
        return NULL;
    cl_program program = clCreateProgramWithBinary(cpu.context, 1, &cpu.device, &bytes,
                                                   (const uint8_t **)&binary, NULL, NULL);
    free(binary);
    require(clBuildProgram(program, 0, NULL, options, NULL, NULL) == CL_SUCCESS,
            "STANDIN_CACHE holds this runtime's modules");
    return program;
}

static void store_cached(const char *path, cl_program program) {
    size_t bytes = 0;
    clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof bytes, &bytes, NULL);
    void *binary = zeroed(bytes + 1);
    clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL);
    char partial[PATH_MAX + 16];
    snprintf(partial, sizeof partial, "%s.%d", path, (int)getpid());
    FILE *file = fopen(partial, "wb");
    const bool written = file && fwrite(binary, 1, bytes, file) == bytes;
    if (file && fclose(file) == 0 && written)
        rename(partial, path);
    free(binary);
}

/* No CPU runtime has the XMX built-ins, so `emulation` defines them. */
static cl_program compile(const ze_module_desc_t *source, const char *options,
                          const char *emulation, char *log) {
    cl_program parts[2] = {
        clCreateProgramWithIL(cpu.context, source->pInputModule, source->inputSize, NULL)};
    cl_program program = parts[0];
    cl_int error = CL_SUCCESS;
    if (emulation) {
        parts[1] = clCreateProgramWithSource(cpu.context, 1, &emulation, NULL, NULL);
        for (int i = 0; i < 2 && error == CL_SUCCESS; i++)
            error =
                clCompileProgram(program = parts[i], 0, NULL, options, 0, NULL, NULL, NULL, NULL);
        if (error == CL_SUCCESS) {
            program = clLinkProgram(cpu.context, 0, NULL, "", 2, parts, NULL, NULL, &error);
            clReleaseProgram(parts[0]);
            clReleaseProgram(parts[1]);
        }
    } else {
        error = clBuildProgram(program, 0, NULL, options, NULL, NULL);
    }
    if (error == CL_SUCCESS)
        return program;
    snprintf(log, LOG_SIZE, "OpenCL error %d", (int)error);
    clGetProgramBuildInfo(program, cpu.device, CL_PROGRAM_BUILD_LOG, LOG_SIZE, log, NULL);
    return NULL;
}

static cl_program build(ze_device_handle_t device, const ze_module_desc_t *source, char *log) {
    static const char built_in[] = "matrix_mad";
    const bool xmx = memmem(source->pInputModule, source->inputSize, built_in, sizeof built_in - 1);
    const char *problem = objection(device, source, xmx);
    snprintf(log, LOG_SIZE, "%s", problem ? problem : "");
    if (problem)
        return NULL;
    start_opencl();
    const bool exact = strstr(source->pBuildFlags, "-ze-fp32-correctly-rounded-divide-sqrt");
    char options[LOG_SIZE];
    snprintf(options, sizeof options, "-cl-std=CL3.0 -DLANES=%" PRIu32 " -DWRONG=%d %s",
             xmx ? device->smallest_sub_group : 0, xmx && has_fault("xmx-wrong"),
             exact ? "-cl-fp32-correctly-rounded-divide-sqrt" : "-cl-fast-relaxed-math");
    size_t emulation_bytes = 0;
    char *emulation = xmx ? read_file(DPAS_EMULATION, &emulation_bytes) : NULL;
    const uint64_t key = hash(hash(hash(0, options, strlen(options)), emulation, emulation_bytes),
                              source->pInputModule, source->inputSize);
    const char *cache = getenv("STANDIN_CACHE");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%016" PRIx64 ".bin", cache ? cache : "", key);
    cl_program program = cache ? load_cached(path, options) : NULL;
    if (!program && (program = compile(source, options, emulation, log)) && cache)
        store_cached(path, program);
    free(emulation);
    return program;
}

static ze_result_t create_module(ze_context_handle_t context, ze_device_handle_t device,
                                 const ze_module_desc_t *source, ze_module_handle_t *module,
                                 ze_module_build_log_handle_t *log) {
    LOCKED;
    *log = zeroed(sizeof **log);
    if (has_fault("lost"))
        return ZE_RESULT_ERROR_DEVICE_LOST;
    cl_program program = build(device, source, (*log)->text);
    if (!program)
        return ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
    *module = zeroed(sizeof **module);
    **module = (struct _ze_module_handle_t){context, program, 0};
    context->children++;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_module(ze_module_handle_t module) {
    LOCKED;
    require(module->kernels == 0, "a module outlives its kernels");
    clReleaseProgram(module->program);
    module->context->children--;
    free(module);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t read_log(ze_module_build_log_handle_t log, size_t *size, char *text) {
    if (text)
        snprintf(text, *size, "%s", log->text);
    *size = strlen(log->text) + 1;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_log(ze_module_build_log_handle_t log) {
    free(log);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t create_kernel(ze_module_handle_t module, const ze_kernel_desc_t *description,
                                 ze_kernel_handle_t *kernel) {
    LOCKED;
    cl_kernel compiled = clCreateKernel(module->program, description->pKernelName, NULL);
    if (!compiled)
        return ZE_RESULT_ERROR_INVALID_KERNEL_NAME;
    *kernel = zeroed(sizeof **kernel);
    (*kernel)->module = module;
    (*kernel)->compiled = compiled;
    module->kernels++;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_kernel(ze_kernel_handle_t kernel) {
    LOCKED;
    clReleaseKernel(kernel->compiled);
    kernel->module->kernels--;
    free(kernel);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t set_group_size(ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z) {
    kernel->group_size = (size_t)x * y * z;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t set_access(ze_kernel_handle_t kernel, ze_kernel_indirect_access_flags_t flags) {
    kernel->access = flags;
    return ZE_RESULT_SUCCESS;
}

/* It yields, so that another thread can spoil the argument of a caller that holds no lock. */
static ze_result_t set_argument(ze_kernel_handle_t kernel, uint32_t index, size_t size,
                                const void *value) {
    if (index != 0 || size > MOST_ARGUMENT_BYTES)
        return ZE_RESULT_ERROR_INVALID_KERNEL_ARGUMENT_SIZE;
    kernel->next.size = size;
    memcpy((void *)kernel->next.arguments, value, size);
    sched_yield();
    return ZE_RESULT_SUCCESS;
}

launch *launch_capture(ze_kernel_handle_t kernel, ze_context_handle_t context, uint32_t groups) {
    require(kernel->module->context == context, "a kernel runs in its module's context");
    launch *captured = zeroed(sizeof *captured);
    *captured = kernel->next;
    captured->kernel = kernel;
    captured->groups = groups;
    return captured;
}

void launch_run(const launch *captured) {
    static const ze_kernel_indirect_access_flags_t needed[] = {
        [ZE_MEMORY_TYPE_HOST] = ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST,
        [ZE_MEMORY_TYPE_DEVICE] = ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE,
        [ZE_MEMORY_TYPE_SHARED] = ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED,
    };
    ze_kernel_handle_t kernel = captured->kernel;
    for (size_t i = 0; i < captured->size / sizeof(void *); i++)
        require(!(needed[memory_open(kernel->module->context, captured->arguments[i])] &
                  ~kernel->access),
                "a kernel declares the memory that it reaches through a struct");
    const size_t threads = captured->groups * kernel->group_size;
    require(clSetKernelArg(kernel->compiled, 0, captured->size, captured->arguments) == CL_SUCCESS,
            "the host and the kernel agree on the size of the argument");
    require(clEnqueueNDRangeKernel(cpu.queue, kernel->compiled, 1, NULL, &threads,
                                   &kernel->group_size, 0, NULL, NULL) == CL_SUCCESS &&
                clFinish(cpu.queue) == CL_SUCCESS,
            "a kernel runs");
}

EXPORT_TABLE(Module, module, .pfnCreate = create_module, .pfnDestroy = destroy_module)
EXPORT_TABLE(ModuleBuildLog, module_build_log, .pfnGetString = read_log, .pfnDestroy = destroy_log)
EXPORT_TABLE(Kernel, kernel, .pfnCreate = create_kernel, .pfnDestroy = destroy_kernel,
             .pfnSetGroupSize = set_group_size, .pfnSetIndirectAccess = set_access,
             .pfnSetArgumentValue = set_argument)
