// Tensors, read through version 1 of DLPack's C exchange interface. Asking them in Python would
// take longer than a small kernel does.
#pragma once

#include <Python.h>

#include <cstdint>

namespace kan {

struct TensorView {
  static constexpr uint8_t kFloat = 2;

  char* data;
  int32_t device_type, device_index, dimensions;
  uint8_t kind, bits;
  uint16_t lanes;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;

  // It sets Python's error if it fails.
  bool read(PyObject* tensor) {
    static const Exchange* exchange = nullptr;
    if (!exchange) exchange = find_exchange(tensor);
    return exchange && exchange->read(tensor, this) == 0;
  }

  bool is_contiguous() const {
    int64_t step = 1;
    for (int d = dimensions - 1; d >= 0; step *= sizes[d--]) {
      if (sizes[d] > 1 && strides[d] != step) return false;
    }
    return true;
  }

 private:
  struct Exchange {
    uint32_t major, minor;
    const Exchange* older;
    void* owning_functions[3];
    int (*read)(PyObject*, TensorView*);
  };

  static const Exchange* find_exchange(PyObject* tensor) {
    PyObject* capsule = PyObject_GetAttrString(tensor, "__dlpack_c_exchange_api__");
    if (!capsule) return nullptr;
    auto* found =
        static_cast<const Exchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
    Py_DECREF(capsule);
    while (found && found->major != 1) found = found->older;
    if (!found) PyErr_SetString(PyExc_RuntimeError, "this torch does not offer DLPack 1");
    return found;
  }
};

}  // namespace kan
