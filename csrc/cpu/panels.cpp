#include "panels.h"

namespace kan {
namespace {

constexpr int kPanelBytes = 20 << 10;  // of packed weights, which leaves room for the records

// The most vectors in a chunk. With windows, each multiply-add loads its own weights, and wide
// chunks spread the other loads thin. In a dense panel the samples share the weights' loads.
constexpr int kWindowVectors = 6, kDenseVectors = kRegisters == 16 ? 3 : 4;

// How many samples' sums fit in registers, beside what they are multiplied from.
template <class T, int Vectors>
constexpr int kSamples = min(kLanes<T>, 4 * Vectors + 4 <= kRegisters ? 4 : 2);

template <class T>
struct Panel {
  const T* weights;  // [input][row][chunk's width]
  const T* records;  // [vector of samples][input]
  int64_t inputs, rows, record_size, record_stride;
  int window;
  bool has_base;
};

// sums[sample][chunk] += the panel's edges. A few samples' sums stay in registers meanwhile.
template <class T, int Vectors, int Window>
void add_windows(const Panel<T> panel, int64_t samples, T* sums, bool first,
                 Prefetcher& prefetcher) {
  constexpr int L = kLanes<T>, Width = Vectors * L, S = kSamples<T, Vectors>;
  const int window = Window ? Window : panel.window;
  prefetcher.spread_over(samples / S);
  for (int64_t b = 0; b < samples; b += S, sums += S * Width) {
    prefetcher.step();
    Vec<T> sum[S][Vectors] = {};
    const T* record = panel.records + b / L * panel.record_stride + b % L;
    const T* weights = panel.weights;
    for (int64_t i = 0; i < panel.inputs; ++i) {
      const T* rows[S];
      KAN_UNROLL
      for (int s = 0; s < S; ++s) rows[s] = weights + window_start(record + s) * Width;
      KAN_UNROLL_4
      for (int j = 0; j < window; ++j) {
        KAN_UNROLL
        for (int s = 0; s < S; ++s) {
          const T value = record[(1 + j) * L + s];
          KAN_UNROLL
          for (int v = 0; v < Vectors; ++v) sum[s][v] += value * load(rows[s] + j * Width + v * L);
        }
      }
      weights += panel.rows * Width;
      if (panel.has_base) {
        KAN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Vec<T> base = load(weights - Width + v * L);
          KAN_UNROLL
          for (int s = 0; s < S; ++s)
            multiply_add(sum[s][v], broadcast(record[(1 + window) * L + s]), base);
        }
      }
      record += panel.record_size;
    }
    KAN_UNROLL
    for (int n = 0; n < S * Vectors; ++n)
      deposit(sums + n * L, sum[n / Vectors][n % Vectors], L, !first);
  }
}

// The same where the window is the whole basis: a matrix product. The weights are one row that the
// sums start from, and then `depth` rows, whose values lie at `offsets` in the records.
template <class T, int Vectors>
void add_dense(const Panel<T> panel, const int32_t* offsets, int64_t depth, int64_t samples,
               T* sums, bool first, Prefetcher& prefetcher) {
  constexpr int L = kLanes<T>, Width = Vectors * L;
  constexpr int S = Vectors == 1 ? min(L, 8) : kSamples<T, Vectors>;
  prefetcher.spread_over(samples / S);
  for (int64_t b = 0; b < samples; b += S, sums += S * Width) {
    prefetcher.step();
    const T* record = panel.records + b / L * panel.record_stride + b % L;
    const T* row = opaque(panel.weights);
    Vec<T> sum[S][Vectors];
    KAN_UNROLL
    for (int n = 0; n < S * Vectors; ++n)
      sum[n / Vectors][n % Vectors] = load(row + n % Vectors * L);
    KAN_UNROLL_2
    for (int64_t k = 0; k < depth; ++k) {
      const T* values = opaque(record + offsets[k]);
      row += Width;
      Vec<T> weights[Vectors];
      KAN_UNROLL
      for (int v = 0; v < Vectors; ++v) weights[v] = load(row + v * L);
      KAN_UNROLL
      for (int n = 0; n < S * Vectors; ++n)
        multiply_add(sum[n / Vectors][n % Vectors], broadcast(values[n / Vectors]),
                     weights[n % Vectors]);
    }
    KAN_UNROLL
    for (int n = 0; n < S * Vectors; ++n)
      deposit(sums + n * L, sum[n / Vectors][n % Vectors], L, !first);
  }
}

template <class T>
int64_t widest_chunk(const Layer<T>& layer, int64_t outputs) {
  const int64_t most = layer.is_dense() ? kDenseVectors : kWindowVectors;
  const int64_t vectors = ceil_div(outputs, kLanes<T>);
  // A narrow last chunk is slow, so the chunks are evened out.
  return ceil_div(vectors, ceil_div(vectors, most)) * kLanes<T>;
}

}  // namespace

