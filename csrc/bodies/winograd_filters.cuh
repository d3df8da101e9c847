// Takes filters to Winograd's planes.
#pragma once

#include "bodies/winograd_planes.cuh"
#include "bodies/winograd_rules.cuh"
#include "core/team.cuh"

namespace fx_fusion {

// Weight is [filters, frames, 3, 3, channels].
template <class Weight, int kFrames, int N>
struct Taps {
  Packed<bf16, N> at[9 * kFrames];

  __device__ __forceinline__ Taps(const i64* words, u32 filter, int column) {
#pragma unroll
    for (u32 tap = 0; tap < 9 * kFrames; ++tap) {
      at[tap] = Weight::template load<N>({words, tap / 9, tap / 3 % 3, tap % 3, filter}, column);
    }
  }

  // Of those that are finite: an infinity becomes NaN, which fmaxf passes over. The least size keeps
  // the factor that takes a tap to 2^(kSumBits - kPixelBits) within a float.
  __device__ __forceinline__ float largest(int channel, int frame) const {
    float size = 0.f;
#pragma unroll
    for (int tap = 9 * frame; tap < 9 * frame + 9; ++tap) {
      size = fmaxf(size, fmaf(at[tap][channel], 0.f, fabsf(at[tap][channel])));
    }
    return size == 0.f ? 0.f : fmaxf(size, 0x1p-117f);
  }

  __device__ __forceinline__ float largest(int channel) const {
    float size = 0.f;
#pragma unroll
    for (int frame = 0; frame < kFrames; ++frame) size = fmaxf(size, largest(channel, frame));
    return size;
  }
};

// Raises Peaks from zero to each channel's largest weight, rounded up. A block takes a few filters.
template <class Tile, class Time, class Weight, class Peaks>
struct FindPeaks {
  static constexpr int N = Tile::kVector;

  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    const Tile tile(words, block);
    float sizes[N] = {};
#pragma unroll 1
    for (int item = 0; item < Tile::kItems; ++item) {
      const Taps<Weight, Time::OfFilter::kIn, N> taps(words, tile.row(item).item, tile.column(0));
#pragma unroll
      for (int i = 0; i < N; ++i) sizes[i] = fmaxf(sizes[i], taps.largest(i));
    }
    u32* peaks = reinterpret_cast<u32*>(Peaks::address(tile.origin)) + tile.column(0);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const u32 bits = sizes[i] == 0.f ? 0 : __float_as_uint(sizes[i]) | 0x7fffff;
      if (bits > peaks[i]) atomicMax(peaks + i, bits);  // rare, as the mantissas are all ones
    }
  }
};

// A block takes a filter. Out is [planes, 1, 1, filters, channels], and Exponents get what the
// results are to be scaled back by.
template <class Tile, class Time, class Weight, class Peaks, class Out, class Exponents,
          class Floors>
struct FilterPlanes {
  using Rule = typename Time::OfFilter;
  static constexpr int N = Tile::kVector;

  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    const Tile tile(words, block);
    const Row& filter = tile.origin;
    const Taps<Weight, Rule::kIn, N> taps(words, filter.item, tile.column(0));
    const auto peaks = Peaks::template load<N>(filter, tile.column(0));

    const int exponent = bound(tile, taps, peaks) + kPixelBits - kSumBits;
    float factors[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int shift = -exponent_of(peaks[i], 0) - exponent;
      factors[i] = ldexpf(1.f, shift < 127 ? shift : 127);  // more is asked only for zeros
    }
    const float back = exponent + kHeadroom, floor = floor_of(tile, taps, peaks, factors);
    if (tile.lane == 0) {
      Exponents::template store<1, Role::table>(filter, filter.item, Packed<f32, 1>::round(&back));
      Floors::template store<1, Role::table>(filter, filter.item, Packed<f32, 1>::round(&floor));
    }
    if (!tile.has_chunk(0)) return;

    Cursor<Out, N> out(filter, tile.column(0));
#pragma unroll
    for (int t = 0; t < Rule::kOut; ++t) {
      float square[kSquare][N];
      transform<Rule, Winograd::OfFilter>(square, t, [&](int frame, int i, int j, int c) {
        return taps.at[9 * frame + 3 * i + j][c] * factors[c];
      });
#pragma unroll
      for (const auto& values : square) out.template put<Role::table>(values);
    }
  }

  // The exponent of the sum of each channel's largest tap over its peak. That may underflow.
  template <class Taps>
  static __device__ __forceinline__ int bound(const Tile& tile, const Taps& taps,
                                              const Packed<f32, N>& peaks) {
    float raised[N], top = 0.f, sum[1] = {};  // `team_max` takes no negative value
#pragma unroll
    for (int i = 0; i < N; ++i) {
      raised[i] = exponent_of(taps.largest(i)) - exponent_of(peaks[i], 0) - kNothing;
      top = fmaxf(top, raised[i]);
    }
    top = team_max<Tile::kLanes, FilterPlanes>(top);
#pragma unroll
    for (const float own : raised) sum[0] += tile.has_chunk(0) ? quick_exp2(own - top) : 0.f;
    team_sum<Tile::kLanes, FilterPlanes>(sum);
    return int(top) + kNothing + exponent_of(sum[0]);
  }

  // An underflow errs by 2⁻²⁵ of the other factor, so a sum above the floor keeps 12 bits. The floor
  // is zero if a row's largest pixel reaches it alone, from any channel and frame.
  template <class Taps>
  static __device__ __forceinline__ float floor_of(const Tile& tile, const Taps& taps,
                                                   const Packed<f32, N>& peaks,
                                                   const float (&factors)[N]) {
    constexpr float kPixel = 1 << kPixelBits, kUnderflows = 0x1p-12f;  // in some of its planes
    float sums[3] = {}, least = 1 << kSumBits;
    auto& [random_pixels, pixels_alike, weights_alike] = sums;  // the ways in which errors add up
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!tile.has_chunk(0) || peaks[i] == 0.f) continue;
#pragma unroll
      for (const auto& tap : taps.at) pixels_alike += 0.25f * (tap[i] * factors[i]);
#pragma unroll
      for (int frame = 0; frame < Rule::kIn; ++frame) {
        const float size = taps.largest(i, frame) * factors[i];
        random_pixels += size * size;
        weights_alike += size > 0.f && size < kUnderflows ? kPixel : 0.f;
        if (size < least) least = size;
      }
    }
    team_sum<Tile::kLanes, Floors>(sums);
    const float floor = 0x1p-13f * (sqrtf(random_pixels) + fabsf(pixels_alike) + weights_alike);
    return team_max<Tile::kLanes, Floors>(least * kPixel < floor ? floor : 0.f);
  }
};

}  // namespace fx_fusion
