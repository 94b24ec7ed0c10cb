// The backward pass where the window is the whole basis. For a group of inputs, the weights'
// gradient is basisᵀ · grad, and x's is the slopes times weights · gradᵀ.
#include "backward.h"

namespace kan {
namespace {

constexpr int kPanelRows = 6;  // whose sums fit in registers, for a chunk
// The samples in one running sum. SSE2 has no fused multiply-add, and so rounds twice.
constexpr int kTile = kVectorBytes == 16 ? 128 : 256;
constexpr int kGroupRows = 72;       // whose records stay in the second-level cache
constexpr int kGradBytes = 1 << 20;  // of the output's gradient, per pass over the inputs

// The left factor of a product. Its entry (row, k) is `values[offsets[row] + k / L * step + k %
// L]`.
template <class T>
struct LeftMatrix {
  const T* values;
  const int32_t* offsets;
  int64_t rows, depth, step;
};

template <class T, int Rows, int Vectors>
void multiply_panel(const LeftMatrix<T> left, const T* right, T* product, int64_t stride) {
  constexpr int L = kLanes<T>;
  const T* rows[Rows];
  KAN_UNROLL
  for (int r = 0; r < Rows; ++r) rows[r] = left.values + left.offsets[min(r, left.rows - 1)];
  Vec<T> sum[Rows][Vectors] = {};
  const auto add = [&](int64_t at) __attribute__((always_inline)) {
    Vec<T> columns[Vectors];
    KAN_UNROLL
    for (int v = 0; v < Vectors; ++v) columns[v] = load(right + v * L);
    right += kChunkVectors * L;
    KAN_UNROLL
    for (int n = 0; n < Rows * Vectors; ++n)
      multiply_add(sum[n / Vectors][n % Vectors], broadcast(rows[n / Vectors][at]),
                   columns[n % Vectors]);
  };
  int64_t left_over = left.depth;
  for (; left_over >= L; left_over -= L) {
    KAN_UNROLL
    for (int lane = 0; lane < L; ++lane) add(lane);
    KAN_UNROLL
    for (int r = 0; r < Rows; ++r) rows[r] = opaque(rows[r] + left.step);
  }
  for (int64_t lane = 0; lane < left_over; ++lane) add(lane);
  KAN_UNROLL
  for (int r = 0; r < Rows; ++r, product = opaque(product + stride)) {
    if (r == left.rows) break;
    KAN_UNROLL
    for (int v = 0; v < Vectors; ++v) store(product + v * L, sum[r][v]);
  }
}

// product[row][columns] = left · right, where right is [k][a full chunk's width].
template <class T>
void multiply(LeftMatrix<T> left, const T* right, int64_t columns, T* product, int64_t stride) {
  with_constant<1, kChunkVectors>(ceil_div(columns, kLanes<T>), [&](auto vectors) {
    while (left.rows > 0) {
      // Two panels of four rows are quicker than one of six and one of two.
      const bool full = left.rows > 4 && left.rows != 7 && left.rows != 8;
      const auto panel =
          full ? multiply_panel<T, kPanelRows, vectors> : multiply_panel<T, 4, vectors>;
      panel(left, right, product, stride);
      const int done = full ? kPanelRows : 4;
      left.rows -= done, left.offsets += done, product += done * stride;
    }
  });
}

template <class T>
class DenseBackward {
  static constexpr int L = kLanes<T>, kChunk = kChunkVectors * L, kLine = 64 / sizeof(T);

 public:
  // Many weights need a longer tile to repay their packing.
  explicit DenseBackward(const BackwardTask<T>& task)
      : task_(task),
        layer_(task.layer),
        constants_(layer_.constant_rows()),
        rows_(layer_.rows - constants_),
        group_(min(task.inputs.size(), max(1, kGroupRows / rows_))),
        tile_(round_up(min(task.samples.size(), layer_.is_large() ? 512 : kTile), kChunk)),
        block_(task.outputs_within(kGradBytes, tile_)),
        stride_(TileReader<T>::column_stride(block_)),
        reader_(layer_, tile_, task.inputs, task.into.coefficients, task.into.x),
        input_stride_(tile_ / L * reader_.record_size() + kLine),
        x_gradient_(layer_, tile_, task.inputs, task.into.x),
        base_gradient_(layer_, task.by_base_x ? tile_ : 0, task.inputs, task.by_base_x),
        records_(group_ * input_stride_),
        grad_(tile_ * block_),
        transposed_(task.into.x ? tile_ * block_ : 0),
        weights_((group_ * rows_ + constants_) * stride_),
        grad_sums_(block_),
        by_terms_(group_ * rows_ * kChunk),
        by_x_(2 * group_ * tile_),
        value_offsets_(group_ * rows_),
        weight_offsets_(group_ * rows_) {
    list_varying_terms(layer_, group_, input_stride_, value_offsets_.get());
    for (int64_t row = 0; row < group_ * rows_; ++row)
      weight_offsets_[row] = (constants_ + row) * stride_;
  }

