// The transforms of Winograd's F(2×2, 3×3), for products in fp16. A patch of 4×4 pixels gives one
// value to each of 16 planes, and their products with a filter's 16 give a patch of 2×2.
//
// Powers of two keep the range. Each channel of a frame is scaled by its largest finite value, to
// below 2^kInput. For each frame of the result, a filter undoes that, and is scaled so that the
// magnitudes of all its products sum to below 2^kSum. So no sum overflows, in any order. A value
// loses digits only where it is under 10⁻⁵ of what its frame has elsewhere.
#pragma once

#include "core/team.cuh"

namespace fx_fusion {

constexpr int kInput = 4, kSum = 15;
constexpr int kNothing = -1000;  // the exponent of zero

// A magnitude is below two to this power. The floor keeps the inverse of that within a float.
__device__ __forceinline__ int exponent_of(float size) {
  const int exponent = int(__float_as_uint(size) >> 23) - 126;
  return size == 0.f ? kNothing : exponent < -120 ? -120 : exponent;
}

// Each of these three takes kIn values along one side of a patch to kOut.

struct OfFilter {
  static constexpr int kIn = 3, kOut = 4;
  static __device__ __forceinline__ float at(int i, const float* g) {
    return i == 0 ? g[0] : i == 3 ? g[2] : 0.5f * (g[0] + g[2] + (i == 1 ? g[1] : -g[1]));
  }
};

struct OfPixels {
  static constexpr int kIn = 4, kOut = 4;
  static __device__ __forceinline__ float at(int i, const float* d) {
    return i == 0 ? d[0] - d[2] : i == 1 ? d[1] + d[2] : i == 2 ? d[2] - d[1] : d[1] - d[3];
  }
};

struct OfProducts {
  static constexpr int kIn = 4, kOut = 2;
  static __device__ __forceinline__ float at(int i, const float* m) {
    return i == 0 ? m[0] + m[1] + m[2] : m[1] - m[2] - m[3];
  }
};

// Both sides of a patch, for N channels. `load(i, j)` gives a vector, `scale(x, channel)` precedes
// the sums, and `store(i, j, values)` takes the results.
template <class Side, int N, class Load, class Scale, class Store>
__device__ __forceinline__ void transform(Load load, Scale scale, Store store) {
  constexpr int kIn = Side::kIn, kOut = Side::kOut;
  decltype(load(0, 0)) patch[kIn][kIn];
#pragma unroll
  for (int at = 0; at < kIn * kIn; ++at) patch[at / kIn][at % kIn] = load(at / kIn, at % kIn);
#pragma unroll
  for (int i = 0; i < kOut; ++i) {
    float results[kOut][N];
#pragma unroll
    for (int channel = 0; channel < N; ++channel) {
      float across[kIn];
#pragma unroll
      for (int j = 0; j < kIn; ++j) {
        float down[kIn];
#pragma unroll
        for (int k = 0; k < kIn; ++k) down[k] = scale(patch[k][j][channel], channel);
        across[j] = Side::at(i, down);
      }
#pragma unroll
      for (int j = 0; j < kOut; ++j) results[j][channel] = Side::at(j, across);
    }
#pragma unroll
    for (int j = 0; j < kOut; ++j) store(i, j, results[j]);
  }
}

// Calls Body::apply(row, column) for each vector of the thread's row.
template <class Tile, class Body>
struct EachVector {
  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    const Tile tile(words, block);
#pragma unroll 1
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      if (tile.inside && tile.has_chunk(chunk)) {
        Body::template apply<Tile::kVector>(tile.origin, tile.column(chunk));
      }
    }
  }
};

// The largest finite magnitudes in a run of a line of X. A row is the frame, the line and the run.
// At word kAt are the places of a line and of a run.
template <int kAt, class X, class Out>
struct Peaks {
  template <int N>
  static __device__ __forceinline__ void apply(const Row& run, int column) {
    const u32 places = u32(run.words[kAt]), length = u32(run.words[kAt + 1]);
    const u32 start = run.item * length, stop = start + length < places ? start + length : places;
    float peaks[N] = {};
#pragma unroll 8
    for (u32 place = start; place < stop; ++place) {
      const auto x = X::template load<N>({run.words, run.first, run.second, place}, column);
#pragma unroll
      for (int i = 0; i < N; ++i) {  // an infinity becomes NaN, which fmaxf passes over
        peaks[i] = fmaxf(peaks[i], fmaf(x[i], 0.f, fabsf(x[i])));
      }
    }
    Out::template store<N, Role::table>(run, column, Packed<typename Out::Type, N>::round(peaks));
  }
};

