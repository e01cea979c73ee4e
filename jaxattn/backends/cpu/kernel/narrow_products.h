// The two products of narrow.cc. Each takes a run of a few keys through all of their heads, which in the usual layout
// is the order of their addresses. A vector's lanes run along a head.
#pragma once

#include <vector>

#include "call.h"

namespace jaxattn::narrow {

constexpr int kBlock = 16;    // keys in a step of the softmax
constexpr int kLeastRun = 4;  // keys
constexpr int kMostRows = 4;  // rows that share a pass over a head

typedef Floats Scores[kBlock / kLanes];

// What the products read and write for a few rows of one KV head.
struct Operands {
  int kv_head;
  float scale;
  std::vector<Chunk> q, weighted;  // [chunk][row], in the order in which the cache's format is widened
  Scores scores[kMostRows];        // and then the weights
};

// Some keys or values, from which whole chunks can be read, and those that will be read next.
struct Run {
  int first, size;  // within the block
  int chunks;
  int64_t head_stride, ahead_stride;
  const char* now[kBlock];  // head 0
  const char* ahead[kBlock];
};

// One head of a few keys of a run. Each read asks for the same bytes of the next run, which keeps the memory evenly
// busy. The hardware would not foresee them, and prefetches in bursts stall the products.
template <Format F, int Keys>
class Heads {
 public:
  INLINE Heads(const Run& run, int first, int kv_head) {
    UNROLL for (int key = 0; key < Keys; ++key) {
      now_[key] = run.now[first + key] + kv_head * run.head_stride;
      ahead_[key] = run.ahead[first + key] + kv_head * run.ahead_stride;
    }
  }

  INLINE Chunk read(int key, int chunk) const {
    constexpr int kBytes = kChunk * bytes_of(F);
    prefetch(ahead_[key] + int64_t{chunk} * kBytes, kBytes);
    return widen<F>(now_[key], chunk);
  }

 private:
  const char *now_[Keys], *ahead_[Keys];
};

// scores[row][key] = scale * (q[row] . keys[key])
template <Format F, int Rows>
void score(const Run& run, std::vector<Operands>& passes) {
  constexpr int kSums = std::max(kLanes, 8);  // enough to hide the latency of a product
  constexpr int kKeys = std::min(kLeastRun, kSums / (Rows == 3 ? 4 : Rows));
  const int chunks = run.chunks;
  for (Operands& pass : passes) {
    for (int first = 0; first < run.size; first += kKeys) {
      Heads<F, kKeys> keys(run, first, pass.kv_head);
      Floats sums[kSums] = {};
      const Chunk* q = pass.q.data();
      for (int chunk = 0; chunk < chunks; ++chunk, q += Rows) {
        UNROLL for (int key = 0; key < kKeys; ++key) {
          Chunk k = keys.read(key, chunk);
          UNROLL for (int row = 0; row < Rows; ++row) sums[row * kKeys + key] += k.first * q[row].first;
          UNROLL for (int row = 0; row < Rows; ++row) sums[row * kKeys + key] += k.second * q[row].second;
        }
      }
      Floats totals[kSums / kLanes];
      UNROLL for (int i = 0; i < kSums / kLanes; ++i) totals[i] = pass.scale * lane_sums(sums + i * kLanes);
      int64_t place = run.first + first;
      UNROLL for (int row = 0; row < Rows; ++row) {
        std::memcpy(scalars(pass.scores[row]) + place, scalars(totals) + row * kKeys, kKeys * sizeof(float));
      }
    }
  }
}

// weighted[row] += the sum of weights[row][key] * values[key]
template <Format F, int Rows>
void weigh(const Run& run, std::vector<Operands>& passes) {
  const int chunks = run.chunks;
  for (Operands& pass : passes) {
    for (int first = 0; first < run.size; first += kLeastRun) {
      Heads<F, kLeastRun> values(run, first, pass.kv_head);
      float weights[Rows][kLeastRun];
      UNROLL for (int row = 0; row < Rows; ++row) {
        const float* from = scalars(pass.scores[row]) + run.first + first;
        UNROLL for (int key = 0; key < kLeastRun; ++key) weights[row][key] = from[key];
      }
      Chunk* weighted = pass.weighted.data();
      for (int chunk = 0; chunk < chunks; ++chunk, weighted += Rows) {
        Floats firsts[Rows], seconds[Rows];
        UNROLL for (int row = 0; row < Rows; ++row) firsts[row] = weighted[row].first;
        UNROLL for (int row = 0; row < Rows; ++row) seconds[row] = weighted[row].second;
        UNROLL for (int key = 0; key < kLeastRun; ++key) {
          Chunk v = values.read(key, chunk);
          UNROLL for (int row = 0; row < Rows; ++row) {
            firsts[row] += weights[row][key] * v.first;
            seconds[row] += weights[row][key] * v.second;
          }
        }
        UNROLL for (int row = 0; row < Rows; ++row) weighted[row].first = firsts[row];
        UNROLL for (int row = 0; row < Rows; ++row) weighted[row].second = seconds[row];
      }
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

}  // namespace jaxattn::narrow
