#include "../binding.h"
#include "sums.h"

namespace kan::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_chunks_kernel(Partials partials, int64_t count, void* total, int64_t dtype, int lanes) {
  const int slot = threadIdx.x / lanes, slots = kThreads / lanes;
  const int64_t index = int64_t(blockIdx.x) * lanes + threadIdx.x % lanes;
  double sum = 0;
  if (index < count) {
    for (int64_t chunk = slot; chunk < partials.chunks; chunk += slots) {
      sum += static_cast<const T*>(partials.data)[chunk * count + index];
    }
  }
  sum = sum_across_slots(sum, lanes);
  if (slot == 0 && index < count) store(total, dtype, index, T(sum));
}

struct Probe {
  cudaStream_t stream;
};

// Fails when the driver is too old for this build, or the build has no code for this GPU.
Error probe(const Probe&) {
  cudaFuncAttributes attributes;
  return describe(cudaFuncGetAttributes(&attributes, sum_chunks_kernel<float>));
}

KAN_EXPORT(probe, Probe);

}  // namespace

Error sum_chunks(cudaStream_t stream, Partials partials, int64_t count, void* total,
                 int64_t dtype) {
  const int lanes = kThreads / power_of_two(partials.chunks / 8, 1, 32);
  const Grid grid{ceil_div(count, lanes), kThreads * sizeof(double)};
  return with_compute_type(dtype, [&](auto zero) {
    return launch(sum_chunks_kernel<decltype(zero)>, stream, grid, partials, count, total, dtype,
                  lanes);
  });
}

}  // namespace kan::cuda
