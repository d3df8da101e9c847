// Writes what a convolution reads: frames of pixels, their borders, and zeros behind the channels.
//
// Each pixel of the result finds the one that it shows, so a border is computed anew. The tile's
// indices are the line, the frame counted over the whole batch, and the place within the line.
#pragma once

#include "bodies/norm.cuh"
#include "ends/chain.cuh"
#include "ends/functions.cuh"

namespace fx_fusion {

enum class BorderKind { constant, replicate, reflect };

// Along a dimension whose size without the border is at word kAt.
template <BorderKind kKind, int kBefore, int kAfter, int kAt>
struct Border {
  u32 shown;
  bool is_outside = false, is_filled = false;

  __device__ __forceinline__ Border(u32 index, const i64* words) : shown(index) {
    if constexpr (kBefore + kAfter > 0) {
      const int last = int(words[kAt]) - 1, at = int(index) - kBefore;
      const int nearest = at < 0 ? 0 : at > last ? last : at;
      shown = kKind == BorderKind::reflect ? nearest + (nearest - at) : nearest;
      is_outside = at != nearest;
      is_filled = is_outside && kKind == BorderKind::constant;
    }
  }
};

// Where a tile's pixel comes from and goes to. At word kAt are the frames of Out, as a divisor.
// Fill is the value of constant borders, and Out has kChannels.
template <int kAt, class Frames, class Lines, class Places, class Fill, class Out, int kChannels>
struct Pixel {
  using Type = typename Out::Type;

  Row source, target;
  bool is_border, is_filled;

  __device__ __forceinline__ explicit Pixel(const Row& origin) {
    const i64* words = origin.words;
    const Division batch(origin.second, words + kAt);
    const Frames frame(batch.remainder, words);
    const Lines line(origin.first, words);
    const Places place(origin.item, words);
    source = {words, frame.shown, line.shown, place.shown, batch.quotient};
    target = {words, batch.remainder, origin.first, origin.item, batch.quotient};
    is_border = frame.is_outside | line.is_outside | place.is_outside;
    is_filled = frame.is_filled | line.is_filled | place.is_filled;
  }

  template <int N>
  __device__ __forceinline__ void store(float (&values)[N], int column) const {
#pragma unroll
    for (float& x : values) x = is_filled ? Fill::value(target) : x;
    Out::template store<N, Role::activation>(target, column, Packed<Type, N>::round(values));
  }

  template <class Tile>
  __device__ __forceinline__ void store_zeros(const Tile& tile) const {
    constexpr int N = Tile::kVector;
    for (int at = Tile::kWidth + tile.start(0); at < kChannels; at += Tile::kLanes * N) {
      Out::template store<N, Role::activation>(target, at, Packed<Type, N>{});
    }
  }
};

// Function(After(Norm(X))). Kept gets X as the norm reads it.
template <class Tile, class Pixel, class X, class Kept, class Norm, class After, class Function>
struct Computed {
  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    Tile tile(words, block);
    const Pixel pixel(tile.origin);
    const bool inside = tile.inside;
    tile.origin = pixel.source;
    tile.assign(tile.template fetch<X>());
    tile.inside &= !pixel.is_border;
    if constexpr (kPresent<Kept>) tile.template store<Kept>();
    if constexpr (kPresent<Norm>) Norm::apply(tile);
    tile.for_each([&](int, int chunk) {
      After::apply(tile.values[0][chunk], tile.origin, tile.column(chunk));
    });
    tile.for_each_value([](float& x, int, int, int) {
      x = activated<Function, typename Pixel::Type>(x);
    });
    if (!inside) return;
    tile.for_each([&](int, int chunk) {
      if (tile.has_chunk(chunk)) pixel.store(tile.values[0][chunk], tile.column(chunk));
    });
    pixel.store_zeros(tile);
  }
};

// X as it is, whose channels lie far apart. Few threads share a pixel, and take its channels in
// turns, so that a warp reads neighbouring pixels of each.
template <class Tile, class Pixel, class X>
struct Transposed {
  static constexpr int N = Tile::kVector, kStep = Tile::kLanes * N;

  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    Tile::take_turn();
    const Tile tile(words, block);
    const Pixel pixel(tile.origin);
    if (!tile.inside) return;
#pragma unroll 1
    for (int start = tile.start(0); start < Tile::kWidth; start += Tile::kChunks * kStep) {
      Packed<typename X::Type, N> fetched[Tile::kChunks];
#pragma unroll
      for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
        const int column = start + chunk * kStep;
        fetched[chunk] = X::template load<N>(pixel.source, column < Tile::kWidth ? column : start);
      }
#pragma unroll
      for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
        const int column = start + chunk * kStep;
        float values[N];
        X::unpack(values, fetched[chunk], pixel.source, column);
        if (column < Tile::kWidth) pixel.store(values, column);
      }
    }
    pixel.store_zeros(tile);
  }
};

}  // namespace fx_fusion
