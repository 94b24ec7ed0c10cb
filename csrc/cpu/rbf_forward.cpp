// The RBF layer's forward pass, vectorised over centres.
#include "../binding.h"
#include "rbf.h"

namespace kan {
namespace {

struct ForwardArguments {
  RbfArguments layer;
  void* y;
};

constexpr int kVectors = kRegisters / 8, kSamples = 4;
constexpr int kRun = 128;  // inputs summed apart, which keeps rounding down
constexpr int kPackedBytes = 256 << 10;

// `poison` is 0 per sample, or NaN for one that is not finite.
template <class T, int Vectors, bool ScaleFirst>
void write_chunk(const Rbf<T>& layer, const T* centres, const T* widths, Range samples, Range chunk,
                 const T* poison, T* y) {
  constexpr int L = kLanes<T>, Width = Vectors * L, S = kSamples;
  const int64_t in = layer.in, out = layer.out, profile = layer.profile;
  for (int64_t b = samples.begin; b < samples.end; b += S) {
    const T* rows[S];
    KAN_UNROLL
    for (int s = 0; s < S; ++s) rows[s] = layer.x + min(b + s, samples.end - 1) * in;
    T totals[S * Width];
    for (int64_t first = 0; first < in; first += kRun) {
      Vec<T> sums[S][Vectors] = {};
      for (int64_t i = first, end = min(first + kRun, in); i < end; ++i) {
        KAN_UNROLL
        for (int n = 0; n < S * Vectors; ++n) {
          const int s = n / Vectors, v = n % Vectors;
          Vec<T> difference = rows[s][i] - load(centres + i * Width + v * L);
          if (ScaleFirst) difference *= load(widths + i * Width + v * L);
          sums[s][v] += difference * difference;
        }
      }
      KAN_UNROLL
      for (int n = 0; n < S * Vectors; ++n)
        deposit(totals + n * L, sums[n / Vectors][n % Vectors], L, first > 0);
    }
    for (int s = 0; s < min(S, samples.end - b); ++s) {
      T* row = y + (b + s) * out + chunk.begin;
      KAN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Vec<T> distance = load(totals + s * Width + v * L);
        if (!ScaleFirst) distance *= load(widths + v * L) * load(widths + v * L);
        const Vec<T> value =
            radial_value<VectorMath<T>>(profile, distance) + poison[b + s - samples.begin];
        store(row + v * L, value, v + 1 < Vectors ? L : chunk.size() - v * L);
      }
    }
  }
}

template <class T>
void forward(const Rbf<T>& layer, Range all_samples, Range all_centres, T* y) {
  constexpr int L = kLanes<T>, kChunk = kVectors * L, kTile = 32;
  const FlushDenormals flush;
  const int64_t in = layer.in, width_rows = layer.scale_first ? in : 1;
  const int64_t fitting = max(1, kPackedBytes / ((in + width_rows) * kChunk * sizeof(T))) * kChunk;
  const int64_t block = min(fitting, round_up(all_centres.size(), kChunk));
  Buffer<T> centres(block * in), widths(block * width_rows), poison(all_samples.size());

  for (int64_t b = all_samples.begin; b < all_samples.end; ++b) {
    Vec<T> zeros{};
    for (int64_t i = 0; i < in; i += L) zeros += 0 * load(layer.x + b * in + i, in - i);
    poison[b - all_samples.begin] = any(zeros != 0) ? NAN : 0;
  }
  all_centres.in_pieces(block, kChunk, [&](Range outputs) {
    const auto for_each_chunk = [&](auto body) {
      for (int64_t o = outputs.begin, at = 0; o < outputs.end; o += kChunk, at += kChunk) {
        const Range chunk{o, min(o + kChunk, outputs.end)};
        body(chunk, round_up(chunk.size(), L), &centres[at * in], &widths[at * width_rows]);
      }
    };
    for_each_chunk([&](Range chunk, int64_t width, T* c, T* r) { layer.pack(chunk, width, c, r); });
    // Writing many rows at once defeats the prefetcher, and with few inputs nothing else matters.
    all_samples.in_pieces(in < 16 ? kSamples : kTile, kSamples, [&](Range samples) {
      for_each_chunk([&](Range chunk, int64_t width, T* c, T* r) {
        with_constant<1, kVectors>(width / L, [&](auto vectors) {
          const auto write =
              layer.scale_first ? write_chunk<T, vectors, true> : write_chunk<T, vectors, false>;
          write(layer, c, r, samples, chunk, &poison[samples.begin - all_samples.begin], y);
        });
      });
    });
  });
}

const char* rbf_forward(const ForwardArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    constexpr int kChunk = kVectors * kLanes<T>;
    const Rbf<T> layer(a.layer);
    const int64_t threads = useful_threads(layer.threads, layer.cycles());
    // Threads that share the centres each pack them.
    const bool by_centres = layer.batch < 32 * threads && layer.out > kChunk;
    const int64_t parts = min(threads, by_centres ? ceil_div(layer.out, kChunk) : layer.batch);
    const Range samples{0, layer.batch}, centres{0, layer.out};
    run_tasks(layer.batch ? parts : 0, layer.threads, [&](int64_t part) {
      forward(layer, by_centres ? samples : samples.part(part, parts),
              by_centres ? centres.part(part, parts, kChunk) : centres, static_cast<T*>(a.y));
    });
  });
}
KAN_EXPORT(rbf_forward, ForwardArguments);

}  // namespace
}  // namespace kan
