// What the backward kernels share. Their rows are [batch, tokens, items], and a thread takes a run
// of tokens in turn, so that it can sum a weight's gradient in registers.
#pragma once

#include "core/tile.cuh"

namespace fx_fusion {

// From word kAt on: the numbers of tokens, of runs, and of tokens in a run, which is 1 unless
// kIsLong. The second index of the tile `run` counts runs. They are dealt the tokens in turn, so
// that all blocks work on one stretch of memory.
template <int kAt, bool kIsLong>
struct Run {
  // `visit` gets a token's tile, and the distance to the next token, or 0 after the last.
  template <class Tile, class Visit>
  static __device__ __forceinline__ void for_each_token(const Tile& run, Visit visit) {
    const u32 last = u32(run.origin.words[kAt]) - 1, runs = u32(run.origin.words[kAt + 1]);
    const u32 length = kIsLong ? u32(run.origin.words[kAt + 2]) : 1;
#pragma unroll 1
    for (u32 step = 0; step < length; ++step) {
      const u32 token = step * runs + run.origin.second;
      // Where a block has several runs, all its threads go on, for the shuffles and barriers.
      if (Tile::kUnits == 1 && token > last) return;
      Tile tile = run;
      tile.inside = run.inside && token <= last;
      tile.origin.second = token <= last ? token : last;
      visit(tile, kIsLong && token + runs <= last ? runs : 0);
    }
  }
};

// The sums leave registers for too few blocks to cover each other's barriers. So memory works on
// the next token meanwhile.
template <class... Sources, class Tile>
__device__ __forceinline__ void prefetch_next(Tile tile, u32 distance) {
  if (distance == 0) return;
  tile.origin.second += distance;
  (tile.template prefetch<Sources>(), ...);
}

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
