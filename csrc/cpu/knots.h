// The knots as the headers in csrc/basis read them, on vectors, and the search for intervals.
#pragma once

#include "../basis/bspline.h"
#include "records.h"
#include "vector_math.h"

namespace kan {

// `found[j]` is knot `start + offset + j`, for the starts that a record begins with.
template <class Knots, class T, int N>
KAN_INLINE void look_up_each(const Knots& knots, const T* record, int offset, Vec<T> (&found)[N]) {
  KAN_UNROLL
  for (int j = 0; j < N; ++j) found[j] = knots(window_starts(record), offset + j);
}

// One input's knots, after `padding` copies of the first and before as many of the last.
template <class T, int Pairs>
struct Knots : VectorMath<T> {
  using Index = IntVec<T>;
  static constexpr int L = kLanes<T>;

  int count, padding;
  const T* padded;
  Table<T, Pairs> table;

  KAN_INLINE Knots(const T* padded, int count, int padding)
      : count(count), padding(padding), padded(padded), table(padded) {}
  KAN_INLINE T at(int i) const { return padded[padding + i]; }
  KAN_INLINE Vec<T> operator()(Index i, int offset) const { return table(i, padding + offset); }

  // As `look_up_each`. Where look-ups are slow, it loads each lane's knots as a row and transposes
  // the rows, which reads up to a vector past them.
  template <int N>
  KAN_INLINE void look_up(const T* record, int offset, Vec<T> (&found)[N]) const {
    if (kQuickLookUps) return look_up_each(*this, record, offset, found);
    KAN_UNROLL
    for (int first = 0; first < N; first += L) {
      Vec<T> rows[L];
      KAN_UNROLL
      for (int lane = 0; lane < L; ++lane)
        rows[lane] = load(padded + padding + offset + first + window_start(record + lane));
      transpose<T>(rows);
      KAN_UNROLL
      for (int j = 0; j < L; ++j) {
        if (first + j < N) found[first + j] = rows[j];
      }
    }
  }

  // As `find_intervals`. Where look-ups are slow, it first counts the knots that each lane has
  // passed: all of a coarse grid's, and every few of a fine one's.
  template <int N>
  KAN_INLINE void search(int margin, const Vec<T>* inner, Index* interval) const {
    constexpr int kMostCounted = 32;
    if (kQuickLookUps) return find_intervals<N>(*this, margin, inner, interval);
    const int end = count - 1 - margin;
    int stride = 1;
    while (end - margin > kMostCounted * stride) stride *= 2;
    const T high = at(end);
    Index passed[N] = {};
    for (int i = margin + stride; i < end && at(i) < high; i += stride) {
      KAN_UNROLL
      for (int n = 0; n < N; ++n) passed[n] -= at(i) <= inner[n];  // a true lane is -1
    }
    KAN_UNROLL
    for (int n = 0; n < N; ++n) {
      const Index first = margin + (passed[n] << __builtin_ctz(stride));
      interval[n] = first < end - stride ? first : end - stride;
    }
    bisect_intervals<N>(*this, broadcast(high), stride, inner, interval);
  }
};

// Each lane reads the knots of another input, where they lie.
template <class T>
struct KnotsAcross : VectorMath<T> {
  using Index = IntVec<T>;

  int count;
  const T* knots;
  Index starts;

  KAN_INLINE Vec<T> at(int i) const { return gather(knots + i, starts); }
  KAN_INLINE Vec<T> operator()(Index i, int offset) const {
    i += offset;
    return gather(knots, starts + (i < 0 ? 0 : i >= count ? count - 1 : i));
  }

  template <int N>
  KAN_INLINE void look_up(const T* record, int offset, Vec<T> (&found)[N]) const {
    look_up_each(*this, record, offset, found);
  }

  template <int N>
  KAN_INLINE void search(int margin, const Vec<T>* inner, Index* interval) const {
    find_intervals<N>(*this, margin, inner, interval);
  }
};

// A grid so close to even that taking it as even changes a basis function by rounding error only.
// It needs no search and no look-up. A fine grid in float32 is rounded too coarsely to qualify.
template <class T>
class EvenGrid {
  static constexpr int kMostIntervals = sizeof(T) == 4 ? 16 : 1024;
  static constexpr double kSlack = sizeof(T) == 4 ? 0x1p-22 : 0x1p-46;  // in spacings

 public:
  EvenGrid(const T* knots, int count, int margin)
      : intervals_(count - 1 - 2 * margin),
        low_(knots[margin]),
        spacing_((double(knots[count - 1 - margin]) - low_) / intervals_),
        inverse_spacing(1 / spacing_),
        is_even(intervals_ <= kMostIntervals && spacing_ > 0 && std::isnormal(inverse_spacing)) {
    for (int i = 1; is_even && i < count - 1; ++i) {
      const double drift = (knots[i] - double(low_)) - (i - margin) * double(spacing_);
      is_even = std::abs(drift) <= kSlack * spacing_;
    }
  }

  // The interval nearest to x, from 0 on, and x's place from its start, in spacings. The interval
  // is in bounds for any x.
  KAN_INLINE void locate(Vec<T> x, IntVec<T>& interval, Vec<T>& place) const {
    const Vec<T> rounder = broadcast(VectorMath<T>::kRounder), last = broadcast(T(intervals_ - 1));
    const Vec<T> steps = clamp((x - low_) * inverse_spacing - T(0.5), Vec<T>{}, last) + rounder;
    interval = IntVec<T>(steps) - IntVec<T>(rounder);
    place = (x - (low_ + (steps - rounder) * spacing_)) * inverse_spacing;
  }

 private:
  int intervals_;
  T low_, spacing_;

 public:
  T inverse_spacing;
  bool is_even;
};

}  // namespace kan
