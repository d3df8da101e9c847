// A quantiser's scales on their way to memory.
#pragma once

#include "ends/codes.cuh"
#include "ends/steps.cuh"

namespace fx_fusion {

// Each of these stores some scales of a row, but none for a group below 0.

template <class Out>
struct InRows {
  using Type = typename Out::Type;

  template <int K>
  static __device__ __forceinline__ void store(const Row& row, const int (&groups)[K],
                                               const Packed<Type, 1> (&scales)[K]) {
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (groups[k] >= 0) Out::template store<1, Role::table>(row, groups[k], scales[k]);
    }
  }
};

// Scales of one byte in tiles of 128 rows by 4, as [32, 4 runs of 32 rows, 4]. A row has kGroups.
//
// From word kAt on: the task's first row, the steps of its two outer indices, and the rows in all.
template <class T, int kPointer, int kAt, int kGroups>
struct Swizzled {
  using Type = T;

  // The first rows go on to write the zeros that fill up the last tiles.
  template <int K>
  static __device__ __forceinline__ void store(const Row& row, const int (&groups)[K],
                                               const Packed<T, 1> (&scales)[K]) {
    constexpr i64 kTiles = (kGroups + 3) / 4;
    const i64* at = row.words + kAt;
    const u32 own = u32(at[0]) + row.first * u32(at[1]) + row.second * u32(at[2]) + row.item;
    const u32 rows = u32(at[3]), filled = (rows + 127) / 128 * 128;
#pragma unroll 1
    for (u32 index = own; index < filled; index += rows) {
      char* tiles = reinterpret_cast<char*>(row.words[kPointer]) + index / 128 * kTiles * 512;
      tiles += index % 32 * 16 + index / 32 % 4 * 4;
#pragma unroll
      for (int k = 0; k < K; ++k) {
        if (groups[k] < 0) continue;
        char* to = tiles + (groups[k] / 4 * 512 + groups[k] % 4);
        *to = index == own ? char(scales[k].words[0]) : 0;
#pragma unroll
        for (int spare = 1; spare <= kTiles * 4 - kGroups; ++spare) {
          if (groups[k] == kGroups - 1) to[spare] = 0;
        }
      }
    }
  }
};

template <class Out, class Steps>
struct Scale {
  template <int K>
  static __device__ __forceinline__ void store(const Row& row, const int (&groups)[K],
                                               const float (&peaks)[K]) {
    Packed<typename Out::Type, 1> scales[K];
#pragma unroll
    for (int k = 0; k < K; ++k) {
      const float scale = Steps::apply(peaks[k], row);
      scales[k] = scales[k].round(&scale);
    }
    Out::store(row, groups, scales);
  }
};

}  // namespace fx_fusion
