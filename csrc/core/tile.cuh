// A thread's share of a few rows, kept in registers from the one read to the one write.
//
// kLanes threads share a row. Each holds kChunks vectors of kVector columns, in each of kItems
// consecutive rows. With kHalf set, chunks come in twos that lie kHalf columns apart, so that both
// channels of a rotate-half pair are in one thread.
#pragma once

#include "core/operand.cuh"

namespace fx_fusion {

constexpr int kWarp = 32;

// kEven promises that the items fill every thread group.
//
// From word kAt on: the second and third sizes, and as divisors the first size and the number of
// thread groups along the third.
template <int kAt, int Threads, int Width, int Vector, int Lanes, int Chunks, int Items, int Half,
          bool kEven, Role kRole>
struct Tile {
  static constexpr int kThreads = Threads, kWidth = Width, kVector = Vector, kLanes = Lanes;
  static constexpr int kChunks = Chunks, kItems = Items, kHalf = Half;
  static constexpr int kSpan = kHalf ? 2 : 1;
  // A short row stays within one warp, which may leave that warp's last threads spare.
  static constexpr int kBusy = kLanes < kWarp ? kWarp / kLanes * kLanes : kWarp;
  static constexpr int kUnits = kThreads / kWarp * kBusy / kLanes;
  static constexpr Role kAccess = kRole;

  // The same threads on the same rows of a narrower tensor.
  template <int kColumns>
  using Narrowed = Tile<kAt, Threads, kColumns, Vector, Lanes, (kColumns / Vector - 1) / Lanes + 1,
                        Items, Half, kEven, kRole>;

  float values[kItems][kChunks][kVector];
  Row origin;
  u32 lane, items;
  bool inside;

  // The first dimension runs faster than the second, so that a batch shares a token's table in L2.
  __device__ __forceinline__ Tile(const i64* words, u32 block) {
    const u32 thread = threadIdx.x - threadIdx.x / kWarp * (kWarp - kBusy);
    const u32 unit = kUnits == 1 ? block : block * kUnits + thread / kLanes;
    const Division group(unit, words + kAt + 5), outer(group.quotient, words + kAt + 2);
    lane = kUnits == 1 ? thread : thread % kLanes;
    items = u32(words[kAt + 1]);
    inside = kUnits == 1 || (outer.quotient < u32(words[kAt]) && threadIdx.x % kWarp < kBusy);
    origin = {words, outer.remainder, inside ? outer.quotient : 0, group.remainder * kItems};
  }

  // Precedes every access to a tensor.
  static __device__ __forceinline__ void take_turn() {
    wait_for_earlier_kernels();
    // A GPU takes these signals slowly enough to hold up small blocks, and ending says the same.
    constexpr bool kSmall = kUnits * kItems * kWidth < 1536;
    constexpr u32 kLastWave = 4096;
    if (!kSmall || blockIdx.x + kLastWave >= gridDim.x) let_next_kernel_start();
  }

  // To save registers, ptxas moves loads down among the arithmetic, where each is waited for anew.
  // It moves none past a trap, and this one never fires: there is no launch without rows.
  __device__ __forceinline__ void issue_loads() const {
    if (items == 0) __trap();
  }

  // Threads past the edge keep running, for the shuffles and barriers. They get a valid position,
  // so that only stores need a guard.
  __device__ __forceinline__ Row row(int item) const {
    const u32 index = has_index(item) ? origin.item + item : items - 1;
    return {origin.words, origin.first, origin.second, index, origin.outer};
  }

  __device__ __forceinline__ bool has_index(int item) const {
    return kEven || origin.item + item < items;
  }

  __device__ __forceinline__ bool has_item(int item) const { return inside && has_index(item); }

  __device__ __forceinline__ int start(int chunk) const {
    return (chunk / kSpan * kLanes + int(lane)) * kVector;
  }

  __device__ __forceinline__ bool has_chunk(int chunk) const {
    return (chunk / kSpan + 1) * kLanes * kVector * kSpan <= kWidth || start(chunk) * kSpan < kWidth;
  }

  __device__ __forceinline__ int column(int chunk) const {
    const int at = has_chunk(chunk) ? start(chunk) : 0;
    if constexpr (kHalf == 0) return at;
    if (2 * kHalf == kWidth || at < kHalf) return at + chunk % 2 * kHalf;
    return at + kHalf + chunk % 2 * (kWidth / 2 - kHalf);  // the tail that is not rotated
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) visit(item, chunk);
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_value(Visit visit) {
    for_each([&](int item, int chunk) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) visit(values[item][chunk][i], item, chunk, i);
    });
  }

  template <class Source>
  struct Fetched {
    Packed<typename Source::Type, kVector> at[kItems][kChunks];
  };

  // Only issues the loads, so that all of them are in flight before the first is waited for.
  template <class Source>
  __device__ __forceinline__ Fetched<Source> fetch() {
    Fetched<Source> fetched;
    for_each([&](int item, int chunk) { fetch(fetched, item, chunk); });
    return fetched;
  }

  template <class Source>
  __device__ __forceinline__ Fetched<Source> fetch_if_present() {
    if constexpr (kPresent<Source>) {
      return fetch<Source>();
    } else {
      return {};
    }
  }

  template <class Source>
  __device__ __forceinline__ void fetch(Fetched<Source>& fetched, int item, int chunk) const {
    if (has_chunk(chunk)) {
      fetched.at[item][chunk] = Source::template load<kVector, kRole>(row(item), column(chunk));
    }
  }

  template <class Source>
  __device__ __forceinline__ void prefetch() {
    if constexpr (kPresent<Source>) {
      for_each([&](int item, int chunk) { Source::prefetch(row(item), column(chunk)); });
    }
  }

  template <class Source>
  __device__ __forceinline__ void assign(const Fetched<Source>& fetched) {
    for_each([&](int item, int chunk) {
      Source::unpack(values[item][chunk], fetched.at[item][chunk], row(item), column(chunk));
    });
  }

  __device__ __forceinline__ void add(const Tile& other) {
    for_each_value([&](float& x, int item, int chunk, int i) { x += other.values[item][chunk][i]; });
  }

  // Afterwards the tile holds the values as stored, after their rounding.
  template <class Target>
  __device__ __forceinline__ void store() {
    Fetched<Target> rounded;
    for_each([&](int item, int chunk) {
      auto& packed = rounded.at[item][chunk];
      packed = packed.round(values[item][chunk]);
      if (has_item(item) && has_chunk(chunk)) {
        Target::template store<kVector, kRole>(row(item), column(chunk), packed);
      }
    });
    assign(rounded);
  }

  // x = x · Scale + Shift. A coefficient that is the same for all items is read once.
  template <class Scale, class Shift = Absent>
  __device__ __forceinline__ void affine() {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      [[maybe_unused]] float scale[kVector], shift[kVector];
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        if constexpr (kPresent<Scale>) {
          if (item == 0 || Scale::kVaries) Scale::evaluate(scale, row(item), column(chunk));
        }
        if constexpr (kPresent<Shift>) {
          if (item == 0 || Shift::kVaries) Shift::evaluate(shift, row(item), column(chunk));
        }
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          if constexpr (kPresent<Scale>) values[item][chunk][i] *= scale[i];
          if constexpr (kPresent<Shift>) values[item][chunk][i] += shift[i];
        }
      }
    }
  }
};

}  // namespace fx_fusion
