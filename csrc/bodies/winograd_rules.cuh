// The arithmetic of Winograd's F(2, 3), and its nesting in time, lines and places.
//
// Along one dimension, 3 taps and 4 pixels each give 4 values, whose 4 products give 2 results.
#pragma once

#include "core/packed.cuh"

namespace fx_fusion {

// In a rule, each part takes kIn values to kOut, of which `at` gives one.
struct Winograd {
  struct OfFilter {
    static constexpr int kIn = 3, kOut = 4;
    static __device__ __forceinline__ float at(int i, const float* g) {
      return i == 0 ? g[0] : i == 3 ? g[2] : 0.5f * (g[0] + g[2] + (i == 1 ? g[1] : -g[1]));
    }
  };

  struct OfPixels {
    static constexpr int kIn = 4, kOut = 4;
    static __device__ __forceinline__ float at(int i, const float* d) {
      return i == 0 ? d[0] - d[2] : i == 1 ? d[1] + d[2] : i == 2 ? d[2] - d[1] : d[1] - d[3];
    }
  };

  struct OfProducts {
    static constexpr int kIn = 4, kOut = 2;
    static __device__ __forceinline__ float at(int i, const float* m) {
      return i == 0 ? m[0] + m[1] + m[2] : m[1] - m[2] - m[3];
    }
  };
};

// The plain rule: a product for each tap, and their sum.
template <int kTaps>
struct Direct {
  struct OfFilter {
    static constexpr int kIn = kTaps, kOut = kTaps;
    static __device__ __forceinline__ float at(int i, const float* g) { return g[i]; }
  };

  using OfPixels = OfFilter;

  struct OfProducts {
    static constexpr int kIn = kTaps, kOut = 1;
    static __device__ __forceinline__ float at(int, const float* m) {
      float sum = m[0];
#pragma unroll
      for (int tap = 1; tap < kTaps; ++tap) sum += m[tap];
      return sum;
    }
  };
};

// One square of a transformed patch, for N channels: the `t`th in time. The patch's own values are
// `value(frame, line, place, channel)`.
template <class Time, class Space, int N, class Value>
__device__ __forceinline__ void transform(float (&square)[Space::kOut * Space::kOut][N], int t,
                                          Value value) {
  constexpr int kIn = Space::kIn, kOut = Space::kOut, kFrames = Time::kIn;
  float across[N][kOut][kIn];
#pragma unroll
  for (int place = 0; place < kIn; ++place) {
#pragma unroll
    for (int c = 0; c < N; ++c) {
      float down[kIn], frames[kFrames];
#pragma unroll
      for (int line = 0; line < kIn; ++line) {
#pragma unroll
        for (int frame = 0; frame < kFrames; ++frame) frames[frame] = value(frame, line, place, c);
        down[line] = Time::at(t, frames);
      }
#pragma unroll
      for (int line = 0; line < kOut; ++line) across[c][line][place] = Space::at(line, down);
    }
  }
#pragma unroll
  for (int at = 0; at < kOut * kOut; ++at) {
#pragma unroll
    for (int c = 0; c < N; ++c) square[at][c] = Space::at(at % kOut, across[c][at / kOut]);
  }
}

}  // namespace fx_fusion
