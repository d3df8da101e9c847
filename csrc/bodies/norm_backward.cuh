// The backward of a norm. It finds the statistics again, from the input that it reads anyway.
#pragma once

#include "bodies/norm.cuh"
#include "core/run.cuh"

namespace fx_fusion {

template <class Tile, class Norm, class WeightGradient, class BiasGradient>
struct NormBackward;

template <class Tile, NormKind kKind, int kTeam, int kCount, bool kAcross, class Eps, class Gain,
          class Weight, class Bias, class WeightGradient, class BiasGradient>
struct NormBackward<Tile, Norm<kKind, kTeam, kCount, kAcross, Eps, Gain, Weight, Bias>,
                    WeightGradient, BiasGradient> {
  using Forward = Norm<kKind, kTeam, kCount, kAcross, Eps, Gain, Weight, Bias>;
  static constexpr int N = kAcross ? 1 : Tile::kItems;
  static constexpr bool kCentres = kKind == NormKind::layer;

  WeightGradient weight;
  BiasGradient bias;
  Tile unit;  // the present token's input, normalised, before the gain and the weight
  float factors[N];
  bool is_floored[N];  // whether an L2 norm divides by eps, which does not follow the input

  __device__ __forceinline__ explicit NormBackward(const Tile& run)
      : weight(run), bias(run), unit(run) {}

  // Each `forward` must be followed by a `backward`: the barrier of one frees the scratch memory
  // of the other for the next token.
  __device__ __forceinline__ void forward(const Tile& x) {
    unit = x;
    Forward::sum_squares(unit, factors);
    const float eps = Eps::value(x.origin);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      is_floored[i] = kKind == NormKind::l2 && sqrtf(factors[i]) < eps;
      factors[i] = Forward::factor_of(factors[i], eps);
    }
    unit.for_each_value([&](float& value, int item, int, int) { value *= factors[item % N]; });
  }

  __device__ __forceinline__ Tile result() const {
    Tile tile = with_gain(unit);
    tile.template affine<Weight, Bias>();
    return tile;
  }

  // Turns the gradient of the result into that of the input.
  __device__ __forceinline__ void backward(Tile& gradient) {
    bias.take(gradient);
    gradient = with_gain(gradient);
    weight.take_product(gradient, unit);
    gradient.template affine<Weight>();

    float sums[N * (1 + kCentres)] = {};  // of gradient · unit, and then of the gradient
    gradient.for_each_value([&](float g, int item, int chunk, int i) {
      if (!gradient.has_chunk(chunk) || (kAcross && !gradient.has_item(item))) return;
      sums[item % N] += g * unit.values[item][chunk][i];
      if constexpr (kCentres) sums[N + item % N] += g;
    });
    team_sum<kTeam, NormBackward>(sums);
    constexpr float kShare = kKind == NormKind::l2 ? 1.f : 1.f / kCount;
    gradient.for_each_value([&](float& g, int item, int chunk, int i) {
      if constexpr (kCentres) g -= Forward::mean_of(sums[N + item % N]);
      if (!is_floored[item % N]) g -= unit.values[item][chunk][i] * (sums[item % N] * kShare);
      g *= factors[item % N];
    });
  }

  __device__ __forceinline__ void finish() {
    weight.finish();
    bias.finish();
  }

  static __device__ __forceinline__ Tile with_gain(Tile tile) {
    if constexpr (kPresent<Gain>) {
      const float gain = Gain::value(tile.origin);
      tile.for_each_value([&](float& value, int, int, int) { value *= gain; });
    }
    return tile;
  }
};

}  // namespace fx_fusion
