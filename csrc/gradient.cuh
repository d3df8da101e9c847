// What the backward kernels share. Their rows are [batch, tokens, items], and a thread takes a run
// of tokens in turn, so that it can sum a weight's gradient in registers.
#pragma once

#include "tile.cuh"

namespace fx_fusion {

// Word kAt is the number of tokens. The second index of the tile `run` counts runs.
template <int kAt, int kLength>
struct Run {
  template <class Tile, class Visit>
  static __device__ __forceinline__ void for_each_token(const Tile& run, Visit visit) {
    const u32 last = u32(run.origin.words[kAt]) - 1;
#pragma unroll 1
    for (u32 step = 0; step < kLength; ++step) {
      const u32 token = run.origin.second * kLength + step;
      // Where a block has several runs, all its threads go on, for the shuffles and barriers.
      if (Tile::kUnits == 1 && token > last) return;
      Tile tile = run;
      tile.inside = run.inside && token <= last;
      tile.origin.second = token <= last ? token : last;
      visit(tile);
    }
  }

  // The sums leave registers for too few blocks to cover each other's barriers. So memory works on
  // the next token meanwhile.
  template <class... Sources, class Tile>
  static __device__ __forceinline__ void prefetch_next(Tile tile) {
    const u32 next = ++tile.origin.second;
    if (next % kLength != 0 && next < u32(tile.origin.words[kAt])) {
      (tile.template prefetch<Sources>(), ...);
    }
  }
};

// Stores a gradient for each token, or its sum for each run. Out is Absent if nobody asks for it.
template <class Tile, class Out, bool kSummed>
struct Gradient {
  Tile sum;

  __device__ __forceinline__ explicit Gradient(const Tile& run) : sum(run) {
    sum.for_each_value([](float& x, int, int, int) { x = 0.f; });
  }

  __device__ __forceinline__ void take(Tile tile) {
    if constexpr (kSummed) {
      if (tile.inside) sum.add(tile);
    } else if constexpr (kPresent<Out>) {
      tile.template store<Out>();
    }
  }

  __device__ __forceinline__ void take_product(Tile tile, const Tile& other) {
    tile.for_each_value([&](float& x, int item, int at, int i) { x *= other.values[item][at][i]; });
    take(tile);
  }

  __device__ __forceinline__ void finish() {
    if constexpr (kSummed) sum.template store<Out>();
  }
};

// Stands for a step that a site does not have.
struct NoStep {
  using Input = Absent;

  template <class Tile>
  __device__ __forceinline__ explicit NoStep(const Tile&) {}
  __device__ __forceinline__ void finish() {}
};

template <>
constexpr bool kPresent<NoStep> = false;

}  // namespace fx_fusion
