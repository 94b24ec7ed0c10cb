#include "columns.h"

namespace kan {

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
      for (int64_t column = 0; column < width; column += L, from += L) {
        const int64_t count = min(width - column, L);
        Vec<T> v[L];
        KAN_UNROLL
        for (int n = 0; n < L; ++n)
          v[n] = n < height ? load(from + n * matrix_stride, count) : Vec<T>{};
        transpose<T>(v);
        KAN_UNROLL
        for (int n = 0; n < L; ++n) {
          if (n < count) store(columns + (column + n) * stride + row, v[n]);
        }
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
      for (int64_t column = 0; column < width; column += L, to += L) {
        const int64_t count = min(width - column, L);
        Vec<T> v[L];
        KAN_UNROLL
        for (int n = 0; n < L; ++n) {
          v[n] = n < count ? load(columns + (column + n) * stride + row) : Vec<T>{};
        }
        transpose<T>(v);
        KAN_UNROLL
        for (int n = 0; n < L; ++n) {
          if (n < height) deposit(to + n * matrix_stride, v[n], count, add);
        }
      }
    }
  }
}

template void load_columns(const float*, int64_t, int64_t, int64_t, float*, int64_t);
template void load_columns(const double*, int64_t, int64_t, int64_t, double*, int64_t);
template void store_columns(const float*, int64_t, int64_t, int64_t, float*, int64_t, bool);
template void store_columns(const double*, int64_t, int64_t, int64_t, double*, int64_t, bool);

}  // namespace kan
