// Attention from a few rows, as in decode. Keys and values are read once, where they lie, and widened in registers.
#include "narrow_products.h"
#include "tiles.h"

namespace jaxattn::narrow {

// Makes the runs of the keys, or of the values.
class Reader {
 public:
  Reader(const Call& call, const Half& half, int run_size)
      : half_(half), kv_heads_(call.kv_heads), element_bytes_(bytes_of(call.kv_format)) {
    run_.size = run_size;
    run_.chunks = half.chunks();
  }

  // `now` and `ahead` have head 0 of each key of two runs, with null for a missing key.
  const Run& select(int first, const char* const* now, const char* const* ahead, const Half& half_ahead) {
    run_.first = first;
    run_.head_stride = half_.head_stride;
    run_.ahead_stride = half_ahead.head_stride;
    bool in_place = half_.width % kChunk == 0;  // what follows a head may be NaN
    for (int i = 0; i < run_.size; ++i) {
      run_.now[i] = now[i];
      run_.ahead[i] = ahead[i] ? ahead[i] : half_ahead.start;
      in_place &= now[i] != nullptr;
    }
    if (!in_place) copy_with_zeros();
    return run_;
  }

 private:
  void copy_with_zeros() {
    int head_bytes = half_.width * element_bytes_;
    run_.head_stride = run_.chunks * kChunk * element_bytes_;
    copies_.resize(run_.size * kv_heads_ * run_.head_stride);
    char* copy = copies_.data();
    for (int i = 0; i < run_.size; ++i) {
      const char* source = std::exchange(run_.now[i], copy);
      for (int kv_head = 0; kv_head < kv_heads_; ++kv_head, copy += run_.head_stride) {
        if (source) {
          std::memcpy(copy, source + kv_head * half_.head_stride, head_bytes);
        } else {
          std::memset(copy, 0, head_bytes);
        }
      }
    }
  }

  const Half& half_;
  const int kv_heads_, element_bytes_;
  std::vector<char> copies_;
  Run run_;
};

// The running softmax of up to `kMostRows` rows of one KV head.
class Pass {
 public:
  // The products take `height` rows, of which the first `rows` are real.
  Pass(const Call& call, Row first, int rows, int height, Operands& operands)
      : call_(call), first_(first), rows_(rows), height_(height), operands_(operands) {
    operands.kv_head = first.kv_head;
    operands.scale = call.scale_of(first.request, first.kv_head);
    operands.q.resize(call.k.chunks() * height);
    operands.weighted.resize(call.v.chunks() * height);
    std::vector<Chunk> query(call.k.chunks());
    for (int i = 0; i < rows; ++i) {
      call.read_query(row(i), query.data());
      for (int chunk = 0; chunk < call.k.chunks(); ++chunk) {
        operands.q[chunk * height + i] = in_widened_order(call.kv_format, query[chunk]);
      }
      sights_[i] = call.sight(first.request, first.index + i);
      all_see_ = intersection(all_see_, sights_[i].range);
      tops_[i] = splat(kNoMaximum);
    }
  }

  // Turn the scores of a block into weights.
  void step(Range keys) {
    Scores* scores = operands_.scores;
    bool plain = !call_.adjusts_all_scores() && intersection(keys, all_see_).size() == kBlock;
    for (int i = 0; i < rows_ && !plain; ++i) {
      call_.apply_soft_cap(scores[i], kBlock / kLanes);
      call_.apply_positions(row(i), sights_[i], keys, scalars(scores[i]), 1);
      std::fill(scalars(scores[i]) + keys.size(), scalars(scores[i]) + kBlock, -kInfinity);
    }
    raise_tops(scores);
    for (int i = 0; i < rows_; ++i) {
      UNROLL for (Floats& x : scores[i]) totals_[i] += x = exp(x - tops_[i]);
    }
  }

  void deliver(Tile& tile, int split) const {
    std::vector<Chunk> weighted(call_.v.chunks());
    for (int i = 0; i < rows_; ++i) {
      for (int chunk = 0; chunk < call_.v.chunks(); ++chunk) {
        weighted[chunk] = in_head_order(call_.kv_format, operands_.weighted[chunk * height_ + i]);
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
    std::vector<Chunk>& weighted = operands_.weighted;
    for (int i = 0; i < rows_; ++i) {
      Floats top = tops_[i];
      UNROLL for (Floats x : scores[i]) top = larger(x, top);
      top = raised(tops_[i], largest_lane(top));
      Floats decay = exp(tops_[i] - top);
      tops_[i] = top;
      totals_[i] *= decay;
      for (size_t at = i; at < weighted.size(); at += height_) {
        weighted[at] = {decay * weighted[at].first, decay * weighted[at].second};
      }
    }
  }

  const Call& call_;
  const Row first_;
  const int rows_, height_;
  Operands& operands_;
  Sight sights_[kMostRows];
  Range all_see_ = {0, INT64_MAX};
  Floats tops_[kMostRows], totals_[kMostRows] = {};  // a top is the same in every lane, and a total is their sum
};

// The run that is fetched ahead should fit in the first cache. But each run reads all queries and sums again, so with
// many rows it must not be too short.
int run_size(const Call& call, int rows) {
  int64_t key_bytes = int64_t{call.kv_heads} * call.k.width * bytes_of(call.kv_format);
  int size = rows > kMostRows ? 2 * kLeastRun : kLeastRun;
  while (size < kBlock && 2 * size * key_bytes <= 16384) size *= 2;
  return size;
}

void attend(const Call& call, Tile& tile, int split) {
  int rows = tile.rows.size(), passes_per_head = divide_up(rows, kMostRows), height = divide_up(rows, passes_per_head);
  std::vector<Operands> operands(call.kv_heads * passes_per_head);
  std::vector<Pass> passes;
  passes.reserve(operands.size());
  for (int kv_head = 0; kv_head < call.kv_heads; ++kv_head) {
    for (int first = 0; first < rows; first += height) {
      Row row = {tile.request, kv_head, first};
      passes.emplace_back(call, row, std::min(height, rows - first), height, operands[passes.size()]);
    }
  }

  int size = run_size(call, rows);
  Products products = products_for(call.kv_format, height);
  Reader k_reader(call, call.k, size), v_reader(call, call.v, size);
  Joiner joiner(call);
  Range keys = tile.keys_of(split);
  for (int64_t begin = keys.begin; begin < keys.end; begin += kBlock) {
    Range block = {begin, std::min(begin + kBlock, keys.end)};
    const char *k[2 * kBlock] = {}, *v[2 * kBlock] = {};
    call.locate(tile.request, 0, {begin, std::min(begin + kBlock + size, keys.end)}, k, v);
    joiner.join(k, v, block.size());
    for (int first = 0; first < block.size(); first += size) {
      int next = first + size;
      bool last = next >= block.size();
      products.scores(k_reader.select(first, k + first, last ? v : k + next, last ? call.v : call.k), operands);
    }
    for (Pass& pass : passes) pass.step(block);
    for (int first = 0; first < block.size(); first += size) {
      int next = first + size;
      bool last = next >= block.size();
      products.weights(v_reader.select(first, v + first, last ? k + next : v + next, last ? call.k : call.v), operands);
    }
  }
  for (const Pass& pass : passes) pass.deliver(tile, split);
}

}  // namespace jaxattn::narrow
