// What the backward kernels of a layer of edges share: where gradients go, and how threads split.
#pragma once

#include "layer.h"
#include "runs.h"

namespace kan {

// Null where not wanted. With `coefficients` come `scale` and `base_weight`, if the layer has them.
template <class T>
struct Gradients {
  T *x, *coefficients, *scale, *base_weight, *bias;

  // Takes the gradient by input i's packed weights, as `Layer::pack` lays them out.
  void unpack(const Layer<T>& layer, int64_t i, Range outputs, const T* packed, int64_t width,
              bool add) const {
    const int64_t count = layer.count, out = layer.out;
    for (int64_t at = 0; at < width; at += kLanes<T>) {
      const int64_t edge = i * out + outputs.begin + at, lanes = outputs.size() - at;
      const Vec<T> times = layer.scale ? load(layer.scale + edge, lanes) : broadcast(T(1));
      const T* from = packed + at;
      Vec<T> by_scale{};
      for (int64_t c = 0, place = edge + i * (count - 1) * out; c < count;
           ++c, place += out, from += width) {
        deposit(coefficients + place, load(from) * times, lanes, add);
        by_scale += load(from) * load(layer.coefficients + place, lanes);
      }
      if (scale) deposit(scale + edge, by_scale, lanes, add);
      if (base_weight) deposit(base_weight + edge, load(from), lanes, add);
    }
  }
};

// Calls `body(samples, inputs, gradients)` on every part of the job. Threads that split the inputs
// write apart. Threads that split the samples sum weight gradients of their own, which are then
// added in a fixed order: there are no atomics, so results repeat.
template <class T, class Body>
void split_backward(const Layer<T>& layer, const Gradients<T>& into, Body body) {
  constexpr int L = kLanes<T>;
  const int64_t threads = useful_threads(layer.threads, 2 * layer.cycles());
  const int64_t edges = layer.in * layer.out;
  const int64_t worthwhile = layer.batch / (layer.in >= 16 * threads ? 1024 : 64 + 4 * layer.rows);
  const bool small_sums = edges * layer.rows <= 1 << 18 || layer.in < threads || !into.coefficients;
  int64_t sample_parts = small_sums ? max(1, min(threads, worthwhile)) : 1;
  while (threads % sample_parts) --sample_parts;
  const int64_t input_parts = min(threads / sample_parts, layer.in);

  T* const sums[] = {into.coefficients, into.scale, into.base_weight, into.bias};
  const int64_t sizes[] = {edges * layer.count, edges, edges, layer.out};
  int64_t starts[5] = {0};
  for (int n = 0; n < 4; ++n) starts[n + 1] = starts[n] + (sums[n] ? round_up(sizes[n], 16) : 0);
  Buffer<T> partial((sample_parts - 1) * starts[4]);
  const auto sum_of = [&](int64_t part, int n) {
    return part && sums[n] ? &partial[(part - 1) * starts[4] + starts[n]] : sums[n];
  };

  run_tasks(sample_parts * input_parts, layer.threads, [&](int64_t task) {
    const int64_t part = task / input_parts;
    const Range inputs = Range{0, layer.in}.part(task % input_parts, input_parts);
    T* bias = inputs.begin == 0 ? sum_of(part, 3) : nullptr;
    body(Range{0, layer.batch}.part(part, sample_parts, L), inputs,
         Gradients<T>{into.x, sum_of(part, 0), sum_of(part, 1), sum_of(part, 2), bias});
  });
  for (int64_t part = 1; part < sample_parts; ++part) {
    for (int n = 0; n < 4; ++n) {
      const T* from = sum_of(part, n);
      for (int64_t at = 0; from && at < sizes[n]; at += L) {
        deposit(sums[n] + at, load(from + at, sizes[n] - at), sizes[n] - at, true);
      }
    }
  }
}

// Collects x's gradient a column at a time, and writes it a cache line of inputs at a time.
template <class T>
class InputGradient {
  static constexpr int kGroup = TileReader<T>::kGroup;

