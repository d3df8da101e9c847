// The backward of QK norm and RoPE. X, the forward's input, is read only for a norm.
#pragma once

#include "bodies/norm_backward.cuh"
#include "bodies/rotation.cuh"

namespace fx_fusion {

struct NoRotation {
  template <class Tile>
  __device__ __forceinline__ explicit NoRotation(const Tile&) {}
  template <bool kTransposed = false, class Tile>
  __device__ __forceinline__ void apply(Tile&) const {}
};

template <class Tile, class Run, class Incoming, class X, class XGradient, class Norm,
          class Rotation, bool kRotateFirst>
struct NormRopeBackward {
  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    const Tile run(words, block);
    Norm norm(run);
    XGradient x_gradient(run);
    Run::for_each_token(run, [&](Tile tile, u32 to_next) {
      const auto incoming = tile.template fetch<Incoming>();
      const auto x = tile.template fetch_if_present<X>();
      const Rotation rotation(tile);
      prefetch_next<Incoming, X>(tile, to_next);
      if constexpr (kPresent<Norm>) {
        tile.assign(x);
        if constexpr (kRotateFirst) rotation.apply(tile);
        norm.forward(tile);
      }
      tile.assign(incoming);
      if constexpr (!kRotateFirst) rotation.template apply<true>(tile);
      if constexpr (kPresent<Norm>) norm.backward(tile);
      if constexpr (kRotateFirst) rotation.template apply<true>(tile);
      x_gradient.take(tile);
    });
    norm.finish();
    x_gradient.finish();
  }
};

}  // namespace fx_fusion
