// QK norm and RoPE of [batch, tokens, heads, channels]. The sink may write over X.
#pragma once

#include "bodies/norm.cuh"
#include "bodies/rotation.cuh"
#include "ends/sink.cuh"

namespace fx_fusion {

template <class Tile, class X, class Sink, class Norm, class Rotation, bool kRotateFirst>
struct NormRope {
  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    // Finding the tile first saves a short launch some time, but takes registers that a norm needs.
    if constexpr (kPresent<Norm>) Tile::take_turn();
    Tile tile(words, block);
    if constexpr (!kPresent<Norm>) Tile::take_turn();
    const auto x = tile.template fetch<X>();
    if constexpr (kPresent<Rotation>) {
      const Rotation rotation(tile);
      tile.assign(x);
      if constexpr (kRotateFirst) rotation.apply(tile);
      if constexpr (kPresent<Norm>) Norm::apply(tile);
      if constexpr (!kRotateFirst) rotation.apply(tile);
    } else {
      tile.assign(x);
      if constexpr (kPresent<Norm>) Norm::apply(tile);
    }
    drain<Sink>(tile);
  }
};

}  // namespace fx_fusion
