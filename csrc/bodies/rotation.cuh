// Rotary embeddings of a tile: a 2×2 matrix from two tables for each pair of channels.
#pragma once

#include "core/tile.cuh"

namespace fx_fusion {

// A table holds two entries for each pair, one for each result. Three layouts cover all strides.

template <class Source>
struct SharedEntries {
  static constexpr bool kVaries = Source::kVaries;
  template <int N>
  struct Pairs {
    Packed<typename Source::Type, N> both;
    __device__ __forceinline__ void load(const Row& row, int pair) {
      both = Source::template load<N>(row, pair);
    }
    __device__ __forceinline__ float get(int i, int) const { return both[i]; }
  };
};

template <class Source>
struct AdjacentEntries {
  static constexpr bool kVaries = Source::kVaries;
  template <int N>
  struct Pairs {
    Packed<typename Source::Type, 2 * N> both;
    __device__ __forceinline__ void load(const Row& row, int pair) {
      both = Source::template load<2 * N>(row, 2 * pair);
    }
    __device__ __forceinline__ float get(int i, int entry) const { return both[2 * i + entry]; }
  };
};

template <class First, class Second>
struct SeparateEntries {
  static constexpr bool kVaries = First::kVaries;
  template <int N>
  struct Pairs {
    Packed<typename First::Type, N> first, second;
    __device__ __forceinline__ void load(const Row& row, int pair) {
      first = First::template load<N>(row, pair);
      second = Second::template load<N>(row, pair);
    }
    __device__ __forceinline__ float get(int i, int entry) const {
      return entry ? second[i] : first[i];
    }
  };
};

// The tables of one tile. They are fetched apart from their use, so that they load beside x.
template <class Tile, int kPairs, class Cos, class Sin, int k00, int k01, int k10, int k11>
struct Rotation {
  static constexpr bool kInterleaved = Tile::kHalf == 0;
  static constexpr int kAtOnce = kInterleaved ? Tile::kVector / 2 : Tile::kVector;
  static constexpr int kSlots = Tile::kChunks / Tile::kSpan;
  static constexpr int kRows = Cos::kVaries || Sin::kVaries ? Tile::kItems : 1;

  typename Cos::template Pairs<kAtOnce> cos[kRows][kSlots];
  typename Sin::template Pairs<kAtOnce> sin[kRows][kSlots];

  static __device__ __forceinline__ int first_pair(const Tile& tile, int slot) {
    const int chunk = slot * Tile::kSpan;
    return tile.has_chunk(chunk) ? tile.start(chunk) / (kInterleaved ? 2 : 1) : 0;
  }

  static __device__ __forceinline__ bool rotates(int pair) {
    return 2 * kPairs == Tile::kWidth || pair < kPairs;
  }

  __device__ __forceinline__ explicit Rotation(const Tile& tile) {
#pragma unroll
    for (int item = 0; item < kRows; ++item) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const int pair = first_pair(tile, slot);
        cos[item][slot].load(tile.row(item), rotates(pair) ? pair : 0);
        sin[item][slot].load(tile.row(item), rotates(pair) ? pair : 0);
      }
    }
  }

  // The transposed matrix takes a gradient back.
  template <bool kTransposed = false>
  __device__ __forceinline__ void apply(Tile& tile) const {
    tile.for_each([&](int item, int chunk) {
      const int slot = chunk / Tile::kSpan;
      if (chunk % Tile::kSpan || !rotates(first_pair(tile, slot))) return;
      const auto& direct = cos[item % kRows][slot];
      const auto& cross = sin[item % kRows][slot];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        float& first = tile.values[item][chunk][kInterleaved ? 2 * i : i];
        float& second = tile.values[item][chunk + !kInterleaved][kInterleaved ? 2 * i + 1 : i];
        const float a = first, b = second;
        constexpr int kUpper = kTransposed ? k10 : k01, kLower = kTransposed ? k01 : k10;
        first = k00 * direct.get(i, 0) * a + kUpper * cross.get(i, kTransposed) * b;
        second = kLower * cross.get(i, !kTransposed) * a + k11 * direct.get(i, 1) * b;
      }
    });
  }
};

}  // namespace fx_fusion
