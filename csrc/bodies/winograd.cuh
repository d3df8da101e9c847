// The transforms around Winograd's products, which are in fp16. A patch of pixels gives one row to
// each plane, and so does a filter. Space goes by F(2×2, 3×3), and time by the rule `Time`.
//
// Powers of two keep the range. Each channel's largest weight, its peak, moves from the filters to
// the pixels, which then say how much they can add to a result. Each row of the pixels' planes is
// scaled by its largest value, and each filter by its sum. So no sum overflows, in any order, and
// what underflows is negligible beside the largest product that the same pixels take part in.
#pragma once

#include "bodies/winograd_rules.cuh"
#include "core/team.cuh"

namespace fx_fusion {

constexpr int kSquare = 16;      // the planes of F(2×2, 3×3)
constexpr int kPixelBits = 3;    // the pixels' planes lie below two to this power,
constexpr int kSumBits = 14;     // and the sums below 1.5³ times two to this, which fp16 holds
constexpr int kHeadroom = 12;    // keeps the sums of the transforms within a float
constexpr int kNothing = -1000;  // the exponent of zero

// A magnitude is below two to this power. The floor keeps the inverse of that within a float.
__device__ __forceinline__ int exponent_of(float size, int of_zero = kNothing) {
  const int exponent = int(__float_as_uint(size) >> 23) - 126;
  return size == 0.f ? of_zero : exponent < -120 ? -120 : exponent;
}

// Steps through a row's planes, which are the outer dimension of Planes. A product with the stride
// would take more instructions for each.
template <class Planes, int N>
struct Cursor {
  char* at;
  i64 stride;

  __device__ __forceinline__ Cursor(const Row& row, int column)
      : at(Planes::address(row) + column * f16::kBytes),
        stride(Planes::distance({row.words, 0, 0, 0, 1})) {}

  __device__ __forceinline__ Packed<f16, N> take() {
    Packed<f16, N> packed;
    packed.template read<N * f16::kBytes, Role::activation>(at, 0);
    at = opaque(at + stride);
    return packed;
  }

  template <Role kRole>
  __device__ __forceinline__ void put(const float* values) {
    Packed<f16, N>::round(values).template write<N * f16::kBytes, kRole>(at, 0);
    at = opaque(at + stride);
  }
};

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

  // Of those that are finite: an infinity becomes NaN, which fmaxf passes over. The floor keeps
  // the factor that takes a tap to 2^(kSumBits - kPixelBits) within a float.
  __device__ __forceinline__ float largest(int channel) const {
    float size = 0.f;
#pragma unroll
    for (const auto& tap : at) size = fmaxf(size, fmaf(tap[channel], 0.f, fabsf(tap[channel])));
    return size == 0.f ? 0.f : fmaxf(size, 0x1p-117f);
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
template <class Tile, class Time, class Weight, class Peaks, class Out, class Exponents>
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
    if (tile.lane == 0) {
      const float back = exponent + kHeadroom;
      Exponents::template store<1, Role::table>(filter, filter.item, Packed<f32, 1>::round(&back));
    }
    if (!tile.has_chunk(0)) return;

    float factors[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int shift = -exponent_of(peaks[i], 0) - exponent;
      factors[i] = ldexpf(1.f, shift < 127 ? shift : 127);  // more is asked only for zeros
    }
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
};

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
    const int exponent = exponent_of(dealt_max<Tile::kThreads>(sizes, t), 0) - kPixelBits;
    const float factor = __uint_as_float(u32(127 - exponent) << 23);
    // Many threads store the same scale, as choosing one takes more registers.
    const Packed<f32, 1> back{{u32(127 + exponent) << 23}};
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
template <class Tile, class Time, int kAt, class Products, class Scales, class Exponents, class Out>
struct FromPlanes {
  using Rule = typename Time::OfProducts;
  static constexpr int N = Tile::kVector, kPlanes = Rule::kIn * kSquare;

  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    const Tile tile(words, block);
#pragma unroll 1
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      if (tile.has_chunk(chunk)) write(tile.origin, tile.column(chunk));
    }
  }

  static __device__ __forceinline__ void write(const Row& patch, int column) {
    Cursor<Products, N> in(patch, column);
    Packed<f16, N> products[kPlanes];
#pragma unroll
    for (auto& product : products) product = in.take();
    const auto scales = Scales::template load<kPlanes>(patch, 0);
    const auto exponents = Exponents::template load<N>(patch, column);
    const i64* sizes = patch.words + kAt;
#pragma unroll
    for (u32 t = 0; t < Rule::kOut; ++t) {
      float square[4][N];
      transform<Rule, Winograd::OfProducts>(square, t, [&](int frame, int i, int j, int c) {
        const int plane = frame * kSquare + 4 * i + j;
        return products[plane][c] * scales[plane];
      });
#pragma unroll
      for (u32 at = 0; at < 4; ++at) {
        const Row pixel{patch.words, Rule::kOut * patch.first + t, 2 * patch.second + at / 2,
                        2 * patch.item + at % 2};
#pragma unroll
        for (int i = 0; i < N; ++i) square[at][i] = ldexpf(square[at][i], int(exponents[i]));
        if ((pixel.first < sizes[0]) & (pixel.second < sizes[1]) & (pixel.item < sizes[2])) {
          const auto rounded = Packed<bf16, N>::round(square[at]);
          Out::template store<N, Role::activation>(pixel, column, rounded);
        }
      }
    }
  }
};

}  // namespace fx_fusion
