/* Contexts, the plugins that they find, and devices. */
#ifndef KBIT_CONTEXT_H
#define KBIT_CONTEXT_H

#include "kbit/base.h"

KBIT_BEGIN_DECLS

/* Owns plugin instances and their devices. Safe to share between threads. */
typedef struct kbit_context kbit_context;

/* One device of one backend. It lives as long as its context, and is safe to share between
 * threads. No call depends on, or changes, the calling thread's current GPU. */
typedef struct kbit_device kbit_device;

typedef enum kbit_log_level {
    KBIT_LOG_DEFAULT = 0, /* in options: use KBIT_LOG, or else warn */
    KBIT_LOG_OFF = 1,
    KBIT_LOG_ERROR = 2,
    KBIT_LOG_WARN = 3,
    KBIT_LOG_INFO = 4,
    KBIT_LOG_DEBUG = 5,
    KBIT_LOG_TRACE = 6,
} kbit_log_level;

/* What a low-bit product may do with its activations. */
typedef enum kbit_activations {
    KBIT_ACTIVATIONS_DEFAULT = 0, /* in options: use KBIT_ACTIVATIONS, or else float */
    KBIT_ACTIVATIONS_FLOAT = 1,   /* keep them, unless a call has KBIT_EXEC_INT8_ACTIVATIONS */
    KBIT_ACTIVATIONS_INT8 = 2,    /* as if every call had that flag */
} kbit_activations;

/* Gets one line, with no prefix or newline, from any thread. It must not call into kbit. */
typedef void (*kbit_log_fn)(void *user, kbit_log_level level, const char *message);

enum {
    /* Reads no variable. A setuid process never does. */
    KBIT_CONTEXT_IGNORE_ENVIRONMENT = 1 << 0,
    /* Searches only plugin_path, not the plugins installed beside the library. */
    KBIT_CONTEXT_NO_INSTALLED_PLUGINS = 1 << 1,
    /* Since 1.2. As if every call had KBIT_EXEC_NO_VENDOR: for a program with its own dense
     * product.
     */
    KBIT_CONTEXT_NO_VENDOR = 1 << 2,
};

/* A field that is set wins over its variable. Strings are copied. */
typedef struct kbit_context_options {
    size_t struct_size;
    const char *backend;      /* KBIT_BACKEND: "auto", or a preference list such as "cuda:1,cpu" */
    const char *plugin_path;  /* KBIT_PLUGIN_PATH: directories, separated as in PATH */
    const char *kernels;      /* KBIT_KERNELS: the highest tier, or a list with one per backend */
    const char *sysroot;      /* KBIT_SYSROOT: sysfs and procfs are read below this directory */
    int32_t num_threads;      /* KBIT_NUM_THREADS */
    kbit_log_level log_level; /* KBIT_LOG */
    kbit_log_fn log;          /* NULL writes to stderr */
    void *log_user;
    uint64_t flags;
    uint64_t memory_budget; /* most bytes of kbit_alloc per device at one time; 0 is no limit */
    kbit_activations activations; /* KBIT_ACTIVATIONS */
    uint32_t reserved;
    /* Since 1.2. Where the profiles of `kbit tune` are read; "" is nowhere. By default it is `kbit`
     * in XDG_CACHE_HOME, in ~/.cache, or on Windows in LOCALAPPDATA. */
    const char *cache_folder;
} kbit_context_options;

/* Lists the plugin files and loads none of them. `options` may be NULL. */
KBIT_API kbit_status kbit_context_create(const kbit_context_options *options,
                                         kbit_context **context);

/* Waits for no work: synchronize, and destroy what you created on its devices, first. */
KBIT_API void kbit_context_destroy(kbit_context *context);

/* The options in force, after variables and defaults. Strings live as long as the context. */
KBIT_API kbit_status kbit_context_get_options(kbit_context *context, kbit_context_options *options);

/* Opens the first device that works from `spec`, which reads like KBIT_BACKEND; NULL gives the
 * context's default device. It loads only the plugins that it needs. If nothing works, the error
 * gives each reason. The same device is always the same pointer; there is nothing to close. */
KBIT_API kbit_status kbit_device_open(kbit_context *context, const char *spec,
                                      kbit_device **device);

/* 1 if the context's preference list has `auto`, or names that backend with that index or with
 * none; a negative `index` stands for any. It loads nothing. Since ABI 1.1. */
KBIT_API int kbit_context_lists(kbit_context *context, const char *backend, int index);

/* Does the device's one-time work: loading modules, uploading tables, the self-test. Any call that
 * needs it does it, except during a graph capture, where that call is refused. */
