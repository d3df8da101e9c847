// Tensors as the kernels see them. A kernel's one parameter is an array of 64-bit words, and an
// operand is a type that knows which words are its own.
#pragma once

#include "core/packed.cuh"

namespace fx_fusion {

template <int kCount>
struct Arguments {
  i64 words[kCount];
};

// Divides a number below 2³¹ by a multiplication and a shift, which follow the divisor's own word.
struct Division {
  u32 quotient, remainder;

  __device__ __forceinline__ Division(u32 number, const i64* divisor) {
    const u32 high = u32(static_cast<unsigned long long>(number) * u32(divisor[1]) >> 32);
    quotient = (high + number) >> u32(divisor[2]);
    remainder = number - quotient * u32(divisor[0]);
  }
};

// Stands for a part that a site does not have.
struct Absent {
  using Type = boolean;  // lets a kernel declare registers for it, which it then never uses
};

template <class T>
constexpr bool kPresent = true;
template <>
constexpr bool kPresent<Absent> = false;

// The leading indices of a row. A thread holds several rows that differ in `item` only.
struct Row {
  const i64* words;
  u32 first, second, item;
  u32 outer = 0;  // in front of the others, for tensors of five dimensions
};

// A float that arrives by value.
template <int kAt>
struct Scalar {
  static __device__ __forceinline__ float value(const Row& row) {
    return __uint_as_float(u32(row.words[kAt]));
  }
};

// A strided tensor. Word kPointer is its address. From kAt on come an offset, three row strides,
// the column stride and any outer stride, all in bytes. Every row starts at a multiple of kAlign.
// Dimensions in front of the last kRank are broadcast. With kBlockLoops, a whole block takes rows
// in turn.
template <class T, int kPointer, int kAt, int kRank, int kAlign, bool kDense, bool kVariesByItem,
          bool kBlockLoops>
struct Operand {
  using Type = T;
  static constexpr bool kVaries = kVariesByItem;

  static __device__ __forceinline__ char* address(const Row& row) {
    const i64* at = row.words + kAt;
    i64 offset = at[0];
    if constexpr (kRank >= 5) offset += row.outer * at[5];
    if constexpr (kRank >= 4) offset += row.first * at[1];
    if constexpr (kRank >= 3) offset += row.second * at[2];
    if constexpr (kVaries) offset += row.item * at[3];
    char* start = reinterpret_cast<char*>(row.words[kPointer]) + offset;
    // Keeps this sum in uniform registers. The compiler would mix each thread's columns into it.
    if constexpr (kBlockLoops) start = opaque(start);
    return start;
  }

  // From the first row, in bytes.
  static __device__ __forceinline__ i64 distance(const Row& row) {
    return address(row) - address({row.words});
  }

  static __device__ __forceinline__ i64 step(const Row& row) {
    return kDense ? T::kBytes : row.words[kAt + 4];
  }

  template <int N>
  static constexpr int kWidth = !kDense ? T::kBytes
                                : kAlign < N * T::kBytes ? kAlign
                                                         : N * T::kBytes;

  // `column` is a multiple of N.
  template <int N, Role kRole = Role::table>
  static __device__ __forceinline__ Packed<T, N> load(const Row& row, int column) {
    Packed<T, N> packed;
    const char* from = address(row) + column * step(row);
    packed.template read<kWidth<N>, kRole>(from, kDense ? kWidth<N> : step(row));
    return packed;
  }

  static __device__ __forceinline__ void prefetch(const Row& row, int column) {
    prefetch_line(address(row) + column * step(row));
  }

  template <int N, Role kRole>
  static __device__ __forceinline__ void store(const Row& row, int column, Packed<T, N> packed) {
    char* to = address(row) + column * step(row);
    packed.template write<kWidth<N>, kRole>(to, kDense ? kWidth<N> : step(row));
  }

  template <int N>
  static __device__ __forceinline__ void unpack(float (&values)[N], const Packed<T, N>& packed,
                                                const Row&, int) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = packed[i];
  }

  static __device__ __forceinline__ float value(const Row& row) { return load<1>(row, 0)[0]; }

  template <int N>
  static __device__ __forceinline__ void add_to(float (&sum)[N], const Row& row, int column) {
    const auto packed = load<N>(row, column);
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += packed[i];
  }
};

// An operand with one value for a whole row.
template <class Tensor>
struct PerRow {
  static constexpr bool kVaries = Tensor::kVaries;

  template <int N>
  static __device__ __forceinline__ void add_to(float (&sum)[N], const Row& row, int) {
    const float value = Tensor::value(row);
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += value;
  }
};

// An operand with one value for each kGroup neighbouring columns.
template <int kGroup, class Tensor>
struct PerGroup {
  static constexpr bool kVaries = Tensor::kVaries;

  template <int N>
  static __device__ __forceinline__ void add_to(float (&sum)[N], const Row& row, int column) {
    constexpr int kAlike = kGroup % N == 0 ? N : kGroup % 4 == 0 ? 4 : kGroup % 2 == 0 ? 2 : 1;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sum[i] += Tensor::template load<1>(row, u32(column + i / kAlike * kAlike) / kGroup)[0];
    }
  }
};

template <class Mask, class Chosen, class Otherwise>
struct Choice {
  static constexpr bool kVaries = Mask::kVaries || Chosen::kVaries || Otherwise::kVaries;

  template <int N>
  static __device__ __forceinline__ void add_to(float (&sum)[N], const Row& row, int column) {
    if (*Mask::address(row)) {
      Chosen::add_to(sum, row, column);
    } else {
      Otherwise::add_to(sum, row, column);
    }
  }
};

// constant + sum(terms), or the tanh of that.
template <class Constant, bool kTanh, class... Terms>
struct Coefficient {
  static constexpr bool kVaries = (Terms::kVaries || ...);

  template <int N>
  static __device__ __forceinline__ void evaluate(float (&sum)[N], const Row& row, int column) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] = -0.f;  // unlike +0, the compiler may drop this addend
    (Terms::add_to(sum, row, column), ...);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (kPresent<Constant>) sum[i] += Constant::value(row);
      if constexpr (kTanh) sum[i] = tanhf(sum[i]);
    }
  }
};

}  // namespace fx_fusion
