// RMS, layer and L2 norms of a tile.
#pragma once

#include "core/team.cuh"

namespace fx_fusion {

enum class NormKind { rms, layer, l2 };

// kTeam threads hold the kCount values of one norm: one row, or with kAcross all the items.
template <NormKind kKind, int kTeam, int kCount, bool kAcross, class Eps, class Gain, class Weight,
          class Bias>
struct Norm {
  struct Mean;
  struct Square;

  template <class Use, class Tile, int N, class Term>
  static __device__ __forceinline__ void sum(Tile& tile, float (&sums)[N], Term term) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = 0.f;
    tile.for_each_value([&](float x, int item, int chunk, int) {
      if (tile.has_chunk(chunk) && (!kAcross || tile.has_item(item))) sums[item % N] += term(x);
    });
    team_sum<kTeam, Use>(sums);
  }

  // The correction makes this as exact as a division, so that a constant row centres to zero.
  static __device__ __forceinline__ float mean_of(float sum) {
    const float mean = sum * (1.f / kCount);
    return fmaf(fmaf(-mean, float(kCount), sum), 1.f / kCount, mean);
  }

  // Also centres the tile of a layer norm, which keeps the variance accurate when the mean is large.
  template <class Tile, int N>
  static __device__ __forceinline__ void sum_squares(Tile& tile, float (&sums)[N]) {
    if constexpr (kKind == NormKind::layer) {
      sum<Mean>(tile, sums, [](float x) { return x; });
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] = mean_of(sums[i]);
      tile.for_each_value([&](float& x, int item, int, int) { x -= sums[item % N]; });
    }
    sum<Square>(tile, sums, [](float x) { return x * x; });
  }

  // What a row is multiplied by.
  static __device__ __forceinline__ float factor_of(float squares, float eps) {
    if constexpr (kKind == NormKind::l2) {
      const float length = sqrtf(squares);
      return 1.f / (length < eps ? eps : length);  // fmaxf would swallow a NaN
    } else {
      return rsqrtf(squares * (1.f / kCount) + eps);
    }
  }

  template <class Tile>
  static __device__ __forceinline__ void apply(Tile& tile) {
    constexpr int N = kAcross ? 1 : Tile::kItems;
    float sums[N];
    sum_squares(tile, sums);
    const float eps = Eps::value(tile.origin);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sums[i] = factor_of(sums[i], eps);
      if constexpr (kPresent<Gain>) sums[i] *= Gain::value(tile.origin);
    }
    tile.for_each_value([&](float& x, int item, int, int) { x *= sums[item % N]; });
    tile.template affine<Weight, Bias>();
  }
};

}  // namespace fx_fusion
