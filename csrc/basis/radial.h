// The profiles of the RBF layer, as functions of the scaled squared distance d >= 0.
#pragma once

#include "options.h"

namespace kan {

// The order of RBF_KERNELS in kan_kernels/bases/options.py.
enum Profile : int64_t { kGaussianProfile = 0, kInverseQuadratic = 1, kInverseMultiquadric = 2 };

// Math supplies exp, for arguments <= 0, and sqrt.
template <class Math, class V>
KAN_INLINE V radial_value(int64_t profile, V d) {
  if (profile == kGaussianProfile) return Math::exp(-d);
  return 1 / (profile == kInverseQuadratic ? 1 + d : Math::sqrt(1 + d));
}

// The derivative by d, from the value y.
template <class V>
KAN_INLINE V radial_slope(int64_t profile, V y) {
  if (profile == kGaussianProfile) return -y;
  return profile == kInverseQuadratic ? -y * y : -y * y * (y / 2);
}

// d times that derivative. Where y is close to 1, its rounding error is large beside this.
template <class Math, class V>
KAN_INLINE V radial_moment(int64_t profile, V y) {
  if (profile == kGaussianProfile) return y * Math::log(y);
  return y * (profile == kInverseQuadratic ? y - 1 : (y * y - 1) / 2);
}

}  // namespace kan
