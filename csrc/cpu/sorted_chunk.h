// The backward pass over sorted samples, vectorised over outputs.
#pragma once

#include "gradients.h"
#include "runs.h"

namespace kan {

// One input, one chunk of outputs and one tile of sorted samples.
template <class T>
struct SortedChunk {
  const Runs<T>& runs;
  const T* records;
  int64_t slope_offset;
  int64_t input;
  Range outputs;
  int64_t width;
  const T* weights;        // packed
  T* weight_gradient;      // packed and zeroed, or null
  T* x_gradient;           // or null; a vector per sample, whose lanes will be summed
  bool first;              // whether x_gradient is still to be initialised
  Prefetcher& prefetcher;  // to take a step for each run
};

// The default layer in a first-order training step, which has a shorter inner loop.
template <class T>
bool is_plain_cubic(const Layer<T>& layer) {
  const EdgeOptions& options = layer.options;
  return options.basis == kLinearSpline && options.degree == 3 && options.derivative == 0 &&
         layer.has_base;
}

// A cubic's slope is a sum over the three differences of its coefficients, with factors that are
// not negative. This puts those in place of slopes 1 to 3, and divides all by the middle one.
constexpr int kDividingTerm = 2;  // it keeps the divisor

template <class T>
KAN_INLINE void divide_slopes(T* slopes) {
  constexpr int L = kLanes<T>;
  constexpr T kLeast = sizeof(T) == 4 ? 0x1p-26 : 0x1p-55;  // below the others' rounding error
  const Vec<T> left = -load(slopes), right = load(slopes + 3 * L);
  const Vec<T> middle = load(slopes + 2 * L) + right, least = kLeast * (left + right);
  const Vec<T> divisor = middle < least ? least : middle, inverse = 1 / divisor;
  store(slopes + L, left * inverse);
  store(slopes + kDividingTerm * L, divisor);
  store(slopes + 3 * L, right * inverse);
  store(slopes + 4 * L, load(slopes + 4 * L) * inverse);
}

// Adds the chunk's share to its gradients. `grad` is [sample][chunk's width].
template <class T>
void add_chunk(const Layer<T>& layer, const SortedChunk<T>& chunk, const T* grad);

// The walk of a backward pass over sorted samples. `prepare(samples, outputs)` comes before the
// inputs of a tile and block of outputs; `visit(chunk)` adds one chunk's share to the gradients.
template <class T, class Prepare, class Visit>
void walk_sorted(const Layer<T>& layer, Range all_samples, Range inputs, const Gradients<T>& into,
                 int64_t tile, int64_t block, bool always_values, Prepare prepare, Visit visit) {
  constexpr int L = kLanes<T>, kChunk = kChunkVectors * L;
  const TileReader<T> reader(layer, tile, inputs, into.coefficients || always_values, into.x);
  const InputGradient<T> x_gradient(layer, tile, inputs, into.x);
  const int64_t record_size = reader.record_size();
  Runs<T> runs(layer, tile, record_size);
  Buffer<T> records(tile / L * record_size), by_x(tile * L);
  Buffer<T> weights(layer.rows * kChunk), by_weights(layer.rows * kChunk);
  Prefetcher prefetcher(2 * (layer.count + 2));
  T* const slopes = &records[reader.slope_offset()];
  const bool divided = into.x && is_plain_cubic(layer);

  // A few samples touch a few rows of a fine grid. The other rows' gradients are only zeroed.
  const bool sparse = 2 * all_samples.size() * layer.window <= layer.count;
  const auto for_each_span = [&](auto body) {
    if (!sparse) return body(Range{0, layer.rows});
    int64_t done = 0;
    for (const auto run : runs) {
      body(Range{max(done, run.start), run.start + layer.window});
      done = run.start + layer.window;
    }
    if (layer.has_base) body(Range{layer.count, layer.rows});
  };
  if (sparse && into.coefficients) {
    const auto zero = [&](T* gradient, int64_t size) {
      if (gradient)
        std::memset(gradient + inputs.begin * size, 0, inputs.size() * size * sizeof(T));
    };
    zero(into.coefficients, layer.count * layer.out);
    zero(into.scale, layer.out);
    zero(into.base_weight, layer.out);
  }

  Range{0, layer.out}.in_pieces(block, kChunk, [&](Range outputs) {
    all_samples.in_pieces(tile, L, [&](Range samples) {
      prepare(samples, outputs);
      for (int64_t i = inputs.begin; i < inputs.end && (into.x || into.coefficients); ++i) {
        reader.read(samples, i, records.get(), record_size);
        runs.sort(records.get(), samples.size());
        for (int64_t n = 0; divided && n < samples.size(); n += L)
          divide_slopes(slopes + n / L * record_size);
        for (int64_t o = outputs.begin; o < outputs.end; o += kChunk) {
          const Range chunk{o, min(o + kChunk, outputs.end)};
          const int64_t width = round_up(chunk.size(), L);
          for_each_span([&](Range span) {
            if (into.x || always_values) layer.pack(i, chunk, weights.get(), width, span);
            if (!into.coefficients) return;
            std::memset(&by_weights[span.begin * width], 0, span.size() * width * sizeof(T));
          });
          prefetcher.clear();
          if (!sparse && layer.is_large()) {
            prefetch_gradients(layer, into, i, chunk, prefetcher);
            layer.prefetch_next({i, i + 1}, chunk, outputs, kChunk, prefetcher);
          }
          prefetcher.spread_over(runs.end() - runs.begin());
          visit(SortedChunk<T>{runs, records.get(), reader.slope_offset(), i, chunk, width,
                               weights.get(), into.coefficients ? by_weights.get() : nullptr,
                               into.x ? by_x.get() : nullptr, o == outputs.begin, prefetcher});
          if (!into.coefficients) continue;
          const bool add = sparse || samples.begin > all_samples.begin;
          for_each_span([&](Range span) {
            unpack(layer, into, i, chunk, by_weights.get(), width, span, add);
          });
        }
        if (!into.x) continue;
        T* column = x_gradient.column(i);
        for (int64_t n = 0; n < samples.size(); n += L) {
          const Vec<T> sum = sum_each(&by_x[n * L]);
          const T* divisor = slopes + n / L * record_size + kDividingTerm * L;
          store(column + n, divided ? sum * load(divisor) : sum);
        }
        x_gradient.finish(samples, i, outputs.begin > 0);
      }
    });
  });
}

}  // namespace kan
