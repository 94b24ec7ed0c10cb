// How the forward pass and the input gradient divide a layer among threads.
//
// A block evaluates a tile of rows by inputs into shared memory, one point per thread. Then each
// thread takes N outputs of kRowsEach<N> rows, all neighbours, and some of the tile's inputs.
#pragma once

#include "layer.h"

namespace kan::cuda {

template <int N>
constexpr int kRowsEach = N == 4 ? 8 : 4;

// Calls body(r) for at least the first `count` of a thread's rows. The branch also keeps the
// compiler from issuing more loads at once than the registers can take.
template <int N, class Body>
KAN_DEVICE void for_each_row(int count, Body body) {
  constexpr int kAtOnce = N == 1 ? 4 : 2;
  KAN_UNROLL
  for (int r = 0; r < kRowsEach<N>; ++r) {
    if (r > 0 && r % kAtOnce == 0 && r >= count) break;
    body(r);
  }
}

// Every field is a power of two, and lanes · row_slots · input_slots = kThreads.
struct RowTile {
  int lanes;  // threads across the outputs; at least kRowsEach, for sum_across_lanes
  int row_slots, input_slots;
  int rows, inputs;

  KAN_INLINE int points() const { return rows * inputs; }
  KAN_DEVICE int lane() const { return residue(threadIdx.x, lanes); }
  KAN_DEVICE int row_slot() const { return residue(quotient(threadIdx.x, lanes), row_slots); }
  KAN_DEVICE int input_slot() const { return quotient(threadIdx.x, lanes * row_slots); }
};

template <class T, int N>
RowTile plan_row_tile(const Layer& layer) {
  constexpr int kRows = kRowsEach<N>, kEnoughBlocks = 256, kPointBytes = 32 * 1024;
  const int64_t packs = layer.outputs / N;
  // On a fine grid it takes more rows per block to use each fetched coefficient several times.
  int lanes = power_of_two(packs, kRows, N > 1 && layer.basis_count() > 32 ? 16 : kWarp);
  int row_slots = kThreads / lanes, input_slots = 1;
  // A small batch would leave most of the GPU idle, so threads share the inputs out instead.
  for (; input_slots < layer.inputs; input_slots *= 2) {
    if (ceil_div(layer.batch, row_slots * kRows) * ceil_div(packs, lanes) >= kEnoughBlocks) break;
    if (row_slots > 1)
      row_slots /= 2;
    else if (lanes > kRows)
      lanes /= 2;
    else
      break;
  }
  const int rows = row_slots * kRows, input_bytes = rows * Points<T>::bytes_each(layer);
  int inputs = input_slots;
  while (inputs < layer.inputs && 2 * inputs * input_bytes <= kPointBytes) inputs *= 2;
  return {lanes, row_slots, input_slots, rows, inputs};
}

// Calls body(W{}, N) with the weights' type and the outputs per thread: 16 bytes of sums, if the
// layer is wide enough and its weights and these other tensors are aligned.
template <class Body, class... Pointers>
Error with_row_kernel(const Layer& layer, Body body, Pointers... tensors) {
  return with_stored_type(layer.weight_dtype, [&](auto zero) {
    using W = decltype(zero);
    constexpr int kWide = 16 / sizeof(Compute<W>);
    const bool wide = layer.outputs > 2 * kWide &&
                      splits_into_packs<W, kWide>(layer.outputs, layer.coefficients, layer.scale,
                                                  layer.base_weight, tensors...);
    return wide ? body(zero, std::integral_constant<int, kWide>{})
                : body(zero, std::integral_constant<int, 1>{});
  });
}

// Point i · tile.rows + r is row r of input i, so a warp searches the knots of few inputs.
// Returns how many of the tile's inputs exist.
template <class T>
KAN_DEVICE int evaluate_tile(const Layer& layer, const RowTile& tile, const Points<T>& points,
                             int64_t first_row, int first_input, int derivative) {
  const int inputs = smaller(tile.inputs, int(layer.inputs) - first_input);
  KAN_ROLLED
  for (int point = threadIdx.x; point < inputs * tile.rows; point += kThreads) {
    evaluate_point(layer, points, point, first_row + residue(point, tile.rows),
                   first_input + quotient(point, tile.rows), derivative);
  }
  __syncthreads();
  return inputs;
}

}  // namespace kan::cuda
