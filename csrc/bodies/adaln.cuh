// A residual sum, its norm, and any number of modulations of that norm. Any one output may be X.
#pragma once

#include "bodies/norm.cuh"
#include "ends/sink.cuh"

namespace fx_fusion {

// What a residual is added to: a tensor, or a sum that an earlier launch did not store. `fetch`
// issues the loads, and returns a function that waits for them and gives the values.

template <class Source>
struct Base {
  template <class Tile>
  static __device__ __forceinline__ auto fetch(Tile& tile) {
    return [source = tile.template fetch<Source>()](Tile values) {
      values.assign(source);
      return values;
    };
  }
};

// Before + product(gates) · Branch
template <class Before, class Branch, class... Gates>
struct EarlierSum {
  template <class Tile>
  static __device__ __forceinline__ auto fetch(Tile& tile) {
    return [before = Before::fetch(tile), branch = tile.template fetch<Branch>()](Tile values) {
      values.assign(branch);
      (values.template affine<Gates>(), ...);
      values.add(before(values));
      return values;
    };
  }
};

// base + product(gates) · norm(x), clamped to ±limit, and stored to Out if there is one.
template <class Base, class Out, class Norm, class Limit, class... Gates>
struct Residual {
  template <class Tile, class Fetched>
  static __device__ __forceinline__ void apply(Tile& tile, const Fetched& x) {
    const auto base = Base::fetch(tile);
    tile.assign(x);
    if constexpr (kPresent<Norm>) Norm::apply(tile);
    (tile.template affine<Gates>(), ...);
    tile.add(base(tile));
    if constexpr (kPresent<Limit>) {
      const float limit = Limit::value(tile.origin);
      tile.for_each_value([&](float& sum, int, int, int) {
        sum = sum > limit ? limit : sum < -limit ? -limit : sum;  // keeps a NaN
      });
    }
    if constexpr (kPresent<Out>) tile.template store<Out>();
  }
};

template <class Sink, class Scale, class Shift>
struct Modulation {
  template <class Tile>
  static __device__ __forceinline__ void apply(Tile tile) {
    tile.template affine<Scale, Shift>();
    drain<Sink>(tile);
  }
};

template <class Tile, class X, class Residual, class Norm, class... Modulations>
struct AdaLN {
  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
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
