// One attention call: its arguments, where each key lies, and what each query sees. It restates core/masks.py.
#pragma once

#include <cmath>
#include <cstdlib>
#include <vector>

#include "formats.h"

namespace jaxattn {

constexpr float kNoMaximum = -1e30f;  // finite, so that a row which has seen no key never computes inf - inf

// A row's top may lag this far behind its largest score, which spares nearly every block the rescaling of its sums.
constexpr float kSlack = 4;

INLINE Floats raised(Floats top, Floats largest) { return largest - top > kSlack ? largest : top; }

// One layer's keys, or its values. Strides count bytes.
struct Half {
  const char* start;
  int64_t page_stride, token_stride, head_stride;
  int width;

  int chunks() const { return divide_up(width, kChunk); }

  const char* head(int64_t page, int64_t token, int kv_head) const {
    return start + page * page_stride + token * token_stride + kv_head * head_stride;
  }
};

// The lengths have been clamped already, by core/lengths.py.
struct Request {
  int32_t first_token, num_tokens, num_keys;
  int32_t context;  // the position of the first new token
};

struct TreeRow {
  int32_t base, position;
  uint32_t low_bits, high_bits;
};

struct RangeRow {
  int32_t begin, end;
};

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

inline Range intersection(Range a, Range b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }

// The keys that a query token sees: a range, and in a tree also key `range.end + i` if bit i is set.
struct Sight {
  Range range;
  uint64_t bits;
  int64_t position;
  const uint32_t* mask = nullptr;  // if there is one, it has a bit for each key of the range

  bool sees_in_mask(int64_t key) const { return mask[key >> 5] >> (key & 31) & 1; }
  bool sees_in_tree(int64_t key) const { return key - range.end < 64 && (bits >> (key - range.end) & 1); }
};

// A row is one head of one new token. Those of a KV head are numbered `token * group + head within the group`.
struct Row {
  int request, kv_head;
  int64_t index;
};

// A softmax over some of a row's keys: its top score, the sum of exp(score - top), and the values so weighted.
struct Sums {
  float top, total;
  const float* weighted;
};

struct Call {
  const char* q;
  char* out;
  float* lse;
  Format q_format, kv_format, out_format;
  int64_t num_tokens, num_requests;
  int heads, kv_heads, group;

  Half k, v;
  bool latent;                   // each value is the beginning of its key
  bool split_keys;               // a key is its value, and then the rest of `k.width` from where `k` says
  int64_t num_pages, page_size;  // a layer outside the pool has no pages
  const int32_t* table;          // [B, table_width], or without a width each request's first one-token page
  int64_t table_width;
  const Request* requests;

  int64_t left, right;  // the window, where a negative side has no bound
  const TreeRow* tree;  // [T], or null
  const RangeRow* ranges;  // [T], or null
  const uint32_t* mask;    // [T, mask_words], or null. It comes with ranges.
  int64_t mask_words;
  const float* scales;  // [B, Hkv]
  const float* slopes;  // [B, Hq], or null
  const float* sinks;   // [Hq], or null
  float v_scale, soft_cap;  // a cap of 0 is none

  int head_of(Row row) const { return row.kv_head * group + row.index % group; }
  int64_t token_of(Row row) const { return requests[row.request].first_token + row.index / group; }
  int64_t place_of(Row row) const { return token_of(row) * heads + head_of(row); }
  float scale_of(int request, int kv_head) const { return scales[int64_t{request} * kv_heads + kv_head]; }

  int query_bytes() const { return k.width * bytes_of(q_format); }
  int out_bytes() const { return v.width * bytes_of(out_format); }
  const char* query_of(Row row) const { return q + place_of(row) * query_bytes(); }
  char* out_of(Row row) const { return out + place_of(row) * out_bytes(); }
  void read_query(Row row, Chunk* result) const { read_head(q_format, query_of(row), k.width, result); }

  // Where one head of each key and of its value lies. Both are null if the page is outside the pool.
  void locate(int request, int kv_head, Range keys, const char** k_rows, const char** v_rows) const {
    int64_t column = keys.begin / page_size, token = keys.begin % page_size;
    for (int64_t i = 0; i < keys.size(); ++i) {
      int64_t page = table_width ? table[request * table_width + column] : table[request] + column;
      bool exists = page >= 0 && page < num_pages;
      k_rows[i] = exists ? k.head(page, token, kv_head) : nullptr;
      v_rows[i] = exists ? v.head(page, token, kv_head) : nullptr;
      if (++token == page_size) token = 0, ++column;
    }
  }

