// Where a result goes: to memory as it is, as 8-bit codes with their scales, or into sums.
#pragma once

#include "core/team.cuh"
#include "ends/codes.cuh"
#include "ends/steps.cuh"

namespace fx_fusion {

// A thread's share of the columns from kStart on, rounded to T. Packed, 16-bit values take half the
// registers while they wait for their maximum.
template <class Tile, class T, int kStart = 0>
struct Rounded {
  static_assert(Tile::kItems == 1 && Tile::kHalf == 0);
  static constexpr int kVector = Tile::kVector, kChunks = Tile::kChunks;
  static constexpr Role kAccess = Tile::kAccess;

  Tile tile;
  Packed<T, kVector> at[kChunks];  // zero past the end of the row

  // Calls `visit(chunk, column)` for each vector that is to be stored.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (tile.has_item(0) && tile.has_chunk(chunk)) visit(chunk, kStart + tile.start(chunk));
    }
  }
};

// The largest magnitude among some vectors, or NaN.
template <class T>
struct Peak {
  u32 word = 0;

  template <int N>
  __device__ __forceinline__ void add(const Packed<T, N>& vector) {
#pragma unroll
    for (int w = 0; w < vector.kWords; ++w) word = T::larger(word, vector.words[w]);
  }

  template <int N, int kCount>
  __device__ __forceinline__ void add(const Packed<T, N> (&vectors)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) add(vectors[i]);
  }

  __device__ __forceinline__ float value() const {
    const float first = fabsf(T::get(&word, 0));
    return T::kBytes == 2 ? max_or_nan(first, fabsf(T::get(&word, 4 / T::kBytes - 1))) : first;
  }
};

template <class Out, class Steps>
struct Scale {
  static __device__ __forceinline__ void store(const Row& row, int group, float peak) {
    const float scale = Steps::apply(peak, row);
    Out::template store<1, Role::table>(row, group, Packed<typename Out::Type, 1>::round(&scale));
  }
};

// The factor is Steps applied to Given, or else to the peak. With kByColumn, Given varies in a row.
template <class Out, class Given, bool kByColumn, class Steps, bool kMultiply, class Cast>
struct Codes {
  static constexpr bool kNeedsPeak = !kPresent<Given>;

  // There is one peak for all the parts, or one for each chunk. No value exceeds its peak.
  template <int K, class... Parts>
  static __device__ __forceinline__ void store(const Row& row, const float (&peaks)[K],
                                               const Parts&... parts) {
    if constexpr (kByColumn) {
      const auto scaled = [&](float x, int, float given) {
        const float factor = Steps::apply(given, row);
        return kMultiply ? x * factor : x / factor;
      };
      (store_part(row, parts, scaled), ...);
    } else {
      Factor factors[K];
      bool is_quick = true;
#pragma unroll
      for (int k = 0; k < K; ++k) {
        float start[1] = {peaks[k]};
        if constexpr (kPresent<Given>) Given::evaluate(start, row, 0);
        factors[k] = Factor::of(Steps::apply(start[0], row));
        is_quick &= factors[k].divides_up_to(peaks[k]);
      }
      if constexpr (kMultiply) {
        const auto scaled = [&](float x, int chunk, float) { return x * factors[chunk % K].value; };
        (store_part(row, parts, scaled), ...);
      } else if (is_quick) {
        const auto scaled = [&](float x, int chunk, float) { return factors[chunk % K].divide(x); };
        (store_part(row, parts, scaled), ...);
      } else {
        const auto scaled = [&](float x, int chunk, float) { return x / factors[chunk % K].value; };
        (store_part(row, parts, scaled), ...);
      }
    }
  }

  template <class Part, class Scaled>
  static __device__ __forceinline__ void store_part(const Row& row, const Part& part,
                                                    Scaled scaled) {
    constexpr int N = Part::kVector;
    part.for_each([&](int chunk, int column) {
      float values[N], given[N] = {};
      if constexpr (kByColumn) Given::evaluate(given, row, column);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = scaled(part.at[chunk][i], chunk, given[i]);
      const auto codes = Cast::template apply<typename Out::Type>(values, row);
      Out::template store<N, Part::kAccess>(row, column, codes);
    });
  }
};

