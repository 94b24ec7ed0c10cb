// The Degree + 1 B-splines that are not zero at a point.
#pragma once

#include "options.h"

namespace kan {

// `margin` knots at each end lie outside the grid: the degree for kLinearSpline, else 0.
template <class Knots>
KAN_INLINE typename Knots::Value clamp_to_grid(const Knots& knots, int margin,
                                               typename Knots::Value x) {
  using V = typename Knots::Value;
  return clamp(x, splat<V>(knots.at(margin)), splat<V>(knots.at(knots.count - 1 - margin)));
}

// Moves each interval on to the last of `candidates` that starts at or before `inner`, and before
// the grid's end `high`. Runs N searches side by side, so that their look-ups overlap.
template <int N, class Knots, class V = typename Knots::Value>
KAN_INLINE void bisect_intervals(const Knots& knots, V high, int candidates, const V* inner,
                                 typename Knots::Index* interval) {
  while (candidates > 1) {
    const int half = candidates / 2;
    KAN_UNROLL
    for (int n = 0; n < N; ++n) {
      const V knot = knots(interval[n], half);
      interval[n] = ((knot <= inner[n]) & (knot < high)) ? interval[n] + half : interval[n];
    }
    candidates -= half;
  }
}

// The last interval of the grid that starts at or before `inner`, and is not empty if `inner` is
// the grid's end. The result is in bounds for any x and any knots, unordered ones too.
template <int N, class Knots>
KAN_INLINE void find_intervals(const Knots& knots, int margin, const typename Knots::Value* inner,
                               typename Knots::Index* interval) {
  KAN_UNROLL
  for (int n = 0; n < N; ++n) interval[n] = splat<typename Knots::Index>(margin);
  const auto high = splat<typename Knots::Value>(knots.at(knots.count - 1 - margin));
  bisect_intervals<N>(knots, high, knots.count - 1 - 2 * margin, inner, interval);
}

// De Boor's triangle. values[j] belongs to basis function interval - Degree + j. In the margins of
// a tapered spline some of those do not exist, and the caller must ignore them.
template <int Degree, class T, class V = T, bool UnitSpacing = false>
class Bspline {
 public:
  // `around` holds the knots from interval - Degree + 1 to interval + Degree, and `end` the grid's.
  KAN_INLINE Bspline(const V (&around)[2 * Degree], V end, bool linear, V x, V inner)
      : linear_(linear), x_(x), inner_(inner), end_(end), t_(around) {}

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
        // The span covers the interval, so it is not empty.
        const V share = UnitSpacing ? values[r] * (T(1) / p) : values[r] / (right - left);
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
  const V (&t_)[2 * Degree];
};

}  // namespace kan
