// The basis functions that are not zero, for one input over a tile of samples.
//
// A record covers kLanes samples, and is a run of vectors:
//   the index of the first basis function in each sample's window (integers)
//   `terms` values: the window's basis functions, then the base activation if there is one
//   `terms` slopes: their next derivative, if asked for
// The window always lies within the basis, whatever x and the knots hold.
#pragma once

#include "runtime.h"
#include "table.h"

namespace kan {

template <class T>
KAN_INLINE IntVec<T> window_starts(const T* record) {
  return IntVec<T>(load(record));
}

template <class T>
KAN_INLINE Int<T> window_start(const T* record_lane) {
  Int<T> start;
  std::memcpy(&start, record_lane, sizeof start);
  return start;
}

// Where sample b's lane starts among records of that size.
template <class T>
KAN_INLINE int64_t lane_offset(uint64_t b, int64_t record_size) {
  return b / kLanes<T> * record_size + b % kLanes<T>;
}

template <class T>
struct BasisShape {
  EdgeOptions options;
  int64_t knot_count;
  int64_t count;  // of basis functions
  int window;     // how many of them are evaluated at a point
  bool has_base;
  int terms;
  bool is_global = false;        // whether it has no knots, and every function is live everywhere
  bool starts_with_one = false;  // whether function 0 is the constant 1

  BasisShape(const EdgeOptions& options, int64_t knot_count, bool has_base);

  bool is_dense() const { return window == count; }

  // Whether a window's slopes sum to zero, because the functions sum to one everywhere.
  bool slopes_cancel() const { return options.basis == kLinearSpline && options.derivative >= 0; }
};

// Where a basis is evaluated. All but x may be null.
template <class T>
struct Points {
  const T* x;
  const T* factor;  // multiplies the values and the slopes
  const T* base_x;  // takes x's place in the base activation

  Points from(int64_t offset) const {
    return {x + offset, factor ? factor + offset : nullptr, base_x ? base_x + offset : nullptr};
  }
};

// Writes records. A new basis is added in records.cpp, and no kernel has to know of it.
template <class T>
class BasisEvaluator {
 public:
  BasisEvaluator(const BasisShape<T>& shape, bool values, bool slopes)
      : shape_(shape),
        values_(values),
        slopes_(slopes),
        knots_(table_room<T>(shape.knot_count + 2 * kMaxDegree + kLanes<T>)) {}

  int64_t record_size() const { return (1 + shape_.terms * (values_ + slopes_)) * kLanes<T>; }
  int64_t slope_offset() const { return (1 + shape_.terms * values_) * kLanes<T>; }

  // Writes a record every `stride` entries, for so many points, which are read as whole vectors.
  void write(const T* knots, Points<T> points, int64_t samples, T* records, int64_t stride) const;

  // One record whose lanes are up to kLanes `inputs` of a single sample.
  void write_across(const T* knots, Points<T> points, int64_t inputs, T* record) const;

 private:
  const BasisShape<T> shape_;
  const bool values_, slopes_;
  Buffer<T> knots_;
};

}  // namespace kan
