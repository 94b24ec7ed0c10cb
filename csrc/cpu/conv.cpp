// A convolution of stride 1, as a layer of edges from each pixel's channels to taps × channels.
// So the basis is evaluated once per pixel, and each tap's outputs are added at their own shift.
// The caller splits a strided convolution into several of these.
#include "../binding.h"
#include "backward.h"
#include "panels.h"

namespace kan {
namespace {

constexpr int kAxes = 3;  // leading ones have size 1 in fewer dimensions

// Tap k takes input position p to output position p + shift - k · dilation, if there is one.
struct Axis {
  int64_t in, out, taps, shift, dilation;
};

// x is [group][image][pixel][channel], and so are y and their gradients. The layer's samples are
// the pixels of all groups, its inputs are one group's, and its outputs are [tap][channel].
struct Geometry {
  int64_t groups, images, channels;  // the last counts one group's outputs
  Axis axes[kAxes];

  int64_t output_pixels() const { return images * axes[0].out * axes[1].out * axes[2].out; }
};

struct ForwardArguments {
  LayerArguments layer;
  Geometry geometry;
  void* y;  // to add to
};

struct BackwardArguments {
  LayerArguments layer;
  Geometry geometry;
  const void* grad;
  Gradients<void> gradients;  // with no bias
};

// A block of a layer's outputs, and the block of y that it is added to.
struct Block {
  int64_t sample, column;  // counted from the start of the tile, and of the chunk
  int64_t place;           // in y
  int64_t rows, width;
};

// Where the outputs of a tile of samples go.
class Routes {
 public:
  Routes(const Geometry& geometry, Range pixels) : geometry_(geometry), pixels_(pixels) {}

  // Calls `body(block)` for whatever lands on the output pixels given to the constructor, and
  // `gap(block)` for the rest, which has no place.
  template <class Body, class Gap>
  KAN_INLINE void for_each_block(Range samples, Range chunk, Body body, Gap gap) {
    if (samples.begin != samples_.begin || samples.end != samples_.end) find_lines(samples);
    const int64_t channels = geometry_.channels;
    const Axis depth = geometry_.axes[0], height = geometry_.axes[1], width = geometry_.axes[2];
    for (int64_t tap = chunk.begin / channels; tap * channels < chunk.end; ++tap) {
      const Range columns{max(chunk.begin, tap * channels), min(chunk.end, (tap + 1) * channels)};
      const int64_t dz = depth.shift - tap / (width.taps * height.taps) * depth.dilation;
      const int64_t dy = height.shift - tap / width.taps % height.taps * height.dilation;
      const int64_t dx = width.shift - tap % width.taps * width.dilation;
      const int64_t column = columns.begin - chunk.begin;
      int64_t done = 0;
      for (const Line line : lines_) {
        const int64_t z = line.z + dz, y = line.y + dy;
        if (z < 0 || z >= depth.out || y < 0 || y >= height.out) continue;
        const int64_t start = ((line.image * depth.out + z) * height.out + y) * width.out;
        const int64_t first = start + line.x + dx;
        const int64_t begin = max(first, max(start, pixels_.begin));
        const int64_t end = min(first + line.size, min(start + width.out, pixels_.end));
        if (begin >= end) continue;
        const int64_t sample = line.sample + begin - first;
        gap(Block{done, column, 0, sample - done, columns.size()});
        body(Block{sample, column, (begin - tap) * channels + columns.begin, end - begin,
                   columns.size()});
        done = sample + end - begin;
      }
      gap(Block{done, column, 0, samples.size() - done, columns.size()});
    }
  }

 private:
  // Samples that differ only along the last axis.
  struct Line {
    int64_t sample, size, image, z, y, x;
  };

  void find_lines(Range samples) {
    const Axis* axes = geometry_.axes;
    samples_ = samples;
    lines_.clear();
    for (int64_t b = samples.begin; b < samples.end; b += lines_.back().size) {
      const int64_t x = b % axes[2].in, line = b / axes[2].in, plane = line / axes[1].in;
      lines_.push_back({b - samples.begin, min(axes[2].in - x, samples.end - b), plane / axes[0].in,
                        plane % axes[0].in, line % axes[1].in, x});
    }
  }

