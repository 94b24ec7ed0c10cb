// A kernel that reverses a block's values, with a choice of faults that the harness must notice.
#include "../../csrc/binding.h"
#include "../../csrc/cuda/launch.h"

namespace kan::cuda {
namespace {

enum Fault { kNone, kNoBarrier, kPartialBarrier, kPartialShuffle, kPastShared, kPastTensor };

struct Reverse {
  float* values;
  int64_t fault;
};

__global__ void reverse_kernel(Reverse call) {
  float* shared = reinterpret_cast<float*>(shared_memory) + (call.fault == kPastShared);
  shared[threadIdx.x] = call.values[threadIdx.x + (call.fault == kPastTensor)];
  if (call.fault == kPartialShuffle && threadIdx.x % 2) __shfl_xor_sync(0xffffffff, 0.0f, 1);
  if (call.fault == kPartialBarrier && threadIdx.x >= kWarp) return;
  if (call.fault != kNoBarrier) __syncthreads();
  call.values[threadIdx.x] = shared[kThreads - 1 - threadIdx.x];
}

Error reverse(const Reverse& call) {
  return launch(reverse_kernel, nullptr, {1, kThreads * sizeof(float)}, call);
}

KAN_EXPORT(reverse, Reverse);

}  // namespace
}  // namespace kan::cuda
