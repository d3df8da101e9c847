// Elementwise arithmetic with coefficients, one link after the other.
#pragma once

#include "core/operand.cuh"

namespace fx_fusion {

enum class LinkKind { plus, minus, times, over };

template <LinkKind kKind, class Coefficient>
struct Link {
  template <int N>
  static __device__ __forceinline__ void apply(float (&values)[N], const Row& row, int column) {
    float others[N];
    Coefficient::evaluate(others, row, column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (kKind == LinkKind::plus) values[i] += others[i];
      if constexpr (kKind == LinkKind::minus) values[i] -= others[i];
      if constexpr (kKind == LinkKind::times) values[i] *= others[i];
      if constexpr (kKind == LinkKind::over) values[i] /= others[i];
    }
  }
};

template <class... Links>
struct Chain {
  template <int N>
  static __device__ __forceinline__ void apply([[maybe_unused]] float (&values)[N],
                                               [[maybe_unused]] const Row& row,
                                               [[maybe_unused]] int column) {
    (Links::apply(values, row, column), ...);
  }
};

// A source that loads as X does, and takes the values through a chain.
template <class X, class Chain>
struct Chained : X {
  template <int N>
  static __device__ __forceinline__ void unpack(float (&values)[N],
                                                const Packed<typename X::Type, N>& packed,
                                                const Row& row, int column) {
    X::unpack(values, packed, row, column);
    Chain::apply(values, row, column);
  }
};

}  // namespace fx_fusion
