// The Python module KAN_MODULE: one function per KAN_EXPORT linked into it. It uses only
// Python's stable ABI and nothing of torch, so one build serves every version of both.
#include "binding.h"

#include "fields.h"

#define KAN_JOIN(a, b) a##b
#define KAN_INIT(name) KAN_JOIN(PyInit_, name)
#define KAN_QUOTE(name) #name
#define KAN_NAME(name) KAN_QUOTE(name)

namespace {

PyObject* call(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  const auto* kernel = static_cast<const kan::Export*>(PyCapsule_GetPointer(capsule, nullptr));
  kan::Fields fields(count ? PyLong_AsLong(arguments[0]) : 0);
  if (PyErr_Occurred()) return nullptr;
  for (Py_ssize_t i = 1; i < count; ++i) {
    if (!fields.add(arguments[i])) return nullptr;
  }
  if (fields.count != kernel->field_count) {
    return PyErr_Format(PyExc_TypeError, "%s takes %d fields, got %d", kernel->name,
                        kernel->field_count, fields.count);
  }

  PyThreadState* state = PyEval_SaveThread();
  const char* error = kernel->run(fields.values);
  PyEval_RestoreThread(state);
  if (error) return PyErr_Format(PyExc_RuntimeError, "%s: %s", kernel->name, error);
  Py_RETURN_NONE;
}

PyMethodDef fast_method(const char* name,
                        PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL,
          nullptr};
}

int add_kernels(PyObject* module) {
  for (const kan::Export* kernel = kan::Export::first; kernel; kernel = kernel->next) {
    // A function refers to its definition for as long as the process lives.
    auto* definition = new PyMethodDef(fast_method(kernel->name, call));
    PyObject* capsule = PyCapsule_New(const_cast<kan::Export*>(kernel), nullptr, nullptr);
    PyObject* function = capsule ? PyCFunction_New(definition, capsule) : nullptr;
    const int status = function ? PyModule_AddObjectRef(module, kernel->name, function) : -1;
    Py_XDECREF(function);
    Py_XDECREF(capsule);
    if (status < 0) return status;
  }
  return 0;
}

PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(add_kernels)}, {0, nullptr}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          KAN_NAME(KAN_MODULE),
                          nullptr,
                          0,
                          nullptr,
                          slots,
                          nullptr,
                          nullptr,
                          nullptr};

}  // namespace

PyMODINIT_FUNC KAN_INIT(KAN_MODULE)() { return PyModuleDef_Init(&definition); }
