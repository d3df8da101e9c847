// Takes pixels to Winograd's planes, and products back. Space goes by F(2×2, 3×3), and time by the
// rule `Time`.
#pragma once

#include "bodies/winograd_filters.cuh"
#include "bodies/winograd_rescue.cuh"

namespace fx_fusion {

// A row is a patch, by its frame, line and place. Out has the planes in front of those, and Scales,
// which undo those of Out's rows, behind. From word kAt on are the zeros in front of X in those
// three dimensions, and then its sizes. The lines of X are dense.
template <class Tile, class Time, int kAt, class X, class Peaks, class Out, class Scales>
struct PixelPlanes {
  using Rule = typename Time::OfPixels;
  static constexpr int N = Tile::kVector, kPixel = Tile::kWidth * bf16::kBytes;
  using Pixel = Packed<bf16, N>;

  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    const Tile tile(words, block);
    const Row& patch = tile.origin;
    const auto peaks = Peaks::template load<N>(patch, tile.column(0));
    float factors[N];
#pragma unroll
    for (int i = 0; i < N; ++i) factors[i] = ldexpf(1.f, exponent_of(peaks[i]) - kHeadroom);
    const i64* zeros = words + kAt;
    const Row first{words, Time::OfProducts::kOut * patch.first, 2 * patch.second, 2 * patch.item};
    char* corner = X::address({words, first.first, first.second}) -
                   X::distance({words, u32(zeros[0]), u32(zeros[1])}) +
                   (first.item - zeros[2]) * kPixel + tile.column(0) * bf16::kBytes;
    Cursor<Out, N> out(patch, tile.column(0));
#pragma unroll
    for (int t = 0; t < Rule::kOut; ++t) {
      corner = opaque(corner);  // or the compiler would hold on to the address of each line
      Pixel pixels[Rule::kIn][kSquare];  // read anew from L1, but only the frames that are needed
#pragma unroll
      for (int frame = 0; frame < Rule::kIn; ++frame) fetch(pixels[frame], corner, first, frame);
      float square[kSquare][N];
      transform<Rule, Winograd::OfPixels>(square, t, [&](int frame, int i, int j, int c) {
        return pixels[frame][4 * i + j][c] * factors[c];
      });
      scale(square, patch, t);
#pragma unroll
      for (const auto& values : square) {
        if (tile.has_chunk(0)) out.template put<Role::streamed>(values);
      }
    }
  }

  // `first` is the corner's index among the zeros. What lies in front of X wraps around behind it.
  static __device__ __forceinline__ void fetch(Pixel* pixels, char* corner, const Row& first,
                                               u32 frame) {
    constexpr int kAccess = X::template kWidth<N>;
    const i64 *zeros = first.words + kAt, *sizes = zeros + 3;
    const auto has = [&](int dim, u32 index) { return index - u32(zeros[dim]) < u32(sizes[dim]); };
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const char* line = opaque(corner + X::distance({first.words, frame, i}));
#pragma unroll
      for (u32 j = 0; j < 4; ++j) {
        pixels[4 * i + j] = {};  // NVRTC skips a member's default in some nested arrays
        if (has(0, first.first + frame) & has(1, first.second + i) & has(2, first.item + j)) {
          pixels[4 * i + j].template read<kAccess, Role::table>(line + j * kPixel, kAccess);
        }
      }
    }
  }

  static __device__ __forceinline__ void scale(float (&square)[kSquare][N], const Row& patch,
                                               int t) {
    float sizes[kSquare];
#pragma unroll
    for (int at = 0; at < kSquare * N; ++at) {
      const float size = fabsf(square[at / N][at % N]);
      sizes[at / N] = at % N ? fmaxf(sizes[at / N], size) : size;
    }
    const float largest = dealt_max<Tile::kThreads>(sizes, t);
    const int exponent = exponent_of(largest, 0) - kPixelBits;
    const float factor = __uint_as_float(u32(127 - exponent) << 23);
    // Many threads store the same scale, as choosing one takes more registers.
    const Packed<f32, 1> back{{largest == 0.f ? 0 : u32(127 + exponent) << 23}};
    Scales::template store<1, Role::table>(patch, t * kSquare + threadIdx.x % kSquare, back);
#pragma unroll
    for (int plane = 0; plane < kSquare; ++plane) {
      const float own = from_seat<kWarp>(factor, plane);
#pragma unroll
      for (float& x : square[plane]) x *= own;
    }
  }
};

// The way back. At word kAt are the sizes of Out, where an odd one ends within a patch.
template <class Tile, class Time, int kAt, class Products, class Scales, class Exponents, class Out,
          class Rescue>
struct FromPlanes {
  using Rule = typename Time::OfProducts;
  static constexpr int N = Tile::kVector, kPlanes = Rule::kIn * kSquare;

  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    const Tile tile(words, block);
#pragma unroll 1
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      if (tile.has_chunk(chunk)) write(tile.origin, tile.column(chunk));
      Rescue::run(tile.origin, tile.column(chunk), tile.has_chunk(chunk));
    }
  }

  static __device__ __forceinline__ void write(const Row& patch, int column) {
    Cursor<Products, N> in(patch, column);
    Packed<f16, N> products[kPlanes];
#pragma unroll
    for (auto& product : products) product = in.take();
    const auto scales = Scales::template load<kPlanes>(patch, 0);
    const auto exponents = Exponents::template load<N>(patch, column);
#pragma unroll
    for (u32 t = 0; t < Rule::kOut; ++t) {
      float square[4][N];
      transform<Rule, Winograd::OfProducts>(square, t, [&](int frame, int i, int j, int c) {
        const int plane = frame * kSquare + 4 * i + j;
        return products[plane][c] * scales[plane];
      });
#pragma unroll
      for (u32 at = 0; at < 4; ++at) {
        const Row pixel = result_of<Time>(patch, 4 * t + at);
#pragma unroll
        for (int i = 0; i < N; ++i) square[at][i] = ldexpf(square[at][i], int(exponents[i]));
        if (is_within(pixel, patch.words + kAt)) {
          const auto rounded = Packed<bf16, N>::round(square[at]);
          Out::template store<N, Role::activation>(pixel, column, rounded);
        }
      }
    }
  }
};

}  // namespace fx_fusion
