// The RBF layer's forward pass, vectorised over centres or over inputs. With `Rate`, the same
// kernels give the rate at which each distance changes as x moves: 2 Σ r² (x - centre) direction.
#include "../binding.h"
#include "rbf.h"

namespace kan {
namespace {

struct ForwardArguments {
  RbfArguments layer;
  const void* direction;  // null, unless the rates are wanted
  void* y;
};

template <class T>
struct Job : Rbf<T> {
  const T* const direction;

  explicit Job(const ForwardArguments& a)
      : Rbf<T>(a.layer), direction(static_cast<const T*>(a.direction)) {}
};

constexpr int kVectors = kRegisters / 8, kSamples = 4;
constexpr int kRun = 128;  // inputs summed apart, which keeps rounding down
constexpr int kPackedBytes = 256 << 10;

// 0 for a finite sample, else NaN: an infinite x must not pass for a far-away one.
template <class T>
T poison_of(const Job<T>& layer, int64_t b) {
  const int64_t in = layer.in;
  Vec<T> zeros{};
  for (int64_t i = 0; i < in; i += kLanes<T>) zeros += 0 * load(layer.x + b * in + i, in - i);
  return any(zeros != 0) ? NAN : 0;
}

// Turns distances into outputs, in place.
template <class T, int N>
KAN_INLINE void apply_profile(int64_t profile, Vec<T> (&d)[N]) {
  KAN_UNROLL
  for (int n = 0; n < N; ++n)
    d[n] = profile == kGaussianProfile ? -d[n] : radial_value<VectorMath<T>>(profile, d[n]);
  if (profile == kGaussianProfile) VectorMath<T>::exp_each(d);
}

template <class T, int Vectors, bool ScaleFirst, bool Rate>
void write_chunk(const Job<T>& layer, const T* centres, const T* widths, Range samples, Range chunk,
                 const T* poison, T* y) {
  constexpr int L = kLanes<T>, Width = Vectors * L, S = kSamples;
  const int64_t in = layer.in, out = layer.out, profile = layer.profile;
  for (int64_t b = samples.begin; b < samples.end; b += S) {
    const T *rows[S], *directions[S];
    KAN_UNROLL
    for (int s = 0; s < S; ++s) {
      rows[s] = layer.x + min(b + s, samples.end - 1) * in;
      if (Rate) directions[s] = layer.direction + (rows[s] - layer.x);
    }
    T totals[S * Width];
    for (int64_t first = 0; first < in; first += kRun) {
      Vec<T> sums[S][Vectors] = {};
      for (int64_t i = first, end = min(first + kRun, in); i < end; ++i) {
        KAN_UNROLL
        for (int n = 0; n < S * Vectors; ++n) {
          const int s = n / Vectors, v = n % Vectors;
          Vec<T> difference = rows[s][i] - load(centres + i * Width + v * L);
          if (ScaleFirst) difference *= load(widths + i * Width + v * L);
          if (ScaleFirst && Rate) difference *= load(widths + i * Width + v * L);
          sums[s][v] += Rate ? difference * directions[s][i] : difference * difference;
        }
      }
      KAN_UNROLL
      for (int n = 0; n < S * Vectors; ++n)
        deposit(totals + n * L, sums[n / Vectors][n % Vectors], L, first > 0);
    }
    for (int v = 0; v < Vectors; ++v) {
      const Vec<T> r = ScaleFirst ? broadcast(T(1)) : load(widths + v * L);
      Vec<T> values[S];
      KAN_UNROLL
      for (int s = 0; s < S; ++s) values[s] = load(totals + s * Width + v * L) * (r * r);
      if (!Rate) apply_profile<T>(profile, values);
      KAN_UNROLL
      for (int s = 0; s < S; ++s) {
        if (b + s == samples.end) break;
        store(y + (b + s) * out + chunk.begin + v * L,
              values[s] * T(Rate ? 2 : 1) + poison[b + s - samples.begin], chunk.size() - v * L);
      }
    }
  }
}

template <class T, bool Rate>
void forward_packed(const Job<T>& layer, Range all_samples, Range all_centres, T* y) {
  constexpr int L = kLanes<T>, kChunk = kVectors * L, kTile = 32;
  const FlushDenormals flush;
  const int64_t in = layer.in, width_rows = layer.scale_first ? in : 1;
  const int64_t fitting = max(1, kPackedBytes / ((in + width_rows) * kChunk * sizeof(T))) * kChunk;
  const int64_t block = min(fitting, round_up(all_centres.size(), kChunk));
  Buffer<T> centres(block * in), widths(block * width_rows), poison(all_samples.size());

  for (int64_t b = 0; b < all_samples.size(); ++b)
    poison[b] = poison_of(layer, all_samples.begin + b);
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
          const auto write = layer.scale_first ? write_chunk<T, vectors, true, Rate>
                                               : write_chunk<T, vectors, false, Rate>;
          write(layer, c, r, samples, chunk, &poison[samples.begin - all_samples.begin], y);
        });
      });
    });
  });
}

