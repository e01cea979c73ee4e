// Attention from a few rows, as in decode. Keys and values are read once, where they lie, and widened in registers.
// A vector's lanes run along a head.
#pragma once

#include "tiles.h"

namespace jaxattn::narrow {

#ifndef BLOCK
#define BLOCK 32
#endif
#ifndef HINT
#define HINT 2
#endif
constexpr int kBlock = BLOCK;  // keys in a step
constexpr int kMostRows = 4;   // rows that share a pass over a block
constexpr int kCacheLine = 64;

typedef Floats Scores[kBlock / kLanes];

// Asks for the next block's keys or values in the order of their addresses, a few at a time between the products.
// The products go head by head, which is an order that the hardware does not foresee.
class Prefetcher {
 public:
  Prefetcher(const Half& half, int kv_heads, Format format)
      : half_(half), kv_heads_(kv_heads), head_bytes_(half.width * bytes_of(format)), heads_(kBlock * kv_heads) {}

  void aim(const char* const* rows, int count) {
    bool tokens_are_outer = half_.token_stride > half_.head_stride;
    next_ = end_ = heads_.data();
    for (int outer = 0; outer < (tokens_are_outer ? count : kv_heads_); ++outer) {
      for (int inner = 0; inner < (tokens_are_outer ? kv_heads_ : count); ++inner) {
        const char* row = rows[tokens_are_outer ? outer : inner];
        if (row) *end_++ = row + (tokens_are_outer ? inner : outer) * half_.head_stride;
      }
    }
  }

  INLINE void advance(int count) {
    for (; count > 0 && next_ < end_; --count, ++next_) {
      for (int offset = 0; offset < head_bytes_; offset += kCacheLine) __builtin_prefetch(*next_ + offset, 0, HINT);
    }
  }

 private:
  const Half& half_;
  const int kv_heads_, head_bytes_;
  std::vector<const char*> heads_;
  const char **next_ = nullptr, **end_ = nullptr;
};

// One head of a block's keys or values, as addresses from which whole chunks can be read.
class Heads {
 public:
  Heads(const Half& half, Format format)
      : half_(half),
        head_bytes_(half.width * bytes_of(format)),
        padded_bytes_(half.chunks() * kChunk * bytes_of(format)),
        spare_(padded_bytes_ * (padded_bytes_ == head_bytes_ ? 1 : 1 + kBlock)) {}

  // A missing key reads as zeros. A head that ends within a chunk is copied, since what follows it may be NaN.
  const char* const* select(const char* const* rows, int count, int kv_head) {
    const char* zeros = spare_.data();
    int64_t offset = kv_head * half_.head_stride;
    for (int i = 0; i < count; ++i) heads_[i] = rows[i] ? rows[i] + offset : zeros;
    std::fill(heads_ + count, heads_ + kBlock, zeros);
    if (padded_bytes_ != head_bytes_) {
      for (int i = 0; i < count; ++i) {
        char* copy = spare_.data() + (1 + i) * padded_bytes_;
        std::memcpy(copy, heads_[i], head_bytes_);
        heads_[i] = copy;
      }
    }
    return heads_;
  }

 private:
  const Half& half_;
  const int head_bytes_, padded_bytes_;
  std::vector<char> spare_;
  const char* heads_[kBlock];
};

// scores[row][key] = scale * (q[row] . keys[key])
template <Format F, int Rows>
void score(const Chunk* q, const char* const* keys, int count, int chunks, float scale, Scores* scores,
           Prefetcher& ahead) {
  constexpr int kSums = std::max(kLanes, 8);  // enough to hide the latency of a product
  constexpr int kKeys = kSums / (Rows == 3 ? 4 : Rows);
  for (int first = 0; first < count; first += kKeys) {
    ahead.advance(kKeys);
    Floats sums[kSums] = {};
    for (int chunk = 0; chunk < chunks; ++chunk) {
      UNROLL for (int key = 0; key < kKeys; ++key) {
        Chunk k = widen<F>(keys[first + key], chunk);
        UNROLL for (int row = 0; row < Rows; ++row) sums[row * kKeys + key] += k.first * q[chunk * Rows + row].first;
        UNROLL for (int row = 0; row < Rows; ++row) sums[row * kKeys + key] += k.second * q[chunk * Rows + row].second;
      }
    }
    Floats totals[kSums / kLanes];
    UNROLL for (int i = 0; i < kSums / kLanes; ++i) totals[i] = scale * lane_sums(sums + i * kLanes);
    UNROLL for (int row = 0; row < Rows; ++row) {
      std::memcpy(scalars(scores[row]) + first, scalars(totals) + row * kKeys, kKeys * sizeof(float));
    }
  }
}

// weighted[row] = decays[row] * weighted[row] + the sum of weights[row][key] * values[key]
template <Format F, int Rows>
void weigh(const Scores* weights, const char* const* values, int count, int chunks, const float* decays,
           Chunk* weighted, Prefetcher& ahead) {
  int share = divide_up(count, chunks);
  for (int chunk = 0; chunk < chunks; ++chunk, weighted += Rows) {
    ahead.advance(share);
    Floats firsts[Rows] = {}, seconds[Rows] = {};
    _Pragma("GCC unroll 2") for (int key = 0; key < count; ++key) {
      Chunk v = widen<F>(values[key], chunk);
      UNROLL for (int row = 0; row < Rows; ++row) {
        float weight = scalars(weights[row])[key];
        firsts[row] += weight * v.first;
        seconds[row] += weight * v.second;
      }
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      weighted[row].first = decays[row] * weighted[row].first + firsts[row];
      weighted[row].second = decays[row] * weighted[row].second + seconds[row];
    }
  }
}

struct Products {
  decltype(&score<Format::kFloat32, 1>) scores;
  decltype(&weigh<Format::kFloat32, 1>) weights;
};

inline Products products_for(Format format, int rows) {
  Products result = {};
  with_format(format, [&](auto constant) {
    constexpr Format F = decltype(constant)::value;
    constexpr Products kByRows[kMostRows] = {
        {score<F, 1>, weigh<F, 1>}, {score<F, 2>, weigh<F, 2>}, {score<F, 3>, weigh<F, 3>}, {score<F, 4>, weigh<F, 4>}};
    result = kByRows[rows - 1];
  });
  return result;
}

// Up to `kMostRows` rows of one KV head, with their running softmax.
class Pass {
 public:
  Pass(const Call& call, Row first, int rows)
      : call_(call),
        first_(first),
        rows_(rows),
        products_(products_for(call.kv_format, rows)),
        q_(call.k.chunks() * rows),
        weighted_(call.v.chunks() * rows) {
    std::vector<Chunk> query(call.k.chunks());
    for (int i = 0; i < rows; ++i) {
      call.read_query(row(i), query.data());
      for (int chunk = 0; chunk < call.k.chunks(); ++chunk) {
        q_[chunk * rows + i] = in_widened_order(call.kv_format, query[chunk]);
      }
      sights_[i] = call.sight(first.request, first.index + i);
      tops_[i] = splat(kNoMaximum);
    }
  }

