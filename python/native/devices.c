/* Devices, their memory and their codebooks. */
#include "python/native/native.h"

enum { LARGEST_CODEBOOK = 256 };

/* Never destroyed: tensors may point into its memory until the process ends. */
static kbit_context *context;

/* The vendor route is the framework's own matmul, so the library must not start a second. */
static kbit_status create_context(void) {
    return context
               ? KBIT_OK
               : kbit_context_create(
                     KBIT_ARGS(kbit_context_options, .flags = KBIT_CONTEXT_NO_VENDOR), &context);
}

static PyObject *open_device(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *spec;
    if (!PyArg_ParseTuple(args, "z", &spec))
        return NULL;
    kbit_status status = create_context();
    kbit_device *device = NULL;
    kbit_device_info info = {.struct_size = sizeof info};
    if (status == KBIT_OK)
        WITHOUT_GIL(status = kbit_device_open(context, spec, &device));
    if (status == KBIT_OK)
        status = kbit_device_get_info(device, &info);
    if (status != KBIT_OK)
        return raise_status(status);
    return Py_BuildValue("ssissKN", info.id, info.backend, info.index, info.name, info.arch,
                         (unsigned long long)info.memory_total, PyLong_FromVoidPtr(device));
}

static PyObject *address_or_raise(kbit_status status, const void *address) {
    return status == KBIT_OK ? PyLong_FromVoidPtr((void *)address) : raise_status(status);
}

static PyObject *adopt_device(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *backend;
    kbit_native_device native = {.struct_size = sizeof native};
    if (!PyArg_ParseTuple(args, "sO&O&", &backend, to_address, &native.context, to_address,
                          &native.device))
        return NULL;
    kbit_status status = create_context();
    kbit_device *device = NULL;
    if (status == KBIT_OK)
        WITHOUT_GIL(status = kbit_device_adopt(context, backend, &native, &device));
    return status == KBIT_OK ? PyUnicode_FromString(kbit_device_id(device)) : raise_status(status);
}

static PyObject *adopt_list(PyObject *Py_UNUSED(module), PyObject *args) {
    kbit_device *device;
    kbit_native_stream native = {.struct_size = sizeof native};
    int blocking;
    if (!PyArg_ParseTuple(args, "O&O&p", to_address, &device, to_address, &native.list, &blocking))
        return NULL;
    native.flags = blocking ? KBIT_ADOPT_BLOCKING : 0;
    kbit_stream stream;
    kbit_status status;
    WITHOUT_GIL(status = kbit_stream_adopt(device, &native, &stream));
    return address_or_raise(status, stream);
}

static PyObject *codebook_values(PyObject *Py_UNUSED(module), PyObject *args) {
    int id, size;
    if (!PyArg_ParseTuple(args, "i", &id))
        return NULL;
    const float *values = kbit_codebook_values(id, &size);
    return PyBytes_FromStringAndSize((const char *)values, size * (Py_ssize_t)sizeof *values);
}

static PyObject *codebook_standard(PyObject *Py_UNUSED(module), PyObject *args) {
    kbit_device *device;
    int id;
    if (!PyArg_ParseTuple(args, "O&i", to_address, &device, &id))
        return NULL;
    const kbit_codebook *codebook;
    kbit_status status;
    WITHOUT_GIL(status = kbit_codebook_standard(device, id, &codebook));
    return address_or_raise(status, codebook);
}

static PyObject *codebook_create(PyObject *Py_UNUSED(module), PyObject *args) {
    kbit_device *device;
    const float *values;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "O&y#", to_address, &device, &values, &bytes))
        return NULL;
    const int size = (int)Py_MIN((size_t)bytes / sizeof *values, LARGEST_CODEBOOK + 1);
    const kbit_codebook *codebook;
    kbit_status status;
    WITHOUT_GIL(status = kbit_codebook_create(device, values, size, &codebook));
    return address_or_raise(status, codebook);
}

static PyObject *codebook_destroy(PyObject *Py_UNUSED(module), PyObject *args) {
    const kbit_codebook *codebook;
    if (!PyArg_ParseTuple(args, "O&", to_address, &codebook))
        return NULL;
    WITHOUT_GIL(kbit_codebook_destroy(codebook));
    Py_RETURN_NONE;
}

static PyObject *allocate(PyObject *Py_UNUSED(module), PyObject *args) {
    kbit_device *device;
    Py_ssize_t bytes;
    int paged;
    if (!PyArg_ParseTuple(args, "O&np", to_address, &device, &bytes, &paged))
        return NULL;
    const kbit_memory_kind kind = paged ? KBIT_MEMORY_PAGED : KBIT_MEMORY_DEVICE;
    void *address;
    kbit_status status;
    WITHOUT_GIL(status = kbit_alloc(device, kind, bytes, &address));
    return address_or_raise(status, address);
}

/* What every function below starts from. Those that take fewer arguments leave the rest zero. */
typedef struct {
    kbit_device *device;
    kbit_stream stream;
    void *address;
    Py_ssize_t bytes;
    int option;
} memory_request;

static bool read_request(PyObject *args, memory_request *request) {
    *request = (memory_request){0};
    return PyArg_ParseTuple(args, "O&O&|O&ni", to_address, &request->device, to_address,
                            &request->stream, to_address, &request->address, &request->bytes,
                            &request->option);
}

#define MEMORY_FUNCTION(name, call)                                                                \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *args) {                           \
        memory_request it;                                                                         \
        if (!read_request(args, &it))                                                              \
            return NULL;                                                                           \
        kbit_status status;                                                                        \
        WITHOUT_GIL(status = (call));                                                              \
        return none_or_raise(status);                                                              \
    }

MEMORY_FUNCTION(synchronize, kbit_stream_synchronize(it.device, it.stream))
MEMORY_FUNCTION(release, kbit_free(it.device, it.address))
MEMORY_FUNCTION(fill, kbit_fill(it.device, it.address, it.option, it.bytes, it.stream))
MEMORY_FUNCTION(prefetch,
                kbit_prefetch(it.device, it.address, it.bytes,
                              it.option ? KBIT_MEMORY_HOST : KBIT_MEMORY_DEVICE, it.stream))

static PyObject *download(PyObject *Py_UNUSED(module), PyObject *args) {
    memory_request it;
    PyObject *copy = read_request(args, &it) ? PyBytes_FromStringAndSize(NULL, it.bytes) : NULL;
    if (!copy)
        return NULL;
    char *target = PyBytes_AsString(copy);
    kbit_status status;
    WITHOUT_GIL(status = kbit_download(it.device, target, it.address, it.bytes, it.stream));
    if (status == KBIT_OK)
        return copy;
    Py_DECREF(copy);
    return raise_status(status);
}

#define METHOD(name)                                                                               \
    { #name, name, METH_VARARGS, NULL }

PyMethodDef device_methods[] = {
    METHOD(open_device),
    METHOD(adopt_device),
    METHOD(adopt_list),
    METHOD(codebook_values),
    METHOD(codebook_standard),
    METHOD(codebook_create),
    METHOD(codebook_destroy),
    METHOD(allocate),
    METHOD(synchronize),
    METHOD(release),
    METHOD(fill),
    METHOD(prefetch),
    METHOD(download),
    {0},
};
