// cos(kx) and sin(kx), differentiated any number of times.
#pragma once

#include "options.h"

namespace kan {

// Walks up the frequencies, from k = 1, by rotating through x. So kx is never formed, and cannot
// overflow or be rounded. Math supplies sin_cos.
template <class Math>
class Harmonics {
  using T = typename Math::Scalar;
  using V = typename Math::Value;

 public:
  KAN_INLINE explicit Harmonics(V x) {
    Math::sin_cos(x, step_sin_, step_cos_);
    sin_ = step_sin_, cos_ = step_cos_;
  }

  // The n-th derivatives of cos(kx) and sin(kx). Each is a quarter turn further, and k times
  // larger.
  KAN_INLINE void derivative(int n, V& of_cos, V& of_sin) const {
    T size = n & 2 ? -1 : 1;
    for (int step = 0; step < n; ++step) size *= frequency_;
    of_cos = (n & 1 ? -sin_ : cos_) * size;
    of_sin = (n & 1 ? cos_ : sin_) * size;
  }

  KAN_INLINE void next() {
    const V higher_cos = cos_ * step_cos_ - sin_ * step_sin_;
    sin_ = sin_ * step_cos_ + cos_ * step_sin_;
    cos_ = higher_cos;
    frequency_ += 1;
  }

 private:
  T frequency_ = 1;
  V step_cos_, step_sin_, cos_, sin_;
};

}  // namespace kan
