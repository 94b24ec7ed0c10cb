// Layers with few outputs are vectorised over samples: each lane looks up its own coefficients.
#pragma once

#include "layer.h"

namespace kan {

constexpr int kNarrowTile = 256;

template <class T>
bool is_narrow(const Layer<T>& layer) {
  const int pairs = table_pairs<T>(layer.count);
  const int64_t most_outputs = pairs == 1 || layer.is_dense() ? kLanes<T> / 2
                               : pairs                        ? kLanes<T> / 5
                                                              : 0;
  return layer.out <= most_outputs && layer.batch >= max(kLanes<T>, layer.count) &&
         layer.storage == kComputeType;
}

// Calls `use(v, φ)` for each vector v of samples, where φ is one edge's function made from the
// terms at `offset` in the records. `weights` is the edge's packed table.
template <class T, class Use>
KAN_INLINE void for_edge_values(const Layer<T>& layer, const T* weights, const T* records,
                                int64_t record_size, int64_t offset, int64_t vectors, Use use) {
  constexpr int L = kLanes<T>;
  const bool has_base = layer.has_base;
  const T base_weight = has_base ? weights[layer.count] : 0;
  if (layer.is_dense()) {
    const int terms = layer.terms;
    for (int64_t v = 0; v < vectors; ++v) {
      Vec<T> sum{};
      for (int j = 0; j < terms; ++j)
        sum += load(records + v * record_size + offset + j * L) * weights[j];
      use(v, sum);
    }
    return;
  }
  const auto run = [&](auto pairs, auto size) __attribute__((always_inline)) {
    const int window = size;
    const Table<T, pairs> table(weights);
    for (int64_t v = 0; v < vectors; ++v) {
      const T* record = records + v * record_size;
      const IntVec<T> start = window_starts(record);
      Vec<T> sum = has_base ? load(record + offset + window * L) * base_weight : Vec<T>{};
      KAN_UNROLL_4
      for (int j = 0; j < window; ++j) {
        sum += load(record + offset + j * L) * table(start, j);
      }
      use(v, sum);
    }
  };
  with_table_pairs<T>(layer.count, [&](auto pairs) {
    if (layer.window == 4) return run(pairs, std::integral_constant<int, 4>{});
    run(pairs, layer.window);
  });
}

}  // namespace kan
