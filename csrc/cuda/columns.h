// Weight gradients: sums over the batch of the basis times the gradient that reaches each edge.
//
// A block takes one input, some outputs and a chunk of the rows. Each summing thread owns a column
// of shared memory, with one entry per basis function, and adds its rows' runs into it. So nothing
// is atomic, no two threads share a bank, and the speed does not depend on where the samples lie.
#pragma once

#include "layer.h"
#include "sums.h"

namespace kan::cuda {

// The entries of a column, and of the partial sums: (chunks, inputs, entries, outputs).
enum Entry { kBaseEntry = 0, kBiasEntry = 1, kFirstBasisEntry = 2 };

// Each is null if it is not wanted.
struct WeightGradients {
  void *coefficients, *scale, *base_weight, *bias;

  bool any() const { return coefficients || scale || base_weight || bias; }
};

// Turns the partial sums into the gradients.
Error finish_weight_gradients(cudaStream_t stream, const Layer& layer, Partials partials,
                              WeightGradients gradients);

// Which input, outputs and chunk a block takes. A chunk is every chunks-th tile of kThreads rows.
struct ChunkShare {
  int64_t input, output, chunk;

  KAN_DEVICE ChunkShare(const Layer& layer, int lanes, int outputs_each) {
    // Blocks that run together read the same rows.
    const unsigned rest = blockIdx.x / unsigned(layer.inputs);
    const unsigned output_tiles = unsigned(ceil_div(layer.outputs, lanes * outputs_each));
    input = blockIdx.x % unsigned(layer.inputs);
    output = (int64_t(rest % output_tiles) * lanes + residue(threadIdx.x, lanes)) * outputs_each;
    chunk = rest / output_tiles;
  }

  static int64_t blocks(const Layer& layer, int outputs_per_block, int64_t chunks) {
    return layer.inputs * ceil_div(layer.outputs, outputs_per_block) * chunks;
  }
};

struct ColumnPlan {
  int lanes, slots;  // powers of two: the first lanes · slots threads own a column
  int entries;       // with room for a run that is longer than the basis
  int tiles_per_round;
};

constexpr int kRowsAtOnce = 8;  // their gradients are loaded together, to overlap the waits

// Adds the first `rows` points to one thread's column, whose entries lie `stride` apart.
template <class T, int N, class Upstream>
KAN_DEVICE void add_to_column(Pack<T, N>* column, int stride, const Points<T>& points,
                              const Upstream& upstream, int rows, int slot, int slots) {
  using Sum = Pack<T, N>;
  Sum base{}, bias{};
  for (int start = slot * kRowsAtOnce; start < rows; start += kRowsAtOnce * slots) {
    Sum grads[kRowsAtOnce];
    int firsts[kRowsAtOnce];
    KAN_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      grads[r] = upstream.at(points, smaller(start + r, rows - 1));
    }
    KAN_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      if (start + r >= rows) grads[r] = {};
      const auto head = points.head(start + r);
      firsts[r] = kFirstBasisEntry + head.first;
      base.add(grads[r], head.base);
      bias.add(grads[r]);
    }
    KAN_ROLLED
    for (int index = 0; index < points.quad_count; ++index) {
      KAN_UNROLL
      for (int r = 0; r < kRowsAtOnce; ++r) {
        const auto quad = points.quad(start + r, index);
        Sum* run = column + (firsts[r] + 4 * index) * stride;
        Sum sums[4];
        KAN_UNROLL
        for (int j = 0; j < 4; ++j) sums[j] = run[j * stride];
        KAN_UNROLL
        for (int j = 0; j < 4; ++j) sums[j].add(grads[r], quad.at[j]), run[j * stride] = sums[j];
      }
    }
  }
  column[kBaseEntry * stride].add(base);
  column[kBiasEntry * stride].add(bias);
}

