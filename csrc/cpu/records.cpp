#include "records.h"

#include "../basis/activation.h"
#include "../basis/fourier.h"
#include "../basis/gaussian.h"
#include "../basis/polynomials.h"
#include "knots.h"

namespace kan {
namespace {

constexpr int kExpsAtOnce = 4;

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
    knots.template search<at_once>(margin, inner, interval);
    KAN_UNROLL
    for (int n = 0; n < at_once; ++n)
      store(job.records + (first + n) * job.stride, Vec<T>(interval[n]));
  };
  in_groups<4>(job.vectors, find);
}

// Stores a spline's values, and with two sets its next derivative times `unit`.
template <int Degree, class T, class Spline, class Derivative>
KAN_INLINE void store_spline(const Spline& spline, Derivative derivative, T unit, const Job<T>& job,
                             T* record) {
  constexpr int L = kLanes<T>;
  Vec<T> values[2][Degree + 1];
  if (job.sets == 2) {  // in one block, so that the two share their lower degrees
    spline.evaluate(derivative, values[0]);
    spline.evaluate(derivative + 1, values[1]);
    KAN_UNROLL
    for (int j = 0; j <= Degree; ++j)
      store(record + job.set_size + (1 + j) * L, values[1][j] * unit);
  } else {
    spline.evaluate(derivative, values[0]);
  }
  KAN_UNROLL
  for (int j = 0; j <= Degree; ++j) store(record + (1 + j) * L, values[0][j]);
}

// `Common` fixes the options at those of a first-order training step or of inference.
template <class T, int Degree, bool Common, class Knots>
void write_bsplines(const Knots knots, bool linear, const Job<T> job) {
  if (Common) linear = true;
  const int margin = linear ? Degree : 0;
  const Vec<T> end = splat<Vec<T>>(knots.at(knots.count - 1 - margin));
  for (int64_t v = 0; v < job.vectors; ++v) {
    T* record = job.records + v * job.stride;
    const Vec<T> x = load(job.x + v * kLanes<T>);
    Vec<T> around[2 * Degree];
    knots.look_up(record, 1 - Degree, around);
    store(record, Vec<T>(window_starts(record) - Degree));
    const Bspline<Degree, T, Vec<T>> spline(around, end, linear, x,
                                            clamp_to_grid(knots, margin, x));
    store_spline<Degree>(spline, Common ? 0 : job.derivative, T(1), job, record);
  }
}

