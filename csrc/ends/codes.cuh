// The types of codes and of their scales, and the casts from float to them.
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

// It is a scale's type too, and then as in `core/packed.cuh`, for one value.
struct e4m3 : Float8<3, 7, 448> {
  static __device__ __forceinline__ float get(const u32* words, int) {
#if __CUDA_ARCH__ >= 890
    return half_to_float(e4m3_to_half(u16(words[0])));
#else
    const u32 size = words[0] & 0x7f, half = size == 0x7f ? 0x7fff : size << 7;
    return half_to_float(u16(half | (words[0] & 0x80) << 8)) * 256.f;
#endif
  }
  static __device__ __forceinline__ u32 word(const float* values, int, int) {
    const float four[4] = {values[0]};
    return pack<false>(four);
  }
};

using e5m2 = Float8<2, 15, 57344>;

// A power of two, or NaN. A tie rounds up. The least is 2⁻¹²⁷, which is subnormal.
struct e8m0 {
  static constexpr int kBytes = 1;

  static __device__ __forceinline__ float get(const u32* words, int) {
    return __uint_as_float(words[0] << 23 | (words[0] == 0 || words[0] == 0xff) << 22);
  }
  static __device__ __forceinline__ u32 word(const float* values, int, int) {
    const u32 size = __float_as_uint(values[0]) & 0x7fffffff, exponent = size >> 23;
    return exponent == 0xff ? exponent : (size + (exponent ? 0x400000 : 0x200000)) >> 23;
  }
};

// Takes the lowest byte of a float's bits.
struct u8 {
  static constexpr int kBytes = 1;

  static __device__ __forceinline__ u32 word(const float* values, int, int) {
    return __float_as_uint(values[0]) & 0xff;
  }
};

struct i8 {
  static constexpr int kBytes = 1;
  static constexpr bool kInteger = true;

  template <bool kSaturate>
  static __device__ __forceinline__ u32 pack(const int* v) {
    if constexpr (kSaturate) return pack_int8(v);
    return (v[0] & 0xff) | (v[1] & 0xff) << 8 | (v[2] & 0xff) << 16 | u32(v[3]) << 24;
  }
};

template <class Low, class High>
__device__ __forceinline__ float clamped(float value, [[maybe_unused]] const Row& row) {
  if constexpr (kPresent<Low>) value = max_or_nan(value, Low::value(row));
  if constexpr (kPresent<High>) value = min_or_nan(value, High::value(row));
  return value;
}

// Rounds to the type Rounded and to an integer, clamps, and casts. For i8 the bounds are integers.
template <class Rounded, bool kToInteger, class Low, class High, bool kSaturate>
struct Cast {
  static constexpr int kInAByte = 1;
  static constexpr bool kSlowForNan = false;

  template <class T, bool kMayBeNan, int N>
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
        value = clamped<Low, High>(value, row);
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

// Rounds to the type Rounded, clamps, and rounds to e2m1: 0 to 2 in halves, 3, 4 and 6.
template <class Rounded, class Low, class High, u32 kNan, bool kFirstIsHigh, bool kNegativeZero>
struct Nibbles {
  static constexpr int kInAByte = 2;
  static constexpr bool kSlowForNan = true;

  template <class T, bool kMayBeNan, int N>
  static __device__ __forceinline__ Packed<T, N / 2> apply(const float (&values)[N],
                                                           const Row& row) {
    static_assert(N <= 8);
    constexpr float kUnit = 0x1p23f;  // its last place is 1, so a sum with it rounds
    constexpr u32 kUnitBits = 0x4b000000;
    const auto rounded = Packed<Rounded, N>::round(values);
    u32 word = 0, units = 0;
#pragma unroll
    for (int at = N - 1; at >= 0; --at) {
      const float given = clamped<Low, High>(rounded[at ^ kFirstIsHigh], row), size = fabsf(given);
      // From 0 to 2 there are four codes, up to 4 two more, and up to 6 one.
      float code = fmaf(__saturatef(size * 0.5f), 4.f, kUnit);
      code = fmaf(__saturatef(fmaf(size, 0.5f, -1.f)), 2.f, code);
      code += __saturatef(fmaf(size, 0.5f, -2.f));
      const bool is_nan = kMayBeNan && given != given;
      const u32 sign = __float_as_uint(kNegativeZero ? given : __fadd_rn(given, 0.f)) >> 31;
      word = word << 1 | (is_nan ? 0 : sign);
      word = word * 8 + (is_nan ? kUnitBits + kNan : __float_as_uint(code));
      units = units * 16 + kUnitBits;
    }
    return {{word - units}};
  }
};

}  // namespace fx_fusion
