// Convolves directly where fp16 may have been too narrow: a filter hardly reads the channels that set
// a patch's scales, and its results are below its floor. That is very slow, and rare.
#pragma once

#include "bodies/winograd_planes.cuh"
#include "core/team.cuh"

namespace fx_fusion {

// From word kAt on are the sizes of Out, the zeros in front of X, and the sizes of X.
template <class Time, int N, int kChannels, int kAt, class X, class Weight, class Floors,
          class Scales, class Exponents, class Out>
struct Rescue {
  static constexpr u32 kResults = 4 * Time::OfProducts::kOut;

  // For a whole warp. Each thread that `has_filters` has just written N, from `column` on.
  static __device__ __forceinline__ void run(const Row& patch, int column, bool has_filters) {
    const auto floors = Floors::template load<N>(patch, column);
    u32 has_floors = 0;
#pragma unroll
    for (const u32 bits : floors.words) has_floors |= bits;
    u32 faint = has_filters && has_floors ? below(floors, patch, column) : 0;
    while (const u32 next = __reduce_max_sync(~0u, faint ? column + __ffs(faint) : 0)) {
      const u32 filter = next - 1;
      const bool is_own = faint && filter / N == column / N;
      if (is_own) faint &= faint - 1;
#pragma unroll 1
      for (u32 at = 0; at < kResults; ++at) {
        const Row pixel = result_of<Time>(patch, at);
        if (!is_within(pixel, patch.words + kAt)) continue;
        const float sum = convolve(pixel, filter);
        if (is_own) Out::template store<1, Role::table>(pixel, filter, Packed<bf16, 1>::round(&sum));
      }
    }
  }

  // A bit for each filter. All of a patch's results count, as one alone may be small by chance.
  static __device__ __forceinline__ u32 below(const Packed<f32, N>& floors, const Row& patch,
                                              int column) {
    const auto scales = Scales::template load<Time::OfProducts::kIn * kSquare>(patch, 0);
    const auto exponents = Exponents::template load<N>(patch, column);
    float scale = 0.f;
#pragma unroll
    for (const u32 bits : scales.words) scale = fmaxf(scale, __uint_as_float(bits));
    u32 filters = (1u << N) - 1;
#pragma unroll 1
    for (u32 at = 0; at < kResults; ++at) {
      const Row pixel = result_of<Time>(patch, at);
      if (!is_within(pixel, patch.words + kAt)) continue;
      const auto results = Out::template load<N>(pixel, column);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float floor = ldexpf(floors[i] * scale, int(exponents[i]));
        if (!(fabsf(results[i]) < floor)) filters &= ~(1u << i);
      }
    }
    return filters;
  }

  static __device__ __forceinline__ float convolve(const Row& pixel, u32 filter) {
    const i64 *zeros = pixel.words + kAt + 3, *sizes = zeros + 3;
    float sum = 0.f;
#pragma unroll 1
    for (u32 index = 0; index < 9 * Time::OfFilter::kIn; ++index) {
      const Row tap{pixel.words, index / 9, index / 3 % 3, index % 3, filter};
      const Row read{pixel.words, pixel.first + tap.first - u32(zeros[0]),
                     pixel.second + tap.second - u32(zeros[1]),
                     pixel.item + tap.item - u32(zeros[2])};
      if (!is_within(read, sizes)) continue;  // what lies in front wraps around
#pragma unroll 8
      for (int column = threadIdx.x % kWarp * N; column < kChannels; column += kWarp * N) {
        const auto x = X::template load<N>(read, column);
        const auto weights = Weight::template load<N>(tap, column);
#pragma unroll
        for (int i = 0; i < N; ++i) sum = fmaf(x[i], weights[i], sum);
      }
    }
    return warp_sum<kWarp>(sum);
  }
};

}  // namespace fx_fusion