template <class Codes>
constexpr bool kNeedsPeak = Codes::kNeedsPeak;
template <>
constexpr bool kNeedsPeak<Absent> = false;

// Takes values of type T, in parts that make up a row. Out gets them as they are. A group is kGroup
// columns, which lie within a warp, or with 0 the row.
template <class T, class Out, int kGroup, class Codes, class... Scales>
struct Sink {
  using Type = T;
  using Kept = Out;
  static constexpr bool kReduces = sizeof...(Scales) > 0 || kNeedsPeak<Codes>;
  static constexpr bool kQuantises = kReduces || kPresent<Codes>;

  template <class Tile, class... Parts>
  static __device__ __forceinline__ void take(const Tile& tile, const Parts&... parts) {
    if constexpr (kPresent<Out>) (keep(tile, parts), ...);
    if constexpr (kReduces && kGroup > 0) {
      (quantise_groups(tile, parts), ...);
    } else if constexpr (kQuantises) {
      quantise_row(tile, parts...);
    }
  }

  template <class Tile, class Part>
  static __device__ __forceinline__ void keep(const Tile& tile, const Part& part) {
    part.for_each([&](int chunk, int column) {
      Out::template store<Tile::kVector, Tile::kAccess>(tile.row(0), column, part.at[chunk]);
    });
  }

  template <class Tile, class... Parts>
  static __device__ __forceinline__ void quantise_row(const Tile& tile, const Parts&... parts) {
    Peak<T> own;
    (own.add(parts.at), ...);
    float peak[1] = {own.value()};
    if constexpr (kReduces) peak[0] = team_max<Tile::kLanes, Sink>(peak[0]);
    if constexpr (kPresent<Codes>) Codes::store(tile.row(0), peak, parts...);
    if (tile.lane == 0 && tile.has_item(0)) (Scales::store(tile.row(0), 0, peak[0]), ...);
  }

  template <class Tile, class Part>
  static __device__ __forceinline__ void quantise_groups(const Tile& tile, const Part& part) {
    constexpr int kTeam = kGroup / Tile::kVector;
    float peaks[Part::kChunks];
#pragma unroll
    for (int chunk = 0; chunk < Part::kChunks; ++chunk) {
      Peak<T> own;
      own.add(part.at[chunk]);
      // Past the end of the row, a zero would send the thread to the slow division.
      peaks[chunk] = warp_max<kTeam>(part.tile.has_chunk(chunk) ? own.value() : 1.f);
    }
    if constexpr (kPresent<Codes>) Codes::store(tile.row(0), peaks, part);
    if (tile.lane % kTeam != 0) return;
    part.for_each([&]([[maybe_unused]] int chunk, [[maybe_unused]] u32 column) {
      (Scales::store(tile.row(0), column / kGroup, peaks[chunk]), ...);
    });
  }
};

// Hands a sink the values of a tile.
template <class Sink, class Tile>
__device__ __forceinline__ void drain(Tile& tile) {
  if constexpr (Sink::kQuantises) {
    Rounded<Tile, typename Sink::Type> rounded{tile};
    tile.for_each([&](int, int chunk) {
      auto& packed = rounded.at[chunk];
      if (tile.has_chunk(chunk)) packed = packed.round(tile.values[0][chunk]);
    });
    Sink::take(tile, rounded);
  } else if constexpr (kPresent<typename Sink::Kept>) {
    tile.template store<typename Sink::Kept>();
  }
}

// The sink of a run of tokens. It hands each on, and stores their sum in Sums, which may be Absent.
template <class Tile, class Sink, class Sums>
struct Summed {
  Tile sum;

  __device__ __forceinline__ explicit Summed(const Tile& run) : sum(run) {
    sum.for_each_value([](float& x, int, int, int) { x = 0.f; });
  }

  __device__ __forceinline__ void take(Tile tile) {
    if (kPresent<Sums> && tile.inside) sum.add(tile);
    drain<Sink>(tile);
  }

  __device__ __forceinline__ void take_product(Tile tile, const Tile& other) {
    tile.for_each_value([&](float& x, int item, int at, int i) { x *= other.values[item][at][i]; });
    take(tile);
  }

  __device__ __forceinline__ void finish() {
    if constexpr (kPresent<Sums>) sum.template store<Sums>();
  }
};

}  // namespace fx_fusion
