/* kbit._native: the C API with Python integers for addresses. It knows no array library, and
 * trusts its caller for the sizes of buffers. kbit/_native.pyi describes each function. */
#ifndef KBIT_PYTHON_NATIVE_H
#define KBIT_PYTHON_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#include "kbit/kbit.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* Runs a statement that touches no Python object, while other threads go on. */
#define WITHOUT_GIL(statement)                                                                     \
    do {                                                                                           \
        PyThreadState *saved_thread = PyEval_SaveThread();                                         \
        statement;                                                                                 \
        PyEval_RestoreThread(saved_thread);                                                        \
    } while (0)

/* Raises the exception for a failed call, and returns NULL. */
PyObject *raise_status(kbit_status status);

/* None for KBIT_OK, or else as raise_status. */
PyObject *none_or_raise(kbit_status status);

/* An "O&" converter from an integer, from None, or from bytes, which stand for their address. */
int to_address(PyObject *object, void *address);

extern PyMethodDef op_methods[], device_methods[], dlpack_methods[], placement_methods[];

bool layouts_initialize(void);

#endif