// A row is a filter, and as its item a frame of the result. Weight is [filters, kDepth, 3, 3,
// channels], and Out [16, frames, filters, kDepth, channels]. Exponents get what the results are to
// be scaled back by.
template <class Tile, int kTeam, int kDepth, class Weight, class Peaks, class Out, class Exponents>
struct FilterPlanes {
  static constexpr int N = Tile::kVector;
  // Either transform is at most 4 and 9/4 times its largest value.
  static constexpr float kGrowth = 9.f * kDepth;

  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    Tile tile(words, block);
    const int exponent = bound(tile) - kSum;
    if (!tile.inside) return;
    if (tile.lane == 0) {
      const float stored = float(exponent);
      Exponents::template store<1, Role::table>({words, tile.origin.item}, tile.origin.second,
                                                Packed<f32, 1>::round(&stored));
    }
#pragma unroll 1
    for (int at = 0; at < Tile::kChunks * kDepth; ++at) {
      if (tile.has_chunk(at / kDepth)) {
        write(tile.origin, at % kDepth, tile.column(at / kDepth), exponent + kInput);
      }
    }
  }

  static __device__ __forceinline__ auto tap(const Row& own, u32 depth, u32 i, u32 j, int column) {
    return Weight::template load<N>({own.words, depth, i, j, own.second}, column);
  }

  static __device__ __forceinline__ auto peaks_under(const Row& own, u32 depth, int column) {
    return Peaks::template load<N>({own.words, own.item + depth}, column);
  }

  // The exponent of the most that the products can sum to. That sum itself may overflow a float.
  static __device__ __forceinline__ int bound(Tile& tile) {
    float top = 0.f, sum[1] = {};
    tile.for_each_value([](float& exponent, int, int, int) { exponent = 0.f; });
#pragma unroll 1
    for (int depth = 0; depth < kDepth; ++depth) {
      tile.for_each([&](int, int chunk) {
        const int column = tile.column(chunk);
        const auto peaks = peaks_under(tile.origin, depth, column);
        float largest[N] = {};
#pragma unroll
        for (int at = 0; at < 9; ++at) {
          const auto taps = tap(tile.origin, depth, at / 3, at % 3, column);
#pragma unroll
          for (int i = 0; i < N; ++i) largest[i] = fmaxf(largest[i], fabsf(taps[i]));
        }
#pragma unroll
        for (int i = 0; i < N; ++i) {  // `team_max` takes no negative value
          float& exponent = tile.values[0][chunk][i];
          exponent = fmaxf(exponent, exponent_of(largest[i]) + exponent_of(peaks[i]) - 2 * kNothing);
          top = fmaxf(top, exponent);
        }
      });
    }
    top = team_max<kTeam, FilterPlanes>(top);
    tile.for_each_value([&](float exponent, int, int chunk, int) {
      if (tile.has_chunk(chunk)) sum[0] += quick_exp2(exponent - top);
    });
    team_sum<kTeam, FilterPlanes>(sum);
    return int(top) + 2 * kNothing + exponent_of(sum[0] * kGrowth);
  }

  static __device__ __forceinline__ void write(const Row& own, u32 depth, int column, int down) {
    const auto peaks = peaks_under(own, depth, column);
    transform<OfFilter, N>(
        [&](int i, int j) { return tap(own, depth, i, j, column); },
        [&](float w, int i) { return ldexpf(w, exponent_of(peaks[i]) - down); },
        [&](u32 i, u32 j, const float* values) {
          const Row row{own.words, own.item, own.second, depth, 4 * i + j};
          Out::template store<N, Role::table>(row, column, Packed<f16, N>::round(values));
        });
  }
};

// A row is a patch, by its frame, line and place. Out has the 16 planes in front of those. From word
// kAt on are the zeros in front of X in those three dimensions, and then its sizes.
template <int kAt, class X, class Peaks, class Out>
struct PixelPlanes {
  template <int N>
  static __device__ __forceinline__ void apply(const Row& patch, int column) {
    const i64* at = patch.words + kAt;
    const auto peaks = Peaks::template load<N>(patch, column);
    float factors[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int exponent = peaks[i] == 0.f ? 0 : exponent_of(peaks[i]);
      factors[i] = __uint_as_float(u32(127 + kInput - exponent) << 23);
    }
    transform<OfPixels, N>(
        [&](u32 i, u32 j) {  // what lies in front of X wraps around, to behind it
          const Row pixel{patch.words, patch.first - u32(at[0]), 2 * patch.second + i - u32(at[1]),
                          2 * patch.item + j - u32(at[2])};
          const bool is_inside =
              (pixel.first < u32(at[3])) & (pixel.second < u32(at[4])) & (pixel.item < u32(at[5]));
          return is_inside ? X::template load<N>(pixel, column) : Packed<typename X::Type, N>{};
        },
        [&](float x, int i) { return x * factors[i]; },
        [&](u32 i, u32 j, const float* values) {
          const Row row{patch.words, patch.first, patch.second, patch.item, 4 * i + j};
          Out::template store<N, Role::streamed>(row, column, Packed<f16, N>::round(values));
        });
  }
};

// The way back. At word kAt are the lines and places of Out, where an odd size ends within a patch.
template <int kAt, class Products, class Exponents, class Out>
struct FromPlanes {
  template <int N>
  static __device__ __forceinline__ void apply(const Row& patch, int column) {
    const i64* at = patch.words + kAt;
    const auto exponents = Exponents::template load<N>(patch, column);
    transform<OfProducts, N>(
        [&](u32 i, u32 j) {
          const Row row{patch.words, patch.first, patch.second, patch.item, 4 * i + j};
          return Products::template load<N, Role::streamed>(row, column);
        },
        [](float product, int) { return product; },
        [&](u32 i, u32 j, float* values) {
          const Row pixel{patch.words, patch.first, 2 * patch.second + i, 2 * patch.item + j};
#pragma unroll
          for (int k = 0; k < N; ++k) values[k] = ldexpf(values[k], int(exponents[k]));
          if ((pixel.second < u32(at[0])) & (pixel.item < u32(at[1]))) {
            const auto rounded = Packed<typename Out::Type, N>::round(values);
            Out::template store<N, Role::activation>(pixel, column, rounded);
          }
        });
  }
};

}  // namespace fx_fusion
