// A whole FastKAN layer: the Gaussians read LayerNorm(x), and the base branch reads x itself.
#include "../basis/gaussian.h"
#include "../binding.h"
#include "backward.h"
#include "edges.h"

namespace kan {
namespace {

struct NormArguments {
  const void *weight, *bias;
  double epsilon;
};

struct ForwardArguments {
  LayerArguments layer;
  NormArguments norm;
  const void* bias;
  void* y;
};

struct BackwardArguments {
  LayerArguments layer;
  NormArguments norm;
  const void* grad;
  void *norm_weight, *norm_bias;  // their gradients; both or neither
  Gradients<void> gradients;
};

// The layer on the normalised rows, which it keeps.
template <class T>
class NormalisedLayer : public Layer<T> {
  static constexpr int L = kLanes<T>;

 public:
  NormalisedLayer(const LayerArguments& a, const NormArguments& norm)
      : Layer<T>(a),
        parts(this->row_parts(8. * a.batch * a.in)),
        gain_(static_cast<const T*>(norm.weight)),
        rows_(a.batch * a.in),
        means_(a.batch),
        scales_(a.batch) {
    this->base_x = this->x, this->x = rows_.get();
    run_tasks(parts, a.threads, [&](int64_t part) {
      normalise(Range{0, a.batch}.part(part, parts), static_cast<const T*>(norm.bias),
                T(norm.epsilon));
    });
  }

  const int64_t parts;  // of the rows, for the threads

  // Adds the normalisation's share to `by_x`, if there is one. `sums`, if there are any, become the
  // gradients by its weight and by its bias.
  void backward(Range rows, const T* by_rows, T* by_x, T* const (&sums)[2]) const {
    constexpr int kRun = 64;  // rows summed apart, which keeps rounding down
    const int64_t in = this->in, stride = round_up(in, L);
    const T *const x = this->base_x, *const gain = gain_;
    const Buffer<T> memory(2 * stride);
    T* const run_sums = memory.get();
    rows.in_pieces(kRun, 1, [&](Range run) {
      std::memset(run_sums, 0, 2 * stride * sizeof(T));
      for (int64_t b = run.begin; b < run.end; ++b) {
        const T mean = means_[b], scale = scales_[b];
        const T *row = x + b * in, *grad = by_rows + b * in;
        Vec<T> total{}, along{};
        for_each_vector([&](int64_t i, int64_t lanes) {
          const Vec<T> g = load(grad + i, lanes), unit = (load(row + i, lanes) - mean) * scale;
          deposit(run_sums + i, g * unit, L, true);
          deposit(run_sums + stride + i, g, L, true);
          total += g * load(gain + i, lanes), along += g * load(gain + i, lanes) * unit;
        });
        if (!by_x) continue;
        const T level = sum_lanes<T>(total) / in, slope = sum_lanes<T>(along) / in * scale;
        for_each_vector([&](int64_t i, int64_t lanes) {
          const Vec<T> g = load(grad + i, lanes) * load(gain + i, lanes);
          const Vec<T> share = (g - level - (load(row + i, lanes) - mean) * slope) * scale;
          deposit(by_x + b * in + i, share, lanes, true);
        });
      }
      for (int n = 0; sums[0] && n < 2; ++n) {
        for_each_vector([&](int64_t i, int64_t lanes) {
          deposit(sums[n] + i, load(run_sums + n * stride + i), lanes, run.begin > rows.begin);
        });
      }
    });
  }

 private:
  // Calls `body(first input, inputs left)` along a row.
  template <class Body>
  KAN_INLINE void for_each_vector(Body body) const {
    const int64_t in = this->in;
    int64_t i = 0;
    for (; i + L <= in; i += L) body(i, L);
    if (i < in) body(i, in - i);
  }

  // Each step is a loop of its own, so that one row's sum overlaps with the next one's.
  void normalise(Range all_rows, const T* bias, T epsilon) const {
    const int64_t in = this->in;
    const T *const x = this->base_x, *const gain = gain_;
    T *const means = means_.get(), *const scales = scales_.get(), *const to = rows_.get();
    all_rows.in_pieces(L, L, [&](Range rows) {
      alignas(64) T sums[L * L] = {};
      const auto mean_of = [&](auto term) __attribute__((always_inline)) {
        for (int64_t b = rows.begin; b < rows.end; ++b) {
          Vec<T> sum{};
          for_each_vector([&](int64_t i, int64_t lanes) {
            sum += first_lanes<T>(lanes) ? term(load(x + b * in + i, lanes), b) : Vec<T>{};
          });
          store(sums + (b - rows.begin) * L, sum);
        }
        return sum_each(sums) / T(in);
      };
      store(means + rows.begin, mean_of([](Vec<T> v, int64_t) { return v; }), rows.size());
      const Vec<T> variance =
          mean_of([=](Vec<T> v, int64_t b) { return (v - means[b]) * (v - means[b]); });
      store(scales + rows.begin, 1 / square_root<T>(variance + epsilon), rows.size());
      for (int64_t b = rows.begin; b < rows.end; ++b) {
        for_each_vector([&](int64_t i, int64_t lanes) {
          const Vec<T> unit = (load(x + b * in + i, lanes) - means[b]) * scales[b];
          store(to + b * in + i, unit * load(gain + i, lanes) + load(bias + i, lanes), lanes);
        });
      }
    });
  }

  const T* const gain_;
  const Buffer<T> rows_, means_, scales_;
};

const char* fastkan_forward(const ForwardArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    const NormalisedLayer<T> layer(a.layer, a.norm);
    run_forward<T>(layer, static_cast<const T*>(a.bias), static_cast<T*>(a.y));
  });
}
KAN_EXPORT(fastkan_forward, ForwardArguments);

// Only for so few centres that all are live, since only the dense method keeps the base apart.
const char* fastkan_backward(const BackwardArguments& a) {
  if (a.layer.knot_count > kGaussianWindow<float>) return "too many centres";
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    const NormalisedLayer<T> layer(a.layer, a.norm);
    Gradients<T> all = typed<T>(a.gradients);
    T* const by_x = all.x;
    const Buffer<T> by_rows(by_x || a.norm_weight ? layer.batch * layer.in : 0);
    all.x = by_x || a.norm_weight ? by_rows.get() : nullptr;
    split_backward<T>(layer, all, [&](Range samples, Range inputs, const Gradients<T>& into) {
      GradientMatrix<T> grad(static_cast<const T*>(a.grad), layer.out);
      backward_dense<T>({layer, grad, samples, inputs, into, by_x});
    });
    if (!all.x) return;
    const PartialSums<T> weight(static_cast<T*>(a.norm_weight), layer.in, layer.parts);
    const PartialSums<T> bias(static_cast<T*>(a.norm_bias), layer.in, layer.parts);
    run_tasks(layer.parts, layer.threads, [&](int64_t part) {
      const Range rows = Range{0, layer.batch}.part(part, layer.parts);
      layer.backward(rows, all.x, by_x, {weight[part], bias[part]});
    });
    weight.combine(), bias.combine();
  });
}
KAN_EXPORT(fastkan_backward, BackwardArguments);

}  // namespace
}  // namespace kan
