// Sums across threads and blocks. Each has a fixed order, so results repeat bit for bit.
#pragma once

#include "arrays.h"

namespace kan::cuda {

// Sums `values` over each group of `lanes` neighbouring threads, for powers of two
// N <= lanes <= 32. Lane l receives the sum of values[l % N]. The whole warp must call it.
template <int N, class T>
KAN_DEVICE T sum_across_lanes(const T (&values)[N], int lanes) {
  constexpr unsigned kWholeWarp = 0xffffffff;
  T sums[N];
  KAN_UNROLL
  for (int n = 0; n < N; ++n) sums[n] = values[n];
  KAN_UNROLL
  for (int half = N / 2; half > 0; half /= 2) {
    // Each lane keeps one half of its values, and trades the other half with a partner.
    const bool upper = threadIdx.x & half;
    KAN_UNROLL
    for (int n = 0; n < N / 2; ++n) {
      if (n >= half) continue;
      const T low = sums[n], high = sums[n + half];
      sums[n] = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, half);
    }
  }
  for (int step = N; step < lanes; step *= 2) sums[0] += __shfl_xor_sync(kWholeWarp, sums[0], step);
  return sums[0];
}

// Sees the block as slots of `lanes` threads, and gives the first slot the sums over all slots.
// It overwrites the first kThreads values of shared memory. The whole block must call it.
template <class T>
KAN_DEVICE T sum_across_slots(T value, int lanes) {
  T* values = reinterpret_cast<T*>(shared_memory);
  __syncthreads();
  values[threadIdx.x] = value;
  __syncthreads();
  if (int(threadIdx.x) < lanes) {
    for (int other = threadIdx.x + lanes; other < kThreads; other += lanes) value += values[other];
  }
  return value;
}

// Blocks that share a sum over the batch each take a chunk of the rows, and leave a partial sum.
struct Partials {
  void* data;  // (chunks, count), in the type of the arithmetic
  int64_t chunks;
};

// Writes the `count` sums over all chunks to `total`, which may be the first chunk itself.
Error sum_chunks(cudaStream_t stream, Partials partials, int64_t count, void* total, int64_t dtype);

}  // namespace kan::cuda
