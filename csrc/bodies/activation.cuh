// Activations and gates, side by side along the channels, into one sink.
#pragma once

#include "ends/sink.cuh"

namespace fx_fusion {

// X · Other, which are the kWidth columns of the result from kStart on. The loads run kAhead
// chunks in front of the arithmetic, as all of a wide row's would not fit in registers.
template <int kStart, int kWidth, int kAhead, class X, class Other>
struct Columns {
  template <class Whole, class T>
  struct Part : Rounded<typename Whole::template Narrowed<kWidth>, T, kStart> {
    using Tile = typename Whole::template Narrowed<kWidth>;
    static constexpr int N = Tile::kVector;

    typename Tile::template Fetched<X> x;
    typename Tile::template Fetched<Other> other;

    __device__ __forceinline__ Part(const i64* words, u32 block)
        : Rounded<Tile, T, kStart>{Tile(words, block)} {
#pragma unroll
      for (int chunk = 0; chunk < kAhead; ++chunk) fetch(chunk);
    }

    __device__ __forceinline__ void fetch(int chunk) {
      if (chunk >= Tile::kChunks) return;
      this->tile.fetch(x, 0, chunk);
      if constexpr (kPresent<Other>) this->tile.fetch(other, 0, chunk);
    }

    __device__ __forceinline__ void compute() {
      const Tile& tile = this->tile;
#pragma unroll
      for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
        if (tile.has_chunk(chunk)) {
          float values[N];
          X::unpack(values, x.at[0][chunk], tile.row(0), tile.column(chunk));
          if constexpr (kPresent<Other>) {
            float factors[N];
            Other::unpack(factors, other.at[0][chunk], tile.row(0), tile.column(chunk));
#pragma unroll
            for (int i = 0; i < N; ++i) values[i] *= factors[i];
          }
          this->at[chunk] = Packed<T, N>::round(values);
        }
        fetch(chunk + kAhead);
      }
    }
  };
};

template <class Tile, class Sink, class... Pieces>
struct Activation {
  static __device__ __forceinline__ void run(const i64* words, u32 block) {
    block = gridDim.x - 1 - block;  // the rows that were written last are still in L2
    const Tile tile(words, block);
    Tile::take_turn();
    finish(tile, typename Pieces::template Part<Tile, typename Sink::Type>(words, block)...);
  }

  template <class... Parts>
  static __device__ __forceinline__ void finish(const Tile& tile, Parts&&... parts) {
    tile.issue_loads();
    (parts.compute(), ...);
    Sink::take(tile, parts...);
  }
};

}  // namespace fx_fusion
