// Turns a call's Python values into a kernel's fields, as binding.h describes.
#pragma once

#include "binding.h"
#include "tensor_view.h"

namespace kan {

// It keeps any copies of tensors alive. Whatever fails here sets Python's error.
class Fields {
 public:
  explicit Fields(int64_t float_bytes) : float_bytes_(float_bytes) {}
  ~Fields() {
    while (copy_count_) Py_XDECREF(copies_[--copy_count_]);
  }

  bool add(PyObject* value) {
    if (PyTuple_Check(value)) {
      for (Py_ssize_t i = 0, size = PyTuple_Size(value); i < size; ++i) {
        if (!add(PyTuple_GetItem(value, i))) return false;
      }
      return true;
    }
    if (count++ >= kMaxFields) return true;
    const int64_t field = value == Py_None      ? 0
                          : PyLong_Check(value) ? PyLong_AsLongLong(value)
                                                : address(value);
    values[count - 1] = field;
    return field != -1 || !PyErr_Occurred();
  }

  int64_t values[kMaxFields];
  int count = 0;

 private:
  int64_t address(PyObject* tensor) {
    TensorView view;
    if (!view.read(tensor)) return -1;
    if (float_bytes_ && (view.kind != TensorView::kFloat || view.bits != 8 * float_bytes_)) {
      tensor = copy(tensor, float_bytes_ == 4 ? "float" : "double");
      if (!tensor || !view.read(tensor)) return -1;
    }
    if (!view.is_contiguous()) {
      tensor = copy(tensor, "contiguous");
      if (!tensor || !view.read(tensor)) return -1;
    }
    return reinterpret_cast<int64_t>(view.data) + view.byte_offset;
  }

  PyObject* copy(PyObject* tensor, const char* method) {
    return copies_[copy_count_++] = PyObject_CallMethod(tensor, method, nullptr);
  }

  const int64_t float_bytes_;
  PyObject* copies_[2 * kMaxFields];
  int copy_count_ = 0;
};

}  // namespace kan
