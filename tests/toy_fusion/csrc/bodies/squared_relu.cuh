// relu(x)². Out may be X itself.
#pragma once

#include "core/grid.cuh"
#include "core/tile.cuh"

namespace fx_fusion {

template <class Tile, class X, class Out>
struct SquaredRelu {
  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();  // precedes every access to a tensor
    Tile tile(words, block);
    tile.assign(tile.template fetch<X>());
    tile.for_each_value([](float& x, int, int, int) { x = x < 0.f ? 0.f : x * x; });
    tile.template store<Out>();
  }
};

}  // namespace fx_fusion
