// The Gaussians of an evenly spaced grid that are above rounding error at a point.
#pragma once

#include "options.h"

namespace kan {

// A window of this many centres drops only values below exp(-25) in float and exp(-49) in double,
// which leaves room for the growth of their derivatives.
template <class T>
KAN_INLINE int gaussian_window(int centre_count) {
  const int window = sizeof(T) == 4 ? 10 : 14;
  return centre_count < window ? centre_count : window;
}

template <class Knots>
class GaussianGrid {
  using T = typename Knots::Scalar;
  using V = typename Knots::Value;

 public:
  KAN_INLINE explicit GaussianGrid(const Knots& centres)
      : centres_(centres),
        window_(gaussian_window<T>(centres.count)),
        inverse_spacing_(T(centres.count - 1) / (centres.at(centres.count - 1) - centres.at(0))) {}

  // The window's first centre, once truncated to an integer. It is in bounds for any x.
  KAN_INLINE V window_start(V x) const {
    const V last = splat<V>(T(centres_.count - window_));
    V start = (x - centres_.at(0)) * inverse_spacing_ - T(window_ / 2 - 1);
    start = start < last ? start : last;
    return start > T(0) ? start : V{};
  }

  // The derivative of that order of one Gaussian. It is NaN where x is not finite.
  KAN_INLINE V evaluate(V x, V centre, int derivative) const {
    const V far = splat<V>(T(40));  // exp gives 0 beyond this, and nothing overflows
    V u = (x - centre) * inverse_spacing_;
    u = u < far ? u : far;
    u = u > -far ? u : -far;
    V lower{}, value = Knots::exp(-u * u) + (x - x);
    for (int n = 0; n < derivative; ++n) {  // Hermite's recurrence
      const V higher = (u * value + T(n) * inverse_spacing_ * lower) * (T(-2) * inverse_spacing_);
      lower = value, value = higher;
    }
    return value;
  }

 private:
  const Knots& centres_;
  int window_;
  decltype(centres_.at(0)) inverse_spacing_;
};

}  // namespace kan
