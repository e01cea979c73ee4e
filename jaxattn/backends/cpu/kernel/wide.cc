// Choose the products with which wide.h runs.
#include "wide_floats.h"
#include "wide_pairs.h"

namespace jaxattn::wide {

int least_rows(const Call& call) {
  int least = PairBlock::takes(call) ? 17 : 33;
  // A latent is laid out once for both products, which pays as soon as the rows fill a panel.
  return call.latent ? std::min(least, 2 * kLanes) : least;
}

void attend(const Call& call, Tile& tile, int split) {
  if constexpr (kHasMatrixUnit) {
    if (PairBlock::takes(call)) return attend_with<PairBlock>(call, tile, split);
  }
  bool two_fit_better = round_up(tile.rows.size(), 2 * kLanes) < round_up(tile.rows.size(), 3 * kLanes);
  if (call.latent && two_fit_better) return attend_with<FloatBlock<2>>(call, tile, split);
  attend_with<FloatBlock<3>>(call, tile, split);
}

}  // namespace jaxattn::wide
