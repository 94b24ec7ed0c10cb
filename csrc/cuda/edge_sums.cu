// Per-edge sums over the batch, Σ|φ|, Σ(φ - pivot) and Σ(φ - pivot)², and their gradients.
#include "../binding.h"
#include "columns.h"

namespace kan::cuda {
namespace {

// Here the weights, the pivot and the sums all have the type of the arithmetic.
template <class T>
KAN_DEVICE T edge_value(const Edges<T, 1>& edge, const Points<T>& points, int point) {
  T value = 0;
  KAN_ROLLED
  for (int quad = 0; quad < points.quad_count; ++quad)
    value += edge.term(points, point, quad).at[0];
  return value;
}

// Lanes take neighbouring outputs, and slots share each tile's rows out.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    edge_sums_kernel(Layer layer, void* pivots, Partials partials, int lanes) {
  const Points<T> points(layer, kThreads);
  const ChunkShare share(layer, lanes, 1);
  const int slot = quotient(threadIdx.x, lanes);
  const bool active = share.output < layer.outputs;
  const int64_t output = active ? share.output : 0, index = share.input * layer.outputs + output;
  const Edges<T, 1> edge(layer, share.input, output);
  const T pivot = static_cast<const T*>(pivots)[index];

  double totals[3] = {};
  for (int64_t first_row = share.chunk * kThreads; first_row < layer.batch;
       first_row += partials.chunks * kThreads) {
    evaluate_point(layer, points, threadIdx.x, first_row + threadIdx.x, share.input, 0);
    __syncthreads();
    const int rows = int(smaller<int64_t>(kThreads, layer.batch - first_row));
    T magnitude = 0, shift = 0, square = 0;
    KAN_ROLLED
    for (int point = slot; point < rows; point += quotient(kThreads, lanes)) {
      const T value = edge_value(edge, points, point), shifted = value - pivot;
      magnitude += value < 0 ? -value : value, shift += shifted, square += shifted * shifted;
    }
    totals[0] += magnitude, totals[1] += shift, totals[2] += square;
    __syncthreads();
  }
  KAN_UNROLL
  for (int kind = 0; kind < 3; ++kind) {
    const double total = sum_across_slots(totals[kind], lanes);
    const int64_t plane = (share.chunk * 3 + kind) * layer.inputs * layer.outputs;
    if (active && slot == 0) static_cast<T*>(partials.data)[plane + index] = T(total);
  }
}

struct SumGradients {
  void* pivots;  // (inputs, outputs)
  void* grad;    // (3, inputs, outputs)
};

// The gradient that reaches one edge's value.
template <class T>
class ValueGradient {
 public:
  using Source = SumGradients;

  KAN_DEVICE ValueGradient(const Layer& layer, Source source, int64_t, int64_t input,
                           int64_t output)
      : edge_(layer, input, output) {
    const int64_t index = input * layer.outputs + output, plane = layer.inputs * layer.outputs;
    const T* grad = static_cast<const T*>(source.grad) + index;
    pivot_ = static_cast<const T*>(source.pivots)[index];
    by_magnitude_ = grad[0], by_shift_ = grad[plane], by_square_ = grad[2 * plane];
  }

  KAN_DEVICE Pack<T, 1> at(const Points<T>& points, int point) const {
    const T value = edge_value(edge_, points, point), sign = T((value > 0) - (value < 0));
    return {by_magnitude_ * sign + by_shift_ + 2 * by_square_ * (value - pivot_)};
  }

  KAN_DEVICE const Edges<T, 1>& edge() const { return edge_; }

 private:
  Edges<T, 1> edge_;
  T pivot_, by_magnitude_, by_shift_, by_square_;
};

// A warp takes one input of 32 rows, and each of its threads walks through all the outputs.
template <class T>
__global__ void __launch_bounds__(kWarp, 16)
    sums_input_gradient_kernel(Layer layer, SumGradients source, void* by_x) {
  const Points<T> points(layer, 2 * kWarp);  // the values, then the slopes
  const int64_t input = blockIdx.x % layer.inputs;
  const int64_t row = blockIdx.x / layer.inputs * kWarp + threadIdx.x;
  if (row >= layer.batch) return;
  KAN_ROLLED
  for (int derivative = 0; derivative < 2; ++derivative) {
    evaluate_point(layer, points, derivative * kWarp + threadIdx.x, row, input, derivative);
  }
  double sum = 0;
  for (int64_t output = 0; output < layer.outputs; ++output) {
    const ValueGradient<T> upstream(layer, source, row, input, output);
    sum += upstream.at(points, threadIdx.x).at[0] *
           edge_value(upstream.edge(), points, kWarp + threadIdx.x);
  }
  store(by_x, layer.dtype, row * layer.inputs + input, T(sum));
}

struct Forward {
  cudaStream_t stream;
  Layer layer;
  void *pivots, *sums;
  Partials partials;
};

Error edge_sums_forward(const Forward& call) {
  const Layer& layer = call.layer;
  const int lanes = power_of_two(layer.outputs, 1, 2 * kWarp);
  const Error error = with_compute_type(layer.weight_dtype, [&](auto zero) {
    using T = decltype(zero);
    const Grid grid{ChunkShare::blocks(layer, lanes, call.partials.chunks),
                    kThreads * Points<T>::bytes_each(layer)};
    return launch(edge_sums_kernel<T>, call.stream, grid, layer, call.pivots, call.partials, lanes);
  });
  const int64_t count = 3 * layer.inputs * layer.outputs;
  return error ? error
               : sum_chunks(call.stream, call.partials, count, call.sums, layer.weight_dtype);
}

struct Backward {
  cudaStream_t stream;
  Layer layer;
  SumGradients source;
  void* by_x;  // null if it is not wanted
  WeightGradients gradients;
  Partials partials;
};

Error edge_sums_backward(const Backward& call) {
  const Layer& layer = call.layer;
  return with_compute_type(layer.weight_dtype, [&](auto zero) -> Error {
    using T = decltype(zero);
    const Grid grid{call.by_x ? ceil_div(layer.batch, kWarp) * layer.inputs : 0,
                    2 * kWarp * Points<T>::bytes_each(layer), kWarp};
    const Error error =
        launch(sums_input_gradient_kernel<T>, call.stream, grid, layer, call.source, call.by_x);
    if (error || !call.gradients.any()) return error;
    return sum_weight_gradients<T, 1, ValueGradient<T>>(call.stream, layer, call.source,
                                                        call.partials, call.gradients);
  });
}

KAN_EXPORT(edge_sums_forward, Forward);
KAN_EXPORT(edge_sums_backward, Backward);

}  // namespace
}  // namespace kan::cuda
