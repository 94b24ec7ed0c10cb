// The basis at a tile of points, kept in shared memory. A point is one input of one sample.
//
// Only a short run of basis functions is not zero at a point. Padded with zeros, the run becomes
// whole quads of four values, so one inner loop serves every degree, and the Gaussians too.
#pragma once

#include "../basis/bspline.h"
#include "../basis/gaussian.h"
#include "arrays.h"

namespace kan::cuda {

KAN_INLINE constexpr int quads_for(int values) { return (values + 3) >> 2; }

// The samples and their basis. All tensors are contiguous.
struct Samples {
  EdgeOptions options;
  int64_t batch, inputs, knot_count, dtype;
  void* x;      // (batch, inputs), of `dtype`
  void* knots;  // (inputs, knot_count), in the type of the arithmetic

  KAN_INLINE int basis_count() const {
    return int(options.basis == kGaussian ? knot_count : knot_count - options.degree - 1);
  }

  template <class T>
  KAN_INLINE int quad_count() const {
    const bool gaussian = options.basis == kGaussian;
    return quads_for(gaussian ? gaussian_window<T>(int(knot_count)) : int(options.degree) + 1);
  }
};

template <class T>
struct Knots : Math<T> {
  using Scalar = T;
  using Value = T;
  using Index = int;

  const T* row;
  int count;

  KAN_INLINE T at(int i) const { return row[i]; }
  KAN_INLINE T operator()(int i, int offset) const {
    return row[smaller(larger(i + offset, 0), count - 1)];
  }
};

// Where one point's run goes: value j belongs to basis function first + j.
template <class T>
struct Run {
  Pack<T, 4>* quads;
  int stride;  // between its quads

  KAN_DEVICE T& operator[](int place) const { return quads[(place >> 2) * stride].at[place & 3]; }
};

template <class T>
class Points {
 public:
  using Quad = Pack<T, 4>;
  struct alignas(2 * sizeof(T)) Head {
    T base;     // the base branch's activation
    int first;  // the run's first basis function. The run passes the last one only if first is 0.
  };

  static KAN_INLINE int bytes_each(const Samples& samples) {
    return samples.quad_count<T>() * sizeof(Quad) + sizeof(Head);
  }

  // `capacity` is even, which keeps end() aligned.
  KAN_DEVICE Points(const Samples& samples, int capacity, void* memory = shared_memory)
      : quad_count(samples.quad_count<T>()),
        basis_count(samples.basis_count()),
        capacity_(capacity),
        quads_(static_cast<Quad*>(memory)),
        heads_(reinterpret_cast<Head*>(quads_ + quad_count * capacity)) {}

  KAN_DEVICE void* end() const { return heads_ + capacity_; }
  KAN_DEVICE Head& head(int point) const { return heads_[point]; }
  KAN_DEVICE Quad& quad(int point, int index) const { return quads_[index * capacity_ + point]; }
  KAN_DEVICE Run<T> run(int point) const { return {quads_ + point, capacity_}; }
  // How many values of a run belong to basis functions that exist.
  KAN_DEVICE int run_length() const { return smaller(4 * quad_count, basis_count); }

  const int quad_count, basis_count;

 private:
  const int capacity_;
  Quad* const quads_;  // (quad_count, capacity)
  Head* const heads_;
};

template <int Degree = 1, class Body>
KAN_DEVICE void with_degree(int degree, Body body) {
  if constexpr (Degree < kMaxDegree) {
    if (degree > Degree) return with_degree<Degree + 1>(degree, body);
  }
  body(std::integral_constant<int, Degree>{});
}

// These two return the run's first function. They are not inlined: the compiler would hoist parts
// of every degree's code out of the caller's loops, into the registers that the sums need.
template <class T>
__device__ KAN_OUTLINED int fill_gaussians(Run<T> run, Knots<T> centres, int derivative, T x,
                                           T factor) {
  const GaussianGrid<Knots<T>> grid(centres);
  const int length = 4 * quads_for(gaussian_window<T>(centres.count));
  const int first = larger(smaller(int(grid.window_start(x)), centres.count - length), 0);
  x = grid.within_reach(x);
  KAN_ROLLED
  for (int place = 0; place < length; ++place) {
    const T u = grid.offset(x, centres(first, place));
    const T value = factor * grid.differentiate(u, Knots<T>::exp(-u * u), derivative);
    run[place] = first + place < centres.count ? value : 0;
  }
  return first;
}

template <class T>
__device__ KAN_OUTLINED int fill_bsplines(Run<T> run, Knots<T> knots, bool linear, int degree,
                                          int derivative, T x, T factor) {
  const int margin = linear ? degree : 0;
  const T inner = clamp_to_grid(knots, margin, x);
  int interval, first;
  find_intervals<1>(knots, margin, &inner, &interval);

  with_degree(degree, [&](auto constant) {
    constexpr int kDegree = decltype(constant)::value, kQuads = quads_for(kDegree + 1);
    const T zero = x - x;  // NaN if x is not finite
    KAN_UNROLL
    for (int quad = 0; quad < kQuads; ++quad)
      run.quads[quad * run.stride] = {zero, zero, zero, zero};
    T around[2 * kDegree], values[kDegree + 1];
    KAN_UNROLL
    for (int j = 0; j < 2 * kDegree; ++j) around[j] = knots(interval, j + 1 - kDegree);
    const T end = knots.at(knots.count - 1 - margin);
    Bspline<kDegree, T>(around, end, linear, x, inner).evaluate(derivative, values);
    const int basis_count = knots.count - kDegree - 1;
    first = larger(smaller(interval - kDegree, basis_count - 4 * kQuads), 0);
    KAN_UNROLL
    for (int j = 0; j <= kDegree; ++j) {
      const int function = interval - kDegree + j;
      if (0 <= function && function < basis_count) run[function - first] = factor * values[j];
    }
  });
  return first;
}

// Fills in a point's run, and its head's `first`, with `factor` times that derivative of the basis.
template <class T>
KAN_DEVICE void evaluate_basis(const Samples& samples, const Points<T>& points, int point,
                               int64_t input, int derivative, T x, T factor) {
  const T* row = static_cast<const T*>(samples.knots) + input * uint32_t(samples.knot_count);
  const Knots<T> knots{{}, row, int(samples.knot_count)};
  const EdgeOptions& options = samples.options;
  const int first = options.basis == kGaussian
                        ? fill_gaussians(points.run(point), knots, derivative, x, factor)
                        : fill_bsplines(points.run(point), knots, options.basis == kLinearSpline,
                                        int(options.degree), derivative, x, factor);
  points.head(point).first = first;
}

}  // namespace kan::cuda