 public:
  InputGradient(const Layer<T>& layer, int64_t tile, Range inputs, T* gradient)
      : in_(layer.in),
        inputs_(inputs),
        stride_(TileReader<T>::column_stride(tile)),
        gradient_(gradient),
        columns_(kGroup * stride_) {}

  T* column(int64_t i) const { return &columns_[(i - inputs_.begin) % kGroup * stride_]; }

  void finish(Range samples, int64_t i, bool add) const {
    const int64_t width = (i - inputs_.begin) % kGroup + 1;
    if (width < kGroup && i + 1 < inputs_.end) return;
    T* corner = gradient_ + samples.begin * in_ + i + 1 - width;
    store_columns(columns_.get(), stride_, samples.size(), width, corner, in_, add);
  }

 private:
  const int64_t in_;
  const Range inputs_;
  const int64_t stride_;
  T* const gradient_;
  Buffer<T> columns_;
};

// One input, one chunk of outputs and one tile of sorted samples.
template <class T>
struct SortedChunk {
  const Runs<T>& runs;
  const T* records;
  int64_t slope_offset;
  int64_t input;
  Range outputs;
  int64_t width;
  const T* weights;    // packed
  T* weight_gradient;  // packed and zeroed, or null
  T* x_gradient;       // or null; a vector per sorted sample, whose lanes will be summed
  bool first;          // whether x_gradient is still to be initialised
};

// The walk of a backward pass over sorted samples. `prepare(samples, outputs)` comes before the
// inputs of a tile and block of outputs; `visit(chunk)` adds one chunk's share to the gradients.
template <class T, class Prepare, class Visit>
void walk_sorted(const Layer<T>& layer, Range all_samples, Range inputs, const Gradients<T>& into,
                 int64_t tile, int64_t block, int64_t chunk_size, bool always_values,
                 Prepare prepare, Visit visit) {
  constexpr int L = kLanes<T>;
  const TileReader<T> reader(layer, tile, inputs, into.coefficients || always_values, into.x);
  const InputGradient<T> x_gradient(layer, tile, inputs, into.x);
  const int64_t record_size = reader.record_size();
  Runs<T> runs(layer, tile, record_size);
  Buffer<T> records(tile / L * record_size), by_x(tile * L);
  Buffer<T> weights(layer.rows * chunk_size), by_weights(layer.rows * chunk_size);

  Range{0, layer.out}.in_pieces(block, chunk_size, [&](Range outputs) {
    all_samples.in_pieces(tile, L, [&](Range samples) {
      prepare(samples, outputs);
      for (int64_t i = inputs.begin; i < inputs.end && (into.x || into.coefficients); ++i) {
        reader.read(samples, i, records.get(), record_size);
        runs.sort(records.get(), samples.size());
        for (int64_t o = outputs.begin; o < outputs.end; o += chunk_size) {
          const Range chunk{o, min(o + chunk_size, outputs.end)};
          const int64_t width = round_up(chunk.size(), L);
          if (into.x || always_values) layer.pack(i, chunk, weights.get(), width);
          if (into.coefficients) std::memset(by_weights.get(), 0, layer.rows * width * sizeof(T));
          visit(SortedChunk<T>{runs, records.get(), reader.slope_offset(), i, chunk, width,
                               weights.get(), into.coefficients ? by_weights.get() : nullptr,
                               into.x ? by_x.get() : nullptr, o == outputs.begin});
          if (!into.coefficients) continue;
          into.unpack(layer, i, chunk, by_weights.get(), width, samples.begin > all_samples.begin);
        }
        if (!into.x) continue;
        T* column = x_gradient.column(i);
        const uint16_t* order = runs.order();
        for (int64_t n = 0; n < samples.size(); n += L) {
          T sums[L];
          store(sums, sum_each(&by_x[n * L]));
          const int lanes = min(L, samples.size() - n);
          KAN_UNROLL_4
          for (int lane = 0; lane < lanes; ++lane) column[order[n + lane]] = sums[lane];
        }
        x_gradient.finish(samples, i, outputs.begin > 0);
      }
    });
  });
}

}  // namespace kan
