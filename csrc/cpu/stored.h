// Coefficients are read in the type they are stored in: converting them all first would take longer
// than a small batch does.
#pragma once

#include "runtime.h"

namespace kan {

enum Storage : int64_t { kComputeType = 0, kBfloat16 = 1, kFloat16 = 2 };

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T, class = std::enable_if_t<std::is_floating_point_v<T>>>
KAN_INLINE Vec<T> load_stored(const T* from, int64_t count) {
  return load(from, count);
}

KAN_INLINE Vec<float> load_stored(const Bfloat16* from, int64_t count) {
  return Vec<float>(load_halves(from, count) << 16);
}

KAN_INLINE Vec<float> load_stored(const Float16* from, int64_t count) {
  const Vec<uint32_t> bits = load_halves(from, count), size = (bits & 0x7fff) << 13;
  const Vec<uint32_t> normal = size + (size >= 31 << 23 ? 224u << 23 : 112u << 23);
  const Vec<float> subnormal = Vec<float>(size + (113 << 23)) - 0x1p-14f;
  return Vec<float>((size < 1 << 23 ? Vec<uint32_t>(subnormal) : normal) | (bits & 0x8000) << 16);
}

// Calls `body` with the address as a pointer to what is stored there.
template <class T, class Body>
KAN_INLINE void with_storage(int64_t storage, const void* address, Body body) {
  if constexpr (sizeof(T) == 4) {
    if (storage == kBfloat16) return body(static_cast<const Bfloat16*>(address));
    if (storage == kFloat16) return body(static_cast<const Float16*>(address));
  }
  body(static_cast<const T*>(address));
}

}  // namespace kan
