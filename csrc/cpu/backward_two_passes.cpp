// The backward pass for processors with 16 vector registers. There a run's weights and their
// gradients do not fit at once, so each gradient gets a walk of its own over the sorted samples.
// Both walks jump between rows of the output's gradient, and so prefetch them.
#include "backward.h"
#include "runs.h"

namespace kan {
namespace {

constexpr int kGradBytes = 2 << 20;  // of the output's gradient, at once
constexpr int kRowBytes = 2560;  // of the outputs per pass, so that a run's weights stay in cache
constexpr int kWeightTerms = 6;  // whose gradients fit in registers, for a chunk
constexpr int kSlopeTerms = 4, kSlopeSamples = 3;  // whose dot products fit in registers

// The rows of the output's gradient, from some place in the sorted order to the tile's end.
template <class T>
struct SortedRows {
  const uint16_t* samples;
  int64_t size;
  const T* grad;  // [sample][output]
  int64_t stride;

  KAN_INLINE const T* operator[](int64_t n) const { return grad + samples[n] * stride; }
  KAN_INLINE void skip(int64_t count) { samples += count, size -= count; }
};

// sums[j] += Σ value[j] · row, over the first `count` rows, for the chunk at `column`.
template <class T, int Terms, int Vectors>
KAN_INLINE void add_outer_products(SortedRows<T> rows, int64_t count, const T* values,
                                   T* const* sums, int64_t column) {
  constexpr int L = kLanes<T>;
  Vec<T> sum[Terms][Vectors] = {};
  rows.grad += column;
  KAN_UNROLL_2
  for (int64_t n = 0; n < count; ++n, values += Terms) {
    const T* row = opaque(rows[n]);
    __builtin_prefetch(row + kChunkVectors * L);
    Vec<T> g[Vectors];
    KAN_UNROLL
    for (int v = 0; v < Vectors; ++v) g[v] = load(row + v * L);
    KAN_UNROLL
    for (int k = 0; k < Terms * Vectors; ++k)
      multiply_add(sum[k / Vectors][k % Vectors], broadcast(values[k / Vectors]), g[k % Vectors]);
  }
  KAN_UNROLL
  for (int k = 0; k < Terms * Vectors; ++k)
    deposit(sums[k / Vectors] + column + k % Vectors * L, sum[k / Vectors][k % Vectors], L, true);
}

// dot[s][j] += weights[j] · rows[s], but for the sum over lanes.
template <class T, int Terms, int Samples>
KAN_INLINE void add_dot_products(const SortedRows<T> rows, T* const* weights, int64_t vectors,
                                 Vec<T> (&dot)[Samples][Terms]) {
  constexpr int L = kLanes<T>;
  const T *now[Samples], *next[Samples];
  KAN_UNROLL
  for (int s = 0; s < Samples; ++s)
    now[s] = rows[s], next[s] = rows[min(s + Samples, rows.size - 1)];
  const auto add_vector = [&](int64_t at) __attribute__((always_inline)) {
    Vec<T> g[Samples];
    KAN_UNROLL
    for (int s = 0; s < Samples; ++s) g[s] = load(now[s] + at);
    KAN_UNROLL
    for (int j = 0; j < Terms; ++j) {
      const Vec<T> weight = load(weights[j] + at);
      KAN_UNROLL
      for (int s = 0; s < Samples; ++s) multiply_add(dot[s][j], weight, g[s]);
    }
  };
  const int64_t paired = vectors / 2 * 2 * L;
  for (int64_t at = 0; at < paired; at += 2 * L) {
    add_vector(at);
    add_vector(at + L);
    KAN_UNROLL
    for (int s = 0; s < Samples; ++s) __builtin_prefetch(next[s] + at);
  }
  if (vectors % 2) add_vector(paired);
}

template <class T>
class TwoPasses {
  static constexpr int L = kLanes<T>, kChunk = kChunkVectors * L;

