/* Where tensors lie, by DLPack's C exchange API, which is several times as quick as attributes. */
#include "python/native/dlpack.h"

#define EXCHANGE_NAME "dlpack_exchange_api"

enum { MOST_TENSORS = 8 };

/* It has no padding, so equal records have equal bytes. */
typedef struct {
    uint64_t address;
    int64_t storage_bytes, storage_offset, count;
    int32_t device_type, device_index;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    uint32_t is_contiguous;
} record;

/* DLPack does not tell how much memory there is. These methods of PyTorch's do. */
static PyObject *storage_name, *size_name, *address_name;

static bool read_integer(PyObject *owner, PyObject *method, int64_t *value) {
    PyObject *result = PyObject_CallMethodObjArgs(owner, method, NULL);
    *value = result ? PyLong_AsLongLong(result) : -1;
    Py_XDECREF(result);
    return *value != -1 || !PyErr_Occurred();
}

static record record_of(const dl_tensor *tensor, int64_t storage, int64_t storage_bytes) {
    const uint64_t address = (uintptr_t)tensor->data + tensor->byte_offset;
    int64_t count = 1;
    bool is_contiguous = true;
    for (int32_t i = tensor->rank - 1; i >= 0; i--) {
        is_contiguous &= !tensor->strides || tensor->shape[i] == 1 || tensor->strides[i] == count;
        count *= tensor->shape[i];
    }
    return (record){.address = address,
                    .storage_bytes = storage_bytes,
                    .storage_offset = (int64_t)address - storage,
                    .count = count,
                    .device_type = tensor->device_type,
                    .device_index = tensor->device_index,
                    .type_code = tensor->type_code,
                    .type_bits = tensor->type_bits,
                    .type_lanes = tensor->type_lanes,
                    .is_contiguous = is_contiguous};
}

static bool read_record(const dl_exchange *exchange, PyObject *part, PyObject *held, record *out) {
    PyObject *storage = PyObject_CallMethodObjArgs(part, storage_name, NULL);
    int64_t address, bytes;
    dl_tensor tensor;
    const bool is_read =
        storage && PyList_Append(held, storage) == 0 && read_integer(storage, size_name, &bytes) &&
        read_integer(storage, address_name, &address) && exchange->describe(part, &tensor) == 0;
    if (is_read)
        *out = record_of(&tensor, address, bytes);
    Py_XDECREF(storage);
    return is_read;
}

/* For a tensor that PyTorch cannot describe, such as one without memory. Other errors are kept. */
static PyObject *unequal_to_all(void) {
    if (!PyErr_ExceptionMatches(PyExc_RuntimeError))
        return NULL;
    PyErr_Clear();
    return PyObject_CallNoArgs((PyObject *)&PyBaseObject_Type);
}

static PyObject *placement(PyObject *capsule, PyObject *held) {
    const dl_exchange *exchange = PyCapsule_GetPointer(capsule, EXCHANGE_NAME);
    const Py_ssize_t count = PyList_Size(held);
    if (count < 0)
        return NULL;
    if (count > MOST_TENSORS)
        return PyErr_Format(PyExc_ValueError, "placement takes up to %d tensors", MOST_TENSORS);
    record records[MOST_TENSORS];
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *part = PyList_GetItem(held, i);
        if (part == Py_None)
            records[i] = (record){0};
        else if (!part || !read_record(exchange, part, held, &records[i]))
            return unequal_to_all();
    }
    return PyBytes_FromStringAndSize((const char *)records, count * (Py_ssize_t)sizeof *records);
}

static bool intern(PyObject **name, const char *text) {
    if (!*name)
        *name = PyUnicode_InternFromString(text);
    return *name != NULL;
}

static PyObject *placement_by(PyObject *Py_UNUSED(module), PyObject *capsule) {
    static PyMethodDef method = {"placement", placement, METH_O, NULL};
    if (!PyCapsule_IsValid(capsule, EXCHANGE_NAME))
        Py_RETURN_NONE;
    const dl_exchange *exchange = PyCapsule_GetPointer(capsule, EXCHANGE_NAME);
    if (exchange->major != DLPACK_MAJOR || !exchange->describe)
        Py_RETURN_NONE;
    const bool has_names = intern(&storage_name, "untyped_storage") &&
                           intern(&size_name, "nbytes") && intern(&address_name, "data_ptr");
    return has_names ? PyCFunction_New(&method, capsule) : NULL;
}

PyMethodDef placement_methods[] = {
    {"placement_by", placement_by, METH_O, NULL},
    {0},
};
