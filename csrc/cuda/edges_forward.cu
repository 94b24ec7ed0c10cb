// y[b,o] = bias[o] + Σ_i factor[b,i] φ[i,o](x[b,i]).
#include "../binding.h"
#include "row_tiles.h"

namespace kan::cuda {
namespace {

// A block takes one tile of rows by outputs, and walks through all the inputs.
template <class W, int N>
__global__ void __launch_bounds__(kThreads, 2)
    edges_forward_kernel(Layer layer, void* bias, void* y, RowTile tile, unsigned output_tiles) {
  using T = Compute<W>;
  using Sum = Pack<T, N>;
  constexpr int kRows = kRowsEach<N>;
  const Points<T> points(layer, tile.points());
  const int64_t first_row = uint64_t(blockIdx.x / output_tiles) * unsigned(tile.rows);
  const int output = (blockIdx.x % output_tiles * tile.lanes + tile.lane()) * N;
  const int rows = int(smaller<int64_t>(tile.rows, layer.batch - first_row));
  const int own_row = tile.row_slot() * kRows;
  const bool active = output < int(layer.outputs);
  const int own_rows = active ? rows - own_row : 0;

  Sum sums[kRows] = {};
  for (int first_input = 0; first_input < int(layer.inputs); first_input += tile.inputs) {
    const int inputs =
        evaluate_tile(layer, tile, points, first_row, first_input, int(layer.options.derivative));
    KAN_ROLLED
    for (int quad = 0; own_rows > 0 && quad < points.quad_count; ++quad) {
      KAN_ROLLED
      for (int i = tile.input_slot(); i < inputs; i += tile.input_slots) {
        const Edges<W, N> edges(layer, first_input + i, output);
        for_each_row<N>(own_rows, [&](int r) {
          sums[r].add(edges.term(points, i * tile.rows + own_row + r, quad));
        });
      }
    }
    __syncthreads();
  }

  // The input slots' sums meet where the points were, as (input_slots, rows, lanes).
  Sum* parts = reinterpret_cast<Sum*>(shared_memory) + tile.lane();
  KAN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    parts[(tile.input_slot() * tile.rows + own_row + r) * tile.lanes] = sums[r];
  }
  __syncthreads();
  if (!active) return;
  const int slots = tile.row_slots * tile.input_slots;
  KAN_ROLLED
  for (int row = quotient(threadIdx.x, tile.lanes); row < rows; row += slots) {
    Sum total = load_pack_or<W, N>(0, bias, output);
    KAN_ROLLED
    for (int slot = 0; slot < tile.input_slots; ++slot) {
      total.add(parts[(slot * tile.rows + row) * tile.lanes]);
    }
    store_pack<W, N>(y, (first_row + row) * layer.outputs + output, total);
  }
}

struct Forward {
  cudaStream_t stream;
  Layer layer;
  void *bias, *y;
};

Error edges_forward(const Forward& call) {
  const Layer& layer = call.layer;
  const auto run = [&](auto zero, auto width) {
    using W = decltype(zero);
    using T = Compute<W>;
    constexpr int N = decltype(width)::value;
    const RowTile tile = plan_row_tile<T, N>(layer);
    const int64_t output_tiles = ceil_div(layer.outputs, tile.lanes * N);
    const Grid grid{ceil_div(layer.batch, tile.rows) * output_tiles,
                    larger<int>(tile.points() * Points<T>::bytes_each(layer),
                                kThreads * kRowsEach<N> * N * sizeof(T))};
    return launch(edges_forward_kernel<W, N>, call.stream, grid, layer, call.bias, call.y, tile,
                  unsigned(output_tiles));
  };
  return with_row_kernel(layer, run, call.bias, call.y);
}

KAN_EXPORT(edges_forward, Forward);

}  // namespace
}  // namespace kan::cuda
