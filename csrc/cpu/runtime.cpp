// How Python hands torch's thread pool to the kernels.
#include "runtime.h"

#include "../binding.h"

namespace kan {
namespace {

const char* use_thread_pool(const ParallelFor& function) {
  parallel_for = function;
  return nullptr;
}

}  // namespace

KAN_EXPORT(use_thread_pool, ParallelFor);

}  // namespace kan
