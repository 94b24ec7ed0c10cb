// A layer of edges as the kernels see it, and the walk over its inputs that they all share.
#pragma once

#include "columns.h"
#include "prefetcher.h"
#include "records.h"
#include "stored.h"

namespace kan {

// The leading fields of every edge kernel's arguments. All tensors are contiguous.
struct LayerArguments {
  int64_t threads, scalar_bytes, storage;  // the last is that of the coefficients
  int64_t batch, in, out, knot_count;
  EdgeOptions options;
  const void *x, *factor, *knots, *coefficients, *scale, *base_weight;
};

// A backward pass handles outputs in chunks of up to this many vectors.
constexpr int kChunkVectors = kRegisters / 8;

template <class T>
struct Layer : BasisShape<T> {
  static constexpr int L = kLanes<T>;

  int64_t threads, batch, in, out;
  int64_t rows;  // of one input's weights: the coefficients, then the base weight
  const T *x, *factor, *knots, *scale, *base_weight;
  const T* base_x = nullptr;  // what the base branch reads, if that is not x
  int64_t storage;
  const void* coefficients;

  explicit Layer(const LayerArguments& a)
      : BasisShape<T>(a.options, a.knot_count, a.base_weight != nullptr),
        threads(a.threads),
        batch(a.batch),
        in(a.in),
        out(a.out),
        rows(this->count + this->has_base),
        x(static_cast<const T*>(a.x)),
        factor(static_cast<const T*>(a.factor)),
        knots(static_cast<const T*>(a.knots)),
        scale(static_cast<const T*>(a.scale)),
        base_weight(static_cast<const T*>(a.base_weight)),
        storage(a.storage),
        coefficients(a.coefficients) {}

  template <class Body>
  KAN_INLINE void with_coefficients(Body body) const {
    with_storage<T>(storage, coefficients, body);
  }

  // How many leading rows multiply a constant, and so can stay out of the matrix products.
  int64_t constant_rows() const { return this->starts_with_one && !factor; }

  // A rough cost of one forward pass, which decides how many threads are worth waking.
  double cycles() const {
    const double vectors = ceil_div(out, L);
    return double(in) * (batch * (4 + this->terms * vectors) + 3 * rows * vectors);
  }

  // Among how many threads to share the rows, in a step of so many cycles before or after the
  // edges. With as many as those have, each row stays in one core's cache.
  int64_t row_parts(double step_cycles) const {
    return batch < 128 ? 1 : min(useful_threads(threads, std::fmin(cycles(), step_cycles)), batch);
  }

  // Copies input i's weights for a chunk of outputs, with the scale applied, to `rows` rows that
  // are padded with zeros to whole vectors. It writes only the rows in `span`.
  template <int MostVectors = kChunkVectors>
  void pack(int64_t i, Range outputs, T* packed, int64_t packed_stride, Range span) const {
    with_chunk<MostVectors>(outputs.size(), [&](auto vectors, auto lanes) {
      constexpr int Vectors = vectors;
      const int64_t stride = out, edge = i * stride + outputs.begin;
      Vec<T> times[Vectors];
      KAN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        times[v] = scale ? load(scale + edge + v * L, lanes(v)) : broadcast(T(1));
      }
      T* to = packed + span.begin * packed_stride;
      with_coefficients([&](const auto* from) __attribute__((always_inline)) {
        from += (i * this->count + span.begin) * stride + outputs.begin;
        for (int64_t c = min(span.end, this->count) - span.begin; c > 0;
             --c, from += stride, to += packed_stride) {
          KAN_UNROLL
          for (int v = 0; v < Vectors; ++v)
            store(to + v * L, load_stored(from + v * L, lanes(v)) * times[v]);
        }
      });
      for (int v = 0; span.end > this->count && v < Vectors; ++v) {
        store(to + v * L, load(base_weight + edge + v * L, lanes(v)));
      }
    });
  }

  // Whether the weights are too many to stay in cache, so that fetching them ahead pays.
  bool is_large() const { return in * rows * out * sizeof(T) > 256 << 10; }

