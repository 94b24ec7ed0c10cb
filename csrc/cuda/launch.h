// Starting kernels. Python has made the tensors' device current, and passes torch's stream.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "../basis/options.h"

#define KAN_DEVICE __device__ __forceinline__
#define KAN_OUTLINED __attribute__((noinline))
#define KAN_ROLLED _Pragma("unroll 1")

namespace kan::cuda {

constexpr int kThreads = 256, kWarp = 32;

using Error = const char*;  // null for success

extern __shared__ __align__(16) unsigned char shared_memory[];

template <class T>
KAN_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
KAN_INLINE T larger(T a, T b) {
  return a < b ? b : a;
}

KAN_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A GPU has no instruction that divides integers, and the compiler cannot know a plan's divisors.
KAN_DEVICE int quotient(int value, int power_of_two) { return value >> (__ffs(power_of_two) - 1); }
KAN_DEVICE int residue(int value, int power_of_two) { return value & (power_of_two - 1); }

// The least power of two that reaches `count`, kept within two other powers of two.
inline int power_of_two(int64_t count, int least, int most) {
  while (least < most && least < count) least *= 2;
  return least;
}

inline Error describe(cudaError_t status) {
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

inline Error device_attribute(cudaDeviceAttr attribute, int* value) {
  int device;
  if (Error error = describe(cudaGetDevice(&device))) return error;
  return describe(cudaDeviceGetAttribute(value, attribute, device));
}

struct Grid {
  int64_t blocks;
  int shared_bytes;
  int threads = kThreads;
};

template <class... Parameters>
Error launch(void (*kernel)(Parameters...), cudaStream_t stream, Grid grid, Parameters... values) {
  if (grid.blocks == 0) return nullptr;
  if (grid.blocks > INT32_MAX) return "the tensors need more blocks than one launch can have";
  if (grid.shared_bytes > 48 * 1024) {
    // Always the most there is, so that no other thread's launch can lower it under this one.
    int most;
    if (Error error = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, &most))
      return error;
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (Error error = describe(cudaFuncSetAttribute(kernel, limit, most))) return error;
  }
  void* addresses[] = {&values...};
  return describe(cudaLaunchKernel(kernel, dim3(unsigned(grid.blocks)), dim3(grid.threads),
                                   addresses, grid.shared_bytes, stream));
}

}  // namespace kan::cuda
