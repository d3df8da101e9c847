// relu(x)². The sink may write over X.
#pragma once

#include "ends/sink.cuh"

namespace fx_fusion {

template <class Tile, class X, class Sink>
struct SquaredRelu {
  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();  // precedes every access to a tensor
    Tile tile(words, block);
    tile.assign(tile.template fetch<X>());
    tile.for_each_value([](float& x, int, int, int) { x = x < 0.f ? 0.f : x * x; });
    drain<Sink>(tile);
  }
};

}  // namespace fx_fusion
