// Moves a block of a row-major matrix to and from contiguous columns.
#pragma once

#include "runtime.h"

namespace kan {

// Column c of `rows` x `width` goes to `columns + c * stride`, padded with zeros to whole vectors.
template <class T>
void load_columns(const T* matrix, int64_t matrix_stride, int64_t rows, int64_t width, T* columns,
                  int64_t stride);

// The way back. It adds to the matrix if `add`.
template <class T>
void store_columns(const T* columns, int64_t stride, int64_t rows, int64_t width, T* matrix,
                   int64_t matrix_stride, bool add);

// Writes the transpose of `rows` x `width`, and touches nothing around either matrix.
template <class T>
void transpose_matrix(const T* from, int64_t stride, int64_t rows, int64_t width, T* to,
                      int64_t to_stride);

}  // namespace kan
