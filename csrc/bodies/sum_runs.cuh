// Adds up the rows that a backward kernel wrote for its runs, in a fixed order.
#pragma once

#include "core/tile.cuh"

namespace fx_fusion {

constexpr int kScratchFloats = 1024;

// Outside the template, so that all tasks of a launch share it.
__device__ __forceinline__ float* scratch() {
  __shared__ float floats[kScratchFloats];
  return floats;
}

// A block has one strip of columns. The items are the runs, at which its units take turns.
template <class Tile, class X, class Out>
struct SumRuns {
  static constexpr int N = Tile::kVector;
  static_assert(Tile::kChunks == 1 && Tile::kThreads * N <= kScratchFloats);

  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    Tile tile(words, block);
    float sum[N] = {};
    for (; tile.origin.item < tile.items; tile.origin.item += Tile::kUnits * Tile::kItems) {
      tile.assign(tile.template fetch<X>());
      tile.for_each_value([&](float x, int item, int, int i) {
        if (tile.has_index(item)) sum[i] += x;
      });
    }
    float* own = scratch() + threadIdx.x * N;
#pragma unroll
    for (int i = 0; i < N; ++i) own[i] = sum[i];
    __syncthreads();
    if (threadIdx.x >= Tile::kLanes) return;
#pragma unroll 8
    for (int unit = 1; unit < Tile::kUnits; ++unit) {
#pragma unroll
      for (int i = 0; i < N; ++i) sum[i] += own[unit * Tile::kWidth + i];
    }
    const auto rounded = Packed<typename Out::Type, N>::round(sum);
    Out::template store<N, Tile::kAccess>(tile.origin, tile.column(0), rounded);
  }
};

}  // namespace fx_fusion
