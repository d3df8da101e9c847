// The backward of an activation. The items are strips of a row, and no thread waits for another.
#pragma once

#include "core/grid.cuh"
#include "ends/functions.cuh"
#include "ends/gradient.cuh"

namespace fx_fusion {

// The gradient of X may be written over Incoming.
template <class Tile, class Run, class Function, class Incoming, class X, class XGradient>
struct ActivationBackward {
  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    const Tile run(words, block);
    XGradient x_gradient(run);
    Run::for_each_token(run, [&](Tile tile, u32 to_next) {
      const auto incoming = tile.template fetch<Incoming>();
      const auto x = tile.template fetch<X>();
      prefetch_next<Incoming, X>(tile, to_next);
      Tile slopes = tile;
      slopes.assign(x);
      slopes.for_each_value([](float& value, int, int, int) { value = Function::slope(value); });
      tile.assign(incoming);
      x_gradient.take_product(tile, slopes);
    });
    x_gradient.finish();
  }
};

}  // namespace fx_fusion
