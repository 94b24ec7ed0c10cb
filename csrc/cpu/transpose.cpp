// Transposes each of a stack of matrices. A convolution moves its channels last and back with this,
// several times faster than a strided copy does.
#include "../binding.h"
#include "columns.h"

namespace kan {
namespace {

struct TransposeArguments {
  int64_t threads, scalar_bytes, matrices, rows, columns;
  const void* from;
  void* to;
};

const char* transpose_each(const TransposeArguments& a) {
  return with_scalar(a.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    constexpr int kSide = 64;  // of a block that stays in the first-level cache
    const int64_t down = ceil_div(a.rows, kSide), across = ceil_div(a.columns, kSide);
    const int64_t size = a.rows * a.columns, blocks = a.matrices * down * across;
    const int64_t tasks = min(useful_threads(a.threads, a.matrices * size / 2), max(blocks, 1));
    run_tasks(tasks, a.threads, [&](int64_t task) {
      const Range own = Range{0, blocks}.part(task, tasks);
      for (int64_t block = own.begin; block < own.end; ++block) {
        const int64_t start = block / (down * across) * size;
        const int64_t row = block / across % down * kSide, column = block % across * kSide;
        transpose_matrix(static_cast<const T*>(a.from) + start + row * a.columns + column,
                         a.columns, min(kSide, a.rows - row), min(kSide, a.columns - column),
                         static_cast<T*>(a.to) + start + column * a.rows + row, a.rows);
      }
    });
  });
}
KAN_EXPORT(transpose_each, TransposeArguments);

}  // namespace
}  // namespace kan
