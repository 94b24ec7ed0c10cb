// RBF layers with few inputs. A thread keeps one centre in registers while the rows pass by, so
// distances come from true differences.
#include "../basis/radial.h"
#include "../binding.h"
#include "sums.h"

namespace kan::cuda {
namespace {

constexpr int kTileRows = 32;

struct Rbf {
  int64_t profile, batch, inputs, outputs, widths_each, dtype, weight_dtype;
  void* x;           // (batch, inputs), of `dtype`
  void* centres;     // (outputs, inputs)
  void* log_sigmas;  // (outputs, widths_each), where widths_each is 1 or `inputs`

  KAN_INLINE int64_t centre_tiles() const { return ceil_div(outputs, kThreads); }
  int threads() const { return int(smaller<int64_t>(kThreads, ceil_div(outputs, kWarp) * kWarp)); }
};

// `Inputs` is the layer's count, padded with zeros to a power of two.
template <class T, int Inputs>
struct Centre {
  using Row = Pack<T, Inputs>;
  int64_t index;
  bool exists;
  T position[Inputs], inverse_width[Inputs];

  KAN_DEVICE explicit Centre(const Rbf& rbf) {
    index = blockIdx.x % rbf.centre_tiles() * kThreads + threadIdx.x;
    exists = index < rbf.outputs;
    if (!exists) index = 0;
    T width = 0;
    KAN_UNROLL
    for (int i = 0; i < Inputs; ++i) {
      if (i < rbf.widths_each) {
        const T log_sigma = load<T>(rbf.log_sigmas, rbf.weight_dtype, index * rbf.widths_each + i);
        width = Math<T>::exp(T(-0.5) * log_sigma);
      }
      position[i] =
          i < rbf.inputs ? load<T>(rbf.centres, rbf.weight_dtype, index * rbf.inputs + i) : 0;
      inverse_width[i] = i < rbf.inputs ? width : 0;
    }
  }

  // Also gives the scaled differences.
  KAN_DEVICE T value(int64_t profile, Row x, T (&offsets)[Inputs]) const {
    T distance = 0;
    KAN_UNROLL
    for (int i = 0; i < Inputs; ++i) {
      offsets[i] = (x.at[i] - position[i]) * inverse_width[i];
      distance += offsets[i] * offsets[i];
    }
    return radial_value<Math<T>>(profile, distance);
  }
};

// Copies a tile of x to shared memory, and returns how many rows it has.
template <class T, int Inputs>
KAN_DEVICE int load_rows(const Rbf& rbf, int64_t first_row, Pack<T, Inputs>* tile) {
  const int rows = int(smaller<int64_t>(kTileRows, rbf.batch - first_row));
  __syncthreads();
  for (int item = threadIdx.x; item < rows * Inputs; item += blockDim.x) {
    const int row = item / Inputs, i = item % Inputs;
    const T x = i < rbf.inputs ? load<T>(rbf.x, rbf.dtype, (first_row + row) * rbf.inputs + i) : 0;
    tile[row].at[i] = x + (x - x);  // an infinite x must not pass for a far-away one
  }
  __syncthreads();
  return rows;
}

// A block takes up to kThreads centres, and every chunks-th tile of rows.
template <class T, int Inputs>
__global__ void __launch_bounds__(kThreads) rbf_forward_kernel(Rbf rbf, void* y, int64_t chunks) {
  const Centre<T, Inputs> centre(rbf);
  auto* tile = reinterpret_cast<Pack<T, Inputs>*>(shared_memory);
  for (int64_t first_row = blockIdx.x / rbf.centre_tiles() * kTileRows; first_row < rbf.batch;
       first_row += chunks * kTileRows) {
    const int rows = load_rows(rbf, first_row, tile);
    int64_t index = first_row * rbf.outputs + centre.index;
    for (int row = 0; centre.exists && row < rows; ++row, index += rbf.outputs) {
      T offsets[Inputs];
      store(y, rbf.weight_dtype, index, centre.value(rbf.profile, tile[row], offsets));
    }
  }
}

// Each is null if it is not wanted. All have the type of the arithmetic.
struct RbfPartials {
  void* by_x;        // (centre_tiles, batch, inputs)
  void* centres;     // (chunks, outputs, inputs)
  void* log_sigmas;  // (chunks, outputs, widths_each)
  int64_t chunks;
};

// A thread's sums of slope · offset and of slope · offset², over one round of rows.
template <class T, int Inputs>
struct Moments {
  T first[Inputs] = {}, second[Inputs] = {};

