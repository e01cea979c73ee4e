// The product of matrices of bfloat16 pairs, summed in float32, on the CPUs that have instructions for it.
#pragma once

#include "vectors.h"

// The tests define this on any CPU, to run the same layouts on plain arithmetic.
#if !defined(JAXATTN_PAIRS) && JAXATTN_LANES == 16 && defined(__AVX512BF16__)
#include <immintrin.h>
#if defined(__AMX_BF16__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#define JAXATTN_AMX
#else
#define JAXATTN_DOT
#endif
#define JAXATTN_PAIRS
#endif

namespace jaxattn {

#ifdef JAXATTN_PAIRS
constexpr bool kHasMatrixUnit = true;
#else
constexpr bool kHasMatrixUnit = false;
#endif

// `multiply` sets or adds to `c[i]`, for i < kChunk, the sum over j < depth of `a[i * pitch + j] . b[j]`.
// Each `b[j]` and `c[i]` is two vectors, and `depth` is a multiple of kLanes.
#ifdef JAXATTN_AMX

// Intel's tiles. A thread holds them for as long as this object lives.
class MatrixUnit {
 public:
  static bool is_available() {
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
    return granted;
  }

  MatrixUnit() {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } shapes;
    asm volatile("ldtilecfg %0" : : "m"(shapes));  // GCC's intrinsic says that it reads only 8 bytes
  }

  MatrixUnit(const MatrixUnit&) = delete;
  ~MatrixUnit() { _tile_release(); }

  template <bool Add>
  INLINE void multiply(const uint32_t* a, int64_t pitch, const Floats* b, int depth, Floats* c) const {
    constexpr int kStride = 2 * sizeof(Floats);
    asm volatile("" : : "r"(a), "r"(b), "r"(c) : "memory");  // GCC does not know that tiles are loaded from memory
    if (Add) {
      _tile_loadd(0, c, kStride);
      _tile_loadd(1, c + 1, kStride);
      _tile_loadd(2, c + 32, kStride);
      _tile_loadd(3, c + 33, kStride);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
    for (int j = 0; j < depth; j += 16) {
      _tile_stream_loadd(4, a + j, 4 * pitch);  // so that `b` and `c` stay in the first cache
      _tile_loadd(6, b + 2 * j, kStride);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, b + 2 * j + 1, kStride);
      _tile_dpbf16ps(1, 4, 7);
      _tile_stream_loadd(5, a + 16 * pitch + j, 4 * pitch);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, c, kStride);
    _tile_stored(1, c + 1, kStride);
    _tile_stored(2, c + 32, kStride);
    _tile_stored(3, c + 33, kStride);
    asm volatile("" : : : "memory");
  }
};

#else

// AVX-512's dot products, which AMD's cores run at twice the rate of float32, and Intel's more slowly than float32.
class MatrixUnit {
 public:
  static bool is_available() {
#ifdef JAXATTN_DOT
    return __builtin_cpu_is("amd");
#else
    return true;
#endif
  }

  template <bool Add>
  void multiply(const uint32_t* a, int64_t pitch, const Floats* b, int depth, Floats* c) const {
    constexpr int kStrip = 8;
    for (int first = 0; first < kChunk; first += kStrip, a += kStrip * pitch, c += 2 * kStrip) {
      Floats sums[2 * kStrip] = {};
      for (int j = 0; j < depth; ++j) {
        UNROLL for (int i = 0; i < 2 * kStrip; ++i) {
          sums[i] = add_dot(sums[i], Words{} + a[i / 2 * pitch + j], (Words)b[2 * j + i % 2]);
        }
      }
      UNROLL for (int i = 0; i < 2 * kStrip; ++i) c[i] = Add ? c[i] + sums[i] : sums[i];
    }
  }

 private:
  static INLINE Floats add_dot(Floats sum, Words a, Words b) {
#ifdef JAXATTN_DOT
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    return sum + (Floats)(a << 16) * (Floats)(b << 16) + (Floats)(a & 0xFFFF0000u) * (Floats)(b & 0xFFFF0000u);
#endif
  }
};

#endif

}  // namespace jaxattn