template <class T>
PanelSums<T>::PanelSums(const Layer<T>& layer, int64_t samples, int64_t outputs, bool keep)
    : tile(round_up(min(samples, longest_tile(layer)), L)),
      chunk_size(widest_chunk(layer, outputs)),
      layer_(layer),
      group_(min(layer.in, max(2, min(kPanelBytes / (layer.rows * chunk_size * sizeof(T)), 16)))),
      keep_(keep || group_ < layer.in),
      reader_(layer, tile, {0, layer.in}, true, false),
      records_(tile / L * group_ * reader_.record_size()),
      weights_((group_ * layer.rows + 1) * chunk_size),
      sums_(tile * (keep_ ? round_up(min(outputs, kMaxOutputs), L) : chunk_size)),
      offsets_(layer.is_dense() ? group_ * layer.rows : 0),
      prefetcher_(group_ * (layer.count + 2)) {
  if (layer.is_dense()) list_varying_terms(layer, group_, reader_.record_size(), offsets_.get());
}

template <class T>
void PanelSums<T>::add(int64_t samples, Range inputs, Range chunk, Range outputs) {
  const Layer<T>& layer = layer_;
  const int64_t width = round_up(chunk.size(), L), constants = layer.constant_rows();
  const int64_t rows = layer.rows - constants;
  // Each input's constant row lands on the last row of the input before it, which comes later.
  Vec<T> constant[kWindowVectors] = {};
  for (int64_t n = inputs.size() - 1; n >= 0; --n) {
    T* packed = &weights_[(n * rows + layer.is_dense() - constants) * width];
    layer.template pack<kWindowVectors>(inputs.begin + n, chunk, packed, width, {0, layer.rows});
    for (int64_t v = 0; constants && v < width / L; ++v) constant[v] += load(packed + v * L);
  }
  for (int64_t v = 0; layer.is_dense() && v < width / L; ++v) store(&weights_[v * L], constant[v]);

  prefetcher_.clear();
  if (layer.is_large()) layer.prefetch_next(inputs, chunk, outputs, chunk_size, prefetcher_);
  const int64_t record_size = reader_.record_size();
  const Panel<T> panel{weights_.get(), records_.get(),       inputs.size(), rows,
                       record_size,    group_ * record_size, layer.window,  layer.has_base};
  T* into = sums(chunk.begin - outputs.begin);
  const bool first = inputs.begin == 0;
  if (layer.is_dense()) {
    return with_constant<1, kDenseVectors>(width / L, [&](auto vectors) {
      add_dense<T, vectors>(panel, offsets_.get(), inputs.size() * rows, samples, into, first,
                            prefetcher_);
    });
  }
  with_constant<1, kWindowVectors>(width / L, [&](auto vectors) {
    const auto add = layer.window == 4 ? add_windows<T, vectors, 4> : add_windows<T, vectors, 0>;
    add(panel, samples, into, first, prefetcher_);
  });
}

template class PanelSums<float>;
template class PanelSums<double>;

}  // namespace kan