  KAN_DEVICE void write(const Rbf& rbf, const Centre<T, Inputs>& centre, RbfPartials partials,
                        int64_t chunk, bool first_round) const {
    const auto put = [&](void* data, int64_t count, int i, T value) {
      if (!data || i >= count) return;
      T& partial = static_cast<T*>(data)[(chunk * rbf.outputs + centre.index) * count + i];
      partial = first_round ? value : partial + value;
    };
    T all_seconds = 0;
    KAN_UNROLL
    for (int i = 0; i < Inputs; ++i) all_seconds += second[i];
    KAN_UNROLL
    for (int i = 0; i < Inputs; ++i) {
      put(partials.centres, rbf.inputs, i, -2 * first[i] * centre.inverse_width[i]);
      put(partials.log_sigmas, rbf.widths_each, i,
          rbf.widths_each == 1 ? -all_seconds : -second[i]);
    }
  }
};

// One pass gives every gradient. It computes y again, which is cheaper than reading it.
template <class T, int Inputs>
__global__ void __launch_bounds__(kThreads, Inputs * sizeof(T) > 64   ? 1
                                            : Inputs * sizeof(T) > 16 ? 2
                                                                      : 3)
    rbf_backward_kernel(Rbf rbf, void* grad, RbfPartials partials) {
  constexpr int kTilesPerRound = 8;  // short runs of additions bound the rounding error
  const Centre<T, Inputs> centre(rbf);
  auto* tile = reinterpret_cast<Pack<T, Inputs>*>(shared_memory);
  auto* warp_sums = tile + kTileRows;  // (warps, kTileRows)
  const int warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int64_t chunk = blockIdx.x / rbf.centre_tiles();

  int64_t first_row = chunk * kTileRows;
  for (bool first_round = true; first_row < rbf.batch; first_round = false) {
    Moments<T, Inputs> moments;
    for (int step = 0; step < kTilesPerRound && first_row < rbf.batch; ++step) {
      const int rows = load_rows(rbf, first_row, tile);
      for (int start = 0; start < rows; start += 4) {
        T grads[4];  // loaded together, to overlap the waits
        with_pointer<T>(grad, rbf.weight_dtype, [&](auto* typed) {
          KAN_UNROLL
          for (int r = 0; r < 4; ++r) {
            const int64_t row = first_row + smaller(start + r, rows - 1);
            grads[r] = T(typed[row * rbf.outputs + centre.index]);
          }
        });
        KAN_ROLLED
        for (int row = start; row < smaller(start + 4, rows); ++row) {
          T offsets[Inputs], by_x[Inputs];
          const T y = centre.value(rbf.profile, tile[row], offsets);
          const T slope = centre.exists ? grads[0] * radial_slope(rbf.profile, y) : 0;
          grads[0] = grads[1], grads[1] = grads[2], grads[2] = grads[3];
          KAN_UNROLL
          for (int i = 0; i < Inputs; ++i) {
            const T pull = slope * offsets[i];
            moments.first[i] += pull, moments.second[i] += pull * offsets[i];
            by_x[i] = pull * centre.inverse_width[i];
          }
          if (!partials.by_x) continue;
          const T sum = sum_across_lanes(by_x, kWarp);
          if (lane < Inputs) warp_sums[warp * kTileRows + row].at[lane] = sum;
        }
      }
      __syncthreads();
      for (int item = threadIdx.x; partials.by_x && item < rows * Inputs; item += blockDim.x) {
        const int row = item / Inputs, i = item % Inputs;
        T sum = 0;
        for (int from = 0; from < warps; ++from) sum += warp_sums[from * kTileRows + row].at[i];
        const int64_t place = blockIdx.x % rbf.centre_tiles() * rbf.batch + first_row + row;
        if (i < rbf.inputs) static_cast<T*>(partials.by_x)[place * rbf.inputs + i] = 2 * sum;
      }
      first_row += partials.chunks * kTileRows;
    }
    if (centre.exists) moments.write(rbf, centre, partials, chunk, first_round);
  }
}

// Calls body(T{}, Inputs).
template <class Body>
Error with_rbf_kernel(const Rbf& rbf, Body body) {
  return with_compute_type(rbf.dtype, [&](auto zero) -> Error {
    if (rbf.inputs <= 4) return body(zero, std::integral_constant<int, 4>{});
    if (rbf.inputs <= 8) return body(zero, std::integral_constant<int, 8>{});
    if (rbf.inputs <= 16) return body(zero, std::integral_constant<int, 16>{});
    return "a centre has more than 16 inputs";
  });
}

struct Forward {
  cudaStream_t stream;
  Rbf rbf;
  void* y;
  int64_t chunks;
};

Error rbf_forward(const Forward& call) {
  const Rbf& rbf = call.rbf;
  return with_rbf_kernel(rbf, [&](auto zero, auto inputs) {
    constexpr int kInputs = decltype(inputs)::value;
    const Grid grid{rbf.centre_tiles() * call.chunks, kTileRows * kInputs * sizeof zero,
                    rbf.threads()};
    return launch(rbf_forward_kernel<decltype(zero), kInputs>, call.stream, grid, rbf, call.y,
                  call.chunks);
  });
}

struct Backward {
  cudaStream_t stream;
  Rbf rbf;
  void *grad, *by_x, *by_centres, *by_log_sigmas;
  RbfPartials partials;
};

Error rbf_backward(const Backward& call) {
  const Rbf& rbf = call.rbf;
  const RbfPartials& partials = call.partials;
  Error error = with_rbf_kernel(rbf, [&](auto zero, auto inputs) {
    constexpr int kInputs = decltype(inputs)::value, kTileBytes = kTileRows * kInputs * sizeof zero;
    const Grid grid{rbf.centre_tiles() * partials.chunks, (1 + rbf.threads() / kWarp) * kTileBytes,
                    rbf.threads()};
    return launch(rbf_backward_kernel<decltype(zero), kInputs>, call.stream, grid, rbf, call.grad,
                  partials);
  });
  const auto finish = [&](Partials from, int64_t count, void* total, int64_t dtype) {
    if (!error && total) error = sum_chunks(call.stream, from, count, total, dtype);
  };
  finish({partials.by_x, rbf.centre_tiles()}, rbf.batch * rbf.inputs, call.by_x, rbf.dtype);
  finish({partials.centres, partials.chunks}, rbf.outputs * rbf.inputs, call.by_centres,
         rbf.weight_dtype);
  finish({partials.log_sigmas, partials.chunks}, rbf.outputs * rbf.widths_each, call.by_log_sigmas,
         rbf.weight_dtype);
  return error;
}

KAN_EXPORT(rbf_forward, Forward);
KAN_EXPORT(rbf_backward, Backward);

}  // namespace
}  // namespace kan::cuda
