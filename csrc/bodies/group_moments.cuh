// The count, mean and centred squares of each group of channels, over one run of pixels a block.
//
// A thread keeps to one vector of channels. It sums the distances from the first pixel that it
// sees, as plain squares would cancel where the mean is large. All sums have a fixed order.
#pragma once

#include "core/team.cuh"
#include "ends/chain.cuh"

namespace fx_fusion {

// The tile's first two indices are the run and the image. From word kAt on: the pixels of an image
// and of a run, and as divisors those of a line and the lines of a frame. Kept gets the values of
// X, and Out is [images, groups, 3, runs].
template <class Tile, int kAt, int kGroup, class X, class Kept, class Out>
struct GroupMoments {
  static constexpr int N = Tile::kVector, kWidth = Tile::kWidth, kAhead = Tile::kChunks;
  static constexpr int kLanes = kWidth / N, kUnits = Tile::kThreads / kLanes;

  struct Shared {
    float means[kUnits][kWidth], squares[kUnits][kWidth], counts[kUnits];
  };

  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    __shared__ Shared shared;
    Tile::take_turn();
    const Row origin = Tile(words, block).origin;
    if (threadIdx.x < kUnits * kLanes) sum_channels(origin, shared);
    __syncthreads();
    for (int group = threadIdx.x / kWarp; group < kWidth / kGroup; group += Tile::kThreads / kWarp) {
      merge(origin, shared, group);
    }
  }

  static __device__ __forceinline__ Row row_of(const Row& origin, u32 pixel) {
    const Division line(pixel, origin.words + kAt + 2), frame(line.quotient, origin.words + kAt + 5);
    return {origin.words, frame.quotient, frame.remainder, line.remainder, origin.second};
  }

  static __device__ __forceinline__ void sum_channels(const Row& origin, Shared& shared) {
    const u32 unit = threadIdx.x / kLanes, column = threadIdx.x % kLanes * N;
    const u32 pixels = u32(origin.words[kAt]), length = u32(origin.words[kAt + 1]);
    const u32 start = origin.first * length, stop = start + length < pixels ? start + length : pixels;
    float first[N] = {}, sums[N] = {}, squares[N] = {}, count = 0.f;
#pragma unroll 1
    for (u32 next = start + unit; next < stop; next += kAhead * kUnits) {
      float values[kAhead][N];
      Packed<typename X::Type, N> fetched[kAhead];
      Row rows[kAhead];
#pragma unroll
      for (int at = 0; at < kAhead; ++at) {
        rows[at] = row_of(origin, next + at * kUnits < stop ? next + at * kUnits : next);
        fetched[at] = X::template load<N, Role::activation>(rows[at], column);
      }
#pragma unroll
      for (int at = 0; at < kAhead; ++at) X::unpack(values[at], fetched[at], rows[at], column);
#pragma unroll
      for (int at = 0; at < kAhead; ++at) {
        if (next + at * kUnits >= stop) break;
        if constexpr (kPresent<Kept>) {
          const auto rounded = Packed<typename Kept::Type, N>::round(values[at]);
          Kept::template store<N, Role::activation>(rows[at], column, rounded);
          Kept::unpack(values[at], rounded, rows[at], column);
        }
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (at == 0 && count == 0.f) first[i] = values[0][i];
          const float distance = values[at][i] - first[i];
          sums[i] += distance;
          squares[i] = fmaf(distance, distance, squares[i]);
        }
        count += 1.f;
      }
    }
    if (column == 0) shared.counts[unit] = count;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float shift = count > 0.f ? sums[i] / count : 0.f;
      shared.means[unit][column + i] = first[i] + shift;
      shared.squares[unit][column + i] = max_or_nan(fmaf(-shift, sums[i], squares[i]), 0.f);
    }
  }

  // Of term(count, mean, squares) over a group's channels and the threads that share them.
  template <class Term>
  static __device__ __forceinline__ float total(const Shared& shared, int group, Term term) {
    float sum = 0.f;
    for (int at = threadIdx.x % kWarp; at < kUnits * kGroup; at += kWarp) {
      const int unit = at / kGroup, column = group * kGroup + at % kGroup;
      sum += term(shared.counts[unit], shared.means[unit][column], shared.squares[unit][column]);
    }
    return warp_sum<kWarp>(sum);
  }

  // One warp takes one group.
  static __device__ __forceinline__ void merge(const Row& origin, const Shared& shared, int group) {
    const float first = shared.means[0][group * kGroup];
    const float count = total(shared, group, [](float own, float, float) { return own; });
    const float shift =
        total(shared, group, [&](float own, float mean, float) { return own * (mean - first); });
    const float centre = count > 0.f ? first + shift / count : 0.f;
    const float squares = total(shared, group, [&](float own, float mean, float within) {
      return fmaf(own * (mean - centre), mean - centre, within);
    });
    const u32 lane = threadIdx.x % kWarp;
    const float moment = lane == 0 ? count : lane == 1 ? centre : squares;
    if (lane < 3) {
      const Row row{origin.words, origin.second, u32(group), lane};
      Out::template store<1, Role::table>(row, origin.first, Packed<f32, 1>::round(&moment));
    }
  }
};

}  // namespace fx_fusion
