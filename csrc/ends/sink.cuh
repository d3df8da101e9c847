// Where a result goes: to memory as it is, as codes with their scales, or into sums.
#pragma once

#include "core/team.cuh"
#include "ends/scales.cuh"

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
      if (tile.has_item(0) && tile.has_chunk(chunk)) visit(chunk, column(chunk));
    }
  }

  __device__ __forceinline__ int column(int chunk) const { return kStart + tile.start(chunk); }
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

// The factor is Steps applied to Given, or else to the peak. With kByColumn, Given varies in a row.
template <class Out, class Given, bool kByColumn, class Steps, bool kMultiply, class Cast>
struct Codes {
  static constexpr bool kNeedsPeak = !kPresent<Given>;

  static __device__ __forceinline__ float factor(const Row& row, float peak) {
    float start[1] = {peak};
    if constexpr (kPresent<Given>) Given::evaluate(start, row, 0);
    return Steps::apply(start[0], row);
  }

  // There is one peak and factor for all the parts, or for each chunk. No value exceeds its peak.
  template <int K, class... Parts>
  static __device__ __forceinline__ void store(const Row& row, const float (&peaks)[K],
                                               const float (&plain)[K], const Parts&... parts) {
    const auto exactly = [&](float x, int chunk, float given) {
      const float factor = kByColumn ? Steps::apply(given, row) : plain[chunk % K];
      return kMultiply ? x * factor : x / factor;
    };
    if constexpr (!kByColumn && (!kMultiply || Cast::kSlowForNan)) {
      Factor factors[K];
      bool divides = true;
      float zero = 0.f;  // unless a product is not finite
#pragma unroll
      for (int k = 0; k < K; ++k) {
        factors[k] = Factor::of(plain[k]);
        divides &= factors[k].divides_up_to(peaks[k]);
        zero = fmaf(peaks[k] * plain[k], 0.f, zero);
      }
      const auto quickly = [&](float x, int chunk, float) {
        return kMultiply ? x * plain[chunk % K] : factors[chunk % K].divide(x);
      };
      if (kMultiply ? zero == 0.f : divides) return (store_part<false>(row, parts, quickly), ...);
    }
    (store_part<true>(row, parts, exactly), ...);
  }

  template <bool kMayBeNan, class Part, class Scaled>
  static __device__ __forceinline__ void store_part(const Row& row, const Part& part,
                                                    Scaled scaled) {
    constexpr int N = Part::kVector;
    part.for_each([&](int chunk, u32 column) {
      float values[N], given[N] = {};
      if constexpr (kByColumn) Given::evaluate(given, row, column);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = scaled(part.at[chunk][i], chunk, given[i]);
      const auto codes = Cast::template apply<typename Out::Type, kMayBeNan>(values, row);
      Out::template store<N / Cast::kInAByte, Part::kAccess>(row, column / Cast::kInAByte, codes);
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
    // With scales alone, a second pass quantises the values, and finds the last of them in L2.
    constexpr Role kRole = kPresent<Codes> ? Tile::kAccess : Role::activation;
    part.for_each([&](int chunk, int column) {
      Out::template store<Tile::kVector, kRole>(tile.row(0), column, part.at[chunk]);
    });
  }

  template <class Tile, class... Parts>
  static __device__ __forceinline__ void quantise_row(const Tile& tile, const Parts&... parts) {
    Peak<T> own;
    (own.add(parts.at), ...);
    float peak[1] = {own.value()};
    if constexpr (kReduces) peak[0] = team_max<Tile::kLanes, Sink>(peak[0]);
    if constexpr (kPresent<Codes>) {
      Codes::store(tile.row(0), peak, {Codes::factor(tile.row(0), peak[0])}, parts...);
    }
    if (tile.lane == 0 && tile.has_item(0)) (Scales::store(tile.row(0), {0}, peak), ...);
  }

  // The threads of a group have one group in each chunk. They deal out the scales among them.
  template <class Tile, class Part>
  static __device__ __forceinline__ void quantise_groups(const Tile& tile, const Part& part) {
    constexpr int kTeam = kGroup / Tile::kVector, kChunks = Part::kChunks;
    constexpr int kTurns = (kChunks - 1) / kTeam + 1;
    const int seat = tile.lane % kTeam;
    float peaks[kChunks], own_peaks[kTurns];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Peak<T> own;
      own.add(part.at[chunk]);
      // Past the end of the row, a zero would send the thread to the slow division.
      peaks[chunk] = warp_max<kTeam>(part.tile.has_chunk(chunk) ? own.value() : 1.f);
      if (chunk % kTeam == 0 || chunk % kTeam == seat) own_peaks[chunk / kTeam] = peaks[chunk];
    }
    [[maybe_unused]] float own_factors[kTurns], factors[kChunks];
    [[maybe_unused]] int groups[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int chunk = turn * kTeam + seat;
      const bool is_stored = tile.has_item(0) && part.tile.has_chunk(chunk);
      groups[turn] = is_stored ? int(u32(part.column(chunk)) / kGroup) : -1;
      if constexpr (kPresent<Codes>) own_factors[turn] = Codes::factor(tile.row(0), own_peaks[turn]);
    }
    (Scales::store(tile.row(0), groups, own_peaks), ...);
    if constexpr (kPresent<Codes>) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        factors[chunk] = from_seat<kTeam>(own_factors[chunk / kTeam], chunk % kTeam);
      }
      Codes::store(tile.row(0), peaks, factors, part);
    }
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
