// The division of a call into tasks. It depends on each request alone, and not on its neighbours or on the number of
// threads, so every call is batch invariant.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "call.h"

namespace jaxattn {

constexpr int kWideRows = 192;  // a multiple of every panel's rows
constexpr int kLeastSplit = 512;  // keys
constexpr int kMostSplits = 64;

// Some rows of some KV heads of a request. Its keys may be split among several tasks, whose sums are then merged.
class Tile {
 public:
  const int request;
  const Range kv_heads, rows, keys;
  const bool narrow;

  Tile(const Call& call, int request, Range kv_heads, Range rows, bool narrow, bool may_split)
      : request(request), kv_heads(kv_heads), rows(rows), keys(call.reach(request, rows)), narrow(narrow), call_(call) {
    // A split is long enough for its sums to be small beside the keys that it reads.
    int64_t least = std::max<int64_t>(kLeastSplit, 16 * rows.size());
    num_splits_ = may_split ? std::clamp<int64_t>(keys.size() / least, 1, kMostSplits) : 1;
    unfinished_ = num_splits_;
    if (num_splits_ > 1) stored_.reset(new float[num_splits_ * kv_heads.size() * rows.size() * stored_size()]);
  }

  int num_splits() const { return num_splits_; }

  Range keys_of(int split) const {
    int64_t length = round_up(divide_up(keys.size(), num_splits_), 64);
    return {std::min(keys.begin + split * length, keys.end), std::min(keys.begin + (split + 1) * length, keys.end)};
  }

  void deliver(int split, Row row, Sums sums) {
    if (num_splits_ == 1) return call_.finish(row, sums);
    float* place = stored(split, row);
    place[0] = sums.top;
    place[1] = sums.total;
    std::copy_n(sums.weighted, call_.v.width, place + 2);
  }

  // The task that ends last merges all splits, always in the same order.
  void end_split() {
    if (num_splits_ == 1 || unfinished_.fetch_sub(1, std::memory_order_acq_rel) > 1) return;
    std::vector<Floats> weighted(2 * call_.v.chunks());
    for (int kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head) {
      for (int64_t index = rows.begin; index < rows.end; ++index) {
        Row row = {request, kv_head, index};
        call_.finish(row, merge(row, scalars(weighted.data())));
      }
    }
  }

 private:
  int stored_size() const { return 2 + call_.v.width; }

  float* stored(int split, Row row) const {
    int64_t row_number = (row.kv_head - kv_heads.begin) * rows.size() + row.index - rows.begin;
    return stored_.get() + (row_number * num_splits_ + split) * stored_size();
  }

  Sums merge(Row row, float* __restrict weighted) const {
    int width = call_.v.width;
    float top = kNoMaximum, total = 0;
    for (int split = 0; split < num_splits_; ++split) top = std::max(top, stored(split, row)[0]);
    std::fill_n(weighted, width, 0.0f);
    for (int split = 0; split < num_splits_; ++split) {
      const float* part = stored(split, row);
      float decay = std::exp(part[0] - top);
      total += decay * part[1];
      for (int64_t start = 0; start < width; start += 8) {
        for (int i = 0; i < 8; ++i) weighted[start + i] += decay * part[2 + start + i];
      }
    }
    return {top, total, weighted};
  }

  const Call& call_;
  int num_splits_;
  std::atomic<int> unfinished_;
  std::unique_ptr<float[]> stored_;
};

// Each is compiled apart, on a core of its own.
namespace narrow {
void attend(const Call& call, Tile& tile, int split);
}

namespace wide {
void attend(const Call& call, Tile& tile, int split);
int least_rows(const Call& call);  // of a request's KV head, from which it is the faster
}

struct Task {
  Tile* tile;
  int split;
  int64_t scores;  // how many it computes, which stands for its cost
};

inline std::deque<Tile> make_tiles(const Call& call) {
  int least_wide_rows = wide::least_rows(call);
  std::deque<Tile> tiles;
  for (int request = 0; request < call.num_requests; ++request) {
    int64_t rows = int64_t{call.requests[request].num_tokens} * call.group;
    if (rows == 0) continue;
    if (rows < least_wide_rows) {
      tiles.emplace_back(call, request, Range{0, call.kv_heads}, Range{0, rows}, true, true);
      continue;
    }
    // A taller tile lays out its keys for more rows, but the request must still make enough tiles to share.
    int64_t height = kWideRows * std::clamp<int64_t>(rows * call.kv_heads / (32 * kWideRows), 1, 4);
    for (int kv_head = 0; kv_head < call.kv_heads; ++kv_head) {
      for (int64_t first = 0; first < rows; first += height) {
        Range some_rows = {first, std::min(first + height, rows)};
        tiles.emplace_back(call, request, Range{kv_head, kv_head + 1}, some_rows, false, rows <= kWideRows);
      }
    }
  }
  return tiles;
}

// The longest come first, so that the threads end together.
inline std::vector<Task> make_tasks(std::deque<Tile>& tiles) {
  std::vector<Task> tasks;
  for (Tile& tile : tiles) {
    for (int split = 0; split < tile.num_splits(); ++split) {
      tasks.push_back({&tile, split, tile.kv_heads.size() * tile.rows.size() * tile.keys_of(split).size()});
    }
  }
  std::sort(tasks.begin(), tasks.end(), [](const Task& a, const Task& b) { return a.scores > b.scores; });
  return tasks;
}

}  // namespace jaxattn
