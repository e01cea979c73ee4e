// The products of wide.h in float32, which any CPU can run on any format.
#pragma once

#include "wide.h"

namespace jaxattn::wide {

// A panel has 3 vectors of rows, or 2 where that leaves fewer lanes empty.
template <int Vectors>
class FloatBlock {
 public:
  static constexpr int kVectors = Vectors;
  static constexpr int kStrip = kRegisters * 3 / 4 / kVectors;  // the sums of a product fill 3/4 of the registers
  static constexpr int kKeys = 64 / kStrip * kStrip;
  using Numbers = Column<kVectors>;

  // An odd number of chunks between keys spreads them over the sets of the CPU's cache.
  explicit FloatBlock(const Call& call)
      : call_(call),
        k_pitch_(call.k.chunks() | 1),
        v_pitch_(call.latent ? k_pitch_ : call.v.chunks() | 1),
        k_(k_pitch_ * kKeys),
        v_(call.latent ? 0 : v_pitch_ * kKeys) {}

  static void arrange_queries(std::vector<Numbers>&) {}

  void read(const char* const* keys, const char* const* values, int count) {
    for (int i = 0; i < count; ++i) {
      read_head(call_.kv_format, keys[i], call_.k.width, &k_[i * k_pitch_]);
      if (!v_.empty()) read_head(call_.kv_format, values[i], call_.v.width, &v_[i * v_pitch_]);
    }
  }

  // The next block's. With as few rows as MLA decode has, waiting for them would show, so `weigh` fetches them.
  void expect_latents(int request, Range keys) {
    const char* unused[kKeys];
    call_.locate(request, 0, keys, unused, expected_);
    num_expected_ = keys.size();
    num_fetched_ = 0;
  }

  // It also writes some scores next to those that are used.
  void score(const Numbers* q, Range used, Numbers* scores) const {
    for (int key = used.begin / kStrip * kStrip; key < used.end; key += kStrip) {
      multiply<kStrip, false>(scalars(&k_[key * k_pitch_].first), k_pitch_ * kChunk, 1, q, call_.k.width, scores + key);
    }
  }

  void weigh(const Numbers* weights, Range used, Numbers* weighted) {
    const float* values = scalars(&(v_.empty() ? k_ : v_)[used.begin * v_pitch_].first);
    int d = 0;
    for (; d + kStrip <= call_.v.width; d += kStrip) {
      fetch_one_latent();
      multiply<kStrip, true>(values + d, 1, v_pitch_ * kChunk, weights + used.begin, used.size(), weighted + d);
    }
    for (; d < call_.v.width; d += 2) {
      multiply<2, true>(values + d, 1, v_pitch_ * kChunk, weights + used.begin, used.size(), weighted + d);
    }
  }

 private:
  void fetch_one_latent() {
    const char* latent = num_fetched_ < num_expected_ ? expected_[num_fetched_++] : nullptr;
    if (latent) prefetch(latent, call_.k.width * bytes_of(call_.kv_format));
  }

  // For i < Strip, sets or adds to `c[i]` the sum over j < depth of `a[i * outer + j * inner] * b[j]`.
  template <int Strip, bool Add>
  static INLINE void multiply(const float* a, int64_t outer, int64_t inner, const Numbers* b, int depth, Numbers* c) {
    Floats sums[Strip][kVectors] = {};
    _Pragma("GCC unroll 2") for (int j = 0; j < depth; ++j, a += inner) {
      UNROLL for (int i = 0; i < Strip; ++i) {
        UNROLL for (int part = 0; part < kVectors; ++part) sums[i][part] += a[i * outer] * b[j].parts[part];
      }
    }
    UNROLL for (int i = 0; i < Strip; ++i) {
      UNROLL for (int part = 0; part < kVectors; ++part) {
        c[i].parts[part] = Add ? c[i].parts[part] + sums[i][part] : sums[i][part];
      }
    }
  }

  const Call& call_;
  const int k_pitch_, v_pitch_;
  std::vector<Chunk> k_, v_;  // latents have no `v_`
  const char* expected_[kKeys];
  int num_expected_ = 0, num_fetched_ = 0;
};

}  // namespace jaxattn::wide
