// Short vectors of any type, held in registers as they lie in memory.
#pragma once

#include "core/ptx.cuh"

namespace fx_fusion {

// Each type reads element `i` from 32-bit words, and rounds floats into word `w`. `larger` keeps
// the larger magnitudes of two words.
struct bf16 {
  static constexpr int kBytes = 2;
  static __device__ __forceinline__ float get(const u32* words, int i) {
    return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
  }
  static __device__ __forceinline__ u32 word(const float* values, int w, int count) {
    return pack_bfloats(values[2 * w], count > 1 ? values[2 * w + 1] : 0.f);
  }
  static __device__ __forceinline__ u32 larger(u32 a, u32 b) { return larger_bfloats(a, b); }
};

struct f16 {
  static constexpr int kBytes = 2;
  static __device__ __forceinline__ float get(const u32* words, int i) {
    return half_to_float(u16(words[i / 2] >> (i % 2 * 16)));
  }
  static __device__ __forceinline__ u32 word(const float* values, int w, int count) {
    return pack_halves(values[2 * w], count > 1 ? values[2 * w + 1] : 0.f);
  }
  static __device__ __forceinline__ u32 larger(u32 a, u32 b) { return larger_halves(a, b); }
};

struct f32 {
  static constexpr int kBytes = 4;
  static __device__ __forceinline__ float get(const u32* words, int i) {
    return __uint_as_float(words[i]);
  }
  static __device__ __forceinline__ u32 word(const float* values, int w, int) {
    return __float_as_uint(values[w]);
  }
  static __device__ __forceinline__ u32 larger(u32 a, u32 b) {
    return __float_as_uint(max_or_nan(fabsf(__uint_as_float(a)), fabsf(__uint_as_float(b))));
  }
};

struct f64 {
  static constexpr int kBytes = 8;
  static __device__ __forceinline__ float get(const u32* words, int i) {
    return float(__hiloint2double(int(words[2 * i + 1]), int(words[2 * i])));
  }
};

struct i32 {
  static constexpr int kBytes = 4;
  static __device__ __forceinline__ float get(const u32* words, int i) { return int(words[i]); }
};

struct boolean {
  static constexpr int kBytes = 1;
};

// How a tensor is read and written. The caches are told to let go of a streamed one.
enum class Role { table, activation, streamed };

template <int kBytes>
struct alignas(kBytes) Access {
  u32 words[kBytes / 4];
};

template <class T, int N>
struct Packed {
  static constexpr int kBytes = N * T::kBytes;
  static constexpr int kWords = (kBytes + 3) / 4;
  u32 words[kWords] = {};

  __device__ __forceinline__ float operator[](int i) const { return T::get(words, i); }

  static __device__ __forceinline__ Packed round(const float* values) {
    Packed packed;
#pragma unroll
    for (int w = 0; w < kWords; ++w) packed.words[w] = T::word(values, w, N);
    return packed;
  }

  // Fills the vector from accesses of kWidth bytes that start `gap` bytes apart.
  template <int kWidth, Role kRole>
  __device__ __forceinline__ void read(const char* from, i64 gap) {
#pragma unroll
    for (int i = 0; i < kBytes / kWidth; ++i) {
      const char* at = from + i * gap;
      if constexpr (kWidth == 2) {
        words[i / 2] |= u32(*reinterpret_cast<const u16*>(at)) << (i % 2 * 16);
      } else if constexpr (kWidth == 16 && kRole == Role::streamed) {
        load_once(at, words + 4 * i);
      } else if constexpr (kWidth == 16 && kRole == Role::activation) {
        load_now(at, words + 4 * i);
      } else {
        const auto access = *reinterpret_cast<const Access<kWidth>*>(at);
#pragma unroll
        for (int w = 0; w < kWidth / 4; ++w) words[i * (kWidth / 4) + w] = access.words[w];
      }
    }
  }

  template <int kWidth, Role kRole>
  __device__ __forceinline__ void write(char* to, i64 gap) const {
#pragma unroll
    for (int i = 0; i < kBytes / kWidth; ++i) {
      char* at = to + i * gap;
      if constexpr (kWidth == 1) {
        *at = char(words[i / 4] >> (i % 4 * 8));
      } else if constexpr (kWidth == 2) {
        *reinterpret_cast<u16*>(at) = u16(words[i / 2] >> (i % 2 * 16));
      } else if constexpr (kWidth >= 8 && kRole == Role::streamed) {
        store_once<kWidth>(at, words + i * (kWidth / 4));
      } else {
        Access<kWidth> access;
#pragma unroll
        for (int w = 0; w < kWidth / 4; ++w) access.words[w] = words[i * (kWidth / 4) + w];
        *reinterpret_cast<Access<kWidth>*>(at) = access;
      }
    }
  }
};

}  // namespace fx_fusion
