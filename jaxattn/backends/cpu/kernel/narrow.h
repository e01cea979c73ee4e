// Attention from a few rows, as in decode. Keys and values are read once, where they lie, and widened in registers.
// A vector's lanes run along a head.
#pragma once

#include "tiles.h"

namespace jaxattn::narrow {

constexpr int kBlock = 16;    // keys in a step
constexpr int kMostRows = 4;  // rows that share a pass over a block

typedef Floats Scores[kBlock / kLanes];

// One head of each key in this block and in the next. Each read asks for the same bytes of the next block, which keeps
// the memory evenly busy. The hardware would not foresee them, and prefetches in bursts stall the products.
struct Sources {
  const char* now[kBlock];
  const char* ahead[kBlock];

  template <Format F>
  INLINE Chunk read(int key, int chunk) const {
    constexpr int kBytes = kChunk * bytes_of(F);
    prefetch(ahead[key] + int64_t{chunk} * kBytes, kBytes);
    return widen<F>(now[key], chunk);
  }
};

// One head of a block's keys or values, as addresses from which whole chunks can be read.
class Heads {
 public:
  Heads(const Half& half, Format format)
      : half_(half),
        head_bytes_(half.width * bytes_of(format)),
        padded_bytes_(half.chunks() * kChunk * bytes_of(format)),
        spare_(padded_bytes_ * (padded_bytes_ == head_bytes_ ? 1 : 1 + kBlock)) {}

  // `rows` has head 0 of two blocks, with null for a missing key, which reads as zeros.
  const Sources& select(const char* const* rows, int kv_head) {
    const char* zeros = spare_.data();
    int64_t offset = kv_head * half_.head_stride;
    for (int i = 0; i < kBlock; ++i) sources_.now[i] = rows[i] ? rows[i] + offset : zeros;
    for (int i = 0; i < kBlock; ++i) sources_.ahead[i] = rows[kBlock + i] ? rows[kBlock + i] + offset : zeros;
    if (padded_bytes_ != head_bytes_) {  // what follows the head may be NaN
      for (int i = 0; i < kBlock; ++i) {
        char* copy = spare_.data() + (1 + i) * padded_bytes_;
        std::memcpy(copy, sources_.now[i], head_bytes_);
        sources_.now[i] = copy;
      }
    }
    return sources_;
  }

 private:
  const Half& half_;
  const int head_bytes_, padded_bytes_;
  std::vector<char> spare_;
  Sources sources_;
};

// scores[row][key] = scale * (q[row] . keys[key])
template <Format F, int Rows>
void score(const Chunk* q, const Sources& keys, int count, int chunks, float scale, Scores* scores) {
  constexpr int kSums = std::max(kLanes, 8);  // enough to hide the latency of a product
  constexpr int kKeys = kSums / (Rows == 3 ? 4 : Rows);
  for (int first = 0; first < count; first += kKeys) {
    Floats sums[kSums] = {};
    for (int chunk = 0; chunk < chunks; ++chunk) {
      UNROLL for (int key = 0; key < kKeys; ++key) {
        Chunk k = keys.read<F>(first + key, chunk);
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

// weighted[row] += the sum of weights[row][key] * values[key]
template <Format F, int Rows>
void weigh(const Scores* weights, const Sources& values, int count, int chunks, Chunk* weighted) {
  for (int chunk = 0; chunk < chunks; ++chunk, weighted += Rows) {
    Floats firsts[Rows] = {}, seconds[Rows] = {};
    _Pragma("GCC unroll 2") for (int key = 0; key < count; ++key) {
      Chunk v = values.read<F>(key, chunk);
      UNROLL for (int row = 0; row < Rows; ++row) {
        float weight = scalars(weights[row])[key];
        firsts[row] += weight * v.first;
        seconds[row] += weight * v.second;
      }
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      weighted[row].first += firsts[row];
      weighted[row].second += seconds[row];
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
      all_see_ = intersection(all_see_, sights_[i].range);
      tops_[i] = splat(kNoMaximum);
    }
  }

  void step(Range keys, const Sources& k, const Sources& v) {
    int count = keys.size();
    float scale = call_.scale_of(first_.request, first_.kv_head);
    Scores scores[kMostRows] = {};
    products_.scores(q_.data(), k, count, call_.k.chunks(), scale, scores);
    bool plain = !call_.soft_cap && !call_.slopes && intersection(keys, all_see_).size() == kBlock;
    for (int i = 0; i < rows_ && !plain; ++i) {
      call_.apply_soft_cap(scores[i], kBlock / kLanes);
      call_.apply_positions(row(i), sights_[i], keys, scalars(scores[i]), 1);
      std::fill(scalars(scores[i]) + count, scalars(scores[i]) + kBlock, -kInfinity);
    }
    raise_tops(scores);
    for (int i = 0; i < rows_; ++i) {
      UNROLL for (Floats& x : scores[i]) totals_[i] += x = exp(x - tops_[i]);
    }
    products_.weights(scores, v, count, call_.v.chunks(), weighted_.data());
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

  void raise_tops(const Scores* scores) {
    Floats rise = {};
    for (int i = 0; i < rows_; ++i) {
      UNROLL for (Floats x : scores[i]) rise = larger(x - tops_[i], rise);
    }
    if (largest_lane(rise)[0] <= kSlack) return;
    for (int i = 0; i < rows_; ++i) {
      Floats top = tops_[i];
      UNROLL for (Floats x : scores[i]) top = larger(x, top);
      top = raised(tops_[i], largest_lane(top));
      Floats decay = exp(tops_[i] - top);
      tops_[i] = top;
      totals_[i] *= decay;
      for (size_t at = i; at < weighted_.size(); at += rows_) {
        weighted_[at] = {decay * weighted_[at].first, decay * weighted_[at].second};
      }
    }
  }

  const Call& call_;
  const Row first_;
  const int rows_;
  const Products products_;
  std::vector<Chunk> q_, weighted_;  // [chunk][row], in the order in which the cache's format is widened
  Sight sights_[kMostRows];
  Range all_see_ = {0, INT64_MAX};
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
  Range keys = tile.keys_of(split);
  for (int64_t begin = keys.begin; begin < keys.end; begin += kBlock) {
    Range block = {begin, std::min(begin + kBlock, keys.end)};
    const char *k_rows[2 * kBlock] = {}, *v_rows[2 * kBlock] = {};
    call.locate(tile.request, 0, {begin, std::min(begin + 2 * kBlock, keys.end)}, k_rows, v_rows);
    Pass* pass = passes.data();
    for (int kv_head = 0; kv_head < call.kv_heads; ++kv_head) {
      const Sources& k = k_heads.select(k_rows, kv_head);
      const Sources& v = v_heads.select(v_rows, kv_head);
      for (int i = 0; i < passes_per_head; ++i, ++pass) pass->step(block, k, v);
    }
  }
  for (const Pass& pass : passes) pass.deliver(tile, split);
}

}  // namespace jaxattn::narrow
