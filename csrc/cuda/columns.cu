#include "columns.h"

namespace kan::cuda {
namespace {

constexpr int kFewChunks = 8;

// Lanes take neighbouring edges, and slots share their entries out.
template <class T>
__global__ void __launch_bounds__(kThreads)
    finish_kernel(Layer layer, Partials partials, WeightGradients gradients, int lanes) {
  const int slot = threadIdx.x / lanes, basis_count = layer.basis_count();
  const int entries = kFirstBasisEntry + basis_count;
  const int64_t edge = int64_t(blockIdx.x) * lanes + threadIdx.x % lanes;
  const int64_t edges = layer.inputs * layer.outputs, dtype = layer.weight_dtype;
  const int64_t input = edge / layer.outputs, output = edge % layer.outputs;
  const bool active = edge < edges;
  const T scale = active && layer.scale ? load<T>(layer.scale, dtype, edge) : T(1);

  T by_scale = 0;
  for (int entry = slot; active && entry < entries; entry += kThreads / lanes) {
    const int64_t place = (input * entries + entry) * layer.outputs + output;
    T sum = 0;
    KAN_UNROLL
    for (int chunk = 0; chunk < kFewChunks; ++chunk) {
      const int64_t index = chunk * edges * entries + place;
      sum += chunk < partials.chunks ? static_cast<const T*>(partials.data)[index] : T(0);
    }
    if (entry == kBaseEntry) {
      if (gradients.base_weight) store(gradients.base_weight, dtype, edge, sum);
    } else if (entry == kBiasEntry) {
      if (gradients.bias && input == 0) store(gradients.bias, dtype, output, sum);
    } else {
      const int64_t index =
          (input * basis_count + entry - kFirstBasisEntry) * layer.outputs + output;
      if (gradients.scale) by_scale += sum * load<T>(layer.coefficients, dtype, index);
      if (gradients.coefficients) store(gradients.coefficients, dtype, index, sum * scale);
    }
  }
  by_scale = sum_across_slots(by_scale, lanes);
  if (gradients.scale && active && slot == 0) store(gradients.scale, dtype, edge, by_scale);
}

}  // namespace

Error finish_weight_gradients(cudaStream_t stream, const Layer& layer, Partials partials,
                              WeightGradients gradients) {
  const int64_t edges = layer.inputs * layer.outputs;
  const int entries = kFirstBasisEntry + layer.basis_count();
  if (partials.chunks > kFewChunks) {
    const int64_t dtype = layer.weight_dtype == kFloat64 ? kFloat64 : kFloat32;
    if (Error error = sum_chunks(stream, partials, edges * entries, partials.data, dtype))
      return error;
    partials.chunks = 1;
  }
  const int lanes = kThreads / power_of_two(entries / 4, 1, 32);
  return with_compute_type(layer.weight_dtype, [&](auto zero) {
    const Grid grid{ceil_div(edges, lanes), kThreads * sizeof zero};
    return launch(finish_kernel<decltype(zero)>, stream, grid, layer, partials, gradients, lanes);
  });
}

}  // namespace kan::cuda
