// A layer of edges, φ = base_weight · activation + scale · Σ_c coefficients[c] · B_c.
#pragma once

#include "../basis/activation.h"
#include "points.h"

namespace kan::cuda {

struct Layer : Samples {
  int64_t outputs, weight_dtype;
  void* factor;        // like x, or null
  void* coefficients;  // (inputs, basis, outputs)
  void* scale;         // (inputs, outputs), or null
  void* base_weight;   // likewise
};

template <class T>
__device__ KAN_OUTLINED T activate(int kind, int derivative, T x) {
  return BaseActivation<Knots<T>>(kind, x).evaluate(derivative);
}

// Fills in a point with that derivative of the basis and the activation, times the factor.
// A row past the batch repeats the last one, so that inner loops need no guards.
template <class T>
KAN_DEVICE void evaluate_point(const Layer& layer, const Points<T>& points, int point, int64_t row,
                               uint32_t input, int derivative) {
  const int64_t index = smaller(row, layer.batch - 1) * uint32_t(layer.inputs) + input;
  const T x = load<T>(layer.x, layer.dtype, index);
  const T factor = layer.factor ? load<T>(layer.factor, layer.dtype, index) : T(1);
  points.head(point).base =
      layer.base_weight ? factor * activate(int(layer.options.activation), derivative, x) : 0;
  evaluate_basis(layer, points, point, input, derivative, x, factor);
}

// The edges from one input to N neighbouring outputs, with weights of type W.
//
// Coefficients come straight from global memory. L1 serves them as fast as shared memory would,
// only the rows in use are fetched, and no grid is too large.
template <class W, int N>
class Edges {
  using T = Compute<W>;

 public:
  KAN_DEVICE Edges(const Layer& layer, uint32_t input, uint32_t output)
      : coefficients_(layer.coefficients, uint64_t(input) * uint32_t(layer.basis_count()),
                      layer.outputs, output) {
    const int64_t edge = uint64_t(input) * uint32_t(layer.outputs) + output;
    scale_ = load_pack_or<W, N>(1, layer.scale, edge);
    base_weight_ = load_pack_or<W, N>(0, layer.base_weight, edge);
  }

  // The part of φ at a point that comes from one quad. The first also carries the base branch.
  KAN_DEVICE Pack<T, N> term(const Points<T>& points, int point, int index) const {
    const auto head = points.head(point);
    const auto quad = points.quad(point, index);
    Pack<T, N> sum{};
    KAN_UNROLL
    for (int j = 0; j < 4; ++j) {
      const int place = smaller(4 * index + j, points.basis_count - 1);
      sum.add(coefficients_.row(head.first + place), quad.at[j]);
    }
    KAN_UNROLL
    for (int n = 0; n < N; ++n) sum.at[n] *= scale_.at[n];
    sum.add(base_weight_, index == 0 ? head.base : 0);
    return sum;
  }

 private:
  const Strip<W, N> coefficients_;
  Pack<T, N> scale_, base_weight_;
};

}  // namespace kan::cuda