  void run() {
    const Gradients<T>& into = task_.into;
    Range{0, layer_.out}.in_pieces(block_, kChunk, [&](Range outputs) {
      task_.samples.in_pieces(tile_, kChunk, [&](Range samples) {
        read_grad(samples, outputs);
        if (!into.x && !into.coefficients) return;
        for (int64_t i = task_.inputs.begin; i < task_.inputs.end; i += group_) {
          const Range inputs{i, min(i + group_, task_.inputs.end)};
          for (int64_t n = 0; n < inputs.size(); ++n)
            reader_.read(samples, i + n, &records_[n * input_stride_], reader_.record_size());
          if (into.x) add_x_gradient(samples, inputs, outputs);
          if (into.coefficients) add_weight_gradient(samples, inputs, outputs);
        }
      });
    });
  }

 private:
  void read_grad(Range samples, Range outputs) {
    task_.pack_grad(samples, outputs, tile_, true, grad_.get());
    for (int64_t o = 0; o < outputs.size(); o += kChunk) {
      const T* chunk = &grad_[o * tile_];
      const int64_t size = min(kChunk, outputs.size() - o);
      for (int64_t at = 0; constants_ && at < size; at += L)
        store(&grad_sums_[o + at], sum_rows(chunk + at, samples.size(), kChunk));
      for (int64_t b = 0; task_.into.x && b < samples.size(); b += kChunk) {
        load_columns(chunk + b * kChunk, kChunk, min(kChunk, samples.size() - b), size,
                     &transposed_[b * block_ + o * kChunk], kChunk);
      }
    }
  }

  // In both functions below, an input's constant row is the last row of the input before it.
  void add_x_gradient(Range samples, Range inputs, Range outputs) {
    for (int64_t n = 0; n < inputs.size(); ++n) {
      pack_rows(layer_, inputs.begin + n, outputs, &weights_[n * rows_ * stride_], stride_,
                {constants_, layer_.rows});
    }
    const LeftMatrix<T> weights{weights_.get(), weight_offsets_.get(), inputs.size() * rows_,
                                outputs.size(), L};
    const int64_t rows = rows_, tile = tile_, input_stride = input_stride_;
    const bool base_apart = layer_.base_x;
    T *const by_x = by_x_.get(), *const by_base = by_x + group_ * tile;
    for (int64_t b = 0; b < samples.size(); b += kChunk) {
      const int64_t size = min(kChunk, samples.size() - b);
      multiply(weights, &transposed_[b * block_], size, by_terms_.get(), kChunk);
      for (int64_t at = 0; at < size; at += L) {
        const T* slopes = &records_[(b + at) / L * reader_.record_size() + reader_.slope_offset() +
                                    constants_ * L];
        const T* by_term = &by_terms_[at];
        for (int64_t n = 0; n < inputs.size(); ++n, slopes += input_stride) {
          Vec<T> sum{};
          KAN_UNROLL_4
          for (int64_t j = 0; j < rows - base_apart; ++j, by_term += kChunk)
            sum += load(slopes + j * L) * load(by_term);
          store(by_x + n * tile + b + at, sum);
          if (!base_apart) continue;
          store(by_base + n * tile + b + at, load(slopes + (rows - 1) * L) * load(by_term));
          by_term += kChunk;
        }
      }
    }
    const auto hand_over = [&](const InputGradient<T>& gradient, const T* columns) {
      for (int64_t i = inputs.begin; i < inputs.end; ++i, columns += tile) {
        std::memcpy(gradient.column(i), columns, round_up(samples.size(), L) * sizeof(T));
        gradient.finish(samples, i, outputs.begin > 0);
      }
    };
    hand_over(x_gradient_, by_x);
    if (task_.by_base_x) hand_over(base_gradient_, by_base);
  }

  void add_weight_gradient(Range samples, Range inputs, Range outputs) {
    const LeftMatrix<T> values{records_.get(), value_offsets_.get(), inputs.size() * rows_,
                               samples.size(), reader_.record_size()};
    for (int64_t o = 0; o < outputs.size(); o += kChunk) {
      multiply(values, &grad_[o * tile_], min(kChunk, outputs.size() - o),
               &weights_[constants_ * stride_ + o], stride_);
    }
    for (int64_t n = 0; n < inputs.size(); ++n) {
      T* rows = &weights_[n * rows_ * stride_];
      if (constants_) std::memcpy(rows, grad_sums_.get(), round_up(outputs.size(), L) * sizeof(T));
      unpack_rows(layer_, task_.into, inputs.begin + n, outputs, rows, stride_,
                  samples.begin > task_.samples.begin);
    }
  }

  const BackwardTask<T>& task_;
  const Layer<T>& layer_;
  const int64_t constants_, rows_;      // of one input: those that the products skip, and the rest
  const int64_t group_, tile_, block_;  // the most inputs, samples and outputs at once
  const int64_t stride_;                // between rows of `weights_`
  const TileReader<T> reader_;
  const int64_t input_stride_;  // between the records of two inputs, which share no cache set
  const InputGradient<T> x_gradient_, base_gradient_;
  Buffer<T> records_, grad_;
  Buffer<T> transposed_;  // [chunk of samples][output][sample]
  Buffer<T> weights_;     // [input][row][output], and then their gradient
  Buffer<T> grad_sums_, by_terms_, by_x_;
  Buffer<int32_t> value_offsets_, weight_offsets_;
};

}  // namespace

template <class T>
void backward_dense(const BackwardTask<T>& task) {
  DenseBackward<T>(task).run();
}

template void backward_dense(const BackwardTask<float>&);
template void backward_dense(const BackwardTask<double>&);

}  // namespace kan
