#include "sorted_chunk.h"

#include "backward.h"

namespace kan {
namespace {

constexpr int kMaxTerms = 5;  // whose gradients fit in registers at once

// What the samples of one run share, for a few terms and a chunk of outputs.
template <class T>
struct RunTerms {
  const uint16_t *begin, *end;  // of the samples' numbers
  const T *values, *slopes;     // of the first term, among the records
  int64_t record_size;
  const T* grad;      // [sample][chunk's width]
  int64_t top, last;  // where the first term's row and the last one's lie, in packed weights
  T* by_x;
  bool adds_to_x;
};

// Whether a run's weights fit in registers, beside all else that its loop needs.
template <int Terms, int Vectors, bool ByWeights, bool Cubic>
constexpr bool kWeightsFit = (Terms * (1 + ByWeights) + 2 - Cubic) * Vectors + 2 <= kRegisters;

// The gradients of the rows that a run touches stay in registers throughout.
//
// `Cubic` saves two multiply-adds in ten. The window's values sum to one, so the second one's sum
// follows from the others' and the plain sum of the gradient, which the adders make on the side.
// And after `divide_slopes` there are three slopes to multiply by, not five.
template <class T, int Terms, int Vectors, bool ByX, bool ByWeights, bool Cubic>
KAN_INLINE void add_run(const RunTerms<T> run, const T* packed, T* packed_gradient) {
  constexpr int L = kLanes<T>, Width = Vectors * L, kFirst = Cubic ? kDividingTerm : 0;
  const auto rows_of = [=](auto* rows) {
    return [window = opaque(rows + run.top), final = opaque(rows + run.last)](int j, int v) {
      return (j < Terms - 1 ? window + j * Width : final) + v * L;
    };
  };
  Vec<T> sum[Terms][Vectors] = {}, weights[Terms][Vectors];
  if constexpr (ByX) {
    const auto rows = rows_of(packed);
    KAN_UNROLL
    for (int k = 0; k < Terms * Vectors; ++k) {
      const int j = k / Vectors, v = k % Vectors;
      const bool is_difference = Cubic && 0 < j && j < Terms - 1;
      weights[j][v] = is_difference ? load(rows(j, v)) - load(rows(j - 1, v)) : load(rows(j, v));
    }
  }
  // Where they do not fit, the weights are better read from memory than spilled.
  constexpr bool kInRegisters = !ByX || kWeightsFit<Terms, Vectors, ByWeights, Cubic>;
  const auto* held = kInRegisters ? weights : opaque(weights);
  for (const uint16_t* sample = run.begin; sample < run.end; ++sample) {
    const uint64_t b = *sample, lane = lane_offset<T>(b, run.record_size);
    const T *value = opaque(run.values + lane), *slope = opaque(run.slopes + lane);
    const T* row = opaque(run.grad + b * Width);
    Vec<T> g[Vectors], edge_slope[Vectors];
    KAN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      g[v] = load(row + v * L);
      if (ByX) edge_slope[v] = Cubic ? held[kFirst][v] : slope[0] * held[kFirst][v];
    }
    KAN_UNROLL
    for (int j = 0; j < Terms; ++j) {
      KAN_UNROLL
      for (int v = 0; v < Vectors * ByX; ++v) {
        if (j > 0 && j != kFirst) edge_slope[v] += slope[j * L] * held[j][v];
      }
      KAN_UNROLL
      for (int v = 0; v < Vectors * ByWeights; ++v)
        sum[j][v] += Cubic && j == 1 ? g[v] : value[j * L] * g[v];
    }
    if constexpr (ByX) {
      Vec<T> total = edge_slope[0] * g[0];
      KAN_UNROLL
      for (int v = 1; v < Vectors; ++v) total += edge_slope[v] * g[v];
      deposit(run.by_x + b * L, total, L, run.adds_to_x);
    }
  }
  if constexpr (ByWeights) {
    if constexpr (Cubic) {
      KAN_UNROLL
      for (int v = 0; v < Vectors; ++v) sum[1][v] -= (sum[0][v] + sum[3][v]) + sum[2][v];
    }
    const auto rows = rows_of(packed_gradient);
    KAN_UNROLL
    for (int k = 0; k < Terms * Vectors; ++k)
      deposit(rows(k / Vectors, k % Vectors), sum[k / Vectors][k % Vectors], L, true);
  }
}

// The share of `Terms` terms from `first_term` on.
template <class T, int Terms, int Vectors, bool ByX, bool ByWeights, bool Cubic>
void add_terms(const SortedChunk<T>& chunk, const T* grad, int first_term, int64_t base_row) {
  constexpr int L = kLanes<T>, Width = Vectors * L;
  // A second walk over a run finds its gradient in the cache, and has room for the weights.
  constexpr bool kTwice =
      ByX && ByWeights && kRegisters == 32 && !kWeightsFit<Terms, Vectors, true, Cubic>;
  const uint16_t* order = chunk.runs.order();
  const T* const packed = chunk.weights;
  T* const gradient = chunk.weight_gradient;
  RunTerms<T> terms{order,
                    order,
                    chunk.records + (1 + first_term) * L,
                    chunk.records + chunk.slope_offset + first_term * L,
                    chunk.runs.record_size(),
                    grad,
                    0,
                    0,
                    chunk.x_gradient,
                    !chunk.first || first_term > 0};
  for (const auto run : chunk.runs) {
    terms.begin = terms.end, terms.end = order + run.end;
    terms.top = (run.start + first_term) * Width;
    terms.last = base_row >= 0 ? base_row * Width : terms.top + (Terms - 1) * Width;
    chunk.prefetcher.step();
    add_run<T, Terms, Vectors, ByX && !kTwice, ByWeights, Cubic>(terms, packed, gradient);
    if constexpr (kTwice) add_run<T, Terms, Vectors, true, false, Cubic>(terms, packed, gradient);
  }
}

}  // namespace

template <class T>
void add_chunk(const Layer<T>& layer, const SortedChunk<T>& chunk, const T* grad) {
  Range{0, layer.terms}.in_pieces(kMaxTerms, 1, [&](Range terms) {
    const int64_t base_row = layer.has_base && terms.end == layer.terms ? layer.count : -1;
    with_constant<2, kMaxTerms>(terms.size(), [&](auto size) {
      with_constant<1, kChunkVectors>(chunk.width / kLanes<T>, [&](auto vectors) {
        constexpr int N = decltype(size)::value, V = vectors;
        const auto pick = [&](auto cubic) {
          return !chunk.x_gradient       ? add_terms<T, N, V, false, true, cubic>
                 : chunk.weight_gradient ? add_terms<T, N, V, true, true, cubic>
                                         : add_terms<T, N, V, true, false, cubic>;
        };
        const auto add = is_plain_cubic(layer) ? pick(std::bool_constant<N == kMaxTerms>{})
                                               : pick(std::false_type{});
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
