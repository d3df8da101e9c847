// The backward of a residual sum, its norm and the norm's modulations.
#pragma once

#include "bodies/norm_backward.cuh"

namespace fx_fusion {

template <class Tile, class Incoming, class Scale, class ScaleGradient, class ShiftGradient>
struct ModulationBackward {
  using Input = Incoming;

  ScaleGradient scale;
  ShiftGradient shift;
  typename Tile::template Fetched<Incoming> incoming;

  __device__ __forceinline__ explicit ModulationBackward(const Tile& run)
      : scale(run), shift(run) {}

  __device__ __forceinline__ void fetch(Tile& tile) { incoming = tile.template fetch<Incoming>(); }

  // The gradient of `normed`.
  __device__ __forceinline__ Tile backward(const Tile& normed) {
    Tile gradient = normed;
    gradient.assign(incoming);
    shift.take(gradient);
    scale.take_product(gradient, normed);
    gradient.template affine<Scale>();
    return gradient;
  }

  __device__ __forceinline__ void finish() {
    scale.finish();
    shift.finish();
  }
};

// Of the addend Gate · Norm(X). X is read only for the norm, or for the gate's gradient.
template <class Tile, class X, class XGradient, class Norm, class Gate, class GateGradient>
struct BranchBackward {
  using Input = X;

  Norm norm;
  GateGradient gate;
  XGradient x_gradient;
  typename Tile::template Fetched<X> x;

  __device__ __forceinline__ explicit BranchBackward(const Tile& run)
      : norm(run), gate(run), x_gradient(run) {}

  __device__ __forceinline__ void fetch(Tile& tile) { x = tile.template fetch_if_present<X>(); }

  // Precedes `addend` and `backward`.
  __device__ __forceinline__ void forward(Tile tile) {
    if constexpr (kPresent<Norm>) {
      tile.assign(x);
      norm.forward(tile);
    }
  }

  __device__ __forceinline__ Tile ungated(Tile tile) const {
    if constexpr (kPresent<Norm>) {
      return norm.result();
    } else {
      tile.assign(x);
      return tile;
    }
  }

  __device__ __forceinline__ Tile addend(const Tile& token) const {
    Tile tile = ungated(token);
    tile.template affine<Gate>();
    return tile;
  }

  __device__ __forceinline__ void backward(Tile gradient) {
    if constexpr (kPresent<X>) gate.take_product(gradient, ungated(gradient));
    gradient.template affine<Gate>();
    if constexpr (kPresent<Norm>) norm.backward(gradient);
    x_gradient.take(gradient);
  }

  __device__ __forceinline__ void finish() {
    norm.finish();
    gate.finish();
    x_gradient.finish();
  }
};

// Sum is what the norm read, or with kAddsBranch that less the branch. Passed is the gradient that
// the sum's other readers gave it.
template <class Tile, class Run, class Sum, class Passed, bool kAddsBranch, class SumGradient,
          class Norm, class Branch, class... Modulations>
struct AdaLNBackward {
  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    const Tile run(words, block);
    run_steps(run, Norm(run), Branch(run), Modulations(run)...);
  }

  static __device__ __forceinline__ void run_steps(const Tile& run, Norm norm, Branch branch,
                                                   Modulations... modulations) {
    SumGradient sum_gradient(run);
    Run::for_each_token(run, [&](Tile tile, u32 to_next) {
      const auto sum = tile.template fetch_if_present<Sum>();
      (modulations.fetch(tile), ...);
      const auto passed = tile.template fetch_if_present<Passed>();
      if constexpr (kPresent<Branch>) branch.fetch(tile);
      using BranchInput = typename Branch::Input;
      prefetch_next<Sum, Passed, BranchInput, typename Modulations::Input...>(tile, to_next);

      Tile gradient = tile;
      gradient.for_each_value([](float& g, int, int, int) { g = -0.f; });  // an addend that folds
      if constexpr (kPresent<Norm>) {
        tile.assign(sum);
        if constexpr (kAddsBranch) {
          branch.forward(tile);
          tile.add(branch.addend(tile));
        }
        norm.forward(tile);
        const Tile normed = norm.result();
        (gradient.add(modulations.backward(normed)), ...);
        norm.backward(gradient);
      }
      if constexpr (kPresent<Passed>) {
        tile.assign(passed);
        gradient.add(tile);
      }
      sum_gradient.take(gradient);
      if constexpr (kPresent<Branch>) {
        if constexpr (!kAddsBranch) branch.forward(tile);
        branch.backward(gradient);
      }
    });
    sum_gradient.finish();
    norm.finish();
    branch.finish();
    (modulations.finish(), ...);
  }
};

}  // namespace fx_fusion
