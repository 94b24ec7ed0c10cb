// y[b][i] = φ[group of i](x[b][i]). A group is one edge whose samples are all of the group's
// values, so these kernels gather those, and are vectorised over them.
#include <algorithm>

#include "../binding.h"
#include "narrow.h"

namespace kan {
namespace {

struct ForwardArguments {
  LayerArguments layer;  // with one output; its knots and weights have a row for each group
  int64_t groups;
  void* y;
};

struct BackwardArguments {
  LayerArguments layer;
  int64_t groups;
  const void* grad;
  void *x, *coefficients, *base_weight;  // their gradients, or null
};

// One group at a time, on a block of rows.
template <class T>
class GroupWalk {
  static constexpr int L = kLanes<T>;
  static constexpr int kBlockPoints =
      4096;  // of a group; all groups' stay in the second-level cache

 public:
  GroupWalk(const Layer<T>& layer, int64_t groups, Range rows, bool values, bool slopes)
      : evaluator(layer, values, slopes),
        layer_(layer),
        groups_(groups),
        rows_(rows),
        block_rows_(max(1, min(rows.size(), kBlockPoints / ceil_div(layer.in, groups)))),
        room_(round_up(block_rows_ * ceil_div(layer.in, groups), L)),
        x_(room_),
        factor_(layer.factor ? room_ : 0),
        records_(min(room_, kNarrowTile) / L * evaluator.record_size()),
        table_(table_room<T>(layer.rows)) {}

  const BasisEvaluator<T> evaluator;

  // How many values `gather` may write.
  int64_t room() const { return room_; }

  // Calls `body(group)` for each block of rows and each group. The functions below act on those.
  template <class Body>
  void for_each_group(Body body) {
    const int64_t size = layer_.in / groups_, larger = layer_.in % groups_;
    rows_.in_pieces(block_rows_, 1, [&](Range block) {
      for (block_ = block, group_ = 0; group_ < groups_; ++group_) {
        const int64_t first = group_ * size + min(group_, larger);
        columns_ = {first, first + size + (group_ < larger)};
        gather(layer_.x, x_.get());
        if (layer_.factor) gather(layer_.factor, factor_.get());
        layer_.pack_edge(group_, 0, table_.get());
        body(group_);
      }
    });
  }

  // Calls `body(points, records)` for each tile of the gathered points.
  template <class Body>
  void for_each_tile(Body body) const {
    Range{0, block_.size() * columns_.size()}.in_pieces(kNarrowTile, L, [&](Range points) {
      const Points<T> all{x_.get(), layer_.factor ? factor_.get() : nullptr, nullptr};
      evaluator.write(layer_.knots + group_ * layer_.knot_count, all.from(points.begin),
                      points.size(), records_.get(), evaluator.record_size());
      body(points, records_.get());
    });
  }

  // As `for_edge_values`, on the latest tile.
  template <class Use>
  KAN_INLINE void for_values(Range points, int64_t offset, Use use) const {
    for_edge_values(layer_, table_.get(), records_.get(), evaluator.record_size(), offset,
                    ceil_div(points.size(), L),
                    [&](int64_t v, Vec<T> value) { use(points.begin + v * L, value); });
  }

  // Copies the group's entries of a matrix like x, and pads them with zeros to a whole vector.
  void gather(const T* matrix, T* points) const {
    const int64_t count = block_.size() * columns_.size();
    store(points + (count - 1) / L * L, Vec<T>{});
    copy_rows(matrix + corner(), layer_.in, points, columns_.size());
  }

  void scatter(const T* points, T* matrix) const {
    copy_rows(points, columns_.size(), matrix + corner(), layer_.in);
  }

 private:
  int64_t corner() const { return block_.begin * layer_.in + columns_.begin; }

  void copy_rows(const T* from, int64_t from_stride, T* to, int64_t to_stride) const {
    const int64_t width = columns_.size(), whole = width / L * L;
    for (int64_t rows = block_.size(); rows > 0; --rows, from += from_stride, to += to_stride) {
      for (int64_t at = 0; at < whole; at += L) store(to + at, load(from + at));
      for (int64_t at = whole; at < width; ++at) *opaque(to + at) = from[at];  // not a memcpy
    }
  }

