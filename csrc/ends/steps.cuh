// The arithmetic of a quantiser's scale. Each step rounds on its own, as a tensor op would.
#pragma once

#include "core/operand.cuh"

namespace fx_fusion {

enum class StepKind {
  take, times, plus, at_least, at_most, equals, below, convert,
  over, under, power_of, reciprocal, log2, exp2, ceil, floor, nearest,
  bit_and, bit_or, bit_xor, shift_left, shift_right,
};

// The number as it was after kCount steps. A float holds an integer's bits too.
template <int kCount>
struct Earlier {};

template <class Value>
__device__ __forceinline__ float value_of(Value, const float*, const Row& row) {
  return Value::value(row);
}

template <int kCount>
__device__ __forceinline__ float value_of(Earlier<kCount>, const float* held, const Row&) {
  return held[kCount];
}

template <StepKind kKind, class Value>
struct Step {
  static __device__ __forceinline__ float apply(float number, const float* held, const Row& row) {
    using Kind = StepKind;
    const float value = value_of(Value{}, held, row);
    if constexpr (kKind == Kind::times) return __fmul_rn(number, value);
    if constexpr (kKind == Kind::plus) return __fadd_rn(number, value);
    if constexpr (kKind == Kind::at_least) return max_or_nan(number, value);
    if constexpr (kKind == Kind::at_most) return min_or_nan(number, value);
    if constexpr (kKind == Kind::equals) return __uint_as_float(number == value);
    if constexpr (kKind == Kind::below) return __uint_as_float(number < value);
    if constexpr (kKind == Kind::convert) return __uint_as_float(__float2int_rz(number));
    if constexpr (kKind == Kind::over) return number / value;
    if constexpr (kKind == Kind::under) return value / number;
    if constexpr (kKind == Kind::power_of) return powf(value, number);
    if constexpr (kKind == Kind::reciprocal) return 1.f / number;
    if constexpr (kKind == Kind::log2) return log2f(number);
    if constexpr (kKind == Kind::exp2) return exp2f(number);
    if constexpr (kKind == Kind::ceil) return ceilf(number);
    if constexpr (kKind == Kind::floor) return floorf(number);
    return kKind == Kind::nearest ? rintf(number) : value;
  }
};

template <StepKind kKind, class Value>
struct IntegerStep {
  static __device__ __forceinline__ float apply(float number, const float* held, const Row& row) {
    const int a = __float_as_uint(number), b = __float_as_uint(value_of(Value{}, held, row));
    return kKind == StepKind::convert ? float(a) : __uint_as_float(of(a, b));
  }

  static __device__ __forceinline__ u32 of(int a, int b) {
    using Kind = StepKind;
    if constexpr (kKind == Kind::times) return u32(a) * u32(b);
    if constexpr (kKind == Kind::plus) return u32(a) + u32(b);
    if constexpr (kKind == Kind::at_least) return a < b ? b : a;
    if constexpr (kKind == Kind::at_most) return a < b ? a : b;
    if constexpr (kKind == Kind::equals) return a == b;
    if constexpr (kKind == Kind::below) return a < b;
    if constexpr (kKind == Kind::bit_and) return a & b;
    if constexpr (kKind == Kind::bit_or) return a | b;
    if constexpr (kKind == Kind::bit_xor) return a ^ b;
    if constexpr (kKind == Kind::shift_left) return u32(a) << b;
    return kKind == Kind::shift_right ? a >> b : b;
  }
};

template <class T>
struct RoundTo {
  static __device__ __forceinline__ float apply(float number, const float*, const Row&) {
    return Packed<T, 1>::round(&number)[0];
  }
};

template <int kCondition, class Done>
struct When {
  static __device__ __forceinline__ float apply(float number, const float* held, const Row& row) {
    const float result = Done::apply(number, held, row);
    return __float_as_uint(held[kCondition]) ? result : number;
  }
};

template <class... Each>
struct Steps {
  static __device__ __forceinline__ float apply(float number, [[maybe_unused]] const Row& row) {
    [[maybe_unused]] float held[sizeof...(Each) + 1] = {number};
    [[maybe_unused]] int done = 0;
    ((held[++done] = number = Each::apply(number, held, row)), ...);
    return number;
  }
};

// Divides many numbers by one in three instructions each: a product with the correctly rounded
// reciprocal, and a correction by the exact remainder. That gives the correctly rounded quotient.
struct Factor {
  float value, reciprocal;

  // This is the code of `1.f / value`, less its branch for what `divides_up_to` rules out.
  static __device__ __forceinline__ Factor of(float value) {
    const float estimate = quick_reciprocal(value);
    return {value, fmaf(estimate, fmaf(-value, estimate, 1.f), estimate)};
  }

  // Whether nothing overflows up to `peak`, and only quotients underflow whose code is zero anyway.
  __device__ __forceinline__ bool divides_up_to(float peak) const {
    return (value > 0x1p-60f) & (value < 0x1p60f) & (peak < 0x1p60f);
  }

  __device__ __forceinline__ float divide(float number) const {
    const float estimate = number * reciprocal;
    const float excess = fmaf(estimate, value, -number);  // this way round, -0 keeps its sign
    return fmaf(-excess, reciprocal, estimate);
  }
};

}  // namespace fx_fusion
