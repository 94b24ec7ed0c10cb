// Vectors of the width being compiled for. No other file in csrc/cpu names an instruction set.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "../basis/options.h"

// For loops whose length is often a constant 4, and otherwise known only at run time.
#define KAN_UNROLL_4 _Pragma("GCC unroll 4")

namespace kan {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;  // as wide as T
template <class T>
using IntVec = Vec<Int<T>>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

template <class T>
KAN_INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
KAN_INLINE void store(T* to, Vec<T> v) {
  std::memcpy(to, &v, sizeof v);
}

// Hides where a pointer came from. Otherwise GCC works out every constant offset from it ahead of a
// loop, and runs out of registers to keep them in.
template <class T>
KAN_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// sum += a · b, all in registers. Left to itself, GCC loads a shared factor again for each use, and
// moves sums between registers until the 16 of AVX2 overflow.
template <class V>
KAN_INLINE void multiply_add(V& sum, V a, V b) {
#if defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__)
  V in_place = sum;
  if constexpr (sizeof a[0] == 4) {
    asm("vfmadd231ps %2, %1, %0" : "+x"(in_place) : "x"(a), "x"(b));
  } else {
    asm("vfmadd231pd %2, %1, %0" : "+x"(in_place) : "x"(a), "x"(b));
  }
  sum = in_place;
#else
  sum += a * b;
#endif
}

template <class T>
KAN_INLINE Vec<T> broadcast(T scalar) {
  return splat<Vec<T>>(scalar);
}

template <class T, int... Lane>
KAN_INLINE IntVec<T> lane_numbers(std::integer_sequence<int, Lane...>) {
  return IntVec<T>{Lane...};
}

// The mask of the first `count` lanes.
template <class T>
KAN_INLINE IntVec<T> first_lanes(int64_t count) {
  return lane_numbers<T>(std::make_integer_sequence<int, kLanes<T>>{}) < Int<T>(count);
}

// Reads at most `count` >= 1 values, and fills the rest with zeros.
template <class T>
KAN_INLINE Vec<T> load(const T* from, int64_t count) {
  if (count >= kLanes<T>) return load(from);
#if defined(__AVX512F__)
  return Vec<T>(_mm512_maskz_loadu_epi32((1u << count * (sizeof(T) / 4)) - 1, from));
#elif defined(__AVX2__)
  return Vec<T>(_mm256_maskload_epi32((const int*)from, __m256i(first_lanes<T>(count))));
#else
  Vec<T> v{};
  KAN_UNROLL
  for (int lane = 0; lane < kLanes<T> - 1; ++lane) v[lane] = lane < count ? from[lane] : 0;
  return v;
#endif
}

// Likewise for 16-bit values, each into the low half of a lane.
KAN_INLINE Vec<uint32_t> load_halves(const void* from, int64_t count) {
#if defined(__AVX512F__)
  const __mmask16 mask = count >= 16 ? -1 : (1u << count) - 1;
  return Vec<uint32_t>(_mm512_maskz_cvtepu16_epi32(-1, _mm256_maskz_loadu_epi16(mask, from)));
#else
  typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));
  Halves halves{};
  count >= kLanes<float> ? std::memcpy(&halves, from, sizeof halves)
                         : std::memcpy(&halves, from, 2 * count);
#if defined(__AVX2__)
  return Vec<uint32_t>(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Vec<uint32_t>);
#endif
#endif
}

// Writes at most `count` >= 1 values.
template <class T>
KAN_INLINE void store(T* to, Vec<T> v, int64_t count) {
  if (count >= kLanes<T>) return store(to, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi32(to, (1u << count * (sizeof(T) / 4)) - 1, __m512i(v));
#else
  KAN_UNROLL
  for (int lane = 0; lane < kLanes<T> - 1; ++lane) {
    if (lane < count) to[lane] = v[lane];
  }
#endif
}

// Stores v, or adds it to what is there.
template <class T>
KAN_INLINE void deposit(T* to, Vec<T> v, int64_t count, bool add) {
  store(to, add ? v + load(to, count) : v, count);
}

// Lane n is entry `pick(n)` of a and b laid end to end.
template <class T, int (*pick)(int), int... Lane>
KAN_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, pick(Lane)...);
#else
  return __builtin_shuffle(a, b, IntVec<T>{pick(Lane)...});
#endif
}

template <int Odd>
constexpr int every_other(int lane) {
  return 2 * lane + Odd;
}

// The even or the odd entries of a and b laid end to end.
template <class T, int Odd>
KAN_INLINE Vec<T> unzip(Vec<T> a, Vec<T> b) {
  return shuffle<T, every_other<Odd>>(a, b, std::make_integer_sequence<int, kLanes<T>>{});
}

// AVX2 shuffles are quick within each 16-byte half of a vector, and for whole halves.
constexpr bool kHasHalves = kVectorBytes == 32;

template <int L, int Odd>
constexpr int every_other_in_half(int lane) {
  const int half = lane / (L / 2), place = 2 * (lane % (L / 2)) + Odd;
  return place / (L / 2) * L + half * (L / 2) + place % (L / 2);
}

template <int L, int Upper>
constexpr int same_half(int lane) {
  return lane / (L / 2) * L + Upper * (L / 2) + lane % (L / 2);
}

// `unzip`, for the lower halves and the upper halves apart.
template <class T, int Odd>
KAN_INLINE Vec<T> unzip_halves(Vec<T> a, Vec<T> b) {
  return shuffle<T, every_other_in_half<kLanes<T>, Odd>>(
      a, b, std::make_integer_sequence<int, kLanes<T>>{});
}

