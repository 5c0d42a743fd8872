#include "python/native/native.h"

PyObject *raise_status(kbit_status status) {
    /* Read first: the import may collect an object whose finalizer calls kbit. */
    const char *text = kbit_last_error();
    PyObject *message = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
    PyObject *errors = message ? PyImport_ImportModule("kbit._errors") : NULL;
    PyObject *type =
        errors ? PyObject_CallMethod(errors, "error_type", "s", kbit_status_name(status)) : NULL;
    if (type)
        PyErr_SetObject(type, message);
    Py_XDECREF(type);
    Py_XDECREF(errors);
    Py_XDECREF(message);
    return NULL;
}

PyObject *none_or_raise(kbit_status status) {
    return status == KBIT_OK ? Py_NewRef(Py_None) : raise_status(status);
}

int to_address(PyObject *object, void *address) {
    void *value = NULL;
    if (object != Py_None) {
        value = PyBytes_CheckExact(object) ? PyBytes_AsString(object) : PyLong_AsVoidPtr(object);
        if (!value && PyErr_Occurred())
            return 0;
    }
    memcpy(address, (const void *)&value, sizeof value);
    return 1;
}

PyMODINIT_FUNC PyInit__native(void); // NOLINT(bugprone-reserved-identifier)

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "kbit._native", .m_size = -1,
                                     .m_methods = op_methods};
    PyObject *module = layouts_initialize() ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddFunctions(module, device_methods) < 0 ||
                   PyModule_AddFunctions(module, dlpack_methods) < 0 ||
                   PyModule_AddFunctions(module, placement_methods) < 0 ||
                   PyModule_AddStringConstant(module, "version", kbit_version()) < 0))
        Py_CLEAR(module);
    return module;
}
