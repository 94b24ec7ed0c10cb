// The functions that the headers in csrc/basis ask for, on vectors.
#pragma once

#include "simd.h"

namespace kan {

template <class T>
struct VectorMath {
  using Scalar = T;
  using Value = Vec<T>;
  using V = Vec<T>;

  static constexpr int kMantissa = sizeof(T) == 4 ? 23 : 52;
  // Adding this rounds to an integer, and leaves that in the low bits.
  static constexpr T kRounder = T(3) * T(Int<T>(1) << (kMantissa - 1));

  // For x <= 0, within an ulp. It gives 0 well above the smallest normal number, so that products
  // with the result, in torch's kernels too, do not become denormal.
  static KAN_INLINE V exp(V x) { return x < kLeastExponent ? V{} : exp_of_normal(x); }

  // `exp` of N vectors, in place. One exponential is a chain of dependent steps, too long for a
  // processor to overlap with the next by itself, so these go step by step together.
  template <int N>
  static KAN_INLINE void exp_each(V (&x)[N]) {
    V power[N], r[N];
    KAN_UNROLL
    for (int n = 0; n < N; ++n) {
      reduce_exponent(x[n], power[n], r[n]);
      power[n] = x[n] < kLeastExponent ? V{} : power[n];
      r[n] = x[n] < kLeastExponent ? V{} : r[n];
      x[n] = broadcast(T(1 / factorial(kExpTerms)));
    }
    KAN_UNROLL
    for (int k = kExpTerms - 1; k >= 0; --k) {
      KAN_UNROLL
      for (int n = 0; n < N; ++n) x[n] = x[n] * r[n] + T(1 / factorial(k));
    }
    KAN_UNROLL
    for (int n = 0; n < N; ++n) x[n] *= power[n];
  }

  // For any x. It gives 0 in place of a denormal number.
  static KAN_INLINE V wide_exp(V x) {
    constexpr T limit = single ? 87.3 : 708.3;
    return x < -limit ? V{} : x > limit + 1 ? broadcast(T(INFINITY)) : exp_of_normal(x);
  }

  // For normal x > 0, within a few ulps. It is finite for any other x.
  static KAN_INLINE V log(V x) {
    constexpr int terms = single ? 5 : 11;
    // x = 2^n · m, with m between √½ and √2. Then log m = 2 artanh(z).
    const IntVec<T> n = (IntVec<T>(x) - IntVec<T>(broadcast(T(0.70710678)))) >> kMantissa;
    const V m = V(Bits(x) - (Bits(n) << kMantissa)), z = (m - 1) / (m + 1), square = z * z;
    V sum{};
    KAN_UNROLL
    for (int k = terms - 1; k >= 0; --k) sum = sum * square + T(2. / (2 * k + 1));
    const V rounder = broadcast(kRounder);
    return (V(IntVec<T>(rounder) + n) - rounder) * T(0.69314718055994530942) + z * sum;
  }

  static KAN_INLINE V sqrt(V x) { return square_root<T>(x); }

  // tanh(x) and its derivative, each to a few ulps of its own size, for any x.
  static KAN_INLINE void tanh(V x, V& value, V& slope) {
    const Bits sign = Bits(x) & Bits(-V{});
    const V exponent = V(Bits(x) ^ sign) * T(-2);
    V power, r;
    reduce_exponent(exponent, power, r);
    const V rise = taylor_of_exp<1>(r) * r * power;
    const auto far = exponent < kLeastExponent;
    const V e = far ? V{} : power + rise, inverse = 1 / (1 + e);
    const V near_zero = ((1 - power) - rise) * inverse, near_one = 1 - (e + e) * inverse;
    value = V(Bits(e < T(0.4) ? near_one : near_zero) | sign);
    slope = (4 * e) * (inverse * inverse);
  }

  // For any x. Both are NaN where it is not finite.
  static KAN_INLINE void sin_cos(V x, V& sine, V& cosine) {
    // π/2 in three parts. The first two are short enough for exact products, up to `limit`.
    constexpr T high = single ? 1.5703125 : 1.57079632673412561417;
    constexpr T middle = single ? 4.837512969970703125e-4 : 6.07710050630396597660e-11;
    constexpr T low = single ? 7.54978995489188216e-8 : 2.02226624879595063154e-21;
    constexpr T limit = single ? 1 << 13 : 1 << 20;
    constexpr int terms = single ? 5 : 9;

    const V rounded = x * T(0.63661977236758134308) + kRounder, turns = rounded - kRounder;
    const V r = ((x - turns * high) - turns * middle) - turns * low, square = r * r;
    V odd{}, even{};
    KAN_UNROLL
    for (int k = terms; k > 0; --k) {
      const double sign = k % 2 ? -1 : 1;
      if (k < terms) odd = odd * square + T(sign / factorial(2 * k + 1));
      even = even * square + T(sign / factorial(2 * k));
    }
    odd = r + r * (odd * square), even = 1 + even * square;

    const Bits quadrant = Bits(rounded);
    const auto negated = [](V v, Bits count) { return V(Bits(v) ^ count >> 1 << (kBits - 1)); };
    sine = negated((quadrant & 1) != 0 ? even : odd, quadrant);
    cosine = negated((quadrant & 1) != 0 ? odd : even, quadrant + 1);
    if (any((x > limit) | (x < -limit))) {
      sine = where_large(x, limit, sine, std::sin),
      cosine = where_large(x, limit, cosine, std::cos);
    }
  }

 private:
  using Bits = Vec<std::make_unsigned_t<Int<T>>>;
  static constexpr bool single = sizeof(T) == 4;
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr int kExpTerms = single ? 7 : 13;
  static constexpr T kLeastExponent = single ? -70 : -670;

  static KAN_INLINE constexpr double factorial(int n) {
    double product = 1;
    KAN_UNROLL
    for (int k = 2; k <= n; ++k) product *= k;
    return product;
  }

  // exp(x) = power · exp(r), with a power of two and |r| <= ln(2) / 2.
  static KAN_INLINE void reduce_exponent(V x, V& power, V& r) {
    constexpr T ln2_high = 0.693359375, ln2_low = -2.1219444005469058277e-4;
    constexpr T rounder = kRounder + (single ? 127 : 1023);  // the exponent's bias
    const V rounded = x * T(1.4426950408889634074) + rounder, n = rounded - rounder;
    r = (x - n * ln2_high) - n * ln2_low;
    power = V(Bits(rounded) << kMantissa);
  }

  // The series of exp(r) from term `First` on, divided by r^First.
  template <int First>
  static KAN_INLINE V taylor_of_exp(V r) {
    V sum = broadcast(T(1 / factorial(kExpTerms)));
    KAN_UNROLL
    for (int k = kExpTerms - 1; k >= First; --k) sum = sum * r + T(1 / factorial(k));
    return sum;
  }

  static KAN_INLINE V exp_of_normal(V x) {
    V power, r;
    reduce_exponent(x, power, r);
    return taylor_of_exp<0>(r) * power;
  }

  // `found`, but with the C library's `function` of x in the lanes beyond the limit.
  static __attribute__((noinline, cold)) V where_large(V x, T limit, V found, T (*function)(T)) {
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (std::abs(x[lane]) > limit) found[lane] = function(x[lane]);
    }
    return found;
  }
};

}  // namespace kan