  const Layer<T>& layer_;
  const int64_t groups_;
  const Range rows_;
  const int64_t block_rows_, room_;
  const Buffer<T> x_, factor_, records_, table_;
  Range block_{}, columns_{};
  int64_t group_ = 0;
};

template <class T>
int64_t row_parts(const Layer<T>& layer) {
  return min(useful_threads(layer.threads, 10. * layer.batch * layer.in), layer.batch);
}

const char* groups_forward(const ForwardArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    const Layer<T> layer(a.layer);
    const int64_t parts = row_parts(layer);
    run_tasks(parts, layer.threads, [&](int64_t part) {
      GroupWalk<T> walk(layer, a.groups, Range{0, layer.batch}.part(part, parts), true, false);
      const Buffer<T> memory(walk.room());
      T* const y = memory.get();
      walk.for_each_group([&](int64_t) {
        walk.for_each_tile([&](Range points, const T*) {
          walk.for_values(points, kLanes<T>, [y](int64_t at, Vec<T> phi) { store(y + at, phi); });
        });
        walk.scatter(y, static_cast<T*>(a.y));
      });
    });
  });
}
KAN_EXPORT(groups_forward, ForwardArguments);

// Adds a tile's share of the gradient by one group's weights to `sums`, which is [row][lane]. Each
// lane has sums of its own, so that neighbouring points do not wait for each other.
template <class T, int Window>
void add_weight_gradient(const Layer<T>& layer, const T* records, int64_t record_size,
                         const T* grad, int64_t points, T* sums) {
  constexpr int L = kLanes<T>;
  const int window = Window ? Window : layer.window;
  Vec<T> by_base{};
  for (int64_t at = 0; at < points; at += L, records += record_size) {
    if (layer.has_base) by_base += load(records + (1 + window) * L) * load(grad + at);
    for (int lane = 0; lane < L; ++lane) {
      T* own = sums + window_start(records + lane) * L + lane;
      const T g = grad[at + lane];
      KAN_UNROLL_4
      for (int j = 0; j < window; ++j) own[j * L] += records[(1 + j) * L + lane] * g;
    }
  }
  if (layer.has_base) deposit(sums + layer.count * L, by_base, L, true);
}

// `totals` is [group][row], or null.
template <class T>
void backward(const Layer<T>& layer, int64_t groups, Range rows, const T* all_grad, T* by_x,
              double* totals) {
  constexpr int L = kLanes<T>;
  GroupWalk<T> walk(layer, groups, rows, totals, by_x);
  const Buffer<T> memory(walk.room()), sums(layer.rows * L);
  T* const grad = memory.get();  // and then x's
  const auto add = layer.window == 4 ? add_weight_gradient<T, 4> : add_weight_gradient<T, 0>;
  if (totals) std::memset(totals, 0, groups * layer.rows * sizeof *totals);
  walk.for_each_group([&](int64_t group) {
    walk.gather(all_grad, grad);
    if (totals) std::memset(sums.get(), 0, layer.rows * L * sizeof(T));
    walk.for_each_tile([&](Range points, const T* records) {
      const int64_t record_size = walk.evaluator.record_size();
      if (totals) add(layer, records, record_size, grad + points.begin, points.size(), sums.get());
      if (!by_x) return;
      walk.for_values(points, walk.evaluator.slope_offset(), [grad](int64_t at, Vec<T> slope) {
        store(grad + at, slope * load(grad + at));
      });
    });
    if (by_x) walk.scatter(grad, by_x);
    for (int64_t row = 0; totals && row < layer.rows; ++row)
      totals[group * layer.rows + row] += sum_lanes<T>(load(&sums[row * L]));
  });
}

const char* groups_backward(const BackwardArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    const Layer<T> layer(a.layer);
    const int64_t parts = row_parts(layer), size = a.groups * layer.rows;
    const Buffer<double> total(size);
    const PartialSums<double> totals(a.coefficients ? total.get() : nullptr, size, parts);
    run_tasks(parts, layer.threads, [&](int64_t part) {
      backward(layer, a.groups, Range{0, layer.batch}.part(part, parts),
               static_cast<const T*>(a.grad), static_cast<T*>(a.x), totals[part]);
    });
    totals.combine();
    for (int64_t group = 0; a.coefficients && group < a.groups; ++group) {
      const double* own = &total[group * layer.rows];
      std::copy_n(own, layer.count, static_cast<T*>(a.coefficients) + group * layer.count);
      if (layer.has_base) static_cast<T*>(a.base_weight)[group] = own[layer.count];
    }
  });
}
KAN_EXPORT(groups_backward, BackwardArguments);

}  // namespace
}  // namespace kan