  const Geometry& geometry_;
  const Range pixels_;
  Range samples_{0, 0};
  std::vector<Line> lines_;
};

// Calls `wide(row, column)` for each whole vector of a block, and `single` for each entry left.
template <class T, class Wide, class Single>
KAN_INLINE void for_each_entry(const Block block, Wide wide, Single single) {
  constexpr int L = kLanes<T>;
  int64_t column = 0;
  const auto take = [&](auto vectors) __attribute__((always_inline)) {
    constexpr int kSize = vectors * L;
    for (; column + kSize <= block.width; column += kSize) {
      for (int64_t row = 0; row < block.rows; ++row) {
        KAN_UNROLL
        for (int at = 0; at < kSize; at += L) wide(row, column + at);
      }
    }
  };
  take(std::integral_constant<int, 4>{});
  take(std::integral_constant<int, 2>{});
  take(std::integral_constant<int, 1>{});
  for (; column < block.width; ++column) {
    for (int64_t row = 0; row < block.rows; ++row) single(row, column);
  }
}

// Copies or adds a block.
template <bool Add, class T>
KAN_INLINE void move_block(const Block block, const T* from, int64_t from_stride, T* to,
                           int64_t to_stride) {
  for_each_entry<T>(
      block,
      [=](int64_t row, int64_t at) {
        deposit(to + row * to_stride + at, load(from + row * from_stride + at), kLanes<T>, Add);
      },
      [=](int64_t row, int64_t at) {
        const T value = from[row * from_stride + at];
        to[row * to_stride + at] = Add ? to[row * to_stride + at] + value : value;
      });
}

template <class T>
KAN_INLINE void zero_block(const Block block, T* to, int64_t stride) {
  if (block.rows == 0) return;
  for_each_entry<T>(
      block, [=](int64_t row, int64_t at) { store(to + row * stride + at, Vec<T>{}); },
      [=](int64_t row, int64_t at) { to[row * stride + at] = 0; });
}

template <class T>
class ShiftedGradient final : public OutputGradient<T> {
 public:
  ShiftedGradient(const Geometry& geometry, const T* grad)
      : routes_(geometry, {0, geometry.output_pixels()}),
        channels_(geometry.channels),
        grad_(grad) {}

  void read(Range samples, Range chunk, T* rows, int64_t stride) override {
    const int64_t left_over = chunk.size() % kLanes<T>;
    for (int64_t b = 0; left_over && b < samples.size(); ++b)
      store(rows + b * stride + chunk.size() - left_over, Vec<T>{});
    routes_.for_each_block(
        samples, chunk,
        [&](Block block) {
          move_block<false>(block, grad_ + block.place, channels_,
                            rows + block.sample * stride + block.column, stride);
        },
        [&](Block gap) { zero_block(gap, rows + gap.sample * stride + gap.column, stride); });
  }

