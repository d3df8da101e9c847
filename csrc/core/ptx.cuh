// The few instructions that need inline PTX. A host build brings its own versions.
#pragma once

namespace fx_fusion {

using i64 = long long;
using u32 = unsigned;
using u16 = unsigned short;

#ifdef __CUDACC__

__device__ __forceinline__ float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ u32 pack_halves(float low, float high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

__device__ __forceinline__ u32 pack_bfloats(float low, float high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// Each of these three packs four values, and saturates. The first two need sm_89.

__device__ __forceinline__ u32 pack_e4m3(const float* values) {
  u32 bits;
  asm("{ .reg .b16 low, high;"
      "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(bits)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return bits;
}

__device__ __forceinline__ u32 pack_e5m2(const float* values) {
  u32 bits;
  asm("{ .reg .b16 low, high;"
      "  cvt.rn.satfinite.e5m2x2.f32 low, %2, %1;"
      "  cvt.rn.satfinite.e5m2x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(bits)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return bits;
}

__device__ __forceinline__ u32 pack_int8(const int* values) {
  u32 bits;
  asm("{ .reg .b32 high;"
      "  cvt.pack.sat.s8.s32.b32 high, %4, %3, 0;"
      "  cvt.pack.sat.s8.s32.b32 %0, %2, %1, high; }"
      : "=r"(bits)
      : "r"(values[0]), "r"(values[1]), "r"(values[2]), "r"(values[3]));
  return bits;
}

__device__ __forceinline__ u16 e4m3_to_half(u16 code) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(code));
  return u16(halves);
}

__device__ __forceinline__ float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// In each half of a word, these two give the larger magnitude with any sign, or NaN.

__device__ __forceinline__ u32 larger_halves(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 860
  asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
  asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(a) : "r"(a & 0x7fff7fffu), "r"(b & 0x7fff7fffu));
#endif
  return a;
}

__device__ __forceinline__ u32 larger_bfloats(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 860
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
  asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(a) : "r"(a & 0x7fff7fffu), "r"(b & 0x7fff7fffu));
#endif
  return a;
}

// These two are one instruction each. They are good to 2 ulp, and take a subnormal for zero.

__device__ __forceinline__ float quick_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float quick_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Reads 16 bytes. As volatile statements, these are issued before the arithmetic, in one run.
__device__ __forceinline__ void load_now(const void* from, u32* words) {
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
}

// Reads 16 bytes that are needed once, and leaves the caches to the weights and tables.
__device__ __forceinline__ void load_once(const void* from, u32* words) {
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
}

// The same address, which the compiler can no longer take apart.
__device__ __forceinline__ char* opaque(char* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Brings the memory at `from` into L2, and takes no register.
__device__ __forceinline__ void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(from));
}

// Writes 8 or 16 bytes that L2 should evict first.
template <int kBytes>
__device__ __forceinline__ void store_once(void* to, const u32* words) {
  if constexpr (kBytes == 8) {
    asm volatile("st.global.cs.v2.u32 [%0], {%1, %2};" : : "l"(to), "r"(words[0]), "r"(words[1]));
  } else {
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  }
}

// The launch may begin while the kernel before it still runs.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Takes effect once every block has said so, and only on a kernel that waits in the same way.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#endif

}  // namespace fx_fusion
