// What csrc/ takes from CUDA, for a host compiler. For tests only: this is no CPU back end.
#pragma once

#include "core/ptx.cuh"

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after the other

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

inline void __trap() { __builtin_trap(); }
void __syncthreads();
float __shfl_sync(unsigned mask, float value, int lane);
float __shfl_xor_sync(unsigned mask, float value, int distance);
unsigned __reduce_max_sync(unsigned mask, unsigned value);

inline void atomicMax(unsigned* at, unsigned value) { *at = *at > value ? *at : value; }

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline double __hiloint2double(int high, int low) {
  return __builtin_bit_cast(double, 1ull * unsigned(high) << 32 | unsigned(low));
}

// Declared here because <cmath> would take longer to parse than several kernels.
extern "C" float sqrtf(float) noexcept;
extern "C" float tanhf(float) noexcept;
extern "C" float fmaf(float, float, float) noexcept;
extern "C" float fabsf(float) noexcept;
extern "C" float fmaxf(float, float) noexcept;
extern "C" float ldexpf(float, int) noexcept;
extern "C" float rintf(float) noexcept;
extern "C" float expf(float) noexcept;
extern "C" float exp2f(float) noexcept;
extern "C" float log2f(float) noexcept;
extern "C" float powf(float, float) noexcept;
extern "C" float ceilf(float) noexcept;
extern "C" float floorf(float) noexcept;
extern "C" float erff(float) noexcept;
inline float rsqrtf(float value) { return 1.f / sqrtf(value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __saturatef(float value) { return value > 0 ? (value < 1 ? value : 1) : 0; }
inline float __fadd_rn(float a, float b) { return a + b; }

inline int __float2int_rz(float value) {
  if (value != value) return 0;
  return value >= 0x1p31f ? 0x7fffffff : value < -0x1p31f ? -0x7fffffff - 1 : int(value);
}
inline int __float2int_rn(float value) { return __float2int_rz(rintf(value)); }

namespace fx_fusion {

inline float half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

inline u32 pack_halves(float low, float high) {
  const auto round = [](float value) { return u32(__builtin_bit_cast(u16, _Float16(value))); };
  return round(low) | round(high) << 16;
}

inline u32 pack_bfloats(float low, float high) {
  const auto round = [](float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

inline u32 pack_int8(const int* values) {
  u32 word = 0;
  for (int i = 0; i < 4; ++i) {
    word |= u32((values[i] < -128 ? -128 : values[i] > 127 ? 127 : values[i]) & 0xff) << 8 * i;
  }
  return word;
}

inline float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }
inline float min_or_nan(float a, float b) { return a != a || a < b ? a : b; }

// In both formats the bits of magnitudes sort as they do. The signs are those that a GPU gives.
inline u32 larger_halves(u32 a, u32 b) {
  const auto larger = [&](u32 mask) { return (a & mask) > (b & mask) ? a & mask : b & mask; };
  return larger(0x7fff0000u) | larger(0x7fffu) | ((a ^ b) & 0x80008000u);
}

inline u32 larger_bfloats(u32 a, u32 b) { return larger_halves(a, b); }

inline float flushed(float value) { return fabsf(value) < 0x1p-126f ? 0.f * value : value; }
inline float quick_exp2(float value) { return flushed(exp2f(value)); }
inline float quick_reciprocal(float value) { return flushed(1.f / flushed(value)); }

inline void wait_for_earlier_kernels() {}
inline void let_next_kernel_start() {}

struct alignas(16) Vector {
  u32 words[4];
};

inline void load_now(const void* from, u32* words) {
  const Vector vector = *static_cast<const Vector*>(from);
  for (int i = 0; i < 4; ++i) words[i] = vector.words[i];
}

inline void load_once(const void* from, u32* words) { load_now(from, words); }

inline char* opaque(char* address) { return address; }

// Reads, so that the sanitizer checks the address.
inline void prefetch_line(const void* from) { (void)*static_cast<const volatile char*>(from); }

template <int kBytes>
inline void store_once(void* to, const u32* words) {
  if constexpr (kBytes == 8) {
    *static_cast<unsigned long*>(to) = words[0] | static_cast<unsigned long>(words[1]) << 32;
  } else {
    *static_cast<Vector*>(to) = {words[0], words[1], words[2], words[3]};
  }
}

}  // namespace fx_fusion

// A kernel behind one signature. The generated file lists them all in `kernels`.
struct Kernel {
  void (*run)(const void* words);
  unsigned long parameter_bytes;
};
extern const Kernel kernels[];

template <auto kFunction, class Parameter>
constexpr Kernel entry(void (*)(Parameter)) {
  return {[](const void* words) { kFunction(*static_cast<const Parameter*>(words)); },
          sizeof(Parameter)};
}