 private:
  Routes routes_;
  const int64_t channels_;
  const T* const grad_;
};

template <class T>
T* advanced(T* pointer, int64_t count) {
  return pointer ? pointer + count : nullptr;
}

// Calls `body(group, its layer)`. Many groups are shared out among threads; few each get them all.
template <class T, class Body>
void for_each_group(Layer<T> first, int64_t groups, Body body) {
  first.batch /= groups;
  const int64_t threads = useful_threads(first.threads, groups * first.cycles());
  const bool shared_out = threads > 1 && (groups >= 4 * threads || groups % threads == 0);
  const int64_t tasks = shared_out ? threads * tasks_each(threads, groups / threads, 1) : 1;
  run_tasks(tasks, first.threads, [&](int64_t task) {
    const Range own = Range{0, groups}.part(task, tasks);
    for (int64_t group = own.begin; group < own.end; ++group) {
      Layer<T> layer = first;
      if (shared_out) layer.threads = 1;
      const int64_t inputs = group * layer.in, edges = inputs * layer.out;
      layer.x += inputs * layer.batch;
      layer.factor = advanced(layer.factor, inputs * layer.batch);
      layer.knots += inputs * layer.knot_count;
      first.with_coefficients(
          [&](const auto* stored) { layer.coefficients = stored + edges * layer.count; });
      layer.scale = advanced(layer.scale, edges);
      layer.base_weight = advanced(layer.base_weight, edges);
      body(group, layer);
    }
  });
}

// Each task owns some slices of y along its first axis of any size, and so tasks write apart. Where
// two tasks meet inside an image, both read the input's slices around the cut.
template <class T>
void forward(const Layer<T>& layer, const Geometry& geometry, T* y) {
  const Axis* cut = geometry.axes;
  while (cut + 1 < geometry.axes + kAxes && cut->in == 1 && cut->out == 1) ++cut;
  const int64_t slices = geometry.images * cut->out, reach = (cut->taps - 1) * cut->dilation;
  const int64_t in_size = layer.batch / (geometry.images * cut->in);
  const int64_t out_size = geometry.output_pixels() / slices;
  const auto first_sample = [&](int64_t slice, int64_t ahead) {
    const int64_t position = max(0, min(slice % cut->out - cut->shift + ahead, cut->in));
    return (slice / cut->out * cut->in + position) * in_size;
  };

  const int64_t threads = min(useful_threads(layer.threads, layer.cycles()), slices);
  const int64_t least = max(PanelSums<T>::longest_tile(layer),
                            geometry.images >= 8 * threads ? 0 : 32 * reach * in_size);
  const int64_t tasks = min(threads * tasks_each(threads, layer.batch / threads, least), slices);
  run_tasks(tasks, layer.threads, [&](int64_t task) {
    const Range own =
        Range{0, slices}.part(task, tasks, geometry.images >= 8 * threads ? cut->out : 1);
    const Range all_samples{first_sample(own.begin, 0), first_sample(own.end - 1, reach + 1)};
    if (all_samples.size() <= 0) return;
    Routes routes(geometry, {own.begin * out_size, own.end * out_size});
    PanelSums<T> panels(layer, all_samples.size(), layer.out, false);
    panels.for_each_tile(all_samples, {0, layer.out}, [&](Range samples, Range outputs) {
      panels.sum(samples, outputs, [&](Range chunk, const T* sums) {
        const int64_t stride = round_up(chunk.size(), kLanes<T>);
        routes.for_each_block(
            samples, chunk,
            [&](Block block) {
              move_block<true>(block, sums + block.sample * stride + block.column, stride,
                               y + block.place, geometry.channels);
            },
            [](Block) {});
      });
    });
  });
}

const char* conv_forward(const ForwardArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    const int64_t y_size = a.geometry.output_pixels() * a.geometry.channels;
    for_each_group(Layer<T>(a.layer), a.geometry.groups, [&](int64_t group, const Layer<T>& layer) {
      forward(layer, a.geometry, static_cast<T*>(a.y) + group * y_size);
    });
  });
}
KAN_EXPORT(conv_forward, ForwardArguments);

const char* conv_backward(const BackwardArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    const int64_t y_size = a.geometry.output_pixels() * a.geometry.channels;
    const Gradients<T> all = typed<T>(a.gradients);
    for_each_group(Layer<T>(a.layer), a.geometry.groups, [&](int64_t group, const Layer<T>& layer) {
      const int64_t edges = group * layer.in * layer.out;
      const Gradients<T> own{advanced(all.x, group * layer.in * layer.batch),
                             advanced(all.coefficients, edges * layer.count),
                             advanced(all.scale, edges), advanced(all.base_weight, edges), nullptr};
      split_backward(layer, own, [&](Range samples, Range inputs, const Gradients<T>& into) {
        ShiftedGradient<T> grad(a.geometry, static_cast<const T*>(a.grad) + group * y_size);
        backward_wide<T>({layer, grad, samples, inputs, into});
      });
    });
  });
}
KAN_EXPORT(conv_backward, BackwardArguments);

}  // namespace
}  // namespace kan
