// Just enough of CUDA to compile csrc/cuda/ unchanged with g++, and to run it block by block.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __ffs __builtin_ffs
#define __syncthreads() host_gpu::barrier(__LINE__)

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x = 1) : x(x) {}
};
inline dim3 threadIdx, blockIdx, blockDim;

using cudaStream_t = struct Stream*;
using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr;
struct cudaFuncAttributes {};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr {
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor
};

namespace host_gpu {

void barrier(int line);
double shuffle(double value, int lane_mask);
cudaError_t allow_shared_memory(void* kernel, int bytes);
cudaError_t run(void* kernel, dim3 grid, dim3 block, size_t shared_bytes,
                const std::function<void()>& thread);

template <class... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<I...>) {
  kernel(*static_cast<Parameters*>(arguments[I])...);
}

}  // namespace host_gpu

template <class T>
T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  return T(host_gpu::shuffle(value, lane_mask));
}

inline const char* cudaGetErrorString(cudaError_t error) { return error; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return host_gpu::allow_shared_memory(reinterpret_cast<void*>(kernel), bytes);
}

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  return host_gpu::run(reinterpret_cast<void*>(kernel), grid, block, shared_bytes, [&] {
    host_gpu::call(kernel, arguments, std::index_sequence_for<Parameters...>{});
  });
}
