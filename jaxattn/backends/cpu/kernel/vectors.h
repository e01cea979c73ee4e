// Vectors of the host's own width, in the notation that GCC and Clang share, and the arithmetic on them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

// Setting it by hand runs another CPU's tile shapes on this one, slowly, which is how the tests reach them.
#ifndef JAXATTN_LANES
#if defined(__AVX512F__)
#define JAXATTN_LANES 16
#elif defined(__AVX2__)
#define JAXATTN_LANES 8
#else
#define JAXATTN_LANES 4
#endif
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace jaxattn {

constexpr int kLanes = JAXATTN_LANES;
constexpr int kRegisters = kLanes == 8 ? 16 : 32;  // AVX2 has half as many as AVX-512 and NEON
constexpr float kInfinity = std::numeric_limits<float>::infinity();

typedef float Floats __attribute__((vector_size(4 * kLanes), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

constexpr int64_t divide_up(int64_t x, int64_t unit) { return (x + unit - 1) / unit; }
constexpr int64_t round_up(int64_t x, int64_t unit) { return divide_up(x, unit) * unit; }

// From any address, aligned or not.
template <typename T>
INLINE T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

INLINE void prefetch(const char* start, int bytes) {
  _Pragma("GCC unroll 2") for (int line = 0; line < bytes; line += 64) __builtin_prefetch(start + line);
}

INLINE float* scalars(Floats* vectors) { return reinterpret_cast<float*>(vectors); }
INLINE const float* scalars(const Floats* vectors) { return reinterpret_cast<const float*>(vectors); }
INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }  // `b` if either is NaN

// Lane i of the result is lane `Pattern::source(i)` of `a` followed by `b`.
template <typename Pattern, int... I>
INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(I)...);
#else
  return __builtin_shuffle(a, b, Words{Pattern::source(I)...});
#endif
}

template <typename Pattern>
INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes>());
}

// One of the two terms in a step of `lane_sums`. The first two steps stay within 128 bits, where shuffles are cheap.
template <int Step, int Term>
struct Fold {
  static constexpr int source(int i) {
    if (Step < 4) return (i & 2 ? kLanes : 0) + (i & ~3) + 2 * (i & 1) + Term;
    return (i & Step ? kLanes : 0) + (i & ~Step) + Term * Step;
  }
};

// Lane i of the result is the sum of the lanes of `x[i]`.
template <int Count = kLanes>
INLINE Floats lane_sums(const Floats* x) {
  if constexpr (Count == 1) {
    return x[0];
  } else {
    Floats a = lane_sums<Count / 2>(x), b = lane_sums<Count / 2>(x + Count / 2);
    return shuffle<Fold<Count / 2, 0>>(a, b) + shuffle<Fold<Count / 2, 1>>(a, b);
  }
}

template <int Half>
struct Interleave {
  static constexpr int source(int i) { return Half * kLanes / 2 + i / 2 + i % 2 * kLanes; }
};

// A square of kLanes vectors, which lie a stride apart.
inline void transpose(const Floats* from, int64_t from_stride, Floats* to, int64_t to_stride) {
  Floats x[kLanes], next[kLanes];
  UNROLL for (int i = 0; i < kLanes; ++i) x[i] = from[i * from_stride];
  UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = shuffle<Interleave<0>>(x[i], x[i + kLanes / 2]);
      next[2 * i + 1] = shuffle<Interleave<1>>(x[i], x[i + kLanes / 2]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) x[i] = next[i];
  }
  UNROLL for (int i = 0; i < kLanes; ++i) to[i * to_stride] = x[i];
}

template <int Distance>
struct Swap {
  static constexpr int source(int i) { return i ^ Distance; }
};

// The largest lane, in every lane.
template <int Distance = kLanes / 2>
INLINE Floats largest_lane(Floats x) {
  if constexpr (Distance == 0) {
    return x;
  } else {
    return largest_lane<Distance / 2>(larger(x, shuffle<Swap<Distance>>(x, x)));
  }
}

// exp(x) is `power * 2^r`, where `power` is a power of two and |r| <= 1/2.
struct Exponential {
  Floats power, r;
};

// For x < 88. Below -88 the power is exactly 0, and NaN gives NaN.
INLINE Exponential exponential(Floats x) {
  constexpr float kRounder = 12582912.0f + 127;  // adding it leaves a whole number's biased exponent in the low bits
  Floats twos = larger(splat(-88), x) * 1.44269504f;
  Floats whole = twos + kRounder;
  return {(Floats)((Words)whole << 23), twos - (whole - kRounder)};
}

INLINE Floats exp(Floats x) {
  auto [power, r] = exponential(x);
  Floats series = r * 1.32647269e-3f + 9.67151266e-3f;  // fitted to 2^r, with a relative error of 1e-7
  series = series * r + 5.55073374e-2f;
  series = series * r + 2.40222421e-1f;
  series = series * r + 6.93146978e-1f;
  return power * (series * r + 1.0f);
}

// By way of exp(x) - 1, which keeps its precision near 0, where a large soft cap puts every score.
INLINE Floats tanh(Floats x) {
  Words sign = (Words)x & 0x80000000u;
  auto [power, r] = exponential((Floats)((Words)x ^ sign) * -2.0f);
  Floats series = r * 1.54035304e-4f + 1.33335581e-3f;  // Taylor's series of (2^r - 1) / r
  series = series * r + 9.61812911e-3f;
  series = series * r + 5.55041087e-2f;
  series = series * r + 2.40226507e-1f;
  series = series * r + 6.93147181e-1f;
  Floats less_one = power * (series * r) + (power - 1.0f);
  return (Floats)((Words)(-less_one / (less_one + 2.0f)) ^ sign);
}

}  // namespace jaxattn
