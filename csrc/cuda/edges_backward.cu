// The gradients of a layer of edges.
#include "../binding.h"
#include "columns.h"
#include "row_tiles.h"

namespace kan::cuda {
namespace {

// by_x[b,i] = factor[b,i] Σ_o grad[b,o] φ'[i,o](x[b,i]).
// A block takes one tile of rows by inputs, and walks through all the outputs.
template <class W, int N>
__global__ void __launch_bounds__(kThreads, 2)
    input_gradient_kernel(Layer layer, void* grad, void* by_x, RowTile tile, unsigned row_tiles) {
  using T = Compute<W>;
  constexpr int kRows = kRowsEach<N>;
  const Points<T> points(layer, tile.points());
  T* totals = static_cast<T*>(points.end());  // one per point
  const int64_t first_row = int64_t(blockIdx.x % row_tiles) * tile.rows;
  const int first_input = blockIdx.x / row_tiles * tile.inputs;
  const int rows = int(smaller<int64_t>(tile.rows, layer.batch - first_row));
  const int lane = tile.lane(), own_row = tile.row_slot() * kRows;

  for (int point = threadIdx.x; point < tile.points(); point += kThreads) totals[point] = 0;
  const int inputs =
      evaluate_tile(layer, tile, points, first_row, first_input, int(layer.options.derivative) + 1);

  for (int first_output = 0; first_output < int(layer.outputs); first_output += tile.lanes * N) {
    const int output = first_output + lane * N;
    const int own_rows = output < int(layer.outputs) ? rows - own_row : 0;
    const Strip<W, N> strip(grad, first_row + own_row, layer.outputs, output);
    Pack<T, N> grads[kRows];
    KAN_UNROLL
    for (int r = 0; r < kRows; ++r)
      grads[r] = own_rows > 0 ? strip.row(smaller(r, own_rows - 1)) : Pack<T, N>{};
    KAN_ROLLED
    for (int quad = 0; quad < points.quad_count; ++quad) {
      KAN_ROLLED
      for (int start = 0; start < inputs; start += tile.input_slots) {
        const int i = start + tile.input_slot(), first_point = i * tile.rows + own_row;
        T products[kRows] = {};
        if (own_rows > 0 && i < inputs) {
          const Edges<W, N> edges(layer, first_input + i, output);
          for_each_row<N>(own_rows, [&](int r) {
            products[r] = grads[r].dot(edges.term(points, first_point + r, quad));
          });
        }
        const T sum = sum_across_lanes(products, tile.lanes);
        if (lane < kRows) totals[first_point + lane] += sum;
      }
    }
  }
  __syncthreads();
  for (int item = threadIdx.x; item < rows * inputs; item += kThreads) {
    const int row = item / inputs, i = item % inputs;
    const int64_t index = (first_row + row) * layer.inputs + first_input + i;
    store(by_x, layer.dtype, index, totals[i * tile.rows + row]);
  }
}

// For columns_kernel: every edge receives the gradient of its output.
template <class W, int N>
class OutputGradient {
 public:
  using Source = void*;

  KAN_DEVICE OutputGradient(const Layer& layer, void* grad, int64_t first_row, int64_t,
                            int64_t output)
      : strip_(grad, first_row, layer.outputs, output) {}

  KAN_DEVICE auto at(const Points<Compute<W>>&, int point) const { return strip_.row(point); }

 private:
  Strip<W, N> strip_;
};

struct Backward {
  cudaStream_t stream;
  Layer layer;
  void *grad, *by_x;  // by_x is null if it is not wanted
  WeightGradients gradients;
  Partials partials;
};

Error input_gradient(const Backward& call) {
  const Layer& layer = call.layer;
  const auto run = [&](auto zero, auto width) {
    using W = decltype(zero);
    using T = Compute<W>;
    constexpr int N = decltype(width)::value;
    const RowTile tile = plan_row_tile<T, N>(layer);
    const int64_t row_tiles = ceil_div(layer.batch, tile.rows);
    const Grid grid{row_tiles * ceil_div(layer.inputs, tile.inputs),
                    tile.points() * (Points<T>::bytes_each(layer) + int(sizeof(T)))};
    return launch(input_gradient_kernel<W, N>, call.stream, grid, layer, call.grad, call.by_x, tile,
                  unsigned(row_tiles));
  };
  return with_row_kernel(layer, run, call.grad);
}

Error weight_gradients(const Backward& call) {
  const Layer& layer = call.layer;
  return with_stored_type(layer.weight_dtype, [&](auto zero) {
    using W = decltype(zero);
    using T = Compute<W>;
    // Pairs halve the reads of the points, until the columns get too long for shared memory.
    const bool pairs =
        layer.basis_count() <= 1024 && splits_into_packs<W, 2>(layer.outputs, call.grad);
    const auto sum = pairs ? sum_weight_gradients<T, 2, OutputGradient<W, 2>>
                           : sum_weight_gradients<T, 1, OutputGradient<W, 1>>;
    return sum(call.stream, layer, call.grad, call.partials, call.gradients);
  });
}

Error edges_backward(const Backward& call) {
  if (Error error = call.by_x ? input_gradient(call) : nullptr) return error;
  return call.gradients.any() ? weight_gradients(call) : nullptr;
}

KAN_EXPORT(edges_backward, Backward);

}  // namespace
}  // namespace kan::cuda
