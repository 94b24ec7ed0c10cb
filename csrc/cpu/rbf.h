// The RBF layer as its kernels see it. They take true differences at every width: a subtraction
// runs beside a multiply-add on most cores, and nothing cancels wherever the data lies.
#pragma once

#include "../basis/radial.h"
#include "columns.h"
#include "vector_math.h"

namespace kan {

struct RbfArguments {
  int64_t threads, scalar_bytes;
  int64_t batch, in, out, profile, per_input;
  const void *x, *centres, *log_sigmas;
};

template <class T>
struct Rbf {
  int64_t threads, batch, in, out, profile;
  bool per_input;
  const T *x, *centres;
  const Buffer<T> widths_memory;
  T* const inverse_widths;  // exp(-log_sigmas / 2)
  // Whether each difference is scaled before it is squared. With one width per centre, scaling the
  // sum instead is cheaper, unless the squares could leave T's range.
  bool scale_first;

  explicit Rbf(const RbfArguments& a)
      : threads(a.threads),
        batch(a.batch),
        in(a.in),
        out(a.out),
        profile(a.profile),
        per_input(a.per_input),
        x(static_cast<const T*>(a.x)),
        centres(static_cast<const T*>(a.centres)),
        widths_memory(out * (per_input ? in : 1)),
        inverse_widths(widths_memory.get()),
        scale_first(per_input) {
    const Range all{0, out * (per_input ? in : 1)};
    const int64_t parts = useful_threads(threads, all.size());
    run_tasks(parts, threads, [&](int64_t part) {
      const auto [begin, end] = all.part(part, parts, kLanes<T>);
      for (int64_t at = begin; at < end; at += kLanes<T>) {
        const Vec<T> log_sigma = load(static_cast<const T*>(a.log_sigmas) + at, end - at);
        store(inverse_widths + at, VectorMath<T>::wide_exp(T(-0.5) * log_sigma), end - at);
      }
    });
    for (int64_t o = 0; !scale_first && o < out; o += kLanes<T>) {
      const Vec<T> r = load(inverse_widths + o, out - o);
      scale_first = any(((r < T(1e-6)) | (r > T(1e6))) & first_lanes<T>(min(out - o, kLanes<T>)));
    }
  }

  double cycles() const { return double(batch + 4) * ceil_div(out, kLanes<T>) * (in + 12); }

  // Lays a chunk of centres out as [input][width], and their inverse widths likewise.
  void pack(Range chunk, int64_t width, T* packed_centres, T* packed_widths) const {
    load_columns(centres + chunk.begin * in, in, chunk.size(), in, packed_centres, width);
    if (per_input)
      return load_columns(inverse_widths + chunk.begin * in, in, chunk.size(), in, packed_widths,
                          width);
    for (int64_t i = 0; i < (scale_first ? in : 1); ++i) {
      load_columns(inverse_widths + chunk.begin, 1, chunk.size(), 1, packed_widths + i * width,
                   width);
    }
  }
};

}  // namespace kan
