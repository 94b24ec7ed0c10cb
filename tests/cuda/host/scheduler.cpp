// Runs a block's threads as coroutines, each from one barrier or shuffle to its next.
//
// A thread gets as far ahead of the others as CUDA allows, and launches alternate between running
// blocks and threads first to last and last to first. So a missing barrier gives a wrong result.
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <map>
#include <mutex>

#include "../../../csrc/binding.h"

namespace kan::cuda {
alignas(16) unsigned char shared_memory[256 * 1024];
}

namespace host_gpu {
namespace {

constexpr int kMaxThreads = 1024, kWarp = 32, kStackBytes = 128 * 1024;
constexpr int kFinished = 0, kShuffling = -1;  // any other state is the line of a barrier

struct Thread {
  void* resume[5];
  char* stack;
  int state;
  double sent, received;
  int partner;
};

Thread threads[kMaxThreads];
void* scheduler[5];
const std::function<void()>* body;

std::mutex one_launch;
std::map<void*, size_t> allowed_shared_bytes;
int multiprocessor_bytes = 228 * 1024;  // an H100's
bool backwards = false;

// swapcontext makes a system call each time, so it only starts threads; these switch between them.
__attribute__((noinline, no_sanitize("address"))) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noinline, no_sanitize("address"))) void switch_over(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void wait(int state) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state;
  switch_over(thread.resume, scheduler);
}

void thread_main() {
  for (;; (*body)()) wait(kFinished);
}

__attribute__((noinline, no_sanitize("address"))) void create(int index) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {threads[index].stack = new char[kStackBytes], 0, kStackBytes};
  makecontext(&context, thread_main, 0);
  threadIdx.x = index;
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

int in_turn(int step, int count) { return backwards ? count - 1 - step : step; }

// Runs a warp until its lanes have all finished or reached a barrier.
cudaError_t run_warp(int warp) {
  Thread* lanes = threads + warp * kWarp;
  for (;;) {
    int shuffling = 0;
    for (int step = 0; step < kWarp; ++step) {
      const int lane = in_turn(step, kWarp);
      threadIdx.x = warp * kWarp + lane;
      switch_over(scheduler, lanes[lane].resume);
      shuffling += lanes[lane].state == kShuffling;
    }
    if (shuffling == 0) return cudaSuccess;
    if (shuffling < kWarp) return "only part of a warp reached a shuffle";
    for (int lane = 0; lane < kWarp; ++lane) lanes[lane].received = lanes[lanes[lane].partner].sent;
  }
}

cudaError_t run_block(int warps) {
  do {
    for (int step = 0; step < warps; ++step) {
      if (cudaError_t error = run_warp(in_turn(step, warps))) return error;
    }
    for (int index = 0; index < warps * kWarp; ++index) {
      if (threads[index].state != threads[0].state) return "only part of a block reached a barrier";
    }
  } while (threads[0].state != kFinished);
  return cudaSuccess;
}

struct Device {
  int64_t multiprocessor_bytes, backwards;
};

const char* configure(const Device& device) {
  multiprocessor_bytes = int(device.multiprocessor_bytes), backwards = device.backwards;
  allowed_shared_bytes.clear();
  return nullptr;
}

KAN_EXPORT(configure, Device);

}  // namespace

void barrier(int line) { wait(line); }

double shuffle(double value, int lane_mask) {
  Thread& thread = threads[threadIdx.x];
  thread.sent = value, thread.partner = (threadIdx.x ^ lane_mask) % kWarp;
  wait(kShuffling);
  return thread.received;
}

cudaError_t allow_shared_memory(void* kernel, int bytes) {
  const std::lock_guard lock(one_launch);
  allowed_shared_bytes[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t run(void* kernel, dim3 grid, dim3 block, size_t shared_bytes,
                const std::function<void()>& thread) {
  using kan::cuda::shared_memory;
  const std::lock_guard lock(one_launch);
  if (!grid.x || !block.x || block.x > kMaxThreads || block.x % kWarp) return "invalid grid";
  if (shared_bytes > allowed_shared_bytes.try_emplace(kernel, 48 * 1024).first->second) {
    return "too much shared memory";
  }
  ASAN_POISON_MEMORY_REGION(shared_memory, sizeof shared_memory);
  ASAN_UNPOISON_MEMORY_REGION(shared_memory, shared_bytes);
  for (unsigned index = 0; index < block.x; ++index) {
    if (!threads[index].stack) create(index);
  }
  body = &thread, blockDim = block;
  for (unsigned step = 0; step < grid.x; ++step) {
    blockIdx.x = in_turn(step, grid.x);
    std::memset(shared_memory, 0x7f, shared_bytes);  // huge as a number, and as an index
    if (cudaError_t error = run_block(block.x / kWarp)) {
      for (Thread& stuck : threads) stuck.stack = nullptr;
      return error;
    }
  }
  backwards = !backwards;
  return cudaSuccess;
}

}  // namespace host_gpu

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const int reserved = attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin ? 1024 : 0;
  *value = host_gpu::multiprocessor_bytes - reserved;
  return cudaSuccess;
}
