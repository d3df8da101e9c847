// The backward of an activation. The items are strips of a row, and no thread waits for another.
#pragma once

#include "core/run.cuh"

namespace fx_fusion {

// Incoming · Slopes, which may be written over Incoming.
template <class Tile, class Run, class Incoming, class Slopes, class XGradient>
struct ActivationBackward {
  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    const Tile run(words, block);
    XGradient x_gradient(run);
    Run::for_each_token(run, [&](Tile tile, u32 to_next) {
      const auto incoming = tile.template fetch<Incoming>();
      const auto x = tile.template fetch<Slopes>();
      prefetch_next<Incoming, Slopes>(tile, to_next);
      Tile slopes = tile;
      slopes.assign(x);
      tile.assign(incoming);
      x_gradient.take_product(tile, slopes);
    });
    x_gradient.finish();
  }
};

}  // namespace fx_fusion