 public:
  explicit TwoPasses(const BackwardTask<T>& task)
      : task_(task),
        layer_(task.layer),
        block_(min(kRowBytes / sizeof(T), round_up(layer_.out, kChunk))),
        stride_(TileReader<T>::column_stride(block_)),
        tile_(round_up(min(task.samples.size(), longest_tile()), L)),
        reader_(layer_, tile_, task.inputs, task.into.coefficients, task.into.x),
        x_gradient_(layer_, tile_, task.inputs, task.into.x),
        runs_(layer_, tile_, reader_.record_size()),
        records_(tile_ / L * reader_.record_size()),
        values_(tile_ * layer_.terms),
        grad_(tile_ * stride_),
        weights_(layer_.rows * stride_),
        by_x_(tile_ * L),
        prefetcher_(2 * (layer_.count + 2)) {}

  void run() {
    const Gradients<T>& into = task_.into;
    Range{0, layer_.out}.in_pieces(block_, kChunk, [&](Range outputs) {
      task_.samples.in_pieces(tile_, L, [&](Range samples) {
        task_.read_grad(samples, outputs, grad_.get(), stride_);
        if (!into.x && !into.coefficients) return;
        for (int64_t i = task_.inputs.begin; i < task_.inputs.end; ++i) {
          reader_.read(samples, i, records_.get(), reader_.record_size());
          runs_.sort(records_.get(), samples.size());
          if (into.x) add_x_gradient(samples, i, outputs);
          if (into.coefficients) add_weight_gradient(samples, i, outputs);
        }
      });
    });
  }

 private:
  // A fine grid needs a longer tile for its runs to be worth their set-up.
  int64_t longest_tile() const {
    return max(384, min(min(32 * layer_.count, 2048), kGradBytes / sizeof(T) / block_));
  }

  void add_weight_gradient(Range samples, int64_t i, Range outputs) {
    prefetcher_.clear();
    if (layer_.is_large()) {
      prefetch_gradients(layer_, task_.into, i, outputs, prefetcher_);
      layer_.prefetch_next({i, i + 1}, outputs, outputs, outputs.size(), prefetcher_);
    }
    prefetcher_.spread_over((runs_.end() - runs_.begin()) * ceil_div(outputs.size(), kChunk));
    std::memset(weights_.get(), 0, layer_.rows * stride_ * sizeof(T));
    Range{0, layer_.terms}.in_pieces(kWeightTerms, 1, [&](Range terms) {
      with_constant<2, kWeightTerms>(terms.size(), [&](auto size) {
        add_weight_terms<size>(samples.size(), terms.begin, outputs.size());
      });
    });
    unpack_rows(layer_, task_.into, i, outputs, weights_.get(), stride_,
                samples.begin > task_.samples.begin);
  }

  template <int Terms>
  __attribute__((noinline)) void add_weight_terms(int64_t samples, int64_t first_term,
                                                  int64_t outputs) {
    SortedRows<T> rows{runs_.order(), samples, grad_.get(), stride_};
    // Every chunk reads the values again, which repays a copy in their sorted order.
    const T* const terms = &records_[(1 + first_term) * L];
    T* const values = values_.get();
    const int64_t record_size = reader_.record_size();
    for (int64_t n = 0; n < samples; ++n) {
      const T* lane = terms + lane_offset<T>(rows.samples[n], record_size);
      KAN_UNROLL
      for (int j = 0; j < Terms; ++j) std::memcpy(values + n * Terms + j, lane + j * L, sizeof(T));
    }
    for (const auto run : runs_) {
      const int64_t done = samples - rows.size, count = run.end - done;
      T* sums[Terms];
      for (int j = 0; j < Terms; ++j) sums[j] = row_of(run.start, first_term + j);
      for (int64_t o = 0; o < outputs; o += kChunk) {
        prefetcher_.step();
        with_constant<1, kChunkVectors>(
            ceil_div(outputs - o, L), [&](auto vectors) __attribute__((always_inline)) {
              add_outer_products<T, Terms, vectors>(rows, count, values + done * Terms, sums, o);
            });
      }
      rows.skip(count);
    }
  }

