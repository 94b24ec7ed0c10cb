#include "columns.h"

namespace kan {
namespace {

// Reads `rows` x `width`, and writes `to_rows` x `to_width` of its transpose, padded with zeros.
template <class T>
KAN_INLINE void transpose_block(const T* from, int64_t stride, int64_t rows, int64_t width, T* to,
                                int64_t to_stride, int64_t to_rows, int64_t to_width, bool add) {
  constexpr int L = kLanes<T>;
  const auto run = [&](bool whole) __attribute__((always_inline)) {
    Vec<T> v[L];
    KAN_UNROLL
    for (int n = 0; n < L; ++n, from = opaque(from + stride)) {
      v[n] = whole || n < rows ? load(from, whole ? L : width) : Vec<T>{};
    }
    transpose<T>(v);
    KAN_UNROLL
    for (int n = 0; n < L; ++n, to = opaque(to + to_stride)) {
      if (whole || n < to_rows) deposit(to, v[n], whole ? L : to_width, add);
    }
  };
  rows + width + to_rows + to_width == 4 * L ? run(true) : run(false);
}

}  // namespace

template <class T>
void load_columns(const T* matrix, int64_t matrix_stride, int64_t rows, int64_t width, T* columns,
                  int64_t stride) {
  constexpr int L = kLanes<T>;
  for (int64_t row = 0; row < rows; row += L) {
    const T* from = matrix + row * matrix_stride;
    const int64_t height = min(rows - row, L);
    if (matrix_stride == 1) {
      store(columns + row, load(from, height));
    } else if (matrix_stride == 2 && width == 2 && height == L) {
      Vec<T> v[2] = {load(from), load(from + L)};
      transpose<T, 2>(v);
      store(columns + row, v[0]);
      store(columns + stride + row, v[1]);
    } else {
      for (int64_t column = 0; column < width; column += L) {
        transpose_block(from + column, matrix_stride, height, min(width - column, L),
                        columns + column * stride + row, stride, min(width - column, L), L, false);
      }
    }
  }
}

template <class T>
void store_columns(const T* columns, int64_t stride, int64_t rows, int64_t width, T* matrix,
                   int64_t matrix_stride, bool add) {
  constexpr int L = kLanes<T>;
  for (int64_t row = 0; row < rows; row += L) {
    T* to = matrix + row * matrix_stride;
    const int64_t height = min(rows - row, L);
    if (matrix_stride == 1) {
      deposit(to, load(columns + row), height, add);
    } else if (width <= L / 2) {
      for (int64_t column = 0; column < width; ++column) {
        const T* from = columns + column * stride + row;
        T* at = to + column;
        if (add) {
          for (int n = 0; n < height; ++n) at[n * matrix_stride] += from[n];
        } else {
          KAN_UNROLL_4
          for (int n = 0; n < height; ++n) at[n * matrix_stride] = from[n];
        }
      }
    } else {
      for (int64_t column = 0; column < width; column += L) {
        transpose_block(columns + column * stride + row, stride, min(width - column, L), L,
                        to + column, matrix_stride, height, min(width - column, L), add);
      }
    }
  }
}

template <class T>
void transpose_matrix(const T* from, int64_t stride, int64_t rows, int64_t width, T* to,
                      int64_t to_stride) {
  constexpr int L = kLanes<T>;
  // Rows far apart share a few sets of the cache, so only a vector's worth of them is in use at
  // once.
  const bool by_rows = stride > to_stride;
  for (int64_t outer = 0; outer < (by_rows ? rows : width); outer += L) {
    for (int64_t inner = 0; inner < (by_rows ? width : rows); inner += L) {
      const int64_t row = by_rows ? outer : inner, column = by_rows ? inner : outer;
      const int64_t height = min(rows - row, L), length = min(width - column, L);
      transpose_block(from + row * stride + column, stride, height, length,
                      to + column * to_stride + row, to_stride, length, height, false);
    }
  }
}

template void transpose_matrix(const float*, int64_t, int64_t, int64_t, float*, int64_t);
template void transpose_matrix(const double*, int64_t, int64_t, int64_t, double*, int64_t);
template void load_columns(const float*, int64_t, int64_t, int64_t, float*, int64_t);
template void load_columns(const double*, int64_t, int64_t, int64_t, double*, int64_t);
template void store_columns(const float*, int64_t, int64_t, int64_t, float*, int64_t, bool);
template void store_columns(const double*, int64_t, int64_t, int64_t, double*, int64_t, bool);

}  // namespace kan
