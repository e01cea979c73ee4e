// Attention from many rows of one KV head, as in prefill. Each block of keys is laid out once, for all of the rows.
// A vector's lanes are rows, so that the softmax needs no shuffle.
//
// `Block` holds the keys and values, and multiplies by them. There are two: in wide_floats.h and in wide_pairs.h.
#pragma once

#include "tiles.h"

namespace jaxattn::wide {

// One number for each row of a panel.
template <int Vectors>
struct Column {
  Floats parts[Vectors];
};

// Some rows, with their running softmax.
template <typename Block>
class Panel {
 public:
  static constexpr int kVectors = Block::kVectors, kRows = kVectors * kLanes;
  using Numbers = Column<kVectors>;

  Panel(const Call& call, Row first, int rows)
      : call_(call),
        first_(first),
        rows_(rows),
        reach_(call.reach(first.request, {first.index, first.index + rows})),
        q_(call.k.chunks() * kChunk),
        weighted_(call.v.chunks() * kChunk) {
    read_queries();
    Block::arrange_queries(q_);
    for (int i = 0; i < rows; ++i) {
      sights_[i] = call.sight(first.request, first.index + i);
      all_see_ = intersection(all_see_, sights_[i].range);
    }
    for (Floats& part : top_.parts) part = splat(kNoMaximum);
  }

  void step(Range keys_of_block, Block& block) {
    Range keys = intersection(keys_of_block, reach_);
    if (keys.size() <= 0) return;
    Range used = {keys.begin - keys_of_block.begin, keys.end - keys_of_block.begin};

    Numbers all_scores[Block::kKeys];
    block.score(q_.data(), used, all_scores);
    Numbers* scores = all_scores + used.begin;
    float scale = call_.scale_of(first_.request, first_.kv_head);
    Numbers largest = rescale(scores, keys.size(), scale);
    if (call_.adjusts_all_scores() || intersection(keys, all_see_).size() < keys.size()) {
      adjust(scores, keys);
      largest = rescale(scores, keys.size(), 1);
    }
    raise_top(largest);
    to_weights(scores, keys.size());
    block.weigh(all_scores, used, weighted_.data());
  }

  void deliver(Tile& tile, int split) const {
    int vectors = weighted_.size() / kLanes;
    std::vector<Floats> heads(kLanes * vectors);
    for (int part = 0; part * kLanes < rows_; ++part) {
      for (int i = 0; i < vectors; ++i) transpose(&weighted_[i * kLanes].parts[part], kVectors, &heads[i], vectors);
      for (int lane = 0; lane < kLanes && part * kLanes + lane < rows_; ++lane) {
        prefetch(call_.out_of(row_ahead(part * kLanes + lane)), call_.out_bytes());
        Sums sums = {top_.parts[part][lane], total_.parts[part][lane], scalars(&heads[lane * vectors])};
        tile.deliver(split, row(part * kLanes + lane), sums);
      }
    }
  }

 private:
  Row row(int i) const { return {first_.request, first_.kv_head, first_.index + i}; }

  // A KV head's rows lie far apart in the queries and the output, so the hardware does not fetch them ahead.
  Row row_ahead(int i) const {
    int64_t last = int64_t{call_.requests[first_.request].num_tokens} * call_.group - 1;
    return {first_.request, first_.kv_head, std::min(first_.index + i + 16, last)};
  }

  void read_queries() {
    int chunks = call_.k.chunks();
    std::vector<Chunk> heads(kLanes * chunks);
    for (int part = 0; part * kLanes < rows_; ++part) {
      for (int lane = 0; lane < kLanes && part * kLanes + lane < rows_; ++lane) {
        prefetch(call_.query_of(row_ahead(part * kLanes + lane)), call_.query_bytes());
        call_.read_query(row(part * kLanes + lane), &heads[lane * chunks]);
      }
      for (int i = 0; i < 2 * chunks; ++i) {
        transpose(&heads[0].first + i, 2 * chunks, &q_[i * kLanes].parts[part], kVectors);
      }
    }
  }

  // Returns each row's largest score.
  static Numbers rescale(Numbers* scores, int count, float scale) {
    Numbers largest;
    UNROLL for (Floats& x : largest.parts) x = splat(-kInfinity);
    for (int key = 0; key < count; ++key) {
      UNROLL for (int i = 0; i < kVectors; ++i) {
        scores[key].parts[i] *= scale;
        largest.parts[i] = larger(scores[key].parts[i], largest.parts[i]);
      }
    }
    return largest;
  }

  void adjust(Numbers* scores, Range keys) const {
    call_.apply_soft_cap(scores[0].parts, keys.size() * kVectors);
    for (int i = 0; i < rows_; ++i) {
      call_.apply_positions(row(i), sights_[i], keys, scalars(scores[0].parts) + i, kRows);
    }
  }

  void raise_top(const Numbers& largest) {
    Numbers decay;
    Floats rise = {};
    UNROLL for (int i = 0; i < kVectors; ++i) {
      Floats old = top_.parts[i];
      top_.parts[i] = raised(old, largest.parts[i]);
      rise = larger(top_.parts[i] - old, rise);
      decay.parts[i] = exp(old - top_.parts[i]);
      total_.parts[i] *= decay.parts[i];
    }
    if (largest_lane(rise)[0] == 0) return;
    for (Numbers& sums : weighted_) {
      UNROLL for (int i = 0; i < kVectors; ++i) sums.parts[i] *= decay.parts[i];
    }
  }

  void to_weights(Numbers* scores, int count) {
    Numbers top = top_, total = {};
    for (int key = 0; key < count; ++key) {
      UNROLL for (int i = 0; i < kVectors; ++i) {
        Floats& x = scores[key].parts[i];
        x = exp(x - top.parts[i]);
        total.parts[i] += x;
      }
    }
    UNROLL for (int i = 0; i < kVectors; ++i) total_.parts[i] += total.parts[i];
  }

  const Call& call_;
  const Row first_;
  const int rows_;
  const Range reach_;
  Range all_see_ = reach_;
  std::vector<Numbers> q_, weighted_;  // one for each element of a head
  Sight sights_[kRows];
  Numbers top_, total_ = {};
};

template <typename Block>
void attend_with(const Call& call, Tile& tile, int split) {
  constexpr int kKeys = Block::kKeys, kRows = Panel<Block>::kRows;
  int kv_head = tile.kv_heads.begin;
  std::vector<Panel<Block>> panels;
  panels.reserve(divide_up(tile.rows.size(), kRows));
  for (int64_t first = tile.rows.begin; first < tile.rows.end; first += kRows) {
    panels.emplace_back(call, Row{tile.request, kv_head, first}, std::min<int64_t>(kRows, tile.rows.end - first));
  }

  Block block(call);
  Joiner joiner(call);
  Range keys = tile.keys_of(split);
  for (int64_t begin = keys.begin; begin < keys.end; begin += kKeys) {
    Range some_keys = {begin, std::min(begin + kKeys, keys.end)};
    const char *k_rows[kKeys] = {}, *v_rows[kKeys] = {};
    call.locate(tile.request, kv_head, some_keys, k_rows, v_rows);
    joiner.join(k_rows, v_rows, some_keys.size());
    block.read(k_rows, v_rows, some_keys.size());
    if (call.latent) block.expect_latents(tile.request, {some_keys.end, std::min(some_keys.end + kKeys, keys.end)});
    for (Panel<Block>& panel : panels) panel.step(some_keys, block);
  }
  for (const Panel<Block>& panel : panels) panel.deliver(tile, split);
}

}  // namespace jaxattn::wide