  void add_x_gradient(Range samples, int64_t i, Range outputs) {
    const int64_t vectors = ceil_div(outputs.size(), L), first = layer_.slopes_cancel();
    pack_rows(layer_, i, outputs, weights_.get(), stride_, {0, layer_.rows});
    if (layer_.slopes_cancel()) sum_by_parts(samples.size(), vectors);
    Range{first, layer_.terms}.in_pieces(kSlopeTerms, 1, [&](Range terms) {
      with_constant<1, kSlopeTerms>(terms.size(), [&](auto size) {
        add_slope_terms<size>(samples.size(), terms.begin, vectors, terms.begin > first);
      });
    });
    T* column = x_gradient_.column(i);
    for (int64_t b = 0; b < samples.size(); b += L) store(column + b, sum_each(&by_x_[b * L]));
    x_gradient_.finish(samples, i, outputs.begin > 0);
  }

  // Turns the coefficients into their differences, and the slopes into their sums from the window's
  // end. The window's first sum is then zero, which saves a term.
  void sum_by_parts(int64_t samples, int64_t vectors) {
    const int64_t stride = stride_, record_size = reader_.record_size(), window = layer_.window;
    for (T* row = row_of(layer_.count - 1, 0); row != weights_.get(); row -= stride) {
      for (int64_t at = 0; at < vectors * L; at += L)
        store(row + at, load(row + at) - load(row - stride + at));
    }
    for (int64_t b = 0; b < samples; b += L) {
      T* slopes = &records_[b / L * record_size + reader_.slope_offset()];
      for (int64_t j = window - 2; j > 0; --j)
        deposit(slopes + j * L, load(slopes + (j + 1) * L), L, true);
    }
  }

  // Leaves a vector for each sample in `by_x_`, whose lanes are still to be summed.
  template <int Terms>
  __attribute__((noinline)) void add_slope_terms(int64_t samples, int64_t first_term,
                                                 int64_t vectors, bool add) {
    SortedRows<T> rows{runs_.order(), samples, grad_.get(), stride_};
    const T* const slopes = &records_[reader_.slope_offset() + first_term * L];
    T* const by_x = by_x_.get();
    const int64_t record_size = reader_.record_size();
    for (const auto run : runs_) {
      T* weights[Terms];
      KAN_UNROLL
      for (int j = 0; j < Terms; ++j) weights[j] = row_of(run.start, first_term + j);
      const auto take = [&](auto count) __attribute__((always_inline)) {
        constexpr int Samples = count;
        for (; rows.size - Samples >= samples - run.end; rows.skip(Samples)) {
          Vec<T> dot[Samples][Terms] = {};
          add_dot_products<T>(rows, weights, vectors, dot);
          KAN_UNROLL
          for (int s = 0; s < Samples; ++s) {
            const T* lane = slopes + lane_offset<T>(rows.samples[s], record_size);
            Vec<T> total = lane[0] * dot[s][0];
            KAN_UNROLL
            for (int j = 1; j < Terms; ++j) total += lane[j * L] * dot[s][j];
            deposit(by_x + rows.samples[s] * L, total, L, add);
          }
        }
      };
      take(std::integral_constant<int, kSlopeSamples>{});
      take(std::integral_constant<int, 2>{});
      take(std::integral_constant<int, 1>{});
    }
  }

  // The row of `weights_` for a term of the window that starts there.
  T* row_of(int64_t start, int64_t term) const {
    return &weights_[(term < layer_.window ? start + term : layer_.count) * stride_];
  }

  const BackwardTask<T>& task_;
  const Layer<T>& layer_;
  const int64_t block_;   // the most outputs at once
  const int64_t stride_;  // between rows of `grad_`, and of `weights_`
  const int64_t tile_;    // the most samples at once
  const TileReader<T> reader_;
  const InputGradient<T> x_gradient_;
  Runs<T> runs_;
  Buffer<T> records_, values_, grad_;
  Buffer<T> weights_;  // one input's, and then their gradient
  Buffer<T> by_x_;
  Prefetcher prefetcher_;
};

}  // namespace

template <class T>
void backward_in_two_passes(const BackwardTask<T>& task) {
  TwoPasses<T>(task).run();
}

template void backward_in_two_passes(const BackwardTask<float>&);
template void backward_in_two_passes(const BackwardTask<double>&);

}  // namespace kan
