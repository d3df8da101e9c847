// A residual sum, its norm, and any number of modulations of that norm. Any one output may be X.
#pragma once

#include "grid.cuh"
#include "norm.cuh"

namespace fx_fusion {

// base + product(gates) · norm(x), clamped to ±limit, and stored to Out if there is one.
template <class Base, class Out, class Norm, class Limit, class... Gates>
struct Residual {
  template <class Tile, class Fetched>
  static __device__ __forceinline__ void apply(Tile& tile, const Fetched& x) {
    const auto base = tile.template fetch<Base>();
    tile.assign(x);
    if constexpr (kPresent<Norm>) Norm::apply(tile);
    (tile.template affine<Gates>(), ...);
    tile.for_each_value([&](float& sum, int item, int chunk, int i) {
      sum += base.at[item][chunk][i];
      if constexpr (kPresent<Limit>) {
        const float limit = Limit::value(tile.origin);
        sum = sum > limit ? limit : sum < -limit ? -limit : sum;  // keeps a NaN
      }
    });
    if constexpr (kPresent<Out>) tile.template store<Out>();
  }
};

template <class Out, class Scale, class Shift>
struct Modulation {
  template <class Tile>
  static __device__ __forceinline__ void apply(Tile tile) {
    tile.template affine<Scale, Shift>();
    tile.template store<Out>();
  }
};

template <class Tile, class X, class Residual, class Norm, class... Modulations>
struct AdaLN {
  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile tile(words, block);
    const auto x = tile.template fetch<X>();
    if constexpr (kPresent<Residual>) {
      Residual::apply(tile, x);
    } else {
      tile.assign(x);
    }
    Norm::apply(tile);
    (Modulations::apply(tile), ...);
  }
};

}  // namespace fx_fusion
