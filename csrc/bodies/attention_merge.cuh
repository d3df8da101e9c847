// Attention to all keys, from that to each of two parts of them.
#pragma once

#include "core/tile.cuh"

namespace fx_fusion {

// X is a blend. In place there is nothing to do where the second part has no keys.
template <class Tile, class X, class Out, bool kInPlace>
struct AttentionMerge {
  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile tile(words, block);
    Tile::take_turn();
    bool changes = !kInPlace;
    tile.for_each([&](int item, int chunk) {
      changes |= X::template differs_from_x<Tile::kVector>(tile.row(item), tile.column(chunk));
    });
    if (!changes) return;
    tile.assign(tile.template fetch<X>());
    tile.template store<Out>();
  }
};

}  // namespace fx_fusion
