// The formats in which numbers are stored, and their exact widening to float32.
#pragma once

#include "float16.h"

namespace jaxattn {

enum class Format : int64_t { kFloat32, kBfloat16, kFloat16, kE4m3, kE5m2 };  // as `FORMATS` in backend.py

constexpr int bytes_of(Format format) {
  return format == Format::kFloat32 ? 4 : format == Format::kBfloat16 || format == Format::kFloat16 ? 2 : 1;
}

// A head is read in chunks of two vectors.
constexpr int kChunk = 2 * kLanes;

struct Chunk {
  Floats first, second;
};

typedef int8_t Bytes __attribute__((vector_size(kLanes)));

INLINE uint16_t to_bfloat16(float x) {
  uint32_t bits = load<uint32_t>(&x);
  return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE Shorts load_bytes(const char* source) {
#if JAXATTN_LANES == 16 && defined(__AVX512F__)  // GCC would take four instructions
  return (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
#elif JAXATTN_LANES == 8 && defined(__F16C__)
  return (Shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source)));
#else
  return __builtin_convertvector(load<Bytes>(source), Shorts);
#endif
}

INLINE Words load_shorts(const char* source) {
#if JAXATTN_LANES == 16 && defined(__AVX512F__)  // likewise
  return (Words)_mm512_cvtepi16_epi32(load<__m256i>(source));
#elif JAXATTN_LANES == 8 && defined(__AVX2__) && defined(__F16C__)
  return (Words)_mm256_cvtepi16_epi32(load<__m128i>(source));
#else
  return __builtin_convertvector(load<Shorts>(source), Words);
#endif
}

template <Format F>
INLINE Floats widen_vector(const char* source) {
  if constexpr (F == Format::kFloat32) {
    return load<Floats>(source);
  } else if constexpr (F == Format::kBfloat16) {
    return (Floats)(load_shorts(source) << 16);
  } else if constexpr (F == Format::kFloat16) {
    return from_float16(load<Shorts>(source));
  } else if constexpr (F == Format::kE5m2) {
    return from_float16(load_bytes(source) * 256);
  } else {
    // Aligned with float16's fields, a byte reads 2^8 too small, subnormals included. The top bit of the exponent then
    // holds a copy of the sign. This clears it, but sets it for a NaN, the one value that carries into it.
    Shorts bits = load_bytes(source) * 128;
    return from_float16(bits ^ ((bits + 0x80) & 0x4000)) * 256.0f;
  }
}

// A chunk of a head. For bfloat16 the vectors hold its even and its odd elements, which takes no shuffle.
template <Format F>
INLINE Chunk widen(const char* head, int chunk) {
  const char* source = head + int64_t{chunk} * kChunk * bytes_of(F);
  if constexpr (F == Format::kBfloat16) {
    Words pairs = load<Words>(source);
    return {(Floats)(pairs << 16), (Floats)(pairs & 0xFFFF0000u)};
  } else {
    return {widen_vector<F>(source), widen_vector<F>(source + kLanes * bytes_of(F))};
  }
}

template <int Parity>
struct Deinterleave {
  static constexpr int source(int i) { return 2 * i + Parity; }
};

// From the order that `widen` gives to the order of the head.
INLINE Chunk in_head_order(Format format, Chunk x) {
  if (format != Format::kBfloat16) return x;
  return {shuffle<Interleave<0>>(x.first, x.second), shuffle<Interleave<1>>(x.first, x.second)};
}

INLINE Chunk in_widened_order(Format format, Chunk x) {
  if (format != Format::kBfloat16) return x;
  return {shuffle<Deinterleave<0>>(x.first, x.second), shuffle<Deinterleave<1>>(x.first, x.second)};
}

// Call `function` with the format as a constant.
template <typename Function>
INLINE void with_format(Format format, Function function) {
  switch (format) {
    case Format::kFloat32: return function(std::integral_constant<Format, Format::kFloat32>());
    case Format::kBfloat16: return function(std::integral_constant<Format, Format::kBfloat16>());
    case Format::kFloat16: return function(std::integral_constant<Format, Format::kFloat16>());
    case Format::kE4m3: return function(std::integral_constant<Format, Format::kE4m3>());
    case Format::kE5m2: return function(std::integral_constant<Format, Format::kE5m2>());
  }
}

// A whole head, in its own order, with zeros up to the end of its last chunk. Nothing past the head is read.
// A null head is all zeros.
inline void read_head(Format format, const char* head, int width, Chunk* result) {
  if (!head) {
    std::fill_n(result, divide_up(width, kChunk), Chunk{});
    return;
  }
  with_format(format, [&](auto constant) {
    constexpr Format F = decltype(constant)::value;
    int whole = width / kChunk, left_over = width % kChunk;
    for (int chunk = 0; chunk < whole; ++chunk) result[chunk] = in_head_order(F, widen<F>(head, chunk));
    if (left_over) {
      char padded[kChunk * bytes_of(F)] = {};
      std::memcpy(padded, head + whole * sizeof padded, left_over * bytes_of(F));
      result[whole] = in_head_order(F, widen<F>(padded, 0));
    }
  });
}

// `values * factor`, rounded to nearest even. The width is a multiple of 8, and the fixed inner loops become vectors.
inline void write_head(Format format, const float* __restrict values, float factor, int width, char* __restrict head) {
  auto* floats = reinterpret_cast<float*>(head);
  auto* shorts = reinterpret_cast<uint16_t*>(head);
  for (int64_t start = 0; start < width; start += 8) {
    if (format == Format::kFloat32) {
      for (int i = 0; i < 8; ++i) floats[start + i] = values[start + i] * factor;
    } else if (format == Format::kBfloat16) {
      for (int i = 0; i < 8; ++i) shorts[start + i] = to_bfloat16(values[start + i] * factor);
    } else {
      for (int i = 0; i < 8; ++i) shorts[start + i] = to_float16(values[start + i] * factor);
    }
  }
}

}  // namespace jaxattn
