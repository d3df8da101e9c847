// Shares one launch among several tasks, such as the Q and K of two streams.
//
// The grid is cut into rounds, and each task has its share of the blocks of every round. Tasks
// therefore advance together, and a table that Q brought into L2 is still there for K.
#pragma once

#include "core/operand.cuh"

namespace fx_fusion {

// The blocks that make up `resident` threads on an SM. If that is negative, the compiler chooses.
// Blackwell's code needs more registers than either would leave.
__device__ constexpr int blocks_for(int resident, int threads) {
#if __CUDA_ARCH__ < 1000
  if (resident < 0) return 0;
  if (resident > threads) return resident / threads;
#endif
  return 1;
}

// `shares` holds two words for each task: its blocks in one round, and its blocks in all.
template <class Task, class... Others>
__device__ __forceinline__ void run_share(const i64* words, const i64* shares, u32 round, u32 at) {
  const u32 share = u32(shares[0]);
  if (at < share) {
    const u32 block = round * share + at;
    if (block < u32(shares[1])) Task::run(words, block);
  } else if constexpr (sizeof...(Others) > 0) {
    run_share<Others...>(words, shares + 2, round, at - share);
  }
}

// At word kAt is the number of blocks in a round, as a divisor, and the shares follow it.
template <int kAt, class... Tasks>
__device__ __forceinline__ void run_tasks(const i64* words) {
  if constexpr (sizeof...(Tasks) == 1) {
    (Tasks::run(words, blockIdx.x), ...);
  } else {
    const Division round(blockIdx.x, words + kAt);
    run_share<Tasks...>(words, words + kAt + 3, round.quotient, round.remainder);
  }
}

}  // namespace fx_fusion