// Upstream(layer, source, first_row, input, output).at(points, point) is the gradient at N edges.
template <class T, int N, class Upstream>
__global__ void __launch_bounds__(kThreads, 2)
    columns_kernel(Layer layer, typename Upstream::Source source, Partials partials,
                   ColumnPlan plan) {
  using Sum = Pack<T, N>;
  const Points<T> points(layer, kThreads);
  const ChunkShare share(layer, plan.lanes, N);
  const int lane = residue(threadIdx.x, plan.lanes), slot = quotient(threadIdx.x, plan.lanes);
  const int owners = plan.lanes * plan.slots, entries = kFirstBasisEntry + points.basis_count;
  const bool active = share.output < layer.outputs, owner = active && slot < plan.slots;
  Sum* columns = static_cast<Sum*>(points.end());  // (entries, slots, lanes)
  T* partial = static_cast<T*>(partials.data) +
               (share.chunk * layer.inputs + share.input) * entries * layer.outputs;

  // Columns are emptied into the partial sums after each round, which bounds the rounding error.
  int64_t first_row = share.chunk * kThreads;
  for (bool first_round = true; first_row < layer.batch; first_round = false) {
    for (int i = threadIdx.x; i < plan.entries * owners; i += kThreads) columns[i] = {};
    for (int tile = 0; tile < plan.tiles_per_round && first_row < layer.batch; ++tile) {
      evaluate_point(layer, points, threadIdx.x, first_row + threadIdx.x, share.input,
                     int(layer.options.derivative));
      __syncthreads();
      if (owner) {
        const int rows = int(smaller<int64_t>(kThreads, layer.batch - first_row));
        const Upstream upstream(layer, source, first_row, share.input, share.output);
        add_to_column(columns + threadIdx.x, owners, points, upstream, rows, slot, plan.slots);
      }
      __syncthreads();
      first_row += partials.chunks * kThreads;
    }
    for (int entry = slot; active && entry < entries; entry += quotient(kThreads, plan.lanes)) {
      const int64_t index = entry * layer.outputs + share.output;
      Sum total{};
      for (int step = 0; step < plan.slots; ++step) {
        const int from = residue(entry + step, plan.slots);  // staggered across the banks
        total.add(columns[entry * owners + from * plan.lanes + lane]);
      }
      if (!first_round) total.add(load_pack<T, N>(partial, index));
      store_pack<T, N>(partial, index, total);
    }
    __syncthreads();
  }
}

// `partials` has no more chunks than the batch has tiles.
template <class T, int N, class Upstream>
Error sum_weight_gradients(cudaStream_t stream, const Layer& layer,
                           typename Upstream::Source source, Partials partials,
                           WeightGradients gradients) {
  int per_multiprocessor;
  if (Error error =
          device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, &per_multiprocessor)) {
    return error;
  }
  // Room for two blocks, so that one can evaluate its points while the other sums.
  const int budget = per_multiprocessor / 2 - 1024;
  const int entries = kFirstBasisEntry + larger(layer.basis_count(), 4 * layer.quad_count<T>());
  const auto bytes = [&](int owners) {
    return kThreads * Points<T>::bytes_each(layer) + owners * entries * int(sizeof(Pack<T, N>));
  };
  int lanes = power_of_two(layer.outputs / N, 1, kWarp);
  int owners = smaller(kThreads, lanes * (kThreads / kRowsAtOnce));
  while (owners > 1 && bytes(owners) > budget) owners /= 2;
  lanes = smaller(lanes, owners);
  const int slots = owners / lanes;
  const ColumnPlan plan{lanes, slots, entries, slots * larger(entries / 16, 1)};
  const Grid grid{ChunkShare::blocks(layer, lanes * N, partials.chunks), bytes(owners)};
  const Error error =
      launch(columns_kernel<T, N, Upstream>, stream, grid, layer, source, partials, plan);
  return error ? error : finish_weight_gradients(stream, layer, partials, gradients);
}

}  // namespace kan::cuda
