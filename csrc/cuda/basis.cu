// The dense basis, (batch, inputs) -> (batch, inputs, basis), and its gradient.
#include "../binding.h"
#include "points.h"

namespace kan::cuda {
namespace {

// A block takes kThreads neighbouring elements of x. Returns this thread's, or 0 past the end.
template <class T>
KAN_DEVICE T evaluate_own_point(const Samples& samples, const Points<T>& points, int64_t index,
                                int derivative) {
  const T x = index < samples.batch * samples.inputs ? load<T>(samples.x, samples.dtype, index) : 0;
  evaluate_basis(samples, points, threadIdx.x, index % samples.inputs, derivative, x, T(1));
  return x;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 16 / sizeof(T))
    basis_forward_kernel(Samples samples, void* y, int64_t y_dtype) {
  const Points<T> points(samples, kThreads);
  const int64_t first = int64_t(blockIdx.x) * kThreads;
  const T x =
      evaluate_own_point(samples, points, first + threadIdx.x, int(samples.options.derivative));
  points.head(threadIdx.x).base = x - x;  // the value outside the run: NaN if x is not finite
  __syncthreads();

  // The block's results are one stretch of y, which the threads write side by side.
  const int count = int(smaller<int64_t>(kThreads, samples.batch * samples.inputs - first));
  const int basis_count = points.basis_count;
  with_pointer<T>(y, y_dtype, [&](auto* result) {
    result += first * basis_count + threadIdx.x;
    int point = int(threadIdx.x) / basis_count, function = int(threadIdx.x) % basis_count;
    for (; point < count; result += kThreads) {
      const auto head = points.head(point);
      const int place = function - head.first;
      *result = 0 <= place && place < points.run_length() ? points.run(point)[place] : head.base;
      point += kThreads / basis_count, function += kThreads % basis_count;
      if (function >= basis_count) ++point, function -= basis_count;
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 16 / sizeof(T))
    basis_backward_kernel(Samples samples, void* grad, void* by_x) {
  const Points<T> points(samples, kThreads);
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= samples.batch * samples.inputs) return;
  evaluate_own_point(samples, points, index, int(samples.options.derivative) + 1);
  with_pointer<T>(grad, samples.dtype, [&](auto* grads) {
    grads += index * points.basis_count + points.head(threadIdx.x).first;
    T sum = 0;
    for (int place = 0; place < points.run_length(); ++place) {
      sum += T(grads[place]) * points.run(threadIdx.x)[place];
    }
    static_cast<decltype(grads)>(by_x)[index] = sum;
  });
}

template <class T>
Grid one_thread_per_point(const Samples& samples) {
  return {ceil_div(samples.batch * samples.inputs, kThreads),
          kThreads * Points<T>::bytes_each(samples)};
}

struct Forward {
  cudaStream_t stream;
  Samples samples;
  void* y;
  int64_t y_dtype;
};

Error basis_forward(const Forward& call) {
  return with_compute_type(call.samples.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Grid grid = one_thread_per_point<T>(call.samples);
    return launch(basis_forward_kernel<T>, call.stream, grid, call.samples, call.y, call.y_dtype);
  });
}

struct Backward {
  cudaStream_t stream;
  Samples samples;
  void *grad, *by_x;
};

Error basis_backward(const Backward& call) {
  return with_compute_type(call.samples.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Grid grid = one_thread_per_point<T>(call.samples);
    return launch(basis_backward_kernel<T>, call.stream, grid, call.samples, call.grad, call.by_x);
  });
}

KAN_EXPORT(basis_forward, Forward);
KAN_EXPORT(basis_backward, Backward);

}  // namespace
}  // namespace kan::cuda
