// How a kernel becomes callable from Python.
//
// A kernel takes one struct whose fields are all 64 bits wide: integers, pointers and doubles.
// Python owns every check and every tensor, and calls `kernel(float_bytes, *fields)`. A field is an
// integer, None for null, or a tensor, and a tuple stands for its entries. A tensor becomes the
// address of its values: of a copy, unless they are contiguous floats of `float_bytes` each, where
// 0 takes any type. So what a kernel writes must need no copy. The kernel returns null, or a
// message that becomes a RuntimeError.
#pragma once

#include <cstdint>
#include <cstring>

namespace kan {

constexpr int kMaxFields = 48;

struct Export {
  const char* name;
  int field_count;
  const char* (*run)(const int64_t* fields);
  const Export* next;

  static inline const Export* first = nullptr;

  Export(const char* name, int field_count, const char* (*run)(const int64_t*))
      : name(name), field_count(field_count), run(run), next(first) {
    first = this;
  }
};

template <class Arguments, const char* (*kernel)(const Arguments&)>
const char* run_with_fields(const int64_t* fields) {
  static_assert(sizeof(void*) == 8 && sizeof(Arguments) <= 8 * kMaxFields);
  Arguments arguments;
  std::memcpy(&arguments, fields, sizeof arguments);
  return kernel(arguments);
}

}  // namespace kan

#define KAN_EXPORT(kernel, Arguments)                                        \
  static const ::kan::Export kernel##_export(#kernel, sizeof(Arguments) / 8, \
                                             ::kan::run_with_fields<Arguments, kernel>)
