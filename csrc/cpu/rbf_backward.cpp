// The RBF layer's backward pass. With s = grad f'(d) and u = (x - centre) r, for inverse width r:
//   by x: 2 Σ s u r        by the centre: -2 r Σ s u        by log sigma: -Σ s u²
#include "../binding.h"
#include "rbf.h"

namespace kan {
namespace {

struct BackwardArguments {
  RbfArguments layer;
  const void *y, *grad;
  void *x, *centres, *log_sigmas;  // their gradients; x's may be null, or both of the others
};

template <class T>
struct Job {
  const Rbf<T>& layer;
  const T *y, *grad;
  T *by_x, *by_centres, *by_log_sigmas;

  KAN_INLINE Vec<T> slope(int64_t b, int64_t o, int64_t lanes) const {
    const int64_t at = b * layer.out + o;
    return load(grad + at, lanes) * radial_slope(layer.profile, load(y + at, lanes));
  }
};

constexpr int kHeld = kRegisters / 4;  // centres whose values and two gradients stay in registers

constexpr int kBlock = 32 * kHeld;  // centres whose slopes are packed at once
template <class T>
constexpr int kSlopeStride = kBlock + 64 / sizeof(T);  // keeps rows out of each other's cache sets

// One vector of inputs, kHeld centres and a tile of samples. `rows` holds each sample's x and then
// its gradient. Unless ScaleFirst, `slopes` holds s r². Without `Spreads`, a pair takes three
// instructions in place of five.
template <class T, bool ScaleFirst, bool ByX, bool Spreads>
KAN_INLINE void add_pairs(T* rows, const T* slopes, int64_t samples, const Vec<T>* centres,
                          const Vec<T>* widths, Vec<T>* pulls, Vec<T>* spreads) {
  constexpr int L = kLanes<T>;
  for (int64_t b = 0; b < samples; ++b, rows += 2 * L, slopes += kSlopeStride<T>) {
    const Vec<T> row = load(rows);
    Vec<T> sums[2] = {load(rows + L)};
    KAN_UNROLL
    for (int n = 0; n < kHeld; ++n) {
      const Vec<T> u = ScaleFirst ? (row - centres[n]) * widths[n] : row - centres[n];
      const Vec<T> pull = slopes[n] * u;
      pulls[n] += pull;
      if (Spreads) spreads[n] += pull * u;
      const Vec<T> share = ScaleFirst ? pull * widths[n] : pull;
      sums[n % 2] = n == 1 ? share : sums[n % 2] + share;
    }
    if (ByX) store(rows + L, sums[0] + sums[1]);
  }
}

// Lays the slopes of a tile out as `add_pairs` reads them, padded with zeros to whole groups.
template <class T, bool ScaleFirst>
void pack_slopes(const Job<T> job, Range samples, Range outputs, T* slopes) {
  constexpr int L = kLanes<T>;
  const int64_t size = outputs.size(), ahead = 2 * job.layer.out;
  const T* const widths = job.layer.inverse_widths;
  for (int64_t b = samples.begin; b < samples.end; ++b, slopes += kSlopeStride<T>) {
    for (int64_t o = 0; o < size; o += L) {
      const int64_t centre = outputs.begin + o, at = b * job.layer.out + centre;
      __builtin_prefetch(job.y + at + ahead);
      __builtin_prefetch(job.grad + at + ahead);
      const Vec<T> r = ScaleFirst ? broadcast(T(1)) : load(widths + centre, size - o);
      store(slopes + o, job.slope(b, centre, size - o) * (r * r));
    }
    for (int64_t o = round_up(size, L); o % kHeld; o += L) store(slopes + o, Vec<T>{});
  }
}

// With one width per centre, Σ s u² is Σ s d, and the outputs tell d. Adds that to `moments` and
// returns true, unless some centre's samples are so close to it that too few digits would be left.
template <class T>
bool add_moments(const Job<T> job, Range samples, Range outputs, T* moments) {
  constexpr int L = kLanes<T>;
  constexpr T kMostValue = 0.7;  // of a centre's mean output, weighted by the slopes' sizes
  const int64_t profile = job.layer.profile, out = job.layer.out;
  T found[kBlock];
  for (int64_t o = 0; o < outputs.size(); o += L) {
    const int64_t lanes = outputs.size() - o;
    Vec<T> sum{}, excess{};
    for (int64_t b = samples.begin; b < samples.end; ++b) {
      const int64_t at = b * out + outputs.begin + o;
      const Vec<T> y = load(job.y + at, lanes), grad = load(job.grad + at, lanes);
      sum += grad * radial_moment<VectorMath<T>>(profile, y);
      excess += (grad < -grad ? -grad : grad) * y * (y - kMostValue);
    }
    if (any(excess > 0)) return false;
    store(found + o, sum);
  }
  for (int64_t o = 0; o < outputs.size(); o += L) deposit(moments + o, load(found + o), L, true);
  return true;
}

// Vectorised over inputs, so neither gradient needs a sum across lanes.
template <class T, bool ScaleFirst, bool ByX, bool ByWeights>
void backward_wide(const Job<T>& job, Range all_samples, Range all_centres) {
  constexpr int L = kLanes<T>, kTile = 128;
  const Rbf<T>& layer = job.layer;
  const int64_t in = layer.in, tile = min(kTile, all_samples.size());
  // A logarithm for each pair is repaid only by many inputs.
  const bool tries_moments = ByWeights && !ScaleFirst && in > 3 * L;
  // With few samples, more inputs fit in the cache, and the centres are read along their rows.
  const int64_t span = kTile / tile * L;
  Buffer<T> slopes(tile * kSlopeStride<T>), rows(2 * kTile * L);
  Buffer<T> spread_sums(kBlock * L), moments(kBlock);
  bool has_moments = false;  // of the present tile

  const auto add_group = [&](Range samples, Range outputs, int64_t first, int64_t i,
                             T* own_rows) __attribute__((always_inline)) {
    const int64_t lanes = in - i;
    const bool add = samples.begin > all_samples.begin;
    Vec<T> centres[kHeld], widths[kHeld], pulls[kHeld] = {}, spreads[kHeld] = {};
    KAN_UNROLL
    for (int n = 0; n < kHeld; ++n) {
      const int64_t o = min(first + n, outputs.end - 1);
      centres[n] = load(layer.centres + o * in + i, lanes);
      if (ByWeights) __builtin_prefetch(job.by_centres + o * in + i);
      __builtin_prefetch(layer.centres + min(o + kHeld, outputs.end - 1) * in + i);
      if (!ScaleFirst) continue;
      widths[n] = layer.per_input ? load(layer.inverse_widths + o * in + i, lanes)
                                  : broadcast(layer.inverse_widths[o]);
    }
    const T* group = &slopes[first - outputs.begin];
    const Vec<T>* held_widths = ScaleFirst ? opaque(widths) : nullptr;
    if (ByWeights && !ScaleFirst && has_moments) {
      add_pairs<T, ScaleFirst, ByX, false>(own_rows, group, samples.size(), centres, held_widths,
                                           pulls, spreads);
    } else {
      add_pairs<T, ScaleFirst, ByX, true>(own_rows, group, samples.size(), centres, held_widths,
                                          pulls, spreads);
    }
    KAN_UNROLL
    for (int n = 0; n < kHeld * ByWeights; ++n) {
      const int64_t o = first + n;
      if (o >= outputs.end) continue;
      deposit(job.by_centres + o * in + i, ScaleFirst ? -2 * pulls[n] * widths[n] : -2 * pulls[n],
              lanes, add);
      if (layer.per_input) {
        deposit(job.by_log_sigmas + o * in + i, -spreads[n], lanes, add);
      } else {
        deposit(&spread_sums[(o - outputs.begin) * L], spreads[n], L, true);
      }
    }
  };

  all_centres.in_pieces(kBlock, kHeld, [&](Range outputs) {
    std::memset(spread_sums.get(), 0, outputs.size() * L * sizeof(T));
    std::memset(moments.get(), 0, kBlock * sizeof(T));
    all_samples.in_pieces(kTile, 1, [&](Range samples) {
      pack_slopes<T, ScaleFirst>(job, samples, outputs, slopes.get());
      has_moments = tries_moments && add_moments(job, samples, outputs, moments.get());
      for (int64_t start = 0; start < in; start += span) {
        const auto for_each_vector = [&](auto body) __attribute__((always_inline)) {
          for (int64_t i = start; i < min(start + span, in); i += L)
            body(i, &rows[2 * tile * (i - start)]);
        };
        for_each_vector([&](int64_t i, T* own) {
          for (int64_t b = 0; b < samples.size(); ++b) {
            store(own + 2 * b * L, load(layer.x + (samples.begin + b) * in + i, in - i));
            store(own + (2 * b + 1) * L, Vec<T>{});
          }
        });
        for (int64_t first = outputs.begin; first < outputs.end; first += kHeld) {
          for_each_vector([&](int64_t i, T* own) { add_group(samples, outputs, first, i, own); });
        }
        for_each_vector([&](int64_t i, T* own) {
          for (int64_t b = 0; ByX && b < samples.size(); ++b) {
            deposit(job.by_x + (samples.begin + b) * in + i, 2 * load(own + (2 * b + 1) * L),
                    in - i, outputs.begin > all_centres.begin);
          }
        });
      }
    });
    for (int64_t o = outputs.begin; ByWeights && !layer.per_input && o < outputs.end; ++o) {
      const int64_t n = o - outputs.begin;
      job.by_log_sigmas[o] = -sum_lanes<T>(load(&spread_sums[n * L])) - moments[n];
    }
  });
}

// Too few inputs to fill a vector: vectorised over centres.
template <class T, int In, bool ByX>
void backward_narrow(const Job<T> job, Range all_samples, Range all_centres) {
  constexpr int L = kLanes<T>, kTile = 16, kCentres = 1024, kRun = 512;
  const Rbf<T>& layer = job.layer;
  const int64_t stride = round_up(min(all_centres.size(), kCentres), L) + L;
  Buffer<T> packed(4 * In * stride), by_x(round_up(kTile * In, L) * L);
  T *centres = packed.get(), *widths = centres + In * stride;
  T *pull_sums = widths + In * stride, *spread_sums = pull_sums + In * stride;
  T* const shares = by_x.get();
  const T* const x = layer.x;
  const int64_t out = layer.out;
  const int width_step = layer.scale_first;

  all_centres.in_pieces(kCentres, L, [&](Range outputs) {
    layer.pack(outputs, stride, centres, widths);
    all_samples.in_pieces(kRun, kTile, [&](Range run) {  // summed apart, which keeps rounding down
      std::memset(pull_sums, 0, 2 * In * stride * sizeof(T));
      run.in_pieces(kTile, kTile, [&](Range samples) {
        if (ByX) std::memset(shares, 0, kTile * In * L * sizeof(T));
        for (int64_t o = 0; o < outputs.size(); o += L) {
          Vec<T> pulls[In] = {}, spreads[In] = {};
          T held[2 * In * L];  // the centres, then their inverse widths
          KAN_UNROLL
          for (int i = 0; i < In; ++i) {
            store(held + i * L, load(centres + i * stride + o));
            store(held + (In + i) * L, load(widths + i * width_step * stride + o));
          }
          for (int64_t b = samples.begin; b < samples.end; ++b) {
            const Vec<T> s = job.slope(b, outputs.begin + o, outputs.size() - o);
            __builtin_prefetch(job.y + b * out + outputs.begin + o + 4 * L);
            __builtin_prefetch(job.grad + b * out + outputs.begin + o + 4 * L);
            KAN_UNROLL
            for (int i = 0; i < In; ++i) {
              const Vec<T> r = load(held + (In + i) * L),
                           u = (x[b * In + i] - load(held + i * L)) * r;
              const Vec<T> pull = s * u;
              pulls[i] += pull;
              spreads[i] += pull * u;
              if (ByX) deposit(shares + ((b - samples.begin) * In + i) * L, pull * r, L, true);
            }
          }
          KAN_UNROLL
          for (int i = 0; i < In; ++i) {
            const Vec<T> r = load(widths + i * width_step * stride + o);
            deposit(pull_sums + i * stride + o, -2 * pulls[i] * r, L, true);
            deposit(spread_sums + i * layer.per_input * stride + o, -spreads[i], L, true);
          }
        }
        for (int64_t n = 0, count = samples.size() * In; ByX && n < count; n += L) {
          deposit(job.by_x + samples.begin * In + n, 2 * sum_each(&by_x[n * L]), count - n,
                  outputs.begin > all_centres.begin);
        }
      });
      if (!job.by_centres) return;
      const bool add = run.begin > all_samples.begin;
      const int sigmas = layer.per_input ? In : 1;
      store_columns(pull_sums, stride, outputs.size(), In, job.by_centres + outputs.begin * In, In,
                    add);
      store_columns(spread_sums, stride, outputs.size(), sigmas,
                    job.by_log_sigmas + outputs.begin * sigmas, sigmas, add);
    });
  });
}

template <class T>
void backward(const Job<T>& job, Range samples, Range centres) {
  const FlushDenormals flush;
  if (job.layer.in <= kLanes<T> / 2) {
    return with_constant<1, kLanes<T> / 2>(job.layer.in, [&](auto in) {
      (job.by_x ? backward_narrow<T, in, true> : backward_narrow<T, in, false>)(job, samples,
                                                                                centres);
    });
  }
  with_constant<0, 1>(job.layer.scale_first, [&](auto scale_first) {
    const auto run = !job.by_x        ? backward_wide<T, scale_first, false, true>
                     : job.by_centres ? backward_wide<T, scale_first, true, true>
                                      : backward_wide<T, scale_first, true, false>;
    run(job, samples, centres);
  });
}

const char* rbf_backward(const BackwardArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    const Rbf<T> layer(a.layer);
    // Split the longer side, so that the gradient which each thread sums apart is the smaller.
    const bool by_centres = layer.out > layer.batch;
    const Range samples{0, layer.batch}, centres{0, layer.out};
    const int64_t length = max(layer.out, layer.batch);
    const int64_t threads =
        min(useful_threads(layer.threads, 2 * layer.cycles()), ceil_div(length, 16));
    const int64_t parts = threads * tasks_each(threads, length / threads, max(512, 16 * layer.in));
    const int64_t sample_parts = by_centres ? 1 : parts, size = layer.out * layer.in;
    const PartialSums<T> x(static_cast<T*>(a.x), layer.batch * layer.in, by_centres ? parts : 1);
    const PartialSums<T> pulls(static_cast<T*>(a.centres), size, sample_parts);
    const PartialSums<T> spreads(static_cast<T*>(a.log_sigmas), layer.per_input ? size : layer.out,
                                 sample_parts);
    run_tasks(parts, layer.threads, [&](int64_t part) {
      const int64_t own = by_centres ? 0 : part;
      const Job<T> job{layer,
                       static_cast<const T*>(a.y),
                       static_cast<const T*>(a.grad),
                       x[part - own],
                       pulls[own],
                       spreads[own]};
      backward(job, by_centres ? samples : samples.part(part, parts, 16),
               by_centres ? centres.part(part, parts, 16) : centres);
    });
    for (const auto* sums : {&x, &pulls, &spreads}) sums->combine();
  });
}
KAN_EXPORT(rbf_backward, BackwardArguments);

}  // namespace
}  // namespace kan
