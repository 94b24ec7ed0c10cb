// The Gaussians of an evenly spaced grid that are above rounding error at a point.
#pragma once

#include "options.h"

namespace kan {

// A window of this many centres drops only values below exp(-25) in float and exp(-49) in double,
// which leaves room for the growth of their derivatives.
template <class T>
constexpr int kGaussianWindow = sizeof(T) == 4 ? 10 : 14;

template <class T>
KAN_INLINE int gaussian_window(int centre_count) {
  return centre_count < kGaussianWindow<T> ? centre_count : kGaussianWindow<T>;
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
    return clamp((x - centres_.at(0)) * inverse_spacing_ - T(window_ / 2 - 1), V{}, last);
  }

  // x, or a nearer point where it is too far from the grid to matter, so that nothing overflows. It
  // is NaN where x is not finite.
  KAN_INLINE V within_reach(V x) const {
    const auto reach = T(kReach) / inverse_spacing_;
    const V low = splat<V>(centres_.at(0) - reach);
    const V high = splat<V>(centres_.at(centres_.count - 1) + reach);
    return clamp(x, low, high) + (x - x);
  }

  // A Gaussian is exp(-u²), for this u. x must be `within_reach`.
  KAN_INLINE V offset(V x, V centre) const { return (x - centre) * inverse_spacing_; }

  // The derivative of that order of the Gaussian that has this value at u.
  KAN_INLINE V differentiate(V u, V value, int derivative) const {
    V lower{};
    for (int n = 0; n < derivative; ++n) {  // Hermite's recurrence
      const V sum = n ? u * value + T(n) * inverse_spacing_ * lower : u * value;
      lower = value, value = sum * (T(-2) * inverse_spacing_);
    }
    return value;
  }

 private:
  static constexpr int kReach = 40;  // in spacings; exp gives 0 beyond it

  const Knots& centres_;
  int window_;
  decltype(centres_.at(0)) inverse_spacing_;
};

}  // namespace kan