  Sight sight(int request, int64_t row_index) const {
    const Request& owner = requests[request];
    int64_t token = row_index / group, position = owner.context + token;
    if (ranges) {
      int64_t row = owner.first_token + token;
      Range range = intersection({ranges[row].begin, ranges[row].end}, {0, owner.num_keys});
      if (range.size() <= 0) range = {owner.num_keys, 0};  // which widens no tile's reach
      return {range, 0, position, mask ? mask + row * mask_words : nullptr};
    }
    int64_t end = right < 0 ? owner.num_keys : position + right + 1;
    uint64_t bits = 0;
    if (tree) {
      const TreeRow& row = tree[owner.first_token + token];
      position = row.position;
      end = row.base;
      bits = uint64_t{row.high_bits} << 32 | row.low_bits;
    }
    return {{left < 0 ? 0 : position - left, end}, bits, position};
  }

  // The keys that exist and that some of these rows may see. No other key is loaded.
  Range reach(int request, Range rows) const {
    Range keys = {requests[request].num_keys, 0};
    for (int64_t index = rows.begin / group * group; index < rows.end; index += group) {
      auto [range, bits, position, mask] = sight(request, index);
      keys.begin = std::min(keys.begin, bits ? std::min(range.begin, range.end) : range.begin);
      keys.end = std::max(keys.end, range.end + (bits ? 64 - __builtin_clzll(bits) : 0));
    }
    keys.end = std::min<int64_t>(keys.end, requests[request].num_keys);
    keys.begin = std::clamp<int64_t>(keys.begin, 0, keys.end);
    return keys;
  }

  // Whether a score may need more than its scale even if its key is in its row's range.
  bool adjusts_all_scores() const { return soft_cap || slopes || mask; }

  void apply_soft_cap(Floats* scores, int count) const {
    if (soft_cap == 0) return;
    for (int i = 0; i < count; ++i) scores[i] = soft_cap * tanh(scores[i] / soft_cap);
  }

  // ALiBi and the mask, for one row's scores of `keys`, which lie `stride` apart.
  INLINE void apply_positions(Row row, const Sight& sight, Range keys, float* scores, int stride) const {
    if (slopes) {
      float slope = slopes[int64_t{row.request} * heads + head_of(row)];
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        scores[(key - keys.begin) * stride] -= slope * std::abs(key_position(row.request, key) - sight.position);
      }
    }
    for (int64_t key = keys.begin; key < std::min({keys.end, sight.range.begin, sight.range.end}); ++key) {
      scores[(key - keys.begin) * stride] = -kInfinity;
    }
    for (int64_t key = std::max(keys.begin, sight.range.end); key < keys.end; ++key) {
      if (!sight.sees_in_tree(key)) scores[(key - keys.begin) * stride] = -kInfinity;
    }
    Range in_range = intersection(keys, sight.range);
    for (int64_t key = in_range.begin; sight.mask && key < in_range.end; ++key) {
      float& score = scores[(key - keys.begin) * stride];
      score = sight.sees_in_mask(key) ? score : -kInfinity;
    }
  }

  int64_t key_position(int request, int64_t key) const {
    const Request& owner = requests[request];
    if (!tree || key < owner.context) return key;
    return tree[std::min(owner.first_token + key - owner.context, num_tokens - 1)].position;
  }

  // Store a row's output and LSE, given its sums over all of its keys.
  void finish(Row row, Sums sums) const {
    float decay = 1;
    if (sinks) {
      float sink = sinks[head_of(row)], top = std::max(sums.top, sink);
      decay = std::exp(sums.top - top);
      sums = {top, sums.total * decay + std::exp(sink - top), sums.weighted};
    }
    float factor = decay * v_scale / (sums.total == 0 ? 1 : sums.total);
    write_head(out_format, sums.weighted, factor, v.width, out_of(row));
    lse[place_of(row)] = sums.top + std::log(sums.total);
  }

  void finish_padding(Range tokens) const {
    int64_t token_bytes = int64_t{heads} * out_bytes();
    std::memset(out + tokens.begin * token_bytes, 0, tokens.size() * token_bytes);
    std::fill(lse + tokens.begin * heads, lse + tokens.end * heads, -kInfinity);
  }
};

// Puts split keys together, a block at a time, so that the products see them whole.
class Joiner {
 public:
  explicit Joiner(const Call& call) : call_(call) {}

  // Points `k_rows` at the copies, which last until the next block.
  void join(const char** k_rows, const char* const* v_rows, int count) {
    if (!call_.split_keys) return;
    int key_bytes = call_.k.width * bytes_of(call_.kv_format), value_bytes = call_.v.width * bytes_of(call_.kv_format);
    copies_.resize(count * key_bytes);
    for (int i = 0; i < count; ++i) {
      if (!k_rows[i]) continue;
      char* copy = &copies_[i * key_bytes];
      std::memcpy(copy, v_rows[i], value_bytes);
      std::memcpy(copy + value_bytes, k_rows[i], key_bytes - value_bytes);
      k_rows[i] = copy;
    }
  }

 private:
  const Call& call_;
  std::vector<char> copies_;
};

}  // namespace jaxattn
