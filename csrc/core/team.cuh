// Sums and maxima over the threads that share a row.
#pragma once

#include "core/tile.cuh"

namespace fx_fusion {

// Combines the values of each run of kTeam threads in a warp.
template <int kTeam, class Combine>
__device__ __forceinline__ float warp_reduce(float value, Combine combine) {
  constexpr u32 kAll = 0xffffffffu;
  if constexpr (kWarp % kTeam == 0) {
#pragma unroll
    for (int step = kTeam / 2; step > 0; step /= 2) {
      value = combine(value, __shfl_xor_sync(kAll, value, step));
    }
    return value;
  } else {
    const int at = threadIdx.x % kWarp, lane = at % kTeam;
#pragma unroll
    for (int step = 1; step < kTeam; step *= 2) {
      const float later = __shfl_sync(kAll, value, at + step);
      if (lane + step < kTeam) value = combine(value, later);
    }
    return __shfl_sync(kAll, value, at - lane);
  }
}

template <int kTeam>
__device__ __forceinline__ float warp_sum(float sum) {
  return warp_reduce<kTeam>(sum, [](float a, float b) { return a + b; });
}

// No value has its sign bit set, so their bits sort as they do, with NaN on top.
template <int kTeam>
__device__ __forceinline__ float warp_max(float size) {
  if constexpr (kTeam == kWarp) {
    return __uint_as_float(__reduce_max_sync(0xffffffffu, __float_as_uint(size)));
  } else {
    return warp_reduce<kTeam>(size, [](float a, float b) { return max_or_nan(a, b); });
  }
}

// The value of one thread in each aligned run of kTeam.
template <int kTeam>
__device__ __forceinline__ float from_seat(float value, int seat) {
  if constexpr (kTeam == 1) return value;
  return __shfl_sync(0xffffffffu, value, threadIdx.x % kWarp / kTeam * kTeam + seat);
}

// Sums over a team, which lies within a warp, or is the whole block. Each Use has its own scratch
// memory, so that no barrier is needed between two sums.
template <int kTeam, class Use, int N>
__device__ __forceinline__ void team_sum(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = warp_sum<(kTeam < kWarp ? kTeam : kWarp)>(sums[i]);
  if constexpr (kTeam > kWarp) {
    __shared__ float partial[N][kTeam / kWarp];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (threadIdx.x % kWarp == 0) partial[i][threadIdx.x / kWarp] = sums[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sums[i] = partial[i][0];
#pragma unroll
      for (int warp = 1; warp < kTeam / kWarp; ++warp) sums[i] += partial[i][warp];
    }
  }
}

// As `team_sum`, for values that `warp_max` takes.
template <int kTeam, class Use>
__device__ __forceinline__ float team_max(float size) {
  size = warp_max<(kTeam < kWarp ? kTeam : kWarp)>(size);
  if constexpr (kTeam > kWarp) {
    __shared__ float partial[kTeam / kWarp];
    const u32 lane = threadIdx.x % kWarp;
    if (lane == 0) partial[threadIdx.x / kWarp] = size;
    __syncthreads();
    size = warp_max<kWarp>(partial[lane < kTeam / kWarp ? lane : 0]);
  }
  return size;
}

// N maxima over a block, of which each thread gets that of `sizes[threadIdx.x % N]`. Calls count
// their `turn`, so that one barrier does for each.
template <int kThreads, int N>
__device__ __forceinline__ float dealt_max(const float (&sizes)[N], int turn) {
  __shared__ float partial[2][kThreads / kWarp][N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float size = warp_max<kWarp>(sizes[i]);
    if (threadIdx.x % kWarp == 0) partial[turn % 2][threadIdx.x / kWarp][i] = size;
  }
  __syncthreads();
  float own = 0.f;
#pragma unroll
  for (const auto& of_warp : partial[turn % 2]) own = fmaxf(own, of_warp[threadIdx.x % N]);
  return own;
}

}  // namespace fx_fusion
