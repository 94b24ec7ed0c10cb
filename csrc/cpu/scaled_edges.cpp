// `offset + gain · edges((x - shift) / divisor)`, with only the edges that a mask keeps. In a small
// network, each of those steps costs more as a call of torch's than the edges themselves do.
#include "../binding.h"
#include "edges.h"

namespace kan {
namespace {

struct ForwardArguments {
  LayerArguments layer;
  const uint8_t* mask;
  const void *shift, *divisor;  // both null if x is normalised already
  const void *gain, *offset, *bias;
  void *normalised, *y;
};

struct BackwardArguments {
  LayerArguments layer;  // on the normalised rows
  const uint8_t* mask;
  const void *divisor, *gain, *grad;
  Gradients<void> gradients;
};

// to[row][column] = formula(from[row][column], a[column], b[column]).
template <class T, class Formula>
void map_columns(const Layer<T>& layer, int64_t columns, const T* from, const void* a,
                 const void* b, T* to, Formula formula) {
  constexpr int L = kLanes<T>;
  const int64_t threads = layer.threads, rows = layer.batch;
  // Short rows are taken several at a time, so that they fill whole vectors.
  const int64_t size = rows * columns, period = columns * (columns < 8 * L && rows > L ? L : 1);
  const Buffer<T> first(period), second(period);
  for (int64_t at = 0; at < period; at += columns) {
    std::memcpy(&first[at], a, columns * sizeof(T));
    std::memcpy(&second[at], b, columns * sizeof(T));
  }
  const int64_t parts = layer.row_parts(4. * size);
  run_tasks(parts, threads, [&, from, to, period](int64_t part) {
    const T *const a = first.get(), *const b = second.get();
    const Range own = Range{0, size}.part(part, parts, period);
    for (int64_t start = own.begin; start < own.end; start += period) {
      const int64_t length = min(period, own.end - start);
      for (int64_t at = 0; at < length; at += L) {
        const int64_t lanes = length - at;
        const Vec<T> value = load(from + start + at, lanes);
        store(to + start + at, formula(value, load(a + at, lanes), load(b + at, lanes)), lanes);
      }
    }
  });
}

// The layer that the edge kernels see, with zeros for the masked edges.
template <class T>
class MaskedLayer : public Layer<T> {
 public:
  MaskedLayer(const LayerArguments& a, const uint8_t* mask)
      : Layer<T>(a),
        edges_(a.in * a.out),
        mask_(std::memchr(mask, 0, edges_) ? mask : nullptr),
        weights_(mask_ ? 2 * edges_ : 0) {
    this->scale = masked(this->scale, weights_.get());
    this->base_weight = masked(this->base_weight, weights_.get() + edges_);
  }

  // One value for each edge, times the mask. They are written to `room` if that changes any.
  const T* masked(const T* values, T* room) const {
    if (!mask_ || !values) return values;
    for (int64_t n = 0; n < edges_; ++n) room[n] = values[n] * T(mask_[n] != 0);
    return room;
  }

 private:
  const int64_t edges_;
  const uint8_t* const mask_;  // null if it keeps every edge
  const Buffer<T> weights_;
};

const char* scaled_edges_forward(const ForwardArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    MaskedLayer<T> layer(a.layer, a.mask);
    T *normalised = static_cast<T*>(a.normalised), *y = static_cast<T*>(a.y);
    if (a.shift) {
      map_columns(layer, layer.in, layer.x, a.shift, a.divisor, normalised,
                  [](Vec<T> x, Vec<T> shift, Vec<T> divisor) { return (x - shift) / divisor; });
      layer.x = normalised;
    }
    run_forward(layer, static_cast<const T*>(a.bias), y);
    map_columns(layer, layer.out, y, a.gain, a.offset, y,
                [](Vec<T> sum, Vec<T> gain, Vec<T> offset) { return offset + sum * gain; });
  });
}
KAN_EXPORT(scaled_edges_forward, ForwardArguments);

const char* scaled_edges_backward(const BackwardArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    const MaskedLayer<T> layer(a.layer, a.mask);
    const Gradients<T> into = typed<T>(a.gradients);
    const Buffer<T> grad(layer.batch * layer.out);
    map_columns(layer, layer.out, static_cast<const T*>(a.grad), a.gain, a.gain, grad.get(),
                [](Vec<T> g, Vec<T> gain, Vec<T>) { return g * gain; });
    run_backward(layer, grad.get(), into);
    if (into.x && a.divisor) {
      map_columns(layer, layer.in, into.x, a.divisor, a.divisor, into.x,
                  [](Vec<T> g, Vec<T> divisor, Vec<T>) { return g / divisor; });
    }
    for (T* gradient : {into.scale, into.base_weight}) layer.masked(gradient, gradient);
  });
}
KAN_EXPORT(scaled_edges_backward, BackwardArguments);

}  // namespace
}  // namespace kan
