// Choose the products with which wide.h runs.
#include "wide_floats.h"
#include "wide_pairs.h"

namespace jaxattn::wide {

int least_rows(const Call& call) { return PairBlock::takes(call) ? 17 : 33; }

void attend(const Call& call, Tile& tile, int split) {
  if constexpr (kHasMatrixUnit) {
    if (PairBlock::takes(call)) return attend_with<PairBlock>(call, tile, split);
  }
  attend_with<FloatBlock>(call, tile, split);
}

}  // namespace jaxattn::wide
