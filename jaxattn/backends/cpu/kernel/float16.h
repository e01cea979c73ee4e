// Conversions of float16: by the CPU's own instructions where it has them, and otherwise on the bits.
#pragma once

#include <cmath>

#include "vectors.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace jaxattn {

typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));

constexpr uint32_t kRebias = (127 - 15) << 23;  // from float16's exponent to float32's

INLINE Floats from_float16(Shorts bits) {
#if JAXATTN_LANES == 16 && defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)bits);
#elif JAXATTN_LANES == 8 && defined(__F16C__)
  return _mm256_cvtph_ps((__m128i)bits);
#elif defined(__aarch64__)
  typedef __fp16 Halves __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector((Halves)bits, Floats);
#else
  Words words = __builtin_convertvector(bits, Words), exponent = words & 0x7C00;
  Words normal = ((words & 0x7FFF) << 13) + kRebias;
  Words subnormal = (Words)((Floats)(normal + (1 << 23)) - 0x1p-14f);
  Words magnitude = exponent == 0 ? subnormal : exponent == 0x7C00 ? normal + kRebias : normal;
  return (Floats)(magnitude | (words & 0x8000) << 16);
#endif
}

// Rounded to nearest even.
INLINE uint16_t to_float16(float x) {
#if JAXATTN_LANES > 4 && defined(__F16C__)
  return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  __fp16 half = x;
  return load<uint16_t>(&half);
#else
  float magnitude = std::abs(x);
  uint32_t sign = load<uint32_t>(&x) >> 16 & 0x8000, bits = load<uint32_t>(&magnitude) - kRebias;
  if (x != x) return 0x7E00;
  if (magnitude >= 65520) return sign | 0x7C00;
  if (magnitude < 0x1p-14f) return sign | std::lrint(magnitude * 0x1p24f);
  return sign | (bits + 0xFFF + (bits >> 13 & 1)) >> 13;
#endif
}

}  // namespace jaxattn
