// The products of wide.h on pairs of bfloat16. The weights are rounded to bfloat16 for it, as they are on a GPU.
#pragma once

#include "matrix_unit.h"
#include "wide.h"

namespace jaxattn::wide {

class PairBlock {
 public:
  static constexpr int kKeys = 256;
  static constexpr int kVectors = 2;
  using Numbers = Column<kVectors>;

  // bfloat16 holds every fp8 number too.
  static bool takes(const Call& call) {
    auto fits = [](Format format) { return format == Format::kBfloat16 || bytes_of(format) == 1; };
    return kHasMatrixUnit && fits(call.q_format) && fits(call.kv_format) && MatrixUnit::is_available();
  }

  explicit PairBlock(const Call& call)
      : call_(call),
        k_chunks_(call.k.chunks()),
        v_chunks_(call.v.chunks()),
        k_(kKeys * k_chunks_),
        v_(kKeys * v_chunks_),
        v_rows_(kChunk * v_chunks_),
        widened_(std::max(k_chunks_, v_chunks_)) {}

  static void arrange_queries(std::vector<Numbers>& q) {
    for (size_t d = 0; d < q.size(); d += 2) {
      UNROLL for (int i = 0; i < kVectors; ++i) q[d / 2].parts[i] = pair(q[d].parts[i], q[d + 1].parts[i]);
    }
  }

  // Keys come in groups of kChunk. The addresses after `count` are null, so the last group ends in zeros.
  void read(const char* const* keys, const char* const* values, int count) {
    for (int first = 0; first < count; first += kChunk) {
      for (int i = 0; i < kChunk; ++i) {
        if (int ahead = first + i + 8; ahead < count && keys[ahead]) {
          prefetch(keys[ahead], call_.k.width * bytes_of(call_.kv_format));
          prefetch(values[ahead], call_.v.width * bytes_of(call_.kv_format));
        }
        read_pairs(keys[first + i], call_.k.width, &k_[(first + i) * k_chunks_]);
        read_pairs(values[first + i], call_.v.width, &v_rows_[i * v_chunks_]);
      }
      transpose_values(first / kChunk);
    }
  }

  void expect_latents(int, Range) {}  // `read` fetches ahead by itself

  // It also writes some scores next to those that are used.
  void score(const Numbers* q, Range used, Numbers* scores) const {
    int depth = k_chunks_ * kLanes;
    for (int key = used.begin / kChunk * kChunk; key < used.end; key += kChunk) {
      unit_.multiply<false>(words(&k_[key * k_chunks_]), depth, q->parts, depth, scores[key].parts);
    }
  }

  // It overwrites the weights with their pairs.
  void weigh(Numbers* weights, Range used, Numbers* weighted) const {
    int64_t begin = used.begin / kChunk * kChunk, end = round_up(used.end, kChunk);
    std::fill(weights + begin, weights + used.begin, Numbers{});
    std::fill(weights + used.end, weights + end, Numbers{});
    for (int64_t key = begin; key < end; key += 2) {
      UNROLL for (int i = 0; i < kVectors; ++i) {
        weights[key / 2].parts[i] = pair(half_up(weights[key].parts[i]), half_up(weights[key + 1].parts[i]));
      }
    }
    for (int d = 0; d < call_.v.width; d += kChunk) {
      const uint32_t* values = words(&v_[d * kGroups]) + begin / 2;
      unit_.multiply<true>(values, kKeys / 2, weights[begin / 2].parts, (end - begin) / 2, weighted[d].parts);
    }
  }

 private:
  static constexpr int kGroups = kKeys / kChunk;

  static const uint32_t* words(const Floats* pairs) { return reinterpret_cast<const uint32_t*>(pairs); }

  // The upper halves of both. `half_up` first makes that a rounding.
  static INLINE Floats pair(Floats a, Floats b) { return (Floats)((Words)a >> 16 | ((Words)b & 0xFFFF0000u)); }
  static INLINE Floats half_up(Floats x) { return (Floats)((Words)x + 0x8000u); }
  static INLINE Floats lower_half(Floats x) { return (Floats)((Words)x << 16); }

  void read_pairs(const char* head, int width, Floats* pairs) {
    int chunks = divide_up(width, kChunk);
    if (head && call_.kv_format == Format::kBfloat16 && width % kChunk == 0) {
      for (int i = 0; i < chunks; ++i) pairs[i] = load<Floats>(head + i * sizeof(Floats));
      return;
    }
    read_head(call_.kv_format, head, width, widened_.data());
    for (int i = 0; i < chunks; ++i) {
      auto [even, odd] = in_widened_order(Format::kBfloat16, widened_[i]);
      pairs[i] = pair(even, odd);
    }
  }

  // From [key][pair of elements] to [element][pair of keys].
  void transpose_values(int group) {
    for (int chunk = 0; chunk < v_chunks_; ++chunk) {
      Floats even[kLanes], odd[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        Floats a = v_rows_[2 * i * v_chunks_ + chunk], b = v_rows_[(2 * i + 1) * v_chunks_ + chunk];
        even[i] = pair(lower_half(a), lower_half(b));
        odd[i] = pair(a, b);
      }
      transpose(even, 1, &v_[chunk * kChunk * kGroups + group], 2 * kGroups);
      transpose(odd, 1, &v_[(chunk * kChunk + 1) * kGroups + group], 2 * kGroups);
    }
  }

  const Call& call_;
  const int k_chunks_, v_chunks_;
  std::vector<Floats> k_, v_, v_rows_;
  std::vector<Chunk> widened_;
  MatrixUnit unit_;
};

}  // namespace jaxattn::wide
