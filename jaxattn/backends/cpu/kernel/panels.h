// Decode a panel of a weight matrix to float32: a few of its rows, over a stretch of their columns.
#pragma once

#include "formats.h"

namespace jaxattn {

// A `Matrices` of moe/matrices.py, without the scales of its rows.
struct Weights {
  const char* values;
  const char* block_scales;  // null if there are none
  Format format;
  bool fp4, by_column, swizzled;
  int64_t rows, columns;
  int64_t block_rows, block_columns;
  int64_t scale_rows, scale_columns;  // of one matrix's block scales, with any padding

  int64_t bytes(int64_t count) const { return fp4 ? count / 2 : count * bytes_of(format); }

  const char* address(int64_t group, int64_t row, int64_t column) const {
    return values + bytes(group * rows * columns + (by_column ? column * rows + row : row * columns + column));
  }

  // Of a row's first block scale. The 128x4 layout is described in quant/layouts.py.
  int64_t scale_index(int64_t group, int64_t row) const {
    int64_t start = group * scale_rows * scale_columns;
    if (!swizzled) return start + row * scale_columns;
    return start + row / 128 * 128 * scale_columns + row % 32 * 16 + row % 128 / 32 * 4;
  }
};

// The value of each byte of an fp4 block scale.
struct ScaleTable {
  float e4m3[256], e8m0[256];

  ScaleTable() {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      char repeated[kLanes];
      std::memset(repeated, byte, kLanes);
      e4m3[byte] = widen_vector<Format::kE4m3>(repeated)[0];
      uint32_t bits = byte == 255 ? 0x7FC00000 : byte << 23;
      e8m0[byte] = load<float>(&bits);
    }
  }
};

// kLanes e2m1 codes, two to a byte with the first in the low half.
INLINE Floats widen_e2m1(const char* source) {
  Words lane, words;
  UNROLL for (int i = 0; i < kLanes; ++i) lane[i] = i;
  if constexpr (kLanes == 4) {
    words = Words{} + load<uint16_t>(source);
  } else if constexpr (kLanes == 8) {
    words = Words{} + load<uint32_t>(source);
  } else {
    words = lane < 8 ? Words{} + load<uint32_t>(source) : Words{} + load<uint32_t>(source + 4);
  }
  Words codes = words >> (lane % 8 * 4), size = codes & 7;
  constexpr uint32_t kHalf = 0x3F000000;  // the bits of 0.5; from 1 on, a code is an exponent and one bit after it
  Words magnitude = size > 1 ? kHalf + (size << 22) : -size & kHalf;
  return (Floats)(magnitude | (codes & 8) << 28);
}

template <int Block>
inline void read_fp4(const Weights& w, int64_t group, int64_t row, int64_t first, int depth, Floats* result) {
  static const ScaleTable table;
  const float* factors = Block == 16 ? table.e4m3 : table.e8m0;
  const auto* scales = reinterpret_cast<const uint8_t*>(w.block_scales) + w.scale_index(group, row);
  const char* codes = w.address(group, row, first);
  for (uint64_t block = first / Block, end = block + depth / Block; block < end; ++block) {
    float factor = factors[scales[w.swizzled ? block / 4 * 512 + block % 4 : block]];
    UNROLL for (int i = 0; i < Block; i += kLanes, codes += kLanes / 2) *result++ = widen_e2m1(codes) * factor;
  }
  if (depth % kChunk) *result = Floats{};
}

// `count` values, times a factor that only e4m3 has, with zeros up to the end of their last chunk.
template <Format F>
inline void read_scaled(const char* source, int count, float factor, Floats* result) {
  for (; count >= kChunk; count -= kChunk) {
    UNROLL for (int i = 0; i < 2; ++i, source += kLanes * bytes_of(F)) {
      *result++ = F == Format::kE4m3 ? widen_vector<F>(source) * factor : widen_vector<F>(source);
    }
  }
  if (!count) return;
  read_head(F, source, count, reinterpret_cast<Chunk*>(result));
  for (int i = 0; i < 2; ++i) result[i] *= factor;
}

// `depth` values of a row from the column `first`, with zeros up to the end of their last chunk.
inline void read_row(const Weights& w, int64_t group, int64_t row, int64_t first, int depth, Floats* result) {
  if (w.fp4) return (w.block_columns == 16 ? read_fp4<16> : read_fp4<32>)(w, group, row, first, depth, result);
  const char* source = w.address(group, row, first);
  if (!w.block_scales) {
    return with_format(w.format, [&](auto format) { read_scaled<decltype(format)::value>(source, depth, 1, result); });
  }
  const auto* scales = reinterpret_cast<const float*>(w.block_scales) + w.scale_index(group, row / w.block_rows);
  for (int64_t done = 0, block = first / w.block_columns; done < depth; ++block) {
    const int64_t end = std::min<int64_t>((block + 1) * w.block_columns - first, depth);
    read_scaled<Format::kE4m3>(source + done, end - done, scales[block], result + done / kLanes);
    done = end;
  }
}

// The same for up to kChunk rows of a matrix that is stored by column. The results lie `pitch` vectors apart.
inline void read_rows_by_column(const Weights& w, int64_t group, int64_t row, int count, int64_t first, int depth,
                                Floats* result, int pitch) {
  for (int done = 0; done < round_up(depth, kChunk); done += kLanes, ++result) {
    Chunk square[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      read_head(w.format, done + i < depth ? w.address(group, row, first + done + i) : nullptr, count, square + i);
    }
    transpose(&square[0].first, 2, result, pitch);
    transpose(&square[0].second, 2, result + kLanes * pitch, pitch);
  }
}

}  // namespace jaxattn
