// A tile's samples sorted by their window, so that a run of them shares the same rows of weights.
#pragma once

#include "records.h"

namespace kan {

// For each byte, the places of its set bits in rising order.
struct SetBits {
  uint16_t places[256][8] = {};

  constexpr SetBits() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 0, found = 0; bit < 8; ++bit) {
        if (byte >> bit & 1) places[byte][found++] = bit;
      }
    }
  }
};
alignas(16) inline constexpr SetBits kSetBits;

template <class T>
class Runs {
  static constexpr int L = kLanes<T>;

 public:
  struct Run {
    int32_t start;  // of the window
    int32_t end;    // in the sorted order; it begins where the run before it ends
  };

  Runs(const BasisShape<T>& shape, int64_t tile, int64_t record_size)
      : windows_(shape.count - shape.window + 1),
        record_size_(record_size),
        counts_(2 * windows_),
        order_(tile + 8),
        runs_(min(windows_, tile) + 1) {}

  // It is stable.
  void sort(const T* records, int64_t samples) {
    if (windows_ == 1) {
      for (int64_t b = 0; b < samples; ++b) order_[b] = b;
      runs_[0] = {0, int32_t(samples)};
      end_ = &runs_[1];
      return;
    }
    if constexpr (kQuickLaneBits) {
      if (windows_ <= 3 * min(L, 8) / 2) return sort_by_selecting(records, samples);
    }
    sort_by_counting(records, samples);
  }

  const Run* begin() const { return runs_.get(); }
  const Run* end() const { return end_; }
  const uint16_t* order() const { return order_.get(); }
  int64_t record_size() const { return record_size_; }

 private:
  // For few windows: each picks its samples out of every vector. It writes up to 8 places too many.
  void sort_by_selecting(const T* records, int64_t samples) {
    typedef uint16_t Places __attribute__((vector_size(16)));
    uint16_t *const order = order_.get(), *to = order;
    Run* run = runs_.get();
    const int64_t record_size = record_size_, whole = samples / L;
    for (int32_t start = 0; start < windows_; ++start) {
      const uint16_t* const from = to;
      const T* record = records;
      Places first{};
      const auto select = [&](unsigned lanes) __attribute__((always_inline)) {
        const unsigned bits = lane_bits<T>(window_starts(record) == start) & lanes;
        KAN_UNROLL
        for (int lane = 0; lane < L; lane += 8, first += uint16_t(L < 8 ? L : 8)) {
          const unsigned byte = bits >> lane & 0xff;
          Places places;
          std::memcpy(&places, kSetBits.places[byte], sizeof places);
          places += first;
          std::memcpy(to, &places, sizeof places);
          to += __builtin_popcount(byte);
        }
      };
      KAN_UNROLL_2
      for (int64_t v = 0; v < whole; ++v, record += record_size) select(-1);
      if (samples % L) select((1u << samples % L) - 1);
      *run = {start, int32_t(to - order)};
      run += to > from;
    }
    end_ = run;
  }

  // The two halves of the tile count apart, since neighbouring samples often share a window and
  // would wait for each other's counter.
  void sort_by_counting(const T* records, int64_t samples) {
    int32_t *low = counts_.get(), *high = low + windows_;
    uint16_t* order = order_.get();
    const int64_t half = samples / (2 * L) * L, record_size = record_size_;
    const auto for_each_sample = [&](auto visit) __attribute__((always_inline)) {
      const T *first = records, *second = records + half / L * record_size;
      for (int64_t b = 0; b < half; b += L, first += record_size, second += record_size) {
        KAN_UNROLL
        for (int lane = 0; lane < L; ++lane) {
          visit(low[window_start(first + lane)], b + lane);
          visit(high[window_start(second + lane)], half + b + lane);
        }
      }
      for (int64_t b = 2 * half; b < samples; ++b)
        visit(high[window_start(records + lane_offset<T>(b, record_size))], b);
    };

    std::memset(low, 0, 2 * windows_ * sizeof *low);
    for_each_sample([](int32_t& count, int64_t) { ++count; });
    Run* run = runs_.get();
    for (int32_t start = 0, total = 0; start < windows_; ++start) {
      const int32_t middle = total + low[start], end = middle + high[start];
      low[start] = total, high[start] = middle;
      *run = {start, end};
      run += end > total;
      total = end;
    }
    end_ = run;
    for_each_sample([order](int32_t& place, int64_t b) { order[place++] = b; });
  }

  const int64_t windows_, record_size_;
  Buffer<int32_t> counts_;
  Buffer<uint16_t> order_;
  Buffer<Run> runs_;
  const Run* end_ = nullptr;
};

}  // namespace kan
