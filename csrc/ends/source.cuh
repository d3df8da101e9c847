// What becomes of an input on its way from memory. A source loads as X does, and unpacks otherwise.
#pragma once

#include "core/operand.cuh"
#include "ends/functions.cuh"

namespace fx_fusion {

// X · product(Scales) + Bias
template <class X, class Bias, class... Scales>
struct Source : X {
  template <int N>
  static __device__ __forceinline__ void unpack(float (&values)[N],
                                                const Packed<typename X::Type, N>& packed,
                                                const Row& row, int column) {
    X::unpack(values, packed, row, column);
    (scale<Scales>(values, row, column), ...);
    if constexpr (kPresent<Bias>) {
      float bias[N];
      Bias::evaluate(bias, row, column);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] += bias[i];
    }
  }

  template <class Scale, int N>
  static __device__ __forceinline__ void scale(float (&values)[N], const Row& row, int column) {
    float factors[N];
    Scale::evaluate(factors, row, column);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= factors[i];
  }
};

// Function(X), as exactly as a result of type T needs it.
template <class Function, class T, class X>
struct Activated : X {
  template <int N>
  static __device__ __forceinline__ void unpack(float (&values)[N],
                                                const Packed<typename X::Type, N>& packed,
                                                const Row& row, int column) {
    X::unpack(values, packed, row, column);
#pragma unroll
    for (float& x : values) x = T::kBytes == 2 ? Function::quick(x) : Function::precise(x);
  }
};

// Function'(X)
template <class Function, class X>
struct Slope : X {
  template <int N>
  static __device__ __forceinline__ void unpack(float (&values)[N],
                                                const Packed<typename X::Type, N>& packed,
                                                const Row& row, int column) {
    X::unpack(values, packed, row, column);
#pragma unroll
    for (float& x : values) x = Function::slope(x);
  }
};

}  // namespace fx_fusion
