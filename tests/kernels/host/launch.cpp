// Runs one launch, read from stdin, and writes its buffers to stdout. See `Rig.launch`.
//
// Each thread of a block is a coroutine. A warp runs alone until it meets a barrier, which is the
// schedule that a missing barrier likes least, and the order can be reversed to show a race.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cuda_on_host.h"

using fx_fusion::i64;

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kStackBytes = 64 << 10;

enum class State { at_shuffle, at_barrier, done };

struct Thread {
  ucontext_t context;
  State state;
  const void* waits_at;
  float offered, published;
};

Thread threads[kMostThreads];
char stacks[kMostThreads][kStackBytes];
ucontext_t scheduler;
Kernel kernel;
std::vector<i64> words;
bool backwards;

void require(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "block %u: %s\n", blockIdx.x, fault);
  std::exit(1);
}

unsigned in_order(unsigned index, unsigned count) { return backwards ? count - 1 - index : index; }

void pause_thread(State state, const void* at) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state;
  thread.waits_at = at;
  swapcontext(&thread.context, &scheduler);
}

void thread_main() {
  kernel.run(words.data());
  pause_thread(State::done, nullptr);
}

bool together(const Thread* first, unsigned count) {
  for (unsigned i = 1; i < count; ++i) {
    if (first[i].state != first->state || first[i].waits_at != first->waits_at) return false;
  }
  return true;
}

void run_warp(unsigned warp) {
  Thread* lanes = threads + warp * kWarp;
  do {
    for (unsigned i = 0; i < kWarp; ++i) {
      threadIdx.x = warp * kWarp + in_order(i, kWarp);
      swapcontext(&scheduler, &threads[threadIdx.x].context);
    }
    require(together(lanes, kWarp), "only part of a warp reached a shuffle or a barrier");
    for (unsigned i = 0; i < kWarp; ++i) lanes[i].published = lanes[i].offered;
  } while (lanes->state == State::at_shuffle);
}

void run_block() {
  for (unsigned i = 0; i < blockDim.x; ++i) {
    ucontext_t& context = threads[i].context;
    getcontext(&context);
    context.uc_stack = {stacks[i], 0, kStackBytes};
    makecontext(&context, thread_main, 0);
    context.uc_stack = {};  // or the sanitizer forgets the stack's red zones at every switch
  }
  const unsigned warps = blockDim.x / kWarp;
  do {
    for (unsigned i = 0; i < warps; ++i) run_warp(in_order(i, warps));
    require(together(threads, blockDim.x), "only part of a block reached a barrier");
  } while (threads->state == State::at_barrier);
}

void read_bytes(void* to, i64 count) {
  require(i64(std::fread(to, 1, count, stdin)) == count, "the request is cut short");
}

i64 read_number() {
  i64 number;
  read_bytes(&number, sizeof number);
  return number;
}

struct Buffer {
  char* data;
  i64 bytes;
};

// The buffer starts `skew` bytes past a 16-byte boundary, and its allocation ends where it does.
Buffer read_buffer() {
  const i64 skew = read_number(), bytes = read_number();
  void* allocation;
  require(posix_memalign(&allocation, 16, skew + bytes) == 0, "out of memory");
  const Buffer buffer = {static_cast<char*>(allocation) + skew, bytes};
  read_bytes(buffer.data, bytes);
  return buffer;
}

}  // namespace

void __syncthreads() { pause_thread(State::at_barrier, __builtin_return_address(0)); }

static float shuffle(unsigned mask, float value, unsigned lane, const void* caller) {
  require(mask == 0xffffffffu, "expected a shuffle of a whole warp");
  threads[threadIdx.x].offered = value;
  pause_thread(State::at_shuffle, caller);
  return threads[threadIdx.x / kWarp * kWarp + lane % kWarp].published;
}

float __shfl_sync(unsigned mask, float value, int lane) {
  return shuffle(mask, value, lane, __builtin_return_address(0));
}

float __shfl_xor_sync(unsigned mask, float value, int distance) {
  require(unsigned(distance) < kWarp, "expected a shuffle within one warp");
  return shuffle(mask, value, threadIdx.x ^ distance, __builtin_return_address(0));
}

unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  shuffle(mask, __uint_as_float(value), 0, __builtin_return_address(0));
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    const unsigned other = __float_as_uint(threads[threadIdx.x / kWarp * kWarp + lane].published);
    if (other > value) value = other;
  }
  return value;
}

int main() {
  kernel = kernels[read_number()];
  backwards = read_number();
  gridDim.x = read_number();
  blockDim.x = read_number();
  require(gridDim.x > 0, "the driver refuses an empty grid");
  require(blockDim.x > 0 && blockDim.x % kWarp == 0 && blockDim.x <= kMostThreads, "bad block size");

  words.resize(read_number());
  require(words.size() * sizeof(i64) == kernel.parameter_bytes, "the words do not fit the kernel");
  for (i64& word : words) word = read_number();
  std::vector<Buffer> buffers(read_number());
  for (Buffer& buffer : buffers) buffer = read_buffer();
  for (i64 slot = 0, pointers = read_number(); slot < pointers; ++slot) {
    const i64 buffer = read_number(), offset = read_number();
    words[slot] = buffer < 0 ? 0 : reinterpret_cast<i64>(buffers[buffer].data + offset);
  }

  for (unsigned i = 0; i < gridDim.x; ++i) {
    blockIdx.x = in_order(i, gridDim.x);
    run_block();
  }
  for (const Buffer& buffer : buffers) std::fwrite(buffer.data, 1, buffer.bytes, stdout);
}
