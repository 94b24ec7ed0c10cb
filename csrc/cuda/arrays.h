// Reading and writing tensors. Arithmetic is in T, float or double; storage may be narrower.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "launch.h"

namespace kan::cuda {

// The same numbers as in kan_kernels/backends/cuda/native.py.
enum Dtype : int64_t { kFloat32 = 0, kFloat64 = 1, kBfloat16 = 2, kFloat16 = 3 };

template <class Stored>
using Compute = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

// Each calls `body` with a value of the type that it finds, to select a kernel by.
template <class Body>
Error with_stored_type(int64_t dtype, Body body) {
  if (dtype == kBfloat16) return body(__nv_bfloat16{});
  if (dtype == kFloat16) return body(__half{});
  return dtype == kFloat64 ? body(double{}) : body(float{});
}

template <class Body>
Error with_compute_type(int64_t dtype, Body body) {
  return dtype == kFloat64 ? body(double{}) : body(float{});
}

// Calls `body` with a typed pointer. Outside the inner loops, this branch costs less than
// compiling a kernel per dtype.
template <class T, class Body>
KAN_DEVICE void with_pointer(void* data, int64_t dtype, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == kBfloat16) return body(static_cast<__nv_bfloat16*>(data));
    if (dtype == kFloat16) return body(static_cast<__half*>(data));
  }
  body(static_cast<T*>(data));
}

template <class T>
KAN_DEVICE T load(void* data, int64_t dtype, int64_t index) {
  T value;
  with_pointer<T>(data, dtype, [&](auto* typed) { value = T(typed[index]); });
  return value;
}

template <class T>
KAN_DEVICE void store(void* data, int64_t dtype, int64_t index, T value) {
  with_pointer<T>(data, dtype, [&](auto* typed) { typed[index] = value; });
}

// N neighbours that move in one instruction.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  T at[N];

  KAN_DEVICE void add(const Pack& other, T weight = 1) {
    KAN_UNROLL
    for (int n = 0; n < N; ++n) at[n] += weight * other.at[n];
  }

  KAN_DEVICE T dot(const Pack& other) const {
    T sum = 0;
    KAN_UNROLL
    for (int n = 0; n < N; ++n) sum += at[n] * other.at[n];
    return sum;
  }
};

template <class To, class From, int N>
KAN_DEVICE Pack<To, N> convert(Pack<From, N> from) {
  Pack<To, N> to;
  KAN_UNROLL
  for (int n = 0; n < N; ++n) to.at[n] = To(from.at[n]);
  return to;
}

template <class Stored, int N>
KAN_DEVICE Pack<Compute<Stored>, N> load_pack(const void* data, int64_t index) {
  const Stored* first = static_cast<const Stored*>(data) + index;
  return convert<Compute<Stored>>(*reinterpret_cast<const Pack<Stored, N>*>(first));
}

// `data` may be null, which stands for `absent` everywhere.
template <class Stored, int N>
KAN_DEVICE Pack<Compute<Stored>, N> load_pack_or(int absent, const void* data, int64_t index) {
  if (data) return load_pack<Stored, N>(data, index);
  Pack<Compute<Stored>, N> pack;
  KAN_UNROLL
  for (int n = 0; n < N; ++n) pack.at[n] = absent;
  return pack;
}

template <class Stored, int N>
KAN_DEVICE void store_pack(void* data, int64_t index, Pack<Compute<Stored>, N> pack) {
  *reinterpret_cast<Pack<Stored, N>*>(static_cast<Stored*>(data) + index) = convert<Stored>(pack);
}

// N neighbouring columns of a matrix, from some row on. Python keeps rows below 4 GB, so that a
// 64-bit address costs one widening multiply-add.
template <class Stored, int N>
class Strip {
 public:
  KAN_DEVICE Strip(const void* matrix, int64_t first_row, uint32_t width, uint32_t column)
      : corner_(static_cast<const char*>(matrix) + (first_row * width + column) * sizeof(Stored)),
        row_bytes_(width * sizeof(Stored)) {}

  KAN_DEVICE auto row(uint32_t index) const {
    return load_pack<Stored, N>(corner_ + uint64_t(index) * row_bytes_, 0);
  }

 private:
  const char* corner_;
  uint32_t row_bytes_;
};

// Whether rows of this length, in each of these tensors, split into aligned packs.
template <class Stored, int N, class... Pointers>
bool splits_into_packs(int64_t length, Pointers... tensors) {
  return length % N == 0 &&
         (reinterpret_cast<uintptr_t>(tensors) | ...) % (N * sizeof(Stored)) == 0;
}

template <class T>
struct Math {
  static KAN_INLINE T exp(T x) {
    if constexpr (std::is_same_v<T, float>)
      return expf(x);
    else
      return ::exp(x);
  }
  static KAN_INLINE T sqrt(T x) {
    if constexpr (std::is_same_v<T, float>)
      return sqrtf(x);
    else
      return ::sqrt(x);
  }
};

}  // namespace kan::cuda
