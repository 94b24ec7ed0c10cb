// Weights are packed from rows that lie too far apart for the hardware prefetcher. So a kernel
// fetches the next rows a few at a time, while it multiplies: all at once, it would only wait.
#pragma once

#include "runtime.h"

namespace kan {

class Prefetcher {
 public:
  explicit Prefetcher(int64_t most_rows) : rows_(most_rows) {}

  void clear() { count_ = done_ = 0; }

  // Rows of `width` values from `matrix + offset` on. A null matrix adds nothing.
  template <class T>
  void add(const T* matrix, int64_t offset, int64_t width, int64_t rows = 1, int64_t stride = 0) {
    for (int64_t row = 0; matrix && row < rows; ++row) {
      const auto first = reinterpret_cast<uintptr_t>(matrix + offset + row * stride);
      rows_[count_++] = {first & ~uintptr_t(63), first + width * sizeof(T)};
    }
  }

  void spread_over(int64_t steps) { per_step_ = count_ ? ceil_div(count_, max(steps, 1)) : 0; }

  KAN_INLINE void step() {
    for (const int64_t end = min(done_ + per_step_, count_); done_ < end; ++done_) {
      const Row row = rows_[done_];
      for (uintptr_t line = row.begin; line < row.end; line += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
      }
    }
  }

 private:
  struct Row {
    uintptr_t begin, end;
  };

  Buffer<Row> rows_;
  int64_t count_ = 0, done_ = 0, per_step_ = 0;
};

}  // namespace kan
