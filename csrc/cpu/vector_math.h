// The functions that the headers in csrc/basis ask for, on vectors.
#pragma once

#include "simd.h"

namespace kan {

template <class T>
struct VectorMath {
  using V = Vec<T>;

  // For x <= 0, within an ulp. It gives 0 well above the smallest normal number, so that products
  // with the result, in torch's kernels too, do not become denormal.
  static KAN_INLINE V exp(V x) { return x < T(single ? -70 : -670) ? V{} : exp_of_normal(x); }

  // For any x. It gives 0 in place of a denormal number.
  static KAN_INLINE V wide_exp(V x) {
    constexpr T limit = single ? 87.3 : 708.3;
    return x < -limit ? V{} : x > limit + 1 ? broadcast(T(INFINITY)) : exp_of_normal(x);
  }

  static KAN_INLINE V sqrt(V x) { return square_root<T>(x); }

 private:
  static constexpr bool single = sizeof(T) == 4;

  static KAN_INLINE V exp_of_normal(V x) {
    constexpr int mantissa = single ? 23 : 52, bias = single ? 127 : 1023, terms = single ? 7 : 13;
    constexpr T ln2_high = 0.693359375, ln2_low = -2.1219444005469058277e-4;
    // Adding this rounds to an integer, and leaves a biased exponent in the low bits.
    constexpr T rounder = T(3) * T(Int<T>(1) << (mantissa - 1)) + bias;

    const V rounded = x * T(1.4426950408889634074) + rounder, n = rounded - rounder;
    const V r = (x - n * ln2_high) - n * ln2_low;
    double coefficient = 1;
    KAN_UNROLL
    for (int k = 2; k <= terms; ++k) coefficient /= k;
    V taylor = broadcast(T(coefficient));
    KAN_UNROLL
    for (int k = terms; k > 0; --k) taylor = taylor * r + T(coefficient *= k);
    using Bits = Vec<std::make_unsigned_t<Int<T>>>;
    return taylor * V(Bits(rounded) << mantissa);
  }
};

}  // namespace kan
