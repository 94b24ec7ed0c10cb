#include "sorted_chunk.h"

#include "backward.h"

namespace kan {
namespace {

constexpr int kMaxTerms = 5;  // whose gradients fit in registers at once

// The share of `Terms` terms from `first_term` on. `grad` is [sample][chunk's width]. Within a run,
// the gradients of the rows that it touches stay in registers.
//
// `Balanced` says that the window's slopes sum to zero. Subtracting its first row of weights from
// the others then saves x's gradient a term.
template <class T, int Terms, int Vectors, bool ByX, bool ByWeights, bool Balanced>
void add_terms(const SortedChunk<T>& chunk, const T* grad, int first_term, int64_t base_row) {
  constexpr int L = kLanes<T>, Width = Vectors * L;
  const uint16_t* order = chunk.runs.order();
  const int64_t record_size = chunk.runs.record_size();
  const T* values = chunk.records + (1 + first_term) * L;
  const T* slopes = chunk.records + chunk.slope_offset + first_term * L;
  const bool add = !chunk.first || first_term > 0;
  T* const by_x = chunk.x_gradient;

  int64_t n = 0;
  for (const auto run : chunk.runs) {
    const int64_t top = (run.start + first_term) * Width;
    const int64_t last = base_row >= 0 ? base_row * Width : top + (Terms - 1) * Width;
    const auto rows_of = [=](auto* packed) {
      return [window = opaque(packed + top), final = opaque(packed + last)](int j, int v) {
        return (j < Terms - 1 ? window + j * Width : final) + v * L;
      };
    };
    Vec<T> sum[Terms][Vectors] = {}, weights[Terms][Vectors];
    if constexpr (ByX) {
      const auto rows = rows_of(chunk.weights);
      KAN_UNROLL
      for (int k = 0; k < Terms * Vectors; ++k) {
        const int j = k / Vectors, v = k % Vectors;
        weights[j][v] = load(rows(j, v));
        if (Balanced && 0 < j && j < Terms - 1) weights[j][v] -= weights[0][v];
      }
    }
    // Where they do not fit beside the sums, the weights are better read from memory than spilled.
    constexpr bool kFit = (Terms * (1 + ByWeights) + 2 - Balanced) * Vectors + 2 <= kRegisters;
    const auto* held = kFit || !ByX ? weights : opaque(weights);
    chunk.prefetcher.step();
    for (; n < run.end; ++n) {
      const uint64_t b = order[n], lane = lane_offset<T>(b, record_size);
      const T *value = opaque(values + lane), *slope = opaque(slopes + lane);
      const T* row = opaque(grad + b * Width);
      Vec<T> g[Vectors], edge_slope[Vectors];
      KAN_UNROLL
      for (int v = 0; v < Vectors; ++v) g[v] = load(row + v * L);
      KAN_UNROLL
      for (int j = 0; j < Terms; ++j) {
        KAN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          if (!ByX || j < Balanced) continue;
          const Vec<T> term = slope[j * L] * held[j][v];
          edge_slope[v] = j > Balanced ? edge_slope[v] + term : term;
        }
        KAN_UNROLL
        for (int v = 0; v < Vectors * ByWeights; ++v) sum[j][v] += value[j * L] * g[v];
      }
      if constexpr (ByX) {
        Vec<T> total = edge_slope[0] * g[0];
        KAN_UNROLL
        for (int v = 1; v < Vectors; ++v) total += edge_slope[v] * g[v];
        deposit(by_x + b * L, total, L, add);
      }
    }
    if constexpr (ByWeights) {
      const auto by_weights = rows_of(chunk.weight_gradient);
      KAN_UNROLL
      for (int k = 0; k < Terms * Vectors; ++k) {
        deposit(by_weights(k / Vectors, k % Vectors), sum[k / Vectors][k % Vectors], L, true);
      }
    }
  }
}

}  // namespace

template <class T>
void add_chunk(const Layer<T>& layer, const SortedChunk<T>& chunk, const T* grad) {
  const bool balanced = layer.slopes_cancel() && layer.has_base && layer.terms == kMaxTerms;
  Range{0, layer.terms}.in_pieces(kMaxTerms, 1, [&](Range terms) {
    const int64_t base_row = layer.has_base && terms.end == layer.terms ? layer.count : -1;
    with_constant<2, kMaxTerms>(terms.size(), [&](auto size) {
      with_constant<1, kChunkVectors>(chunk.width / kLanes<T>, [&](auto vectors) {
        constexpr int N = decltype(size)::value, V = vectors;
        constexpr bool B = N == kMaxTerms;
        const auto add = !chunk.x_gradient       ? add_terms<T, N, V, false, true, false>
                         : chunk.weight_gradient ? balanced ? add_terms<T, N, V, true, true, B>
                                                            : add_terms<T, N, V, true, true, false>
                         : balanced              ? add_terms<T, N, V, true, false, B>
                                                 : add_terms<T, N, V, true, false, false>;
        add(chunk, grad, terms.begin, base_row);
      });
    });
  });
}

template <class T>
void backward_in_one_pass(const BackwardTask<T>& task) {
  constexpr int kGradBytes = 1 << 20;  // of the output's gradient, per pass over the inputs
  const Layer<T>& layer = task.layer;
  // A fine grid needs a longer tile for its runs to be worth their set-up.
  const int64_t tile =
      round_up(min(task.samples.size(), max(512, min(40 * layer.count, 2048))), kLanes<T>);
  const int64_t block = task.outputs_within(kGradBytes, tile);
  Buffer<T> packed(tile * min(block, round_up(layer.out, kLanes<T>)));
  int64_t first_output = 0;
  const auto prepare = [&](Range samples, Range outputs) {
    first_output = outputs.begin;
    task.pack_grad(samples, outputs, tile, false, packed.get());
  };
  walk_sorted(layer, task.samples, task.inputs, task.into, tile, block, false, prepare,
              [&](const SortedChunk<T>& chunk) {
                add_chunk(layer, chunk, &packed[(chunk.outputs.begin - first_output) * tile]);
              });
}

template void backward_in_one_pass(const BackwardTask<float>&);
template void backward_in_one_pass(const BackwardTask<double>&);
template void add_chunk(const Layer<float>&, const SortedChunk<float>&, const float*);
template void add_chunk(const Layer<double>&, const SortedChunk<double>&, const double*);

}  // namespace kan
