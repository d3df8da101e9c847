// The arithmetic of a quantiser's scale. Each step rounds on its own, as a tensor op would.
#pragma once

#include "core/operand.cuh"

namespace fx_fusion {

enum class StepKind { times, over, under, plus, at_least, at_most };

template <StepKind kKind, class Value>
struct Step {
  static __device__ __forceinline__ float apply(float number, const Row& row) {
    const float value = Value::value(row);
    if constexpr (kKind == StepKind::times) return __fmul_rn(number, value);
    if constexpr (kKind == StepKind::over) return number / value;
    if constexpr (kKind == StepKind::under) return value / number;
    if constexpr (kKind == StepKind::plus) return __fadd_rn(number, value);
    return kKind == StepKind::at_least ? max_or_nan(number, value) : min_or_nan(number, value);
  }
};

struct Reciprocal {
  static __device__ __forceinline__ float apply(float number, const Row&) { return 1.f / number; }
};

template <class T>
struct RoundTo {
  static __device__ __forceinline__ float apply(float number, const Row&) {
    return Packed<T, 1>::round(&number)[0];
  }
};

template <class... Each>
struct Steps {
  static __device__ __forceinline__ float apply(float number, [[maybe_unused]] const Row& row) {
    ((number = Each::apply(number, row)), ...);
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
