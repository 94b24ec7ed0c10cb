// Independent multiply-adds on registers, as many as a core can have under way.
#include <cstdint>

static int64_t multiply_adds(int64_t rounds) {
  typedef float Vec __attribute__((vector_size(VECTOR_BYTES)));
  Vec sums[12] = {}, times = 1e-3f - Vec{};
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Vec& sum : sums) {
      sum += times * times;
#ifdef __x86_64__
      asm volatile("" : "+v"(sum), "+v"(times));
#else
      asm volatile("" : "+w"(sum), "+w"(times));
#endif
    }
  }
  return rounds * 12 * VECTOR_BYTES / sizeof(float);
}

extern "C" int64_t run(int64_t rounds, int64_t threads) {
  int64_t total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  total += multiply_adds(rounds);
  return total;
}
