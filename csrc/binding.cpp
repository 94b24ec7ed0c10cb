// The Python module KAN_MODULE: `layout`, and one function per KAN_EXPORT linked into it. It uses
// only Python's stable ABI and nothing of torch, so one build serves every version of both.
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

// layout(types, tensors): the device, dtype and shape of each tensor or None in a tuple, as bytes.
// It gives None instead if any is not exactly of one of `types`, or is no ordinary strided tensor.
PyObject* layout(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "layout takes 2 arguments, got %zd", count);
  constexpr int kRoom = 64;
  int64_t words[kRoom], used = 0;
  for (Py_ssize_t i = 0, size = PyTuple_Size(arguments[1]); i < size; ++i) {
    PyObject* tensor = PyTuple_GetItem(arguments[1], i);
    kan::TensorView view{};
    const bool readable =
        tensor == Py_None ||
        (PySequence_Contains(arguments[0], reinterpret_cast<PyObject*>(Py_TYPE(tensor))) == 1 &&
         view.read(tensor));
    if (!readable || used + 2 + view.dimensions > kRoom) {
      PyErr_Clear();
      Py_RETURN_NONE;
    }
    words[used++] = int64_t(view.device_type) << 32 | uint32_t(view.device_index);
    words[used++] = view.dimensions << 16 | view.kind << 8 | view.bits;
    for (int d = 0; d < view.dimensions; ++d) words[used++] = view.sizes[d];
  }
  if (PyErr_Occurred()) return nullptr;
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words), used * sizeof *words);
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

PyMethodDef methods[] = {fast_method("layout", layout), {}};
PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(add_kernels)}, {0, nullptr}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          KAN_NAME(KAN_MODULE),
                          nullptr,
                          0,
                          methods,
                          slots,
                          nullptr,
                          nullptr,
                          nullptr};

}  // namespace

PyMODINIT_FUNC KAN_INIT(KAN_MODULE)() { return PyModuleDef_Init(&definition); }
