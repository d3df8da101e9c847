// The 8-bit types, and the cast from float to them.
#pragma once

#include "core/operand.cuh"

namespace fx_fusion {

// A float with kMantissa stored bits. `pack` rounds four values to the nearest, into one word.
template <int kMantissa, int kBias, int kLargest>
struct Float8 {
  static constexpr int kBytes = 1;
  static constexpr bool kInteger = false;

  // What `cvt.rn.satfinite` does, for the chips that lack it.
  static __device__ __forceinline__ u32 saturated(float value) {
    constexpr u32 kSmallestNormal = (128 - kBias) << 23, kDropped = 23 - kMantissa;
    const float size = min_or_nan(fabsf(value), kLargest);
    const u32 exponent = __float_as_uint(max_or_nan(size, __uint_as_float(kSmallestNormal))) >> 23;
    // The last place of this addend is that of the code, so the sum does the rounding.
    const u32 addend = (exponent + kDropped) << 23;
    const u32 places = __float_as_uint(size + __uint_as_float(addend)) - addend;
    const u32 code = ((exponent - (kSmallestNormal >> 23)) << kMantissa) + places;
    return value != value ? 0x7f : code | (__float_as_uint(value) >> 24 & 0x80);
  }

  static __device__ __forceinline__ u32 pack_saturated(const float* v) {
#if __CUDA_ARCH__ >= 890
    return kMantissa == 3 ? pack_e4m3(v) : pack_e5m2(v);
#else
    return saturated(v[0]) | saturated(v[1]) << 8 | saturated(v[2]) << 16 | saturated(v[3]) << 24;
#endif
  }

  template <bool kSaturate>
  static __device__ __forceinline__ u32 pack(const float* values) {
    u32 word = pack_saturated(values);
    if constexpr (!kSaturate) {
      // The code after the largest is NaN in e4m3 and infinity in e5m2. A tie goes to the even one.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float size = fabsf(values[i]);
        if (kMantissa == 3 ? size > 464.f : size >= 61440.f) word += 1u << 8 * i;
      }
    }
    return word;
  }
};

using e4m3 = Float8<3, 7, 448>;
using e5m2 = Float8<2, 15, 57344>;

struct i8 {
  static constexpr int kBytes = 1;
  static constexpr bool kInteger = true;

  template <bool kSaturate>
  static __device__ __forceinline__ u32 pack(const int* v) {
    if constexpr (kSaturate) return pack_int8(v);
    return (v[0] & 0xff) | (v[1] & 0xff) << 8 | (v[2] & 0xff) << 16 | u32(v[3]) << 24;
  }
};

// Rounds to the type Rounded and to an integer, clamps, and casts. For i8 the bounds are integers.
template <class Rounded, bool kToInteger, class Low, class High, bool kSaturate>
struct Cast {
  template <class T, int N>
  static __device__ __forceinline__ Packed<T, N> apply(const float (&values)[N], const Row& row) {
    Packed<T, N> codes;
    const auto rounded = Packed<Rounded, N>::round(values);
#pragma unroll
    for (int w = 0; w < codes.kWords; ++w) {
      [[maybe_unused]] float floats[4] = {};
      [[maybe_unused]] int integers[4] = {};
#pragma unroll
      for (int i = 0; i < (N < 4 ? N : 4); ++i) {
        float value = rounded[4 * w + i];
        if constexpr (kToInteger && !T::kInteger) value = rintf(value);
        if constexpr (kPresent<Low>) value = max_or_nan(value, Low::value(row));
        if constexpr (kPresent<High>) value = min_or_nan(value, High::value(row));
        floats[i] = value;
        integers[i] = kToInteger ? __float2int_rn(value) : __float2int_rz(value);
      }
      if constexpr (T::kInteger) {
        codes.words[w] = T::template pack<kSaturate>(integers);
      } else {
        codes.words[w] = T::template pack<kSaturate>(floats);
      }
    }
    return codes;
  }
};

}  // namespace fx_fusion
