// A quantiser's scales on their way to memory.
#pragma once

#include "ends/codes.cuh"
#include "ends/steps.cuh"

namespace fx_fusion {

// Scales of one byte in tiles of 128 rows by 4, as [32, 4 runs of 32 rows, 4]. A row has kGroups.
//
// From word kAt on: the task's first row, the steps of its two outer indices, and the rows in all.
template <class T, int kPointer, int kAt, int kGroups>
struct Swizzled {
  using Type = T;

  // The first rows also write the zeros that fill up the last tiles.
  template <int N, Role>
  static __device__ __forceinline__ void store(const Row& row, u32 group, Packed<T, N> scale) {
    const i64* at = row.words + kAt;
    const u32 own = u32(at[0]) + row.first * u32(at[1]) + row.second * u32(at[2]) + row.item;
    const u32 rows = u32(at[3]), filled = (rows + 127) / 128 * 128;
    char* start = reinterpret_cast<char*>(row.words[kPointer]);
    put(start, own, group, char(scale.words[0]));
#pragma unroll 1
    for (u32 spare = rows + own; spare < filled; spare += rows) put(start, spare, group, 0);
  }

  static __device__ __forceinline__ void put(char* start, u32 row, u32 group, char byte) {
    constexpr i64 kTiles = (kGroups + 3) / 4;
    char* tiles = start + row / 128 * kTiles * 512 + (row % 32 * 16 + row / 32 % 4 * 4);
    char* to = tiles + (group / 4 * 512 + group % 4);
    *to = byte;
#pragma unroll
    for (int spare = 1; spare <= kTiles * 4 - kGroups; ++spare) {
      if (group == kGroups - 1) to[spare] = 0;
    }
  }
};

template <class Out, class Steps>
struct Scale {
  // Stores none for a group below 0. All are computed first, so that they share their loads.
  template <int K>
  static __device__ __forceinline__ void store(const Row& row, const int (&groups)[K],
                                               const float (&peaks)[K]) {
    Packed<typename Out::Type, 1> scales[K];
#pragma unroll
    for (int k = 0; k < K; ++k) {
      const float scale = Steps::apply(peaks[k], row);
      scales[k] = scales[k].round(&scale);
    }
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (groups[k] >= 0) Out::template store<1, Role::table>(row, groups[k], scales[k]);
    }
  }
};

}  // namespace fx_fusion