KBIT_API kbit_status kbit_device_prepare(kbit_device *device);

KBIT_API kbit_context *kbit_device_context(kbit_device *device);

/* Such as "cuda:0". */
KBIT_API const char *kbit_device_id(const kbit_device *device);

/* In rising order of priority for `auto`. */
typedef enum kbit_device_kind {
    KBIT_DEVICE_CPU = 1, /* its memory is ordinary host memory, and ops finish before they return */
    KBIT_DEVICE_INTEGRATED_GPU = 2,
    KBIT_DEVICE_DISCRETE_GPU = 3,
} kbit_device_kind;

/* Strings live as long as the context, and are never NULL. */
typedef struct kbit_device_info {
    size_t struct_size;
    const char *id;      /* "cuda:0" */
    const char *backend; /* "cuda" */
    const char *name;    /* "NVIDIA H100 80GB HBM3" */
    const char *arch;    /* "sm_90", "gfx1151", "x86_64" */
    const char *bus_id;  /* PCI address such as "0000:03:00.0", or "" */
    int32_t index;
    kbit_device_kind kind;
    uint64_t memory_total;    /* bytes that the device can use */
    uint64_t cache_bytes;     /* its last-level cache; 0 if unknown */
    int32_t compute_units;    /* multiprocessors, or the CPU threads that an op uses by default */
    int32_t tier_count;       /* kernel tiers that run here, after the KBIT_KERNELS cap */
    const char *const *tiers; /* their names, from "portable" upwards */
    int32_t unsupported;      /* 1 if its plugin cannot run on it: only its index selects it */
    uint32_t reserved;
    /* A value for memory_budget that leaves room for the rest of the program and the system: 90% of
     * a discrete GPU's memory, and 80% of an integrated one's. -1 for a CPU, or if the memory is
     * unknown. The library sets it. Since ABI 1.1. */
    int64_t advised_budget;
} kbit_device_info;

KBIT_API kbit_status kbit_device_get_info(kbit_device *device, kbit_device_info *info);

/* A figure that cannot be read is -1. */
typedef struct kbit_device_usage {
    size_t struct_size;
    int64_t memory_free;      /* bytes */
    int64_t memory_allocated; /* bytes held through kbit_alloc on this device */
    int64_t load_percent;
    int64_t temperature_millicelsius;
    int64_t power_milliwatts;
} kbit_device_usage;

KBIT_API kbit_status kbit_device_get_usage(kbit_device *device, kbit_device_usage *usage);

typedef enum kbit_plugin_state {
    KBIT_PLUGIN_NOT_SELECTED = 0, /* nothing has needed it, so it was not opened */
    KBIT_PLUGIN_READY = 1,
    KBIT_PLUGIN_NO_DEVICE = 2,
    KBIT_PLUGIN_FAILED = 3,
    KBIT_PLUGIN_SHADOWED = 4, /* an earlier file of the same name serves */
} kbit_plugin_state;

/* Strings live as long as the context, and are never NULL. */
typedef struct kbit_plugin_info {
    size_t struct_size;
    const char *name; /* the backend: NAME in kbit-NAME-VARIANT.so */
    const char *path;
    const char *reason; /* why it is not ready */
    const char *remedy;
    const char *version;
    const char *const *targets; /* the architectures that it has code for; ends with NULL */
    kbit_plugin_state state;
    int32_t device_count;
} kbit_plugin_info;

/* The plugin files found, in search order. */
KBIT_API int kbit_plugin_count(kbit_context *context);

/* What is known so far; it loads nothing. */
KBIT_API kbit_status kbit_plugin_get_info(kbit_context *context, int plugin,
                                          kbit_plugin_info *info);

/* Loads and starts that one file, if that has not been tried. KBIT_OK means that it has a device.
 */
KBIT_API kbit_status kbit_plugin_load(kbit_context *context, int plugin);

/* Marks a file that has not been loaded as failed, so that this context never opens it: for a
 * plugin that was seen to crash or hang in another process. */
KBIT_API kbit_status kbit_plugin_disable(kbit_context *context, int plugin, const char *reason);

/* Device `index` of that file, which is loaded if need be. */
KBIT_API kbit_status kbit_plugin_device(kbit_context *context, int plugin, int index,
                                        kbit_device **device);

/* "ready", "no-device", "failed", "shadowed" or "not-selected". */
KBIT_API const char *kbit_plugin_state_name(kbit_plugin_state state);

KBIT_END_DECLS

#endif
