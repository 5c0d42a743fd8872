/* Reads and makes DLPack capsules, in the forms of version 1 and of the versions before it. */
#include "python/native/dlpack.h"

#define PLAIN_NAME "dltensor"
#define VERSIONED_NAME "dltensor_versioned"

enum { FLAG_READ_ONLY = 1 << 0, FLAG_COPIED = 1 << 1 };

typedef struct dl_plain {
    dl_tensor tensor;
    void *owner;
    void (*deleter)(struct dl_plain *);
} dl_plain;

typedef struct dl_versioned {
    uint32_t major, minor;
    void *owner;
    void (*deleter)(struct dl_versioned *);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

static PyObject *to_tuple(const int64_t *values, int32_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (int32_t i = 0; tuple && i < count; i++) {
        PyObject *value = PyLong_FromLongLong(values[i]);
        if (!value || PyTuple_SetItem(tuple, i, value) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* The capsule is not consumed: the memory is lent for as long as the caller keeps it. */
static PyObject *read_capsule(PyObject *Py_UNUSED(module), PyObject *capsule) {
    const dl_tensor *tensor;
    uint64_t flags = 0;
    if (PyCapsule_IsValid(capsule, VERSIONED_NAME)) {
        const dl_versioned *managed = PyCapsule_GetPointer(capsule, VERSIONED_NAME);
        if (managed->major != DLPACK_MAJOR)
            return PyErr_Format(PyExc_BufferError, "DLPack %u is unknown", managed->major);
        tensor = &managed->tensor;
        flags = managed->flags;
    } else {
        tensor = PyCapsule_GetPointer(capsule, PLAIN_NAME);
        if (!tensor)
            return NULL;
    }
    return Py_BuildValue(
        "K(ii)NNN", (unsigned long long)(uintptr_t)tensor->data + tensor->byte_offset,
        tensor->type_code, tensor->type_bits * tensor->type_lanes,
        to_tuple(tensor->shape, tensor->rank),
        tensor->strides ? to_tuple(tensor->strides, tensor->rank) : Py_NewRef(Py_None),
        PyBool_FromLong(!(flags & (FLAG_READ_ONLY | FLAG_COPIED))));
}

typedef struct {
    union {
        dl_plain plain;
        dl_versioned versioned;
    };
    int64_t sizes[]; /* the shape, then the strides */
} exported;

/* A consumer may call its deleter from any thread, and after Python has ended. */
static void release_export(void *export, PyObject *owner) {
    if (Py_IsInitialized()) {
        const PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(owner);
        PyGILState_Release(state);
    }
    free(export);
}

static void delete_plain(dl_plain *managed) {
    release_export(managed, managed->owner);
}

static void delete_versioned(dl_versioned *managed) {
    release_export(managed, managed->owner);
}

/* A consumer renames the capsule, and then owns its content. */
static void destroy_capsule(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, PLAIN_NAME))
        delete_plain(PyCapsule_GetPointer(capsule, PLAIN_NAME));
    else if (PyCapsule_IsValid(capsule, VERSIONED_NAME))
        delete_versioned(PyCapsule_GetPointer(capsule, VERSIONED_NAME));
}

static PyObject *make_capsule(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *owner, *shape;
    dl_tensor tensor = {.type_lanes = 1};
    int versioned;
    if (!PyArg_ParseTuple(args, "OO&(ii)(bb)O!p", &owner, to_address, &tensor.data,
                          &tensor.device_type, &tensor.device_index, &tensor.type_code,
                          &tensor.type_bits, &PyTuple_Type, &shape, &versioned))
        return NULL;
    tensor.rank = (int32_t)PyTuple_Size(shape);
    exported *export = malloc(sizeof *export + sizeof *export->sizes * 2 * tensor.rank);
    if (!export)
        return PyErr_NoMemory();
    tensor.shape = export->sizes;
    tensor.strides = export->sizes + tensor.rank;
    int64_t stride = 1;
    for (int32_t i = tensor.rank - 1; i >= 0; i--) {
        tensor.shape[i] = PyLong_AsLongLong(PyTuple_GetItem(shape, i));
        tensor.strides[i] = stride;
        stride *= tensor.shape[i];
    }
    if (versioned)
        export->versioned = (dl_versioned){DLPACK_MAJOR, 0, owner, delete_versioned, 0, tensor};
    else
        export->plain = (dl_plain){tensor, owner, delete_plain};
    PyObject *capsule =
        PyErr_Occurred()
            ? NULL
            : PyCapsule_New(export, versioned ? VERSIONED_NAME : PLAIN_NAME, destroy_capsule);
    if (capsule)
        Py_INCREF(owner);
    else
        free(export);
    return capsule;
}

PyMethodDef dlpack_methods[] = {
    {"read_capsule", read_capsule, METH_O, NULL},
    {"make_capsule", make_capsule, METH_VARARGS, NULL},
    {0},
};
