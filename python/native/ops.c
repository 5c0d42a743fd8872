/* Fills argument structs from keywords, and runs ops. */
#include "python/native/fields.h"

#define OP_MEMBER(constant, name) kbit_##name##_args name;
typedef union {
    KBIT_OPS(OP_MEMBER)
} any_args;

/* Names are literals in the package's source, which Python interns. */
static const field *find_field(const struct_layout *layout, PyObject *name) {
    for (size_t i = 0; i < layout->field_count; i++)
        if (layout->fields[i].key == name)
            return &layout->fields[i];
    PyErr_Format(PyExc_TypeError, "%s has no field %R", layout->name, name);
    return NULL;
}

static bool store(void *target, field_kind kind, PyObject *value) {
    switch (kind) {
    case FIELD_INT32:
        *(int32_t *)target = (int32_t)PyLong_AsLong(value);
        break;
    case FIELD_INT64:
        *(int64_t *)target = PyLong_AsLongLong(value);
        break;
    case FIELD_UINT64:
        *(uint64_t *)target = PyLong_AsUnsignedLongLongMask(value);
        break;
    case FIELD_FLOAT:
        *(float *)target = (float)PyFloat_AsDouble(value);
        break;
    case FIELD_DOUBLE:
        *(double *)target = PyFloat_AsDouble(value);
        break;
    case FIELD_ADDRESS:
        return to_address(value, target);
    }
    return !PyErr_Occurred();
}

static bool fill(void *target, const struct_layout *layout, PyObject *const *values,
                 PyObject *names) {
    memset(target, 0, layout->size);
    memcpy(target, &layout->size, sizeof layout->size);
    const Py_ssize_t count = names ? PyTuple_Size(names) : 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        const field *member = find_field(layout, PyTuple_GetItem(names, i));
        if (!member || !store((char *)target + member->offset, member->kind, values[i]))
            return false;
    }
    return true;
}

/* Returns what keeps the memory alive. */
static PyObject *lend_workspace(PyObject *allocate, size_t bytes, kbit_exec *exec) {
    PyObject *lent = PyObject_CallFunction(allocate, "n", (Py_ssize_t)bytes), *owner;
    if (lent && !PyArg_ParseTuple(lent, "OO&", &owner, to_address, &exec->workspace))
        Py_CLEAR(lent);
    exec->workspace_bytes = bytes;
    return lent;
}

static bool to_op(PyObject *name, int *op) {
    for (*op = 0; *op < KBIT_OP_COUNT; ++*op)
        if (op_layouts[*op].key == name)
            return true;
    PyErr_Format(PyExc_TypeError, "there is no op %R", name);
    return false;
}

static PyObject *query(PyObject *Py_UNUSED(module), PyObject *const *values, Py_ssize_t count,
                       PyObject *names) {
    enum { OP, DEVICE, THREADS, POSITIONAL };
    if (count != POSITIONAL)
        return PyErr_Format(PyExc_TypeError, "query takes %d positional arguments", POSITIONAL);
    int op;
    any_args args;
    kbit_device *device;
    kbit_exec exec = {.struct_size = sizeof exec, .flags = KBIT_EXEC_TRUST_POINTERS};
    if (!to_op(values[OP], &op) || !to_address(values[DEVICE], (void *)&device) ||
        !store(&exec.num_threads, FIELD_INT32, values[THREADS]) ||
        !fill(&args, &op_layouts[op], values + POSITIONAL, names))
        return NULL;

    kbit_plan plan = {.struct_size = sizeof plan};
    kbit_status status;
    WITHOUT_GIL(status = kbit_query(device, op, &args, &exec, &plan));
    if (status == KBIT_OK && plan.workspace_bytes) {
        /* The kernel depends on what is lent. A query touches no data, so any address does. */
        exec.workspace = &args;
        exec.workspace_bytes = plan.workspace_bytes;
        WITHOUT_GIL(status = kbit_query(device, op, &args, &exec, &plan));
    }
    if (status != KBIT_OK)
        return raise_status(status);
    return Py_BuildValue("snN", plan.kernel ? plan.kernel : "", (Py_ssize_t)plan.workspace_bytes,
                         PyBool_FromLong(plan.route == KBIT_ROUTE_NATIVE));
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *const *values, Py_ssize_t count,
                     PyObject *names) {
    enum { OP, DEVICE, STREAM, THREADS, FLAGS, ALLOCATE, POSITIONAL };
    if (count != POSITIONAL)
        return PyErr_Format(PyExc_TypeError, "run takes %d positional arguments", POSITIONAL);
    int op;
    any_args args;
    kbit_device *device;
    kbit_exec exec = {.struct_size = sizeof exec};
    if (!to_op(values[OP], &op) || !to_address(values[DEVICE], (void *)&device) ||
        !to_address(values[STREAM], (void *)&exec.stream) ||
        !store(&exec.num_threads, FIELD_INT32, values[THREADS]) ||
        !store(&exec.flags, FIELD_INT32, values[FLAGS]) ||
        !fill(&args, &op_layouts[op], values + POSITIONAL, names))
        return NULL;
    exec.flags |= KBIT_EXEC_TRUST_POINTERS;

    /* Most calls want no workspace, and give up the lock only once. */
    kbit_plan plan = {.struct_size = sizeof plan};
    const bool asks = values[ALLOCATE] != Py_None;
    kbit_status status;
    WITHOUT_GIL({
        status = asks ? kbit_query(device, op, &args, &exec, &plan) : KBIT_OK;
        if (status == KBIT_OK && !plan.workspace_bytes)
            status = kbit_run(device, op, &args, &exec);
    });
    if (!plan.workspace_bytes)
        return status == KBIT_OK ? Py_NewRef(Py_False) : raise_status(status);
    PyObject *workspace = lend_workspace(values[ALLOCATE], plan.workspace_bytes, &exec);
    if (!workspace)
        return NULL;
    WITHOUT_GIL(status = kbit_run(device, op, &args, &exec));
    PyObject *result = status == KBIT_OK ? Py_NewRef(Py_True) : raise_status(status);
    Py_DECREF(workspace);
    return result;
}

static PyObject *pack(const struct_layout *layout, PyObject *const *values, PyObject *names) {
    union {
        any_args args;
        kbit_weight4 weight;
    } packed;
    if (!fill(&packed, layout, values, names))
        return NULL;
    return PyBytes_FromStringAndSize((const char *)&packed, (Py_ssize_t)layout->size);
}

static PyObject *pack_weight4(PyObject *Py_UNUSED(module), PyObject *const *values,
                              Py_ssize_t count, PyObject *names) {
    return pack(&weight4_layout, values + count, names);
}

static PyObject *pack_matmul4(PyObject *Py_UNUSED(module), PyObject *const *values,
                              Py_ssize_t count, PyObject *names) {
    return pack(&op_layouts[KBIT_OP_MATMUL4], values + count, names);
}

static PyObject *address_of(PyObject *Py_UNUSED(module), PyObject *packed) {
    char *address = PyBytes_AsString(packed);
    return address ? PyLong_FromVoidPtr(address) : NULL;
}

#define FAST_METHOD(name)                                                                          \
    { #name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL | METH_KEYWORDS, NULL }

PyMethodDef op_methods[] = {
    FAST_METHOD(query),
    FAST_METHOD(run),
    FAST_METHOD(pack_weight4),
    FAST_METHOD(pack_matmul4),
    {"address_of", address_of, METH_O, NULL},
    {0},
};
