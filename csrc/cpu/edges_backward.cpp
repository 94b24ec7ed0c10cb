// The backward pass of a layer of edges: all of its gradients in one walk over the samples.
#include "../binding.h"
#include "backward.h"
#include "edges.h"
#include "narrow.h"

namespace kan {
namespace {

struct BackwardArguments {
  LayerArguments layer;
  const void* grad;
  Gradients<void> gradients;
};

// by_weights[row][o] = Σ_b term[row][b] grad[o][b], picking each row's term out of the windows.
template <class T, int Outputs, int Window>
void sum_narrow_rows(const Layer<T>& layer, const T* records, int64_t record_size, int64_t vectors,
                     const T* grad, int64_t stride, T* by_weights) {
  constexpr int L = kLanes<T>;
  const int window = Window ? Window : layer.window;
  for (Int<T> row = 0; row < layer.rows; ++row) {
    const bool is_base = row == layer.count;
    Vec<T> sums[Outputs] = {};
    for (int64_t v = 0; v < vectors; ++v) {
      const T* record = records + v * record_size;
      Vec<T> term{};
      if (is_base || window == layer.count) {
        term = load(record + (1 + (is_base ? window : row)) * L);
      } else {
        const IntVec<T> start = window_starts(record);
        KAN_UNROLL_4
        for (int j = 0; j < window; ++j) {
          term = start == row - j ? load(record + (1 + j) * L) : term;
        }
      }
      KAN_UNROLL
      for (int o = 0; o < Outputs; ++o) sums[o] += term * load(grad + o * stride + v * L);
    }
    store(by_weights + row * L, Vec<T>{});
    KAN_UNROLL
    for (int o = 0; o < Outputs; ++o) by_weights[row * L + o] = sum_lanes<T>(sums[o]);
  }
}

template <class T>
void backward_narrow(const Layer<T>& layer, const T* grad, Range all_samples, Range inputs,
                     const Gradients<T>& into) {
  constexpr int L = kLanes<T>, kStride = kNarrowTile + 16;
  const TileReader<T> reader(layer, kNarrowTile, inputs, into.coefficients, into.x);
  const InputGradient<T> x_gradient(layer, kNarrowTile, inputs, into.x);
  const int64_t record_size = reader.record_size(), out = layer.out;
  Buffer<T> records(kNarrowTile / L * record_size), columns(out * kStride);
  Buffer<T> weights(table_room<T>(layer.rows)), by_weights(layer.rows * L);

  all_samples.in_pieces(kNarrowTile, L, [&](Range samples) {
    const int64_t vectors = ceil_div(samples.size(), L);
    const bool add = samples.begin > all_samples.begin;
    load_columns(grad + samples.begin * out, out, samples.size(), out, columns.get(), kStride);
    for (int64_t o = 0; into.bias && o < out; ++o) {
      Vec<T> sum{};
      for (int64_t v = 0; v < vectors; ++v) sum += load(&columns[o * kStride + v * L]);
      into.bias[o] = sum_lanes<T>(sum) + (add ? into.bias[o] : 0);
    }
    for (int64_t i = inputs.begin; i < inputs.end && (into.x || into.coefficients); ++i) {
      reader.read(samples, i, records.get(), record_size);
      if (into.coefficients) {
        with_constant<1, L / 2>(out, [&](auto outputs) {
          const auto sum =
              layer.window == 4 ? sum_narrow_rows<T, outputs, 4> : sum_narrow_rows<T, outputs, 0>;
          sum(layer, records.get(), record_size, vectors, columns.get(), kStride, by_weights.get());
        });
        unpack(layer, into, i, {0, out}, by_weights.get(), L, {0, layer.rows}, add);
      }
      if (!into.x) continue;
      T* by_x = x_gradient.column(i);
      for (int64_t o = 0; o < out; ++o) {
        layer.pack_edge(i, o, weights.get());
        const T* g = &columns[o * kStride];
        for_edge_values(layer, weights.get(), records.get(), record_size, reader.slope_offset(),
                        vectors, [=](int64_t v, Vec<T> slope) {
                          deposit(by_x + v * L, slope * load(g + v * L), L, o > 0);
                        });
      }
      x_gradient.finish(samples, i, false);
    }
  });
}

const char* edges_backward(const BackwardArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    run_backward(Layer<T>(a.layer), static_cast<const T*>(a.grad), typed<T>(a.gradients));
  });
}
KAN_EXPORT(edges_backward, BackwardArguments);

}  // namespace

template <class T>
void run_backward(const Layer<T>& layer, const T* grad, const Gradients<T>& all) {
  // The narrow form visits every row of weights for every sample.
  const bool narrow = is_narrow(layer) && (!all.coefficients || layer.is_dense() ||
                                           layer.count * (5 + layer.out) <= 16 * kLanes<T>);
  split_backward(layer, all, [&](Range samples, Range inputs, const Gradients<T>& into) {
    if (narrow) return backward_narrow(layer, grad, samples, inputs, into);
    GradientMatrix<T> matrix(grad, layer.out);
    backward_wide<T>({layer, matrix, samples, inputs, into});
  });
}

template void run_backward(const Layer<float>&, const float*, const Gradients<float>&);
template void run_backward(const Layer<double>&, const double*, const Gradients<double>&);

}  // namespace kan
