// The Chebyshev and Legendre polynomials of tanh(x), differentiated any number of times.
#pragma once

#include "options.h"

namespace kan {

// Walks up the three-term recurrence, from degree 0. Each quantity is a Taylor series in x that is
// cut off after `order`, so the same recurrence gives the derivatives.
template <class T, class V, bool Legendre>
class TanhPolynomials {
 public:
  static constexpr int work_size(int order) { return 3 * (order + 1); }

  // `slope` is the derivative of tanh at x, and is read only from order 1 on.
  KAN_INLINE TanhPolynomials(V x, V tanh, V slope, int order, V* work)
      : order_(order), tanh_(work), lower_(work + order + 1), current_(work + 2 * (order + 1)) {
    const V zero_or_nan = x - x;  // an infinite x must not pass for a far-away one
    KAN_UNROLL_2
    for (int n = 0; n <= order; ++n) {
      if (n <= 1) tanh_[n] = n ? slope : tanh;
      if (n > 1) tanh_[n] = product(tanh_, tanh_, n - 1) / T(-n);  // since tanh' = 1 - tanh²
      lower_[n] = tanh_[n];  // as degree -1, this makes Chebyshev's first step like the others
      current_[n] = T(n == 0) + zero_or_nan;
    }
  }

  // The n-th derivative of the present polynomial, for n up to `order`.
  KAN_INLINE V derivative(int n) const {
    T factorial = 1;
    for (int k = 2; k <= n; ++k) factorial *= k;
    return current_[n] * factorial;
  }

  KAN_INLINE void next() {
    const T ratio = T(degree_) / T(degree_ + 1);
    KAN_UNROLL_2
    for (int n = order_; n >= 0; --n) {
      V higher;
      if (Legendre) {  // in this form, rounding `ratio` does not move the values at ±1
        const V raised = product(tanh_, current_, n);
        higher = raised + ratio * (raised - lower_[n]);
      } else {
        higher = -lower_[n];
        KAN_UNROLL_2
        for (int j = n; j >= 0; --j) higher += (tanh_[j] + tanh_[j]) * current_[n - j];
      }
      lower_[n] = current_[n], current_[n] = higher;
    }
    ++degree_;
  }

 private:
  // Coefficient n of the product of two series.
  static KAN_INLINE V product(const V* a, const V* b, int n) {
    V sum = a[n] * b[0];
    for (int j = 1; j <= n; ++j) sum += a[n - j] * b[j];
    return sum;
  }

  int order_, degree_ = 0;
  V *tanh_, *lower_, *current_;
};

}  // namespace kan
