// A small array that each lane reads at its own index.
#pragma once

#include "simd.h"

namespace kan {

// The array behind a table must have room for this many entries.
template <class T>
constexpr int64_t table_room(int64_t size) {
  return round_up(max(size, 2 * kLanes<T> * kPermutePairs<T>), kLanes<T>);
}

// Held in `Pairs` pairs of registers, or with Pairs = 0 left in memory.
template <class T, int Pairs>
class Table {
  Vec<T> part_[2 * Pairs];

  template <int First, int Count>
  KAN_INLINE Vec<T> among(IntVec<T> index) const {
    if constexpr (Count == 1) {
      return permute<T>(part_[2 * First], part_[2 * First + 1], index);
    } else {
      const Vec<T> low = among<First, Count / 2>(index);
      const Vec<T> high = among<First + Count / 2, Count / 2>(index);
      return (index & (Count * kLanes<T>)) != 0 ? high : low;
    }
  }

 public:
  KAN_INLINE explicit Table(const T* entries) {
    KAN_UNROLL
    for (int n = 0; n < 2 * Pairs; ++n) part_[n] = load(entries + n * kLanes<T>);
  }
  KAN_INLINE Vec<T> operator()(IntVec<T> index, int offset) const {
    return among<0, Pairs>(index + offset);
  }
};

template <class T>
class Table<T, 0> {
  const T* entries_;

 public:
  KAN_INLINE explicit Table(const T* entries) : entries_(entries) {}
  KAN_INLINE Vec<T> operator()(IntVec<T> index, int offset) const {
    return gather(entries_ + offset, index);
  }
};

template <class T>
constexpr int table_pairs(int64_t size) {
  if (kPermutePairs<T> >= 1 && size <= 2 * kLanes<T>) return 1;
  return size <= 2 * kLanes<T> * kPermutePairs<T> ? kPermutePairs<T> : 0;
}

// Calls `body` with the best `Pairs` for this size, as a compile-time constant.
template <class T, class Body>
KAN_INLINE void with_table_pairs(int64_t size, Body body) {
  const int pairs = table_pairs<T>(size);
  if constexpr (kPermutePairs<T> > 1) {
    if (pairs == 1) return body(std::integral_constant<int, 1>{});
  }
  if (pairs) return body(std::integral_constant<int, kPermutePairs<T>>{});
  body(std::integral_constant<int, 0>{});
}

}  // namespace kan
