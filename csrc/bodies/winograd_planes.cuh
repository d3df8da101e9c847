// Winograd's planes are in fp16. A patch of pixels gives one row to each, and so does a filter.
//
// Powers of two keep the range. Each channel's largest weight, its peak, moves from the filters to
// the pixels, which then say how much they can add to a result. Each row of the pixels' planes is
// scaled by its largest value, and each filter by its sum. So no sum overflows, in any order.
//
// What underflows is negligible for a filter that reads the loudest channel. One that hardly reads
// some channel gets a floor, and its results below that are left to `winograd_rescue.cuh`.
#pragma once

#include "core/operand.cuh"

namespace fx_fusion {

constexpr int kSquare = 16;      // the planes of F(2×2, 3×3)
constexpr int kPixelBits = 3;    // the pixels' planes lie below two to this power,
constexpr int kSumBits = 14;     // and the sums below 1.5³ times two to this, which fp16 holds
constexpr int kHeadroom = 12;    // keeps the sums of the transforms within a float
constexpr int kNothing = -1000;  // the exponent of zero

// A magnitude is below two to this power. The least power has an inverse that is a float.
__device__ __forceinline__ int exponent_of(float size, int of_zero = kNothing) {
  const int exponent = int(__float_as_uint(size) >> 23) - 126;
  return size == 0.f ? of_zero : exponent < -120 ? -120 : exponent;
}

template <class Time>
__device__ __forceinline__ Row result_of(const Row& patch, u32 index) {
  return {patch.words, Time::OfProducts::kOut * patch.first + index / 4,
          2 * patch.second + index / 2 % 2, 2 * patch.item + index % 2};
}

__device__ __forceinline__ bool is_within(const Row& pixel, const i64* sizes) {
  return (pixel.first < sizes[0]) & (pixel.second < sizes[1]) & (pixel.item < sizes[2]);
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

}  // namespace fx_fusion
