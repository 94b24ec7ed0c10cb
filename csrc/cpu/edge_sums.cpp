// Per-edge sums over the batch of |φ|, φ - pivot and its square, and their gradients.
#include "../binding.h"
#include "sorted_chunk.h"

namespace kan {
namespace {

struct SumsArguments {
  LayerArguments layer;
  const void* pivot;
  void* sums;
};

struct SumsBackwardArguments {
  LayerArguments layer;
  const void *pivot, *grad;
  Gradients<void> gradients;
};

// Calls `use(b, v, φ)` for each sample and each vector of one input's packed chunk of weights.
template <class T, int Vectors, class Use>
KAN_INLINE void for_chunk_values(const Layer<T>& layer, const T* weights, const T* records,
                                 int64_t record_size, int64_t samples, Use use) {
  constexpr int L = kLanes<T>, Width = Vectors * L;
  const auto run = [&](const int window, const bool has_base) __attribute__((always_inline)) {
    const T* base = weights + layer.count * Width;
    for (uint64_t b = 0; b < uint64_t(samples); ++b) {
      const T* record = opaque(records + b / L * record_size + b % L);
      const T* rows = opaque(weights + window_start(record) * Width);
      Vec<T> phi[Vectors];
      KAN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        phi[v] = has_base ? record[(1 + window) * L] * load(base + v * L) : Vec<T>{};
      }
      KAN_UNROLL_4
      for (int j = 0; j < window; ++j) {
        KAN_UNROLL
        for (int v = 0; v < Vectors; ++v)
          phi[v] += record[(1 + j) * L] * load(rows + j * Width + v * L);
      }
      KAN_UNROLL
      for (int v = 0; v < Vectors; ++v) use(b, v, phi[v]);
    }
  };
  layer.window == 4 && layer.has_base ? run(4, true) : run(layer.window, layer.has_base);
}

template <class T>
void forward(const Layer<T>& layer, const T* pivot, T* sums, Range all_samples, Range inputs) {
  constexpr int L = kLanes<T>, kChunk = kChunkVectors * L, kTile = 1024, kRun = 64;
  const TileReader<T> reader(layer, kTile, inputs, true, false);
  const int64_t record_size = reader.record_size(), edges = layer.in * layer.out;
  Buffer<T> records(kTile / L * record_size), weights(layer.rows * kChunk);

  all_samples.in_pieces(kTile, L, [&](Range samples) {
    for (int64_t i = inputs.begin; i < inputs.end; ++i) {
      reader.read(samples, i, records.get(), record_size);
      for (int64_t o = 0; o < layer.out; o += kChunk) {
        const Range chunk{o, min(o + kChunk, layer.out)};
        layer.pack(i, chunk, weights.get(), round_up(chunk.size(), L), {0, layer.rows});
        Layer<T>::with_chunk(chunk.size(), [&](auto vectors, auto lanes) {
          constexpr int Vectors = vectors;
          const int64_t edge = i * layer.out + o;
          Vec<T> centre[Vectors], totals[3][Vectors] = {};
          KAN_UNROLL
          for (int v = 0; v < Vectors; ++v) centre[v] = load(pivot + edge + v * L, lanes(v));
          for (int64_t b = 0; b < samples.size(); b += kRun) {  // short runs keep rounding down
            Vec<T> run[3][Vectors] = {};
            for_chunk_values<T, Vectors>(
                layer, weights.get(), &records[b / L * record_size], record_size,
                min(kRun, samples.size() - b),
                [&](int64_t, int v, Vec<T> phi) __attribute__((always_inline)) {
                  const Vec<T> shifted = phi - centre[v];
                  run[0][v] += Vec<T>(IntVec<T>(phi) & ~IntVec<T>(-Vec<T>{}));
                  run[1][v] += shifted;
                  run[2][v] += shifted * shifted;
                });
            KAN_UNROLL
            for (int n = 0; n < 3 * Vectors; ++n)
              totals[n / Vectors][n % Vectors] += run[n / Vectors][n % Vectors];
          }
          for (int n = 0; n < 3; ++n) {
            for (int v = 0; v < Vectors; ++v) {
              deposit(sums + n * edges + edge + v * L, totals[n][v], lanes(v),
                      samples.begin > all_samples.begin);
            }
          }
        });
      }
    }
  });
}

// The layer's own backward pass, with a gradient for each edge's φ in place of each output's.
template <class T>
void backward(const Layer<T>& layer, const T* pivot, const T* grad, Range all_samples, Range inputs,
              const Gradients<T>& into) {
  constexpr int L = kLanes<T>, kChunk = kChunkVectors * L;
  const int64_t tile = round_up(min(all_samples.size(), max(256, min(40 * layer.count, 2048))), L);
  const int64_t edges = layer.in * layer.out;
  Buffer<T> by_phi(tile * kChunk);
  int64_t samples = 0;

  const auto visit = [&](const SortedChunk<T>& chunk) {
    Layer<T>::with_chunk(chunk.outputs.size(), [&](auto vectors, auto lanes) {
      constexpr int Vectors = vectors;
      const int64_t edge = chunk.input * layer.out + chunk.outputs.begin;
      Vec<T> by_abs[Vectors], by_shift[Vectors], by_square[Vectors], centre[Vectors];
      KAN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        by_abs[v] = load(grad + edge + v * L, lanes(v));
        by_shift[v] = load(grad + edges + edge + v * L, lanes(v));
        by_square[v] = 2 * load(grad + 2 * edges + edge + v * L, lanes(v));
        centre[v] = load(pivot + edge + v * L, lanes(v));
      }
      T* to = by_phi.get();
      for_chunk_values<T, Vectors>(
          layer, chunk.weights, chunk.records, chunk.runs.record_size(), samples,
          [&](int64_t b, int v, Vec<T> phi) __attribute__((always_inline)) {
            const Vec<T> smooth = by_shift[v] + by_square[v] * (phi - centre[v]);
            const auto signed_abs = IntVec<T>(by_abs[v]) ^ (IntVec<T>(phi) & IntVec<T>(-Vec<T>{}));
            store(to + (b * Vectors + v) * L, phi != 0 ? smooth + Vec<T>(signed_abs) : smooth);
          });
    });
    add_chunk(layer, chunk, by_phi.get());
  };
  walk_sorted(
      layer, all_samples, inputs, into, tile, round_up(layer.out, kChunk), true,
      [&](Range tile_samples, Range) { samples = tile_samples.size(); }, visit);
}

const char* edge_sums_forward(const SumsArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    const Layer<T> layer(a.layer);
    const Split split(layer, true);
    const PartialSums<T> sums(static_cast<T*>(a.sums), 3 * layer.in * layer.out,
                              split.sample_parts);
    split.run(layer, [&](int64_t part, Range samples, Range inputs) {
      forward(layer, static_cast<const T*>(a.pivot), sums[part], samples, inputs);
    });
    sums.combine();
  });
}
KAN_EXPORT(edge_sums_forward, SumsArguments);

const char* edge_sums_backward(const SumsBackwardArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    const Layer<T> layer(a.layer);
    split_backward(layer, typed<T>(a.gradients),
                   [&](Range samples, Range inputs, const Gradients<T>& into) {
                     backward(layer, static_cast<const T*>(a.pivot), static_cast<const T*>(a.grad),
                              samples, inputs, into);
                   });
  });
}
KAN_EXPORT(edge_sums_backward, SumsBackwardArguments);

}  // namespace
}  // namespace kan
