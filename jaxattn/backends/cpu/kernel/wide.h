// Attention from many rows of one KV head, as in prefill. Each block of keys is widened once, for all of the rows.
// A vector's lanes are rows, so that the softmax needs no shuffle, and the keys no transposition.
#pragma once

#include "tiles.h"

namespace jaxattn::wide {

#ifndef WBLOCK
#define WBLOCK 64
#endif
constexpr int kBlock = WBLOCK;  // keys in a step
constexpr int kVectors = 3;
constexpr int kPanelRows = kVectors * kLanes;
constexpr int kStrip = kRegisters / 4;  // the sums of a product fill three quarters of the registers

// One number for each row of a panel.
struct Column {
  Floats parts[kVectors];
};

// For `kStrip` values of i, calls `store(i, part, sum)` with the sum over j < depth of `a[i * outer + j * inner] * b[j]`.
template <typename Store>
INLINE void multiply(const float* a, int64_t outer, int64_t inner, const Column* b, int depth, Store store) {
  Floats sums[kStrip][kVectors] = {};
  _Pragma("GCC unroll 4") for (int j = 0; j < depth; ++j, a += inner) {
    UNROLL for (int i = 0; i < kStrip; ++i) {
      UNROLL for (int part = 0; part < kVectors; ++part) sums[i][part] += a[i * outer] * b[j].parts[part];
    }
  }
  UNROLL for (int i = 0; i < kStrip; ++i) {
    UNROLL for (int part = 0; part < kVectors; ++part) store(i, part, sums[i][part]);
  }
}

// One head of a block's keys or values, in float32.
class Widened {
 public:
  // An odd number of chunks between keys spreads them over the sets of the CPU's cache.
  Widened(const Half& half, Format format)
      : half_(half), format_(format), pitch_(half.chunks() | 1), chunks_(pitch_ * (kBlock + kStrip)) {}

  void read(const char* const* rows, int count, int kv_head) {
    for (int i = 0; i < count; ++i) {
      if (rows[i]) {
        read_head(format_, rows[i] + kv_head * half_.head_stride, half_.width, &chunks_[i * pitch_]);
      } else {
        std::fill_n(&chunks_[i * pitch_], pitch_, Chunk{});
      }
    }
  }

  const float* key(int i) const { return scalars(&chunks_[i * pitch_].first); }
  int64_t stride() const { return pitch_ * kChunk; }

 private:
  const Half& half_;
  const Format format_;
  const int pitch_;
  std::vector<Chunk> chunks_;
};

// Up to `kPanelRows` rows, with their running softmax.
class Panel {
 public:
  Panel(const Call& call, Row first, int rows)
      : call_(call),
        first_(first),
        rows_(rows),
        reach_(call.reach(first.request, {first.index, first.index + rows})),
        q_(call.k.width),
        weighted_(call.v.width) {
    std::vector<Chunk> query(call.k.chunks());
    for (int i = 0; i < rows; ++i) {
      call.read_query(row(i), query.data());
      for (int d = 0; d < call.k.width; ++d) scalars(q_[d].parts)[i] = scalars(&query[0].first)[d];
      sights_[i] = call.sight(first.request, first.index + i);
    }
    for (Floats& part : top_.parts) part = splat(kNoMaximum);
  }

  void step(Range block, const Widened& k, const Widened& v) {
    Range keys = {std::max(block.begin, reach_.begin), std::min(block.end, reach_.end)};
    if (keys.size() <= 0) return;
    int skipped = keys.begin - block.begin, count = keys.size();

    Column scores[kBlock];  // those past `count`, in the last strip, are not used
    float scale = call_.scale_of(first_.request, first_.kv_head);
    for (int first = 0; first < count; first += kStrip) {
      multiply(k.key(skipped + first), k.stride(), 1, q_.data(), call_.k.width,
               [&](int i, int part, Floats sum) { scores[first + i].parts[part] = scale * sum; });
    }
    call_.apply_soft_cap(scores[0].parts, count * kVectors);
    for (int i = 0; i < rows_; ++i) {
      call_.apply_positions(row(i), sights_[i], keys, scalars(scores[0].parts) + i, kPanelRows);
    }

    Column decay = to_weights(scores, count);
    for (int first = 0; first < call_.v.width; first += kStrip) {
      Column* weighted = &weighted_[first];
      multiply(v.key(skipped) + first, 1, v.stride(), scores, count, [&](int i, int part, Floats sum) {
        weighted[i].parts[part] = decay.parts[part] * weighted[i].parts[part] + sum;
      });
    }
  }

  void deliver(Tile& tile, int split) const {
    std::vector<float> weighted(call_.v.width);
    for (int i = 0; i < rows_; ++i) {
      for (int d = 0; d < call_.v.width; ++d) weighted[d] = scalars(weighted_[d].parts)[i];
      tile.deliver(split, row(i), {scalars(top_.parts)[i], scalars(total_.parts)[i], weighted.data()});
    }
  }

 private:
  Row row(int i) const { return {first_.request, first_.kv_head, first_.index + i}; }

  // Returns the factors by which the earlier weights shrink.
  Column to_weights(Column* scores, int count) {
    Column top = top_, total = {}, decay;
    for (int key = 0; key < count; ++key) {
      UNROLL for (int part = 0; part < kVectors; ++part) top.parts[part] = larger(scores[key].parts[part], top.parts[part]);
    }
    for (int key = 0; key < count; ++key) {
      UNROLL for (int part = 0; part < kVectors; ++part) {
        Floats& x = scores[key].parts[part];
        x = exp(x - top.parts[part]);
        total.parts[part] += x;
      }
    }
    UNROLL for (int part = 0; part < kVectors; ++part) {
      decay.parts[part] = exp(top_.parts[part] - top.parts[part]);
      total_.parts[part] = decay.parts[part] * total_.parts[part] + total.parts[part];
    }
    top_ = top;
    return decay;
  }

  const Call& call_;
  const Row first_;
  const int rows_;
  const Range reach_;
  std::vector<Column> q_, weighted_;  // one for each element of a head
  Sight sights_[kPanelRows];
  Column top_, total_ = {};
};

inline void attend(const Call& call, Tile& tile, int split) {
  int kv_head = tile.kv_heads.begin;
  std::vector<Panel> panels;
  panels.reserve(divide_up(tile.rows.size(), kPanelRows));
  for (int64_t first = tile.rows.begin; first < tile.rows.end; first += kPanelRows) {
    panels.emplace_back(call, Row{tile.request, kv_head, first}, std::min<int64_t>(kPanelRows, tile.rows.end - first));
  }

  Widened k(call.k, call.kv_format), v(call.v, call.kv_format);
  const char *k_rows[kBlock], *v_rows[kBlock];
  Range keys = tile.keys_of(split);
  for (int64_t begin = keys.begin; begin < keys.end; begin += kBlock) {
    Range block = {begin, std::min(begin + kBlock, keys.end)};
    call.locate(tile.request, block, k_rows, v_rows);
    k.read(k_rows, block.size(), kv_head);
    v.read(v_rows, block.size(), kv_head);
    for (Panel& panel : panels) panel.step(block, k, v);
  }
  for (const Panel& panel : panels) panel.deliver(tile, split);
}

}  // namespace jaxattn::wide
