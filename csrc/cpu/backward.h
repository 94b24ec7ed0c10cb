// The three methods for a backward pass that is vectorised over outputs, and what they read.
#pragma once

#include "gradients.h"

namespace kan {

// Where the gradient by a layer's outputs comes from.
template <class T>
struct OutputGradient {
  // Writes a row every `stride` entries for each sample, padded with zeros to whole vectors.
  virtual void read(Range samples, Range chunk, T* rows, int64_t stride) = 0;

 protected:
  ~OutputGradient() = default;
};

// The gradient as a plain matrix, [sample][output].
template <class T>
class GradientMatrix final : public OutputGradient<T> {
 public:
  GradientMatrix(const T* grad, int64_t outputs) : grad_(grad), outputs_(outputs) {}

  void read(Range samples, Range chunk, T* rows, int64_t stride) override {
    const int64_t outputs = outputs_, size = chunk.size(), whole = size - size % kLanes<T>;
    const T* from = grad_ + samples.begin * outputs + chunk.begin;
    for (int64_t b = 0; b < samples.size(); ++b, from += outputs, rows += stride) {
      for (int64_t at = 0; at < whole; at += kLanes<T>) store(rows + at, load(from + at));
      if (whole < size) store(rows + whole, load(from + whole, size - whole));
    }
  }

 private:
  const T* const grad_;
  const int64_t outputs_;
};

// The sum of one vector from each of so many rows.
template <class T>
Vec<T> sum_rows(const T* rows, int64_t count, int64_t stride) {
  Vec<T> sums[4] = {};
  int64_t b = 0;
  for (; b + 4 <= count; b += 4) {
    KAN_UNROLL
    for (int n = 0; n < 4; ++n) sums[n] += load(rows + (b + n) * stride);
  }
  for (; b < count; ++b) sums[0] += load(rows + b * stride);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// One task's share of a backward pass.
template <class T>
struct BackwardTask {
  static constexpr int L = kLanes<T>, kChunk = kChunkVectors * L;

  const Layer<T>& layer;
  OutputGradient<T>& grad;
  Range samples, inputs;
  Gradients<T> into;
  T* by_base_x = nullptr;  // for a layer with a `base_x`, which only `backward_dense` serves

  // How many outputs a pass over the inputs takes, if their gradient may fill so many bytes.
  int64_t outputs_within(int64_t bytes, int64_t tile) const {
    return min(max(1, bytes / (tile * kChunk * sizeof(T))), ceil_div(layer.out, kChunk)) * kChunk;
  }

  // Reads the gradient as [sample][output], and adds it to the bias's.
  void read_grad(Range tile_samples, Range outputs, T* rows, int64_t stride) const {
    grad.read(tile_samples, outputs, rows, stride);
    for (int64_t at = 0; into.bias && at < outputs.size(); at += L) {
      deposit(into.bias + outputs.begin + at, sum_rows(rows + at, tile_samples.size(), stride),
              outputs.size() - at, tile_samples.begin > samples.begin);
    }
  }

  // The same as [chunk][`tile` samples][chunk's width]. With `padded`, the rows of a narrow last
  // chunk are as far apart as the others'.
  void pack_grad(Range tile_samples, Range outputs, int64_t tile, bool padded, T* packed) const {
    for (int64_t o = outputs.begin; o < outputs.end; o += kChunk, packed += kChunk * tile) {
      const Range chunk{o, min(o + kChunk, outputs.end)};
      read_grad(tile_samples, chunk, packed, padded ? kChunk : round_up(chunk.size(), L));
    }
  }
};

// One walk over sorted samples makes all gradients. It needs many registers, or few outputs.
template <class T>
void backward_in_one_pass(const BackwardTask<T>& task);

// Separate walks over sorted samples make the weights' gradients and x's.
template <class T>
void backward_in_two_passes(const BackwardTask<T>& task);

// Two matrix products, where the window is the whole basis.
template <class T>
void backward_dense(const BackwardTask<T>& task);

// Whichever of those suits the layer.
template <class T>
void backward_wide(const BackwardTask<T>& task) {
  const Layer<T>& layer = task.layer;
  constexpr bool few_registers = kRegisters == 16;
  constexpr int kLeastVectors = 7;  // of outputs, to repay a second pass
  const bool touches_most_rows = task.samples.size() * layer.window >= 2 * layer.count;
  if (layer.is_global || (few_registers && layer.is_dense())) return backward_dense(task);
  if (few_registers && ceil_div(layer.out, kLanes<T>) >= kLeastVectors && touches_most_rows)
    return backward_in_two_passes(task);
  backward_in_one_pass(task);
}

}  // namespace kan
