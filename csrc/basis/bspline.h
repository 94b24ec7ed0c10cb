// The Degree + 1 B-splines that are not zero at a point.
#pragma once

#include "options.h"

namespace kan {

// `margin` knots at each end lie outside the grid: the degree for kLinearSpline, else 0.
template <class Knots>
KAN_INLINE typename Knots::Value clamp_to_grid(const Knots& knots, int margin,
                                               typename Knots::Value x) {
  using V = typename Knots::Value;
  const V low = splat<V>(knots.at(margin)), high = splat<V>(knots.at(knots.count - 1 - margin));
  x = x < high ? x : high;
  return x > low ? x : low;
}

// The last interval of the grid that starts at or before `inner`, and is not empty if `inner` is
// the grid's end. Runs N searches side by side, so that their look-ups overlap. The result is in
// bounds for any x and any knots, unordered ones too.
template <int N, class Knots>
KAN_INLINE void find_intervals(const Knots& knots, int margin, const typename Knots::Value* inner,
                               typename Knots::Index* interval) {
  using V = typename Knots::Value;
  using I = typename Knots::Index;
  const V high = splat<V>(knots.at(knots.count - 1 - margin));
  KAN_UNROLL
  for (int n = 0; n < N; ++n) interval[n] = splat<I>(margin);
  for (int candidates = knots.count - 1 - 2 * margin; candidates > 1;) {
    const int half = candidates / 2;
    KAN_UNROLL
    for (int n = 0; n < N; ++n) {
      const V knot = knots(interval[n], half);
      interval[n] = ((knot <= inner[n]) & (knot < high)) ? interval[n] + half : interval[n];
    }
    candidates -= half;
  }
}

// De Boor's triangle. values[j] belongs to basis function interval - Degree + j. In the margins of
// a tapered spline some of those do not exist, and the caller must ignore them.
template <int Degree, class Knots>
class Bspline {
  using T = typename Knots::Scalar;
  using V = typename Knots::Value;

 public:
  KAN_INLINE Bspline(const Knots& knots, bool linear, V x, V inner, typename Knots::Index interval)
      : linear_(linear), x_(x), inner_(inner) {
    KAN_UNROLL
    for (int j = 0; j < 2 * Degree; ++j) t_[j] = knots(interval, j + 1 - Degree);
    end_ = splat<V>(knots.at(knots.count - 1 - (linear ? Degree : 0)));
  }

  // The derivative of that order. Every value is NaN where x is not finite.
  KAN_INLINE void evaluate(int derivative, V* values) const {
    const V one = splat<V>(T(1)), zero{};
    // A straight line has only a value and a slope; a tapered spline has nothing outside.
    V alive = derivative <= Degree ? one : zero;
    if (!linear_ || derivative > 1) alive = ((x_ == inner_) & (x_ < end_)) ? alive : zero;
    values[0] = alive + (x_ - x_);
    // B' is Degree times the slope of the last step, so moving that step adds the tangent.
    const V beyond = linear_ ? (x_ - inner_) * T(Degree) : zero;

    KAN_UNROLL
    for (int p = 1; p <= Degree; ++p) {
      const bool differentiate = p + derivative > Degree;
      V carried = zero;
      KAN_UNROLL
      for (int r = 0; r < p; ++r) {
        const V left = t_[Degree - p + r], right = t_[Degree + r];
        const V share = values[r] / (right - left);  // it spans the interval, so it is not empty
        V rise = inner_ - left, fall = right - inner_;
        if (p == Degree) rise += beyond, fall -= beyond;
        if (differentiate) rise = splat<V>(T(p)), fall = splat<V>(T(-p));
        values[r] = carried + fall * share;
        carried = rise * share;
      }
      values[p] = carried;
    }
  }

 private:
  bool linear_;
  V x_, inner_, end_;
  V t_[2 * Degree];  // knots interval - Degree + 1 .. interval + Degree
};

}  // namespace kan
