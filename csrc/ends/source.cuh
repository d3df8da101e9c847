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

// The mean of X and Other, with the weights exp(OwnLog) and exp(OtherLog).
template <class X, class Other, class OwnLog, class OtherLog>
struct Blended {
  using Type = f64;  // room for a vector of each, so that both are loaded at once

  template <int N, Role kRole>
  static __device__ __forceinline__ Packed<Type, N> load(const Row& row, int column) {
    const auto own = X::template load<N, kRole>(row, column);
    const auto other = Other::template load<N, kRole>(row, column);
    Packed<Type, N> both;
#pragma unroll
    for (int w = 0; w < own.kWords; ++w) both.words[w] = own.words[w];
#pragma unroll
    for (int w = 0; w < other.kWords; ++w) both.words[N + w] = other.words[w];
    return both;
  }

  template <int N>
  static __device__ __forceinline__ void unpack(float (&values)[N], const Packed<Type, N>& both,
                                                const Row& row, int column) {
    float own_logs[N], other_logs[N];
    OwnLog::evaluate(own_logs, row, column);
    OtherLog::evaluate(other_logs, row, column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float lead = own_logs[i] - other_logs[i], ratio = quick_exp2(-kLog2E * fabsf(lead));
      const float more = quick_reciprocal(1.f + ratio), less = ratio * more;
      const float own = X::Type::get(both.words, i), other = Other::Type::get(both.words + N, i);
      const float mean = own * (lead < 0 ? less : more) + other * (lead < 0 ? more : less);
      values[i] = is_nothing(other_logs[i]) ? own : mean;
    }
  }

  template <int N>
  static __device__ __forceinline__ bool differs_from_x(const Row& row, int column) {
    float logs[N];
    OtherLog::evaluate(logs, row, column);
    bool differs = false;
#pragma unroll
    for (float log : logs) differs |= !is_nothing(log);
    return differs;
  }

  static __device__ __forceinline__ bool is_nothing(float log) {
    return __float_as_uint(log) == 0xff800000u;  // −∞
  }
};

// Function(X), for a result of type T.
template <class Function, class T, class X>
struct Activated : X {
  template <int N>
  static __device__ __forceinline__ void unpack(float (&values)[N],
                                                const Packed<typename X::Type, N>& packed,
                                                const Row& row, int column) {
    X::unpack(values, packed, row, column);
#pragma unroll
    for (float& x : values) x = activated<Function, T>(x);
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