// sums[s][n] is a vector whose lanes add up to the distance from sample s to centre n.
template <class T, int Samples, int Centres, bool ScaleFirst, bool Rate>
void sum_along_inputs(const Job<T>& layer, int64_t b, int64_t o, T* sums) {
  constexpr int L = kLanes<T>;
  const int64_t in = layer.in;
  const T *x = layer.x + b * in, *centres = layer.centres + o * in;
  const T* directions = Rate ? layer.direction + b * in : nullptr;
  const T* widths = layer.inverse_widths + o * (layer.per_input ? in : 1);
  Range{0, in}.in_pieces(kRun * L / 4, L, [&](Range run) __attribute__((always_inline)) {
    Vec<T> sum[Samples][Centres] = {};
    const auto add = [&](int64_t i, int64_t lanes) __attribute__((always_inline)) {
      Vec<T> rows[Samples];
      KAN_UNROLL
      for (int s = 0; s < Samples; ++s) rows[s] = load(x + s * in + i, lanes);
      KAN_UNROLL
      for (int n = 0; n < Centres; ++n) {
        const Vec<T> centre = load(centres + n * in + i, lanes);
        Vec<T> width{};
        if (ScaleFirst)
          width = layer.per_input ? load(widths + n * in + i, lanes) : broadcast(widths[n]);
        KAN_UNROLL
        for (int s = 0; s < Samples; ++s) {
          const Vec<T> difference = ScaleFirst ? (rows[s] - centre) * width : rows[s] - centre;
          sum[s][n] += !Rate ? difference * difference
                             : (ScaleFirst ? difference * width : difference) *
                                   load(directions + s * in + i, lanes);
        }
      }
    };
    int64_t i = run.begin;
    for (; i + L <= run.end; i += L) add(i, L);
    if (i < run.end) add(i, run.end - i);
    KAN_UNROLL
    for (int k = 0; k < Samples * Centres; ++k) {
      const int s = k / Centres, n = k % Centres;
      deposit(sums + (s * L + n) * L, sum[s][n], L, run.begin > 0);
    }
  });
}

// Reads the centres where they lie: for too few samples to repay packing, or too few centres to
// fill a vector.
template <class T, bool ScaleFirst, bool Rate>
void forward_in_place(const Job<T>& layer, Range all_samples, Range all_centres, T* y) {
  constexpr int L = kLanes<T>, kCentres = min(L, kVectors), kTile = 16;
  const FlushDenormals flush;
  alignas(64) T sums[kSamples * L * L] = {}, poison[kTile];
  all_samples.in_pieces(kTile, kSamples, [&](Range samples) {
    for (int64_t b = 0; b < samples.size(); ++b) poison[b] = poison_of(layer, samples.begin + b);
    for (int64_t o = all_centres.begin; o < all_centres.end; o += L) {
      const int64_t lanes = min(L, all_centres.end - o);
      const Vec<T> r = ScaleFirst ? broadcast(T(1)) : load(layer.inverse_widths + o, lanes);
      for (int64_t b = samples.begin, rows; b < samples.end; b += rows) {
        rows = samples.end - b < kSamples ? 1 : kSamples;
        for (int64_t n = 0, count; n < lanes; n += count) {
          count = lanes - n < kCentres ? 1 : kCentres;
          const auto sum =
              rows > 1    ? count > 1 ? sum_along_inputs<T, kSamples, kCentres, ScaleFirst, Rate>
                                      : sum_along_inputs<T, kSamples, 1, ScaleFirst, Rate>
              : count > 1 ? sum_along_inputs<T, 1, kCentres, ScaleFirst, Rate>
                          : sum_along_inputs<T, 1, 1, ScaleFirst, Rate>;
          sum(layer, b, o + n, sums + n * L);
        }
        for (int64_t s = 0; s < rows; ++s) {
          const Vec<T> distance = sum_each(sums + s * L * L) * (r * r);
          const Vec<T> value =
              Rate ? 2 * distance : radial_value<VectorMath<T>>(layer.profile, distance);
          store(y + (b + s) * layer.out + o, value + poison[b + s - samples.begin], lanes);
        }
      }
    }
  });
}

// By the cycles that each form takes.
template <class T>
bool packing_pays(const Job<T>& layer) {
  constexpr int L = kLanes<T>;
  const double vectors = ceil_div(layer.out, L), batch = layer.batch;
  const double packed = (round_up(layer.batch, kSamples) + 8) * vectors * layer.in;
  return packed < batch * (layer.out * (ceil_div(layer.in, L) + 2) + 2 * L * vectors);
}

template <class T, bool Rate>
auto best_form(const Job<T>& layer) {
  return packing_pays(layer) ? forward_packed<T, Rate>
         : layer.scale_first ? forward_in_place<T, true, Rate>
                             : forward_in_place<T, false, Rate>;
}

const char* rbf_forward(const ForwardArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    constexpr int kChunk = kVectors * kLanes<T>;
    const Job<T> layer(a);
    const int64_t threads = useful_threads(layer.threads, layer.cycles());
    // Threads that share the centres each pack them.
    const bool by_centres = layer.batch < 32 * threads && layer.out > kChunk;
    const int64_t parts = min(threads, by_centres ? ceil_div(layer.out, kChunk) : layer.batch) *
                          tasks_each(threads, layer.batch / threads, 256);
    const Range samples{0, layer.batch}, centres{0, layer.out};
    const auto forward = layer.direction ? best_form<T, true>(layer) : best_form<T, false>(layer);
    run_tasks(layer.batch ? parts : 0, layer.threads, [&](int64_t part) {
      forward(layer, by_centres ? samples : samples.part(part, parts),
              by_centres ? centres.part(part, parts, kChunk) : centres, static_cast<T*>(a.y));
    });
  });
}
KAN_EXPORT(rbf_forward, ForwardArguments);

}  // namespace
}  // namespace kan
