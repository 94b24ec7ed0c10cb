// What the headers in this folder share. They are written for a value type V that is either a
// scalar (CUDA) or a GCC vector (CPU): comparisons give masks, and `mask ? a : b` picks per lane.
//
// They read one input's knots through a `Knots` object:
//   typename Knots::Scalar, Value, Index     float or double; V; an integer of V's shape
//   int count                                how many knots there are
//   Scalar at(int i)                         knot i, for 0 <= i < count, or a Value of them
//   Value operator()(Index i, int offset)    knot i + offset, for a position from -kMaxDegree to
//                                            count - 1 + kMaxDegree; the end knots repeat outside
//   static Value exp(Value)                  for arguments <= 0
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define KAN_INLINE __host__ __device__ __forceinline__
#define KAN_UNROLL _Pragma("unroll")
#define KAN_UNROLL_2 _Pragma("unroll 2")
#else
#define KAN_INLINE inline __attribute__((always_inline))
#define KAN_UNROLL _Pragma("GCC unroll 32")
#define KAN_UNROLL_2 _Pragma("GCC unroll 2")
#endif

namespace kan {

// The same numbers as in kan_kernels/bases/options.py.
enum BasisKind : int64_t {
  kLinearSpline = 0,
  kTaperedSpline = 1,
  kGaussian = 2,
  kChebyshev = 3,
  kLegendre = 4,
  kFourier = 5
};
enum Activation : int64_t { kSilu = 0, kIdentity = 1 };
constexpr int kMaxDegree = 5;  // of a spline

struct EdgeOptions {
  int64_t basis, degree, activation, derivative;
};

// `scalar` in every lane. Subtracting zero changes nothing, so compilers drop it.
template <class V, class T>
KAN_INLINE V splat(T scalar) {
  return scalar - V{};
}

// It gives `high` for NaN.
template <class V>
KAN_INLINE V clamp(V x, V low, V high) {
  x = x < high ? x : high;
  return x > low ? x : low;
}

}  // namespace kan
