// Threads, scratch memory and compile-time dispatch.
#pragma once

#include <atomic>
#include <cstdlib>
#include <initializer_list>
#include <new>
#include <vector>

#include "simd.h"

namespace kan {

// Uninitialised memory, aligned to a cache line.
template <class T>
class Buffer {
#ifdef __SANITIZE_ADDRESS__
  static constexpr uintptr_t kSlack = 0;  // it would hide small overruns
#else
  static constexpr uintptr_t kSlack = 63;
#endif
  void* memory_;

 public:
  explicit Buffer(int64_t size) : memory_(std::malloc(size * sizeof(T) + kSlack)) {
    if (!memory_) throw std::bad_alloc();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { std::free(memory_); }
  T* get() const {
    return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(memory_) + kSlack) & ~kSlack);
  }
  T& operator[](int64_t index) const { return get()[index]; }
};

// One array of sums per part of a job; the first is the result itself, which may be null. They are
// combined in a fixed order, without atomics, so results repeat.
template <class T>
class PartialSums {
  T* const result_;
  const int64_t size_, stride_, parts_;
  Buffer<T> others_;

 public:
  PartialSums(T* result, int64_t size, int64_t parts)
      : result_(result),
        size_(size),
        stride_(round_up(size, 16)),
        parts_(result ? parts : 1),
        others_((parts_ - 1) * stride_) {}

  T* operator[](int64_t part) const {
    return part && result_ ? &others_[(part - 1) * stride_] : result_;
  }

  void combine() const {
    for (int64_t part = 1; part < parts_; ++part) {
      const T* from = (*this)[part];
      for (int64_t at = 0; at < size_; at += kLanes<T>) {
        deposit(result_ + at, load(from + at, size_ - at), size_ - at, true);
      }
    }
  }
};

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }

  // Part `index` of `parts` nearly equal ones, cut at multiples of `unit`.
  Range part(int64_t index, int64_t parts, int64_t unit = 1) const {
    const int64_t units = ceil_div(size(), unit);
    const auto cut = [&](int64_t at) { return min(begin + units * at / parts * unit, end); };
    return {cut(index), cut(index + 1)};
  }

  // Calls `body` on nearly equal pieces of at most `limit`, which is a multiple of `unit`.
  template <class Body>
  KAN_INLINE void in_pieces(int64_t limit, int64_t unit, Body body) const {
    if (size() <= 0) return;
    const int64_t parts = size() <= limit ? 1 : ceil_div(size(), limit);
    for (int64_t index = 0; index < parts; ++index)
      body(parts > 1 ? part(index, parts, unit) : *this);
  }
};

// How many of `threads` a job of about so many processor cycles can keep busy.
inline int64_t useful_threads(int64_t threads, double cycles) {
  return max(1, min(threads, int64_t(cycles / 12000)));
}

// Into how many tasks to cut one thread's share, of `size`, so that others can help if it falls
// behind. Each has at least `least`, which repays its set-up.
inline int64_t tasks_each(int64_t threads, int64_t size, int64_t least) {
  return threads == 1 ? 1 : max(1, min(size / least, 8));
}

// `torch_parallel_for` of torch's stable C interface. Python supplies it, so the kernels share
// torch's own threads on every platform, and the build needs neither torch nor OpenMP.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* context),
                                void* context);
inline ParallelFor parallel_for = nullptr;

// Runs body(0) .. body(tasks - 1). Each thread starts on a stretch of its own, which keeps rows on
// one core from layer to layer, and then takes what slower ones have left.
template <class Body>
void run_tasks(int64_t tasks, int64_t threads, Body body) {
  if (tasks == 1) return body(0);
  std::atomic<bool> out_of_memory{false};
  std::vector<std::atomic<bool>> taken(tasks);
  const auto take = [&](int64_t task) {
    if (taken[task] || taken[task].exchange(true)) return false;
    try {
      body(task);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
    return true;
  };
  auto work = [&](int64_t first, int64_t last) {
    const Range all{0, tasks};
    const Range own{all.part(first, threads).begin, all.part(last - 1, threads).end};
    for (int64_t task = own.begin; task < own.end; ++task) take(task);
    for (int64_t back = 1; tasks > threads && back < tasks; ++back)
      take((own.begin + tasks - back) % tasks);
  };
  const auto call = [](int64_t first, int64_t last, void* context) {
    (*static_cast<decltype(work)*>(context))(first, last);
  };
  if (parallel_for(0, threads, 1, call, &work)) throw std::bad_alloc();
  if (out_of_memory) throw std::bad_alloc();
}

// Calls `body` with a float or a double, and turns a failed allocation into a message.
template <class Body>
const char* with_scalar(int64_t bytes, Body body) {
  try {
    bytes == 4 ? body(float{}) : body(double{});
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  }
}

// Calls `body(first, size)` on 0 .. count - 1, in groups of Size and then singly. `size` is a
// compile-time constant.
template <int Size, class Body>
KAN_INLINE void in_groups(int64_t count, Body body) {
  int64_t first = 0;
  for (; first + Size <= count; first += Size) body(first, std::integral_constant<int, Size>{});
  for (; first < count; ++first) body(first, std::integral_constant<int, 1>{});
}

// Calls `body` with `value`, from Low to High, as a compile-time constant.
template <int Low, int High, class Body>
KAN_INLINE void with_constant(int64_t value, Body body) {
  if constexpr (Low < High) {
    if (value != Low) return with_constant<Low + 1, High>(value, body);
  }
  body(std::integral_constant<int, Low>{});
}

}  // namespace kan
