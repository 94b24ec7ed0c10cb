#include "records.h"

#include "../basis/activation.h"
#include "../basis/bspline.h"
#include "../basis/fourier.h"
#include "../basis/gaussian.h"
#include "../basis/polynomials.h"
#include "vector_math.h"

namespace kan {
namespace {

// One input's knots, after `padding` copies of the first and before as many of the last.
template <class T, int Pairs>
struct Knots : VectorMath<T> {
  using Index = IntVec<T>;

  int count, padding;
  const T* padded;
  Table<T, Pairs> table;

  KAN_INLINE Knots(const T* padded, int count, int padding)
      : count(count), padding(padding), padded(padded), table(padded) {}
  KAN_INLINE T at(int i) const { return padded[padding + i]; }
  KAN_INLINE Vec<T> operator()(Index i, int offset) const { return table(i, padding + offset); }
};

// The same where the index takes at most `Parts` vectors' worth of values, from `origin` on. The
// offset then moves the table, so a look-up spans the grid's intervals and not all of its knots.
template <class T, int Parts>
struct ShiftedKnots : VectorMath<T> {
  using Index = IntVec<T>;

  int count, origin;
  const T* knots;

  KAN_INLINE T at(int i) const { return knots[i]; }
  KAN_INLINE Vec<T> operator()(Index i, int offset) const {
    const T* table = knots + origin + offset;
    i -= origin;
    Vec<T> found = permute_one<T>(load(table), i);
    KAN_UNROLL
    for (int at = kLanes<T>; at < Parts * kLanes<T>; at += kLanes<T>)
      found = i > at - 1 ? permute_one<T>(load(table + at), i) : found;
    return found;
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
};

template <class T>
struct Job {
  const T* x;
  int64_t vectors;
  T* records;
  int64_t stride;
  int64_t set_size;  // of the values, or of the slopes
  int sets;          // one or both of those
  int derivative;    // of the first set
};

// Calls `body(derivative, sets)`, with constants for inference and for a first-order training step.
template <class T, class Body>
KAN_INLINE void with_orders(const Job<T>& job, Body body) {
  using std::integral_constant;
  if (job.derivative) return body(job.derivative, job.sets);
  if (job.sets == 1) return body(integral_constant<int, 0>{}, integral_constant<int, 1>{});
  body(integral_constant<int, 0>{}, integral_constant<int, 2>{});
}

// Leaves each sample's interval where its window's start will be.
template <class T, class Knots>
void find_all(const Knots knots, int margin, const Job<T> job) {
  const auto find = [&](int64_t first, auto size) __attribute__((always_inline)) {
    constexpr int at_once = size;
    Vec<T> inner[at_once];
    IntVec<T> interval[at_once];
    KAN_UNROLL
    for (int n = 0; n < at_once; ++n) {
      inner[n] = clamp_to_grid(knots, margin, load(job.x + (first + n) * kLanes<T>));
    }
    find_intervals<at_once>(knots, margin, inner, interval);
    KAN_UNROLL
    for (int n = 0; n < at_once; ++n)
      store(job.records + (first + n) * job.stride, Vec<T>(interval[n]));
  };
  int64_t v = 0;
  for (; v + 4 <= job.vectors; v += 4) find(v, std::integral_constant<int, 4>{});
  for (; v < job.vectors; ++v) find(v, std::integral_constant<int, 1>{});
}

// `Common` fixes the options at those of a first-order training step or of inference.
template <class T, int Degree, bool Common, class Knots>
void write_bsplines(const Knots knots, bool linear, const Job<T> job) {
  constexpr int L = kLanes<T>;
  if (Common) linear = true;
  for (int64_t v = 0; v < job.vectors; ++v) {
    T* record = job.records + v * job.stride;
    const Vec<T> x = load(job.x + v * L);
    const IntVec<T> interval = window_starts(record);
    const Vec<T> inner = clamp_to_grid(knots, linear ? Degree : 0, x);
    const Bspline<Degree, Knots> spline(knots, linear, x, inner, interval);
    Vec<T> values[2][Degree + 1];
    if (Common && job.sets == 2) {  // in one block, so that the two share their lower degrees
      spline.evaluate(0, values[0]);
      spline.evaluate(1, values[1]);
    } else {
      spline.evaluate(Common ? 0 : job.derivative, values[0]);
      if (job.sets == 2) spline.evaluate(job.derivative + 1, values[1]);
    }
    store(record, Vec<T>(interval - Degree));
    KAN_UNROLL
    for (int j = 0; j <= Degree; ++j) {
      store(record + (1 + j) * L, values[0][j]);
      if (job.sets == 2) store(record + job.set_size + (1 + j) * L, values[1][j]);
    }
  }
}

// In a tapered spline's margins the window hangs over the basis: slide it back in.
template <class T>
void slide_windows(int window, Int<T> last_start, const Job<T> job) {
  constexpr int L = kLanes<T>;
  for (int64_t v = 0; v < job.vectors; ++v) {
    T* record = job.records + v * job.stride;
    IntVec<T> start = window_starts(record);
    while (any((start < 0) | (start > last_start))) {
      for (int set = 0; set < job.sets; ++set) {
        T* values = record + L + set * job.set_size;
        Vec<T> before{}, here = load(values);
        for (int j = 0; j < window; ++j) {
          const Vec<T> after = j + 1 < window ? load(values + (j + 1) * L) : Vec<T>{};
          store(values + j * L, start < 0 ? after : start > last_start ? before : here);
          before = here, here = after;
        }
      }
      start += (start > last_start) - (start < 0);  // a true lane is -1
    }
    store(record, Vec<T>(start));
  }
}

template <class T, class Knots>
void write_gaussians(const Knots centres, int window, const Job<T> job) {
  constexpr int L = kLanes<T>;
  const GaussianGrid<Knots> grid(centres);
  const bool dense = window == centres.count;
  with_orders(job, [&](auto derivative, auto sets) __attribute__((always_inline)) {
    for (int64_t v = 0; v < job.vectors; ++v) {
      T* record = job.records + v * job.stride;
      const Vec<T> x = load(job.x + v * L);
      const auto start = __builtin_convertvector(grid.window_start(x), IntVec<T>);
      store(record, Vec<T>(start));
      for (int j = 0; j < window; ++j) {
        const Vec<T> centre = dense ? splat<Vec<T>>(centres.at(j)) : centres(start, j);
        const Vec<T> value = grid.evaluate(x, centre, derivative);
        if (sets == 2) {
          store(record + job.set_size + (1 + j) * L, grid.evaluate(x, centre, derivative + 1));
        }
        store(record + (1 + j) * L, value);
      }
    }
  });
}

template <class T, bool Legendre>
void write_polynomials(int count, const Job<T> job) {
  using Polynomials = TanhPolynomials<T, Vec<T>, Legendre>;
  constexpr int L = kLanes<T>;
  with_orders(job, [&](auto derivative, auto sets) __attribute__((always_inline)) {
    const int order = derivative + sets - 1;
    constexpr bool any_order = std::is_same_v<decltype(sets), int>;
    Vec<T> in_registers[Polynomials::work_size(1)];
    std::vector<Vec<T>> in_memory(any_order ? Polynomials::work_size(order) : 0);
    // In a loop of its own, the long chain of one vector's tanh overlaps with the next one's.
    for (int64_t v = 0; v < job.vectors; ++v) {
      Vec<T> tanh, slope;
      VectorMath<T>::tanh(load(job.x + v * L), tanh, slope);
      store(job.records + v * job.stride + L, tanh);
      if (order) store(job.records + v * job.stride + 2 * L, slope);
    }
    for (int64_t v = 0; v < job.vectors; ++v) {
      T* record = job.records + v * job.stride;
      store(record, Vec<T>{});
      Polynomials polynomials(load(job.x + v * L), load(record + L), load(record + 2 * L), order,
                              any_order ? in_memory.data() : in_registers);
      for (int k = 1;; ++k, polynomials.next()) {
        store(record + k * L, polynomials.derivative(derivative));
        if (sets == 2) store(record + job.set_size + k * L, polynomials.derivative(order));
        if (k == count) break;
      }
    }
  });
}

template <class T>
void write_harmonics(int frequencies, const Job<T> job) {
  constexpr int L = kLanes<T>;
  with_orders(job, [&](auto derivative, auto sets) __attribute__((always_inline)) {
    const int set_count = sets;
    for (int64_t v = 0; v < job.vectors; ++v) {
      T* record = job.records + v * job.stride;
      store(record, Vec<T>{});
      Harmonics<VectorMath<T>> harmonics(load(job.x + v * L));
      for (int k = 1;; ++k, harmonics.next()) {
        KAN_UNROLL_2
        for (int set = 0; set < set_count; ++set) {
          Vec<T> of_cos, of_sin;
          harmonics.derivative(derivative + set, of_cos, of_sin);
          store(record + set * job.set_size + k * L, of_cos);
          store(record + set * job.set_size + (frequencies + k) * L, of_sin);
        }
        if (k == frequencies) break;
      }
    }
  });
}

template <class T>
void write_base(int64_t activation, int window, const Job<T> job) {
  const auto write = [&](auto kind, auto derivative) __attribute__((always_inline)) {
    for (int64_t v = 0; v < job.vectors; ++v) {
      T* value = job.records + v * job.stride + (1 + window) * kLanes<T>;
      const BaseActivation<Knots<T, 0>> base(kind, load(job.x + v * kLanes<T>));
      store(value, base.evaluate(derivative));
      if (job.sets == 2) store(value + job.set_size, base.evaluate(derivative + 1));
    }
  };
  if (activation != kSilu || job.derivative) return write(activation, job.derivative);
  write(std::integral_constant<int, kSilu>{}, std::integral_constant<int, 0>{});
}

template <class T>
void write_global_basis(const BasisShape<T>& shape, const Job<T>& job) {
  if (shape.options.basis == kFourier) return write_harmonics(shape.options.degree, job);
  if (shape.options.basis == kLegendre) return write_polynomials<T, true>(shape.count, job);
  write_polynomials<T, false>(shape.count, job);
}

template <class T, class Knots>
void write_local_basis(const Knots& knots, const BasisShape<T>& shape, const Job<T>& job) {
  const EdgeOptions& options = shape.options;
  if (options.basis == kGaussian) return write_gaussians(knots, shape.window, job);
  const bool linear = options.basis == kLinearSpline;
  find_all(knots, linear ? options.degree : 0, job);
  with_constant<1, kMaxDegree>(options.degree, [&](auto degree) {
    if (linear && job.derivative == 0) return write_bsplines<T, degree, true>(knots, true, job);
    write_bsplines<T, degree, false>(knots, linear, job);
  });
}

// What follows the basis, whichever way it was written.
template <class T>
void finish(const BasisShape<T>& shape, const T* factor, const Job<T>& job) {
  constexpr int L = kLanes<T>;
  if (shape.options.basis == kTaperedSpline)
    slide_windows<T>(shape.window, shape.count - shape.window, job);
  if (shape.has_base) write_base(shape.options.activation, shape.window, job);
  for (int64_t v = 0; factor && v < job.vectors; ++v) {
    const Vec<T> times = load(factor + v * L);
    T* values = job.records + v * job.stride + L;
    for (int64_t at = 0; at < job.sets * job.set_size; at += L)
      store(values + at, load(values + at) * times);
  }
}

}  // namespace

template <class T>
BasisShape<T>::BasisShape(const EdgeOptions& options, int64_t knot_count, bool has_base)
    : options(options), knot_count(knot_count), has_base(has_base) {
  switch (options.basis) {
    case kGaussian:
      count = knot_count, window = gaussian_window<T>(knot_count);
      break;
    case kChebyshev:
    case kLegendre:
      count = window = options.degree + 1;
      is_global = true, starts_with_one = options.derivative == 0;
      break;
    case kFourier:
      count = window = 2 * options.degree;
      is_global = true;
      break;
    default:
      count = knot_count - options.degree - 1, window = options.degree + 1;
  }
  terms = window + has_base;
}

template <class T>
void BasisEvaluator<T>::write(const T* knots, const T* x, const T* factor, int64_t samples,
                              T* records, int64_t stride) const {
  constexpr int L = kLanes<T>;
  const EdgeOptions& options = shape_.options;
  const Job<T> job{x,
                   ceil_div(samples, L),
                   records,
                   stride,
                   shape_.terms * L,
                   values_ + slopes_,
                   int(options.derivative + !values_)};
  if (shape_.is_global) {
    write_global_basis(shape_, job);
    return finish(shape_, factor, job);
  }

  const int count = shape_.knot_count;
  const int padding = options.basis == kTaperedSpline ? options.degree - 1 : 0;
  T* padded = knots_.get();
  for (int i = 0; i < count; i += L)
    store(padded + padding + i, load(knots + i, count - i), count - i);
  for (int i = 0; i < padding; ++i)
    padded[i] = knots[0], padded[padding + count + i] = knots[count - 1];

  if constexpr (kPermuteSingles<T> > 0) {
    const int origin = options.basis == kLinearSpline ? options.degree : 0;
    const int64_t places =
        options.basis == kGaussian ? count - shape_.window + 1 : count - 1 - 2 * origin;
    if (places > kPermuteSingles<T> * L) {
      write_local_basis(Knots<T, 0>(padded, count, padding), shape_, job);
    } else {
      with_constant<1, kPermuteSingles<T>>(ceil_div(places, L), [&](auto parts) {
        write_local_basis(ShiftedKnots<T, parts>{{}, count, origin, padded + padding}, shape_, job);
      });
    }
  } else {
    with_table_pairs<T>(count + 2 * padding, [&](auto pairs) {
      write_local_basis(Knots<T, pairs>(padded, count, padding), shape_, job);
    });
  }
  finish(shape_, factor, job);
}

template <class T>
void BasisEvaluator<T>::write_across(const T* knots, const T* x, const T* factor, int64_t inputs,
                                     T* record) const {
  constexpr int L = kLanes<T>;
  T padded[2 * L];
  store(padded, load(x, inputs));
  if (factor) store(padded + L, load(factor, inputs));
  const Job<T> job{padded,
                   1,
                   record,
                   0,
                   shape_.terms * L,
                   values_ + slopes_,
                   int(shape_.options.derivative + !values_)};
  const IntVec<T> lanes =
      lane_numbers<T>(std::make_integer_sequence<int, L>{}) & first_lanes<T>(min(inputs, L));
  const int count = shape_.knot_count;
  if (shape_.is_global) {
    write_global_basis(shape_, job);
  } else {
    write_local_basis(KnotsAcross<T>{{}, count, knots, lanes * count}, shape_, job);
  }
  finish(shape_, factor ? padded + L : nullptr, job);
}

template struct BasisShape<float>;
template struct BasisShape<double>;
template class BasisEvaluator<float>;
template class BasisEvaluator<double>;

}  // namespace kan