// The same with the common options, in units of the spacing.
template <class T, int Degree>
void write_even_bsplines(const EvenGrid<T> grid, const Job<T> job) {
  constexpr int L = kLanes<T>;
  for (int64_t v = 0; v < job.vectors; ++v) {  // two short loops overlap better than a long one
    T* record = job.records + v * job.stride;
    IntVec<T> interval;
    Vec<T> place;
    grid.locate(load(job.x + v * L), interval, place);
    store(record, Vec<T>(interval));
    store(record + L, place);
  }
  Vec<T> around[2 * Degree];
  KAN_UNROLL
  for (int j = 0; j < 2 * Degree; ++j) around[j] = broadcast(T(j + 1 - Degree));
  for (int64_t v = 0; v < job.vectors; ++v) {
    T* record = job.records + v * job.stride;
    const Vec<T> place = load(record + L), zero{}, one = broadcast(T(1));
    const Bspline<Degree, T, Vec<T>, true> spline(around, one, true, place,
                                                  clamp(place, zero, one));
    store_spline<Degree>(spline, 0, grid.inverse_spacing, job, record);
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
  const auto write = [&](auto derivative, auto sets, int64_t first,
                         auto size) __attribute__((always_inline)) {
    constexpr int N = size;
    T* const records = job.records + first * job.stride;
    for (int n = 0; n < N; ++n) {  // each offset waits where its value will be
      T* record = records + n * job.stride;
      const Vec<T> x = grid.within_reach(load(job.x + (first + n) * L));
      const IntVec<T> start =
          dense ? IntVec<T>{} : __builtin_convertvector(grid.window_start(x), IntVec<T>);
      store(record, Vec<T>(start));
      if (dense) {
        for (int j = 0; j < window; ++j)
          store(record + (1 + j) * L, grid.offset(x, splat<Vec<T>>(centres.at(j))));
        continue;
      }
      Vec<T> near[kGaussianWindow<T>];
      centres.look_up(record, 0, near);
      KAN_UNROLL
      for (int j = 0; j < kGaussianWindow<T>; ++j)
        store(record + (1 + j) * L, grid.offset(x, near[j]));
    }
    for (T* place = records + L; place <= records + window * L; place += L) {
      Vec<T> values[N];
      KAN_UNROLL
      for (int n = 0; n < N; ++n)
        values[n] = -load(place + n * job.stride) * load(place + n * job.stride);
      VectorMath<T>::exp_each(values);
      KAN_UNROLL
      for (int n = 0; n < N; ++n) {
        T* own = place + n * job.stride;
        const Vec<T> u = load(own);
        if (sets == 2) store(own + job.set_size, grid.differentiate(u, values[n], derivative + 1));
        store(own, grid.differentiate(u, values[n], derivative));
      }
    }
  };
  with_orders(job, [&](auto derivative, auto sets) __attribute__((always_inline)) {
    in_groups<kExpsAtOnce>(
        job.vectors, [&](int64_t first, auto size)
                         __attribute__((always_inline)) { write(derivative, sets, first, size); });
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
  using Base = BaseActivation<VectorMath<T>>;
  constexpr int L = kLanes<T>;
  const auto write = [&](int64_t v, const Base& base, auto derivative)
                         __attribute__((always_inline)) {
                           T* value = job.records + v * job.stride + (1 + window) * L;
                           store(value, base.evaluate(derivative));
                           if (job.sets == 2)
                             store(value + job.set_size, base.evaluate(derivative + 1));
                         };
  if (activation != kSilu || job.derivative) {
    for (int64_t v = 0; v < job.vectors; ++v)
      write(v, Base(activation, load(job.x + v * L)), job.derivative);
    return;
  }
  in_groups<kExpsAtOnce>(job.vectors, [&](int64_t first, auto size) __attribute__((always_inline)) {
    constexpr int N = size;
    Vec<T> small[N];
    KAN_UNROLL
    for (int n = 0; n < N; ++n) small[n] = Base::exponent(load(job.x + (first + n) * L));
    VectorMath<T>::exp_each(small);
    KAN_UNROLL
    for (int n = 0; n < N; ++n) {
      const Base base(kSilu, load(job.x + (first + n) * L), small[n]);
      write(first + n, base, std::integral_constant<int, 0>{});
    }
  });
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
void finish(const BasisShape<T>& shape, const Points<T>& points, Job<T> job) {
  constexpr int L = kLanes<T>;
  const T* const factor = points.factor;
  if (points.base_x) job.x = points.base_x;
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
void BasisEvaluator<T>::write(const T* knots, Points<T> points, int64_t samples, T* records,
                              int64_t stride) const {
  constexpr int L = kLanes<T>;
  const EdgeOptions& options = shape_.options;
  const Job<T> job{points.x,
                   ceil_div(samples, L),
                   records,
                   stride,
                   shape_.terms * L,
                   values_ + slopes_,
                   int(options.derivative + !values_)};
  if (shape_.is_global) {
    write_global_basis(shape_, job);
    return finish(shape_, points, job);
  }

  const int count = shape_.knot_count;
  // Which side of a knot x is on must not matter, so the slopes have to be continuous.
  if (options.basis == kLinearSpline && options.degree > 1 && job.derivative == 0) {
    const EvenGrid<T> even(knots, count, options.degree);
    if (even.is_even) {
      with_constant<2, kMaxDegree>(options.degree,
                                   [&](auto degree) { write_even_bsplines<T, degree>(even, job); });
      return finish(shape_, points, job);
    }
  }

  const int padding = options.basis == kTaperedSpline ? options.degree - 1 : 0;
  T* padded = knots_.get();
  for (int i = 0; i < count; i += L)
    store(padded + padding + i, load(knots + i, count - i), count - i);
  for (int i = 0; i < padding; ++i)
    padded[i] = knots[0], padded[padding + count + i] = knots[count - 1];

  if constexpr (kQuickLookUps) {
    with_table_pairs<T>(count + 2 * padding, [&](auto pairs) {
      write_local_basis(Knots<T, pairs>(padded, count, padding), shape_, job);
    });
  } else {
    write_local_basis(Knots<T, 0>(padded, count, padding), shape_, job);
  }
  finish(shape_, points, job);
}

template <class T>
void BasisEvaluator<T>::write_across(const T* knots, Points<T> points, int64_t inputs,
                                     T* record) const {
  constexpr int L = kLanes<T>;
  T padded[3 * L], *room = padded;
  for (const T** values : {&points.x, &points.factor, &points.base_x}) {
    if (*values) store(room, load(*values, inputs)), *values = room, room += L;
  }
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
  finish(shape_, points, job);
}

template struct BasisShape<float>;
template struct BasisShape<double>;
template class BasisEvaluator<float>;
template class BasisEvaluator<double>;

}  // namespace kan
