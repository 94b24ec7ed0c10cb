// The base branch's activation, differentiated any number of times.
#pragma once

#include "options.h"

namespace kan {

template <class Knots>
class BaseActivation {
  using T = typename Knots::Scalar;
  using V = typename Knots::Value;

 public:
  static KAN_INLINE V exponent(V x) { return x < -x ? x : -x; }

  KAN_INLINE BaseActivation(int64_t kind, V x)
      : BaseActivation(kind, x, kind == kSilu ? Knots::exp(exponent(x)) : V{}) {}

  // For a caller that has `small = exp(exponent(x))` already.
  KAN_INLINE BaseActivation(int64_t kind, V x, V small) : silu_(kind == kSilu), x_(x), s_{}, c_{} {
    if (!silu_) return;
    const V larger = T(1) / (T(1) + small);
    s_ = x < T(0) ? small * larger : larger;
    c_ = x < T(0) ? larger : small * larger;
  }

  KAN_INLINE V evaluate(int derivative) const {
    if (!silu_) return derivative == 0 ? x_ : splat<V>(T(derivative == 1));
    if (derivative == 0) return x_ * s_;
    if (derivative == 1) return s_ + x_ * (s_ * c_);
    return x_ * sigmoid(derivative) + T(derivative) * sigmoid(derivative - 1);
  }

 private:
  // The n-th derivative of s, n >= 1, is the sum over j of (-1)^j A(n, j) s^(j+1) c^(n-j), with the
  // Eulerian numbers A. Using both s and c = 1 - s avoids cancellation in the tails.
  KAN_INLINE V sigmoid(int n) const {
    V sum{}, s_power = s_;
    for (int j = 0; j < n; ++j, s_power *= -s_) sum = (sum + T(eulerian(n, j)) * s_power) * c_;
    return sum;
  }

  static KAN_INLINE double eulerian(int n, int j) {
    if (2 * j >= n) j = n - 1 - j;
    if (j == 0) return 1;
    double sum = 0, signed_binomial = 1;
    for (int i = 0; i <= j; signed_binomial *= i - n - 1, signed_binomial /= ++i) {
      double power = 1;
      for (int step = 0; step < n; ++step) power *= j + 1 - i;
      sum += signed_binomial * power;
    }
    return sum;
  }

  bool silu_;
  V x_, s_, c_;
};

}  // namespace kan