  // Lists what `pack` reads for the chunk after this one, of up to `size` outputs, in a walk over
  // `outputs` for each group of inputs. That is at most `count + 2` rows per input.
  void prefetch_next(Range inputs, Range chunk, Range outputs, int64_t size,
                     Prefetcher& prefetcher) const {
    const bool wraps = chunk.end == outputs.end;
    if (wraps) inputs = {inputs.end, min(inputs.end + inputs.size(), in)};
    const int64_t o = wraps ? outputs.begin : chunk.end, width = min(size, outputs.end - o);
    const int64_t edge = inputs.begin * out + o, count = this->count;
    with_coefficients([&](const auto* stored) {
      prefetcher.add(stored, inputs.begin * count * out + o, width, inputs.size() * count, out);
    });
    for (const T* weights : {scale, base_weight})
      prefetcher.add(weights, edge, width, inputs.size(), out);
  }

  // Calls `body(vectors, lanes)` for a chunk of `size` outputs: how many vectors it has, as a
  // constant, and a function that gives the outputs left from vector v on.
  template <int MostVectors = kChunkVectors, class Body>
  static KAN_INLINE void with_chunk(int64_t size, Body body) {
    with_constant<1, MostVectors>(ceil_div(size, L), [&](auto vectors) {
      body(vectors, [=](int v) { return v + 1 < vectors ? L : size - v * L; });
    });
  }

  // The same for one edge, as a contiguous table. The coefficients must be stored as T.
  void pack_edge(int64_t i, int64_t o, T* table) const {
    const int64_t count = this->count;
    const T times = scale ? scale[i * out + o] : 1;
    const T* from = static_cast<const T*>(coefficients) + i * count * out + o;
    for (int64_t c = 0; c < count; ++c) table[c] = from[c * out] * times;
    if (base_weight) table[count] = base_weight[i * out + o];
  }
};

// `Layer::pack` for any number of outputs.
template <class T>
void pack_rows(const Layer<T>& layer, int64_t i, Range outputs, T* packed, int64_t stride,
               Range span) {
  constexpr int kVectors = 4, kSize = kVectors * kLanes<T>;
  for (int64_t o = outputs.begin; o < outputs.end; o += kSize, packed += kSize)
    layer.template pack<kVectors>(i, {o, min(o + kSize, outputs.end)}, packed, stride, span);
}

// Lists where the values that are not constant lie, in records of so many inputs, `stride` apart.
template <class T>
void list_varying_terms(const Layer<T>& layer, int64_t inputs, int64_t stride, int32_t* offsets) {
  for (int64_t n = 0; n < inputs; ++n) {
    for (int64_t j = layer.constant_rows(); j < layer.terms; ++j)
      *offsets++ = n * stride + (1 + j) * kLanes<T>;
  }
}

// Writes records for tiles of up to `tile` samples. It reads x a cache line of inputs at a time, so
// within a tile, ask for `inputs` in order.
template <class T>
class TileReader : public BasisEvaluator<T> {
 public:
  static constexpr int kGroup = 64 / sizeof(T);

  TileReader(const Layer<T>& layer, int64_t tile, Range inputs, bool values, bool slopes)
      : BasisEvaluator<T>(layer, values, slopes),
        layer_(layer),
        inputs_(inputs),
        stride_(column_stride(tile)),
        columns_((layer.base_x ? 3 : 2) * kGroup * stride_) {}

  // An odd number of cache lines, so that columns do not evict each other.
  static int64_t column_stride(int64_t tile) { return (ceil_div(tile, kGroup) | 1) * kGroup; }

  void read(Range samples, int64_t i, T* records, int64_t record_stride) const {
    const int64_t place = (i - inputs_.begin) % kGroup;
    const int64_t corner = samples.begin * layer_.in + i, width = min(kGroup, inputs_.end - i);
    const auto column = [&](const T* matrix, int slot) -> const T* {
      if (!matrix) return nullptr;
      T* const columns = &columns_[slot * kGroup * stride_];
      if (place == 0)
        load_columns(matrix + corner, layer_.in, samples.size(), width, columns, stride_);
      return columns + place * stride_;
    };
    const Points<T> points{column(layer_.x, 0), column(layer_.factor, 1), column(layer_.base_x, 2)};
    this->write(layer_.knots + i * layer_.knot_count, points, samples.size(), records,
                record_stride);
  }

 private:
  const Layer<T>& layer_;
  const Range inputs_;
  const int64_t stride_;
  Buffer<T> columns_;
};

}  // namespace kan
