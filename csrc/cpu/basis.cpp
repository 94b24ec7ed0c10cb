// The dense basis, [batch, in, basis], and its gradient by x.
#include "../binding.h"
#include "layer.h"

namespace kan {
namespace {

struct BasisArguments {
  LayerArguments layer;  // with no weights
  void* dense;           // the result; or its gradient, if there is an x_gradient
  void* x_gradient;
};

// 0 outside a record's windows, or NaN where that fills a whole row.
template <class T>
KAN_INLINE Vec<T> filler(const T* record, int window) {
  const Vec<T> leading = load(record + kLanes<T>), trailing = load(record + window * kLanes<T>);
  return (leading - leading) + (trailing - trailing);
}

// Writes each of `count` basis functions at a record's samples, `stride` apart.
template <class T>
void expand_any(const T* record, int window, Int<T> count, T* to, int64_t stride) {
  const IntVec<T> start = window_starts(record);
  const Vec<T> outside = filler(record, window);
  for (Int<T> c = 0; c < count; ++c) {
    Vec<T> value{};
    for (int j = 0; j < window; ++j)
      value = start == c - j ? load(record + (1 + j) * kLanes<T>) : value;
    store(to + c * stride, value + outside);
  }
}

// The same for a window of four. Once it is rotated by its start, function c is entry c % 4.
template <class T>
void expand_cubic(const T* record, int, Int<T> count, T* to, int64_t stride) {
  const IntVec<T> start = window_starts(record);
  const Vec<T> outside = filler(record, 4);
  Vec<T> values[4], turned[4];
  KAN_UNROLL
  for (int j = 0; j < 4; ++j) values[j] = load(record + (1 + j) * kLanes<T>) + outside;
  KAN_UNROLL
  for (int j = 0; j < 4; ++j) turned[j] = (start & 1) != 0 ? values[(j + 3) % 4] : values[j];
  KAN_UNROLL
  for (int j = 0; j < 4; ++j) values[j] = (start & 2) != 0 ? turned[(j + 2) % 4] : turned[j];
  for (Int<T> first = 0; first < count; first += 4) {
    KAN_UNROLL
    for (int j = 0; j < 4; ++j) {
      if (first + j >= count) return;
      store(to + (first + j) * stride, ((first + j - start) & ~3) == 0 ? values[j] : outside);
    }
  }
}

// The rows of the dense basis lie too far apart for the hardware prefetcher.
template <class T>
KAN_INLINE void prefetch_rows(const T* corner, int64_t rows, int64_t width, int64_t stride) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = 0; at < width; at += 64 / sizeof(T))
      __builtin_prefetch(corner + row * stride + at, 0, 2);
  }
}

// A group of inputs' bases lie side by side in a row of the result. With a short basis, they are
// made as columns and transposed together.
template <class T>
void write_short(const Layer<T>& layer, T* dense, Range all_samples) {
  constexpr int L = kLanes<T>, kTile = 64, kGroup = 8;
  const TileReader<T> reader(layer, kTile, {0, layer.in}, true, false);
  const int64_t record_size = reader.record_size(), count = layer.count, stride = kTile + 16;
  Buffer<T> records(kTile / L * record_size), columns(kGroup * count * stride);

  all_samples.in_pieces(kTile, L, [&](Range samples) {
    for (int64_t first = 0; first < layer.in; first += kGroup) {
      const int64_t inputs = min(kGroup, layer.in - first);
      T* corner = dense + (samples.begin * layer.in + first) * count;
      for (int64_t n = 0; n < inputs; ++n) {
        const Range soon = Range{0, samples.size()}.part(n, inputs);
        prefetch_rows(corner + soon.begin * layer.in * count, soon.size(), inputs * count,
                      layer.in * count);
        reader.read(samples, first + n, records.get(), record_size);
        const auto expand = layer.window == 4 ? expand_cubic<T> : expand_any<T>;
        for (int64_t b = 0; b < samples.size(); b += L) {
          expand(&records[b / L * record_size], layer.window, count,
                 &columns[n * count * stride + b], stride);
        }
      }
      store_columns(columns.get(), stride, samples.size(), inputs * count, corner, layer.in * count,
                    false);
    }
  });
}

// Calls `visit(its lane of a record, its index in x)` for each entry of x.
template <class T, class Visit>
void for_each_point(const Layer<T>& layer, const T* dense, Range all_samples, Visit visit,
                    bool slopes) {
  constexpr int L = kLanes<T>, tile = 64;
  const TileReader<T> reader(layer, tile, {0, layer.in}, !slopes, slopes);
  const int64_t record_size = reader.record_size();
  Buffer<T> records(tile / L * record_size);
  all_samples.in_pieces(tile, L, [&](Range samples) {
    for (int64_t i = 0; i < layer.in; ++i) {
      reader.read(samples, i, records.get(), record_size);
      for (uint64_t b = 0; b < uint64_t(samples.size()); ++b) {
        __builtin_prefetch(dense + ((samples.begin + b) * layer.in + i + 3) * layer.count);
        visit(&records[b / L * record_size + b % L], (samples.begin + b) * layer.in + i);
      }
    }
  });
}

template <class T>
void run(const Layer<T>& layer, T* dense, T* x_gradient, Range samples) {
  constexpr int L = kLanes<T>;
  const int64_t count = layer.count;
  const int window = layer.window;
  if (x_gradient) {
    for_each_point(
        layer, dense, samples,
        [=](const T* record, int64_t point) {
          const T* grad = dense + point * count + window_start(record);
          T sum = 0;
          for (int j = 0; j < window; ++j) sum += grad[j] * record[(1 + j) * L];
          x_gradient[point] = sum;
        },
        true);
  } else if (count <= L + L / 2) {
    write_short(layer, dense, samples);
  } else {
    for_each_point(
        layer, dense, samples,
        [=](const T* record, int64_t point) {
          T* row = dense + point * count;
          const T leading = record[L], trailing = record[window * L];
          const Vec<T> zero_or_nan = broadcast((leading - leading) + (trailing - trailing));
          for (int64_t c = 0; c + L < count; c += L) store(row + c, zero_or_nan);
          store(row + count - L, zero_or_nan);
          row += window_start(record);
          for (int j = 0; j < window; ++j) row[j] = record[(1 + j) * L] + zero_or_nan[0];
        },
        false);
  }
}

const char* basis(const BasisArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    const Layer<T> layer(a.layer);
    const double cycles = double(layer.batch) * layer.in * (6 + layer.count / 4);
    const int64_t threads =
        min(useful_threads(layer.threads, cycles), ceil_div(layer.batch, kLanes<T>));
    const int64_t parts = threads * tasks_each(threads, layer.batch / max(threads, 1), 512);
    run_tasks(parts, layer.threads, [&](int64_t part) {
      const Range samples = Range{0, layer.batch}.part(part, parts, kLanes<T>);
      run(layer, static_cast<T*>(a.dense), static_cast<T*>(a.x_gradient), samples);
    });
  });
}
KAN_EXPORT(basis, BasisArguments);

}  // namespace
}  // namespace kan
