// What the backward kernels of a layer of edges share: where gradients go, and how threads split.
#pragma once

#include "layer.h"

namespace kan {

// Null where not wanted. With `coefficients` come `scale` and `base_weight`, if the layer has them.
template <class T>
struct Gradients {
  T *x, *coefficients, *scale, *base_weight, *bias;
};

template <class T>
Gradients<T> typed(const Gradients<void>& g) {
  return {static_cast<T*>(g.x), static_cast<T*>(g.coefficients), static_cast<T*>(g.scale),
          static_cast<T*>(g.base_weight), static_cast<T*>(g.bias)};
}

// Takes the gradient by input i's packed weights, as `Layer::pack` lays them out.
template <int MostVectors = kChunkVectors, class T>
void unpack(const Layer<T>& layer, const Gradients<T>& into, int64_t i, Range outputs,
            const T* packed, int64_t packed_stride, Range span, bool add) {
  Layer<T>::template with_chunk<MostVectors>(outputs.size(), [&](auto vectors, auto lanes) {
    constexpr int L = kLanes<T>, Vectors = vectors;
    const int64_t stride = layer.out, edge = i * stride + outputs.begin;
    const bool has_scale = into.scale;
    Vec<T> times[Vectors], by_scale[Vectors] = {};
    KAN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      times[v] = layer.scale ? load(layer.scale + edge + v * L, lanes(v)) : broadcast(T(1));
    }
    const int64_t corner = (i * layer.count + span.begin) * stride + outputs.begin;
    const T* from = packed + span.begin * packed_stride;
    T* to = into.coefficients + corner;
    layer.with_coefficients([&](const auto* weights) __attribute__((always_inline)) {
      weights += corner;
      for (int64_t c = min(span.end, layer.count) - span.begin; c > 0;
           --c, from += packed_stride, weights += stride, to += stride) {
        KAN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Vec<T> by_product = load(from + v * L);
          if (has_scale) by_scale[v] += by_product * load_stored(weights + v * L, lanes(v));
          deposit(to + v * L, by_product * times[v], lanes(v), add);
        }
      }
    });
    KAN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      if (has_scale) deposit(into.scale + edge + v * L, by_scale[v], lanes(v), add);
      if (span.end > layer.count)
        deposit(into.base_weight + edge + v * L, load(from + v * L), lanes(v), add);
    }
  });
}

// The same for all rows, and any number of outputs.
template <class T>
void unpack_rows(const Layer<T>& layer, const Gradients<T>& into, int64_t i, Range outputs,
                 const T* packed, int64_t stride, bool add) {
  constexpr int kVectors = 4, kSize = kVectors * kLanes<T>;
  for (int64_t o = outputs.begin; o < outputs.end; o += kSize, packed += kSize) {
    unpack<kVectors>(layer, into, i, {o, min(o + kSize, outputs.end)}, packed, stride,
                     {0, layer.rows}, add);
  }
}

// Lists what `unpack` will write.
template <class T>
void prefetch_gradients(const Layer<T>& layer, const Gradients<T>& into, int64_t i, Range outputs,
                        Prefetcher& prefetcher) {
  const int64_t out = layer.out, width = outputs.size();
  prefetcher.add(into.coefficients, i * layer.count * out + outputs.begin, width, layer.count, out);
  for (const T* gradient : {into.scale, into.base_weight})
    prefetcher.add(gradient, i * out + outputs.begin, width);
}

// How threads share a job that sums over samples. Those that split the inputs write apart; those
// that split the samples each need sums of their own.
struct Split {
  int64_t sample_parts, input_parts;

  template <class T>
  Split(const Layer<T>& layer, bool sums_weights) {
    const int64_t threads = useful_threads(layer.threads, 2 * layer.cycles());
    const int64_t worthwhile =
        layer.batch / (layer.in >= 16 * threads ? 1024 : 64 + 4 * layer.rows);
    // A task of a global basis transposes the output's gradient, so it had better have many inputs.
    const int64_t most_weights = layer.is_global ? 1 << 20 : 1 << 18;
    const int64_t least_inputs = layer.is_global ? 256 : 32;
    const bool cheap =
        layer.in * layer.out * layer.rows <= most_weights || layer.in < threads || !sums_weights;
    sample_parts = cheap ? max(1, min(threads, worthwhile)) : 1;
    while (threads % sample_parts) --sample_parts;
    input_parts = min(threads / sample_parts, layer.in);
    input_parts *= tasks_each(threads, layer.in / input_parts, least_inputs);
  }

  // Calls `body(sample part, samples, inputs)` for every part.
  template <class T, class Body>
  void run(const Layer<T>& layer, Body body) const {
    run_tasks(sample_parts * input_parts, layer.threads, [&](int64_t task) {
      const int64_t part = task / input_parts;
      body(part, Range{0, layer.batch}.part(part, sample_parts, kLanes<T>),
           Range{0, layer.in}.part(task % input_parts, input_parts));
    });
  }
};

// Calls `body(samples, inputs, gradients)` on every part of a backward pass.
template <class T, class Body>
void split_backward(const Layer<T>& layer, const Gradients<T>& into, Body body) {
  const Split split(layer, into.coefficients);
  const int64_t parts = split.sample_parts, edges = layer.in * layer.out;
  const PartialSums<T> coefficients(into.coefficients, edges * layer.count, parts);
  const PartialSums<T> scale(into.scale, edges, parts), base_weight(into.base_weight, edges, parts);
  const PartialSums<T> bias(into.bias, layer.out, parts);
  split.run(layer, [&](int64_t part, Range samples, Range inputs) {
    body(samples, inputs,
         Gradients<T>{into.x, coefficients[part], scale[part], base_weight[part],
                      inputs.begin == 0 ? bias[part] : nullptr});
  });
  for (const auto* sums : {&coefficients, &scale, &base_weight, &bias}) sums->combine();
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

}  // namespace kan
