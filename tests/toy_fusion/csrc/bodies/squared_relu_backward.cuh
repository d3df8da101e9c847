// The backward of relu(x)².
#pragma once

#include "core/run.cuh"

namespace fx_fusion {

template <class Tile, class Run, class Incoming, class X, class XGradient>
struct SquaredReluBackward {
  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    const Tile run(words, block);
    XGradient x_gradient(run);
    Run::for_each_token(run, [&](Tile tile, u32) {
      Tile slopes = tile;
      slopes.assign(tile.template fetch<X>());
      slopes.for_each_value([](float& x, int, int, int) { x = x < 0.f ? 0.f : 2.f * x; });
      tile.assign(tile.template fetch<Incoming>());
      x_gradient.take_product(tile, slopes);
    });
    x_gradient.finish();
  }
};

}  // namespace fx_fusion
