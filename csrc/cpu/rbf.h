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
  const void *x, *centres, *inverse_widths;  // the last is exp(-log_sigmas / 2)
};

template <class T>
struct Rbf {
  int64_t threads, batch, in, out, profile;
  bool per_input;
  const T *x, *centres, *inverse_widths;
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
        inverse_widths(static_cast<const T*>(a.inverse_widths)),
        scale_first(per_input) {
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