// The lower or the upper half of a, and then the same half of b.
template <class T, int Upper>
KAN_INLINE Vec<T> join_halves(Vec<T> a, Vec<T> b) {
  return shuffle<T, same_half<kLanes<T>, Upper>>(a, b,
                                                 std::make_integer_sequence<int, kLanes<T>>{});
}

// Takes rows of N values, laid end to end in N vectors, to one vector per column.
template <class T, int N = kLanes<T>>
KAN_INLINE void transpose(Vec<T>* v) {
  constexpr bool by_halves = kHasHalves && N == kLanes<T>;
  KAN_UNROLL
  for (int round = 0; round < __builtin_ctz(N); ++round) {
    Vec<T> next[N];
    KAN_UNROLL
    for (int n = 0; n < N / 2; ++n) {
      const Vec<T> a = v[2 * n], b = v[2 * n + 1];
      if (!by_halves) {
        next[n] = unzip<T, 0>(a, b), next[n + N / 2] = unzip<T, 1>(a, b);
      } else if (2 << round < N) {
        next[n] = unzip_halves<T, 0>(a, b), next[n + N / 2] = unzip_halves<T, 1>(a, b);
      } else {
        next[n] = join_halves<T, 0>(a, b), next[n + N / 2] = join_halves<T, 1>(a, b);
      }
    }
    KAN_UNROLL
    for (int n = 0; n < N; ++n) v[n] = next[n];
  }
}

// Lane n is the sum of the lanes of vector n, for kLanes vectors in memory.
template <class T, int N = kLanes<T>>
KAN_INLINE Vec<T> sum_each(const T* vectors) {
  if constexpr (N == 1) {
    return load(vectors);
  } else {
    const Vec<T> a = sum_each<T, N / 2>(vectors),
                 b = sum_each<T, N / 2>(vectors + N / 2 * kLanes<T>);
    if (!kHasHalves) return unzip<T, 0>(a, b) + unzip<T, 1>(a, b);
    if (N < kLanes<T>) return unzip_halves<T, 0>(a, b) + unzip_halves<T, 1>(a, b);
    return join_halves<T, 0>(a, b) + join_halves<T, 1>(a, b);
  }
}

template <class T>
KAN_INLINE T sum_lanes(Vec<T> v) {
  KAN_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes<T>); ++round) {
    v = unzip<T, 0>(v, v) + unzip<T, 1>(v, v);
  }
  return v[0];
}

template <class Mask>
KAN_INLINE bool any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return !_mm256_testz_si256(__m256i(mask), __m256i(mask));
#else
  const auto halves = Vec<int64_t>(mask);
  return halves[0] | halves[1];
#endif
}

// Whether `lane_bits` is one instruction.
#if defined(__AVX2__)
constexpr bool kQuickLaneBits = true;
#else
constexpr bool kQuickLaneBits = false;
#endif

// Bit n tells whether lane n of the mask is true.
template <class T>
KAN_INLINE unsigned lane_bits(IntVec<T> mask) {
#if defined(__AVX512F__)
  return sizeof(T) == 4 ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif defined(__AVX2__)
  return sizeof(T) == 4 ? _mm256_movemask_ps(__m256(mask)) : _mm256_movemask_pd(__m256d(mask));
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kLanes<T>; ++lane) bits |= (mask[lane] & 1) << lane;
  return bits;
#endif
}

// Entry `index` of a table in memory.
template <class T>
KAN_INLINE Vec<T> gather(const T* table, IntVec<T> index) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4)
    return _mm512_mask_i32gather_ps(Vec<T>{}, -1, __m512i(index), table, 4);
  else
    return _mm512_mask_i64gather_pd(Vec<T>{}, -1, __m512i(index), table, 8);
#else
  Vec<T> v;
  KAN_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) v[lane] = table[index[lane]];
  return v;
#endif
}

// Whether a look-up for each lane takes only a few instructions.
constexpr bool kQuickLookUps = kVectorBytes == 64;

// How many pairs of registers a table may fill while `permute` still beats `gather`.
template <class T>
constexpr int kPermutePairs = kVectorBytes == 64 ? 4 : kVectorBytes == 32 && sizeof(T) == 4;

// Entry `index`, modulo 2 kLanes, of a and b laid end to end. Only where kPermutePairs > 0.
template <class T>
KAN_INLINE Vec<T> permute(Vec<T> a, Vec<T> b, IntVec<T> index) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4)
    return _mm512_permutex2var_ps(a, __m512i(index), b);
  else
    return _mm512_permutex2var_pd(a, __m512i(index), b);
#elif defined(__AVX2__)
  const auto pick = [&](Vec<T> v) { return _mm256_permutevar8x32_ps(__m256(v), __m256i(index)); };
  return Vec<T>(_mm256_blendv_ps(pick(a), pick(b), __m256(index << 28)));
#else
  static_assert(sizeof(T) == 0);
#endif
}

template <class T>
KAN_INLINE Vec<T> square_root(Vec<T> v) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4)
    return _mm512_maskz_sqrt_ps(-1, v);
  else
    return _mm512_maskz_sqrt_pd(-1, v);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4)
    return _mm256_sqrt_ps(v);
  else
    return _mm256_sqrt_pd(v);
#else
  for (int lane = 0; lane < kLanes<T>; ++lane) v[lane] = std::sqrt(v[lane]);
  return v;
#endif
}

// While it lives, this thread treats denormal numbers as zero. Some x86 cores take a hundred times
// longer over them.
class FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
#endif
};

}  // namespace kan