  void step(Range keys, const char* const* k, const char* const* v, Prefetcher& k_ahead, Prefetcher& v_ahead) {
    int count = keys.size();
    float scale = call_.scale_of(first_.request, first_.kv_head), decays[kMostRows];
    Scores scores[kMostRows] = {};
    products_.scores(q_.data(), k, count, call_.k.chunks(), scale, scores, k_ahead);
    for (int i = 0; i < rows_; ++i) {
      call_.apply_soft_cap(scores[i], kBlock / kLanes);
      call_.apply_positions(row(i), sights_[i], keys, scalars(scores[i]), 1);
      std::fill(scalars(scores[i]) + count, scalars(scores[i]) + kBlock, -kInfinity);
    }
    for (int i = 0; i < rows_; ++i) decays[i] = to_weights(scores[i], tops_[i], totals_[i]);
    products_.weights(scores, v, count, call_.v.chunks(), decays, weighted_.data(), v_ahead);
  }

  void deliver(Tile& tile, int split) const {
    std::vector<Chunk> weighted(call_.v.chunks());
    for (int i = 0; i < rows_; ++i) {
      for (int chunk = 0; chunk < call_.v.chunks(); ++chunk) {
        weighted[chunk] = in_head_order(call_.kv_format, weighted_[chunk * rows_ + i]);
      }
      float total = 0;
      for (int lane = 0; lane < kLanes; ++lane) total += totals_[i][lane];
      tile.deliver(split, row(i), {tops_[i][0], total, scalars(&weighted[0].first)});
    }
  }

 private:
  Row row(int i) const { return {first_.request, first_.kv_head, first_.index + i}; }

  // Returns the factor by which the earlier weights shrink.
  static INLINE float to_weights(Scores& scores, Floats& top, Floats& total) {
    Floats new_top = top;
    UNROLL for (Floats x : scores) new_top = larger(x, new_top);
    new_top = largest_lane(new_top);
    Floats decay = new_top[0] == top[0] ? splat(1) : exp(top - new_top);
    Floats sum = total * decay;
    UNROLL for (Floats& x : scores) sum += x = exp(x - new_top);
    top = new_top;
    total = sum;
    return decay[0];
  }

  const Call& call_;
  const Row first_;
  const int rows_;
  const Products products_;
  std::vector<Chunk> q_, weighted_;  // [chunk][row], in the order in which the cache's format is widened
  Sight sights_[kMostRows];
  Floats tops_[kMostRows], totals_[kMostRows] = {};  // a top is the same in every lane, and a total is their sum
};

inline void attend(const Call& call, Tile& tile, int split) {
  int rows = tile.rows.size(), passes_per_head = divide_up(rows, kMostRows);
  std::vector<Pass> passes;
  passes.reserve(call.kv_heads * passes_per_head);
  for (int kv_head = 0; kv_head < call.kv_heads; ++kv_head) {
    for (int first = 0; first < rows; first += kMostRows) {
      passes.emplace_back(call, Row{tile.request, kv_head, first}, std::min(kMostRows, rows - first));
    }
  }

  Heads k_heads(call.k, call.kv_format), v_heads(call.v, call.kv_format);
  Prefetcher k_ahead(call.k, call.kv_heads, call.kv_format), v_ahead(call.v, call.kv_heads, call.kv_format);
  const char *k_rows[2 * kBlock], *v_rows[2 * kBlock];
  Range keys = tile.keys_of(split);
  for (int64_t begin = keys.begin; begin < keys.end; begin += kBlock) {
    Range block = {begin, std::min(begin + kBlock, keys.end)};
    Range with_next = {begin, std::min(begin + 2 * kBlock, keys.end)};
    call.locate(tile.request, with_next, k_rows, v_rows);
    k_ahead.aim(k_rows + kBlock, with_next.end - block.end);
    v_ahead.aim(v_rows + kBlock, with_next.end - block.end);
    Pass* pass = passes.data();
    for (int kv_head = 0; kv_head < call.kv_heads; ++kv_head) {
      const char* const* k = k_heads.select(k_rows, block.size(), kv_head);
      const char* const* v = v_heads.select(v_rows, block.size(), kv_head);
      for (int i = 0; i < passes_per_head; ++i, ++pass) pass->step(block, k, v, k_ahead, v_ahead);
    }
  }
  for (const Pass& pass : passes) pass.deliver(tile, split);
}

}  // namespace jaxattn::narrow
