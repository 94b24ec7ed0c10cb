// A tile's samples sorted by their window, so that a run of them shares the same rows of weights.
#pragma once

#include "records.h"

namespace kan {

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
        order_(tile),
        runs_(min(windows_, tile) + 1) {}

  // A stable counting sort. The two halves of the tile count apart, since neighbouring samples
  // often share a window and would wait for each other's counter.
  void sort(const T* records, int64_t samples) {
    if (windows_ == 1) {
      for (int64_t b = 0; b < samples; ++b) order_[b] = b;
      runs_[0] = {0, int32_t(samples)};
      end_ = &runs_[1];
      return;
    }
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

  const Run* begin() const { return runs_.get(); }
  const Run* end() const { return end_; }
  const uint16_t* order() const { return order_.get(); }
  int64_t record_size() const { return record_size_; }

 private:
  const int64_t windows_, record_size_;
  Buffer<int32_t> counts_;
  Buffer<uint16_t> order_;
  Buffer<Run> runs_;
  const Run* end_ = nullptr;
};

}  // namespace kan
