// Activation functions and their slopes. The `quick` ones err far less than a 16-bit rounding.
#pragma once

#include "core/ptx.cuh"

namespace fx_fusion {

constexpr float kLog2E = 1.4426950408889634f;

// x / (1 + 2^power)
__device__ __forceinline__ float damped(float x, float power) {
  return x * quick_reciprocal(1.f + quick_exp2(power));
}

struct Identity {
  static __device__ __forceinline__ float precise(float x) { return x; }
  static __device__ __forceinline__ float quick(float x) { return x; }
  static __device__ __forceinline__ float slope(float) { return 1.f; }
};

struct Silu {
  static __device__ __forceinline__ float precise(float x) { return x / (1.f + expf(-x)); }
  static __device__ __forceinline__ float quick(float x) { return damped(x, -kLog2E * x); }

  static __device__ __forceinline__ float slope(float x) {
    const float sigmoid = damped(1.f, -kLog2E * x);
    return fmaf(sigmoid * (1.f - sigmoid), x, sigmoid);
  }
};

struct GeluTanh {
  static constexpr float kLinear = 0.7978845608028654f, kCubic = 0.044715f * kLinear;

  static __device__ __forceinline__ float precise(float x) {
    return 0.5f * x * (1.f + tanhf(x * fmaf(kCubic, x * x, kLinear)));
  }

  // (1 + tanh(u)) / 2 is the sigmoid of 2u. The chip's own tanh would save an instruction, but in
  // the negative tail its error is all that is left of 1 + tanh(u).
  static __device__ __forceinline__ float quick(float x) {
    return damped(x, power(x));
  }

  static __device__ __forceinline__ float slope(float x) {
    const float sigmoid = damped(1.f, power(x));
    return fmaf(sigmoid * (1.f - sigmoid) * x, fmaf(6 * kCubic, x * x, 2 * kLinear), sigmoid);
  }

  static __device__ __forceinline__ float power(float x) {
    return x * fmaf(-2 * kLog2E * kCubic, x * x, -2 * kLog2E * kLinear);
  }
};

struct Gelu {
  static __device__ __forceinline__ float precise(float x) {
    return 0.5f * x * (1.f + erff(x * 0.7071067811865476f));
  }

  // The polynomial is a weighted minimax fit of log2 Φ(-|x|) up to 7, and keeps falling beyond.
  static __device__ __forceinline__ float quick(float x) {
    constexpr float kTerms[] = {-1e-06f, 4.8597896e-05f, -0.0008517328f, 0.008273168f,
                                -0.053603288f, -0.45872366f, -1.1511773f, -1.0f};
    float power = kTerms[0];
#pragma unroll
    for (int i = 1; i < 8; ++i) power = fmaf(power, fabsf(x), kTerms[i]);
    const float tail = quick_exp2(power);
    return x * (x < 0.f ? tail : 1.f - tail);
  }

  static __device__ __forceinline__ float slope(float x) {
    const float density = 0.3989422804014327f * quick_exp2(-0.5f * kLog2E * x * x);
    return fmaf(x, density, 0.5f * (1.f + erff(x * 0.7071067811865476f)));
  }
};

// As exactly as a result of type T needs it.
template <class Function, class T>
__device__ __forceinline__ float activated(float x) {
  return T::kBytes == 2 ? Function::quick(x) : Function::precise(x);
}

}  // namespace fx_fusion
