#pragma once

#include "moe/cuda/launch.h"
#include "moe/cuda/ptx.cuh"
#include "moe/protocol/halves.h"

// How the blocks of a half divide their work, wait and finish. No block waits for another, so a grid needs no
// guarantee that it is resident.
#define TENSORFERRY_KERNEL(name, Arguments)                                                \
  extern "C" __global__ void __launch_bounds__(tensorferry::detail::moe::kBlockThreads, 1) \
      name(const __grid_constant__ Arguments half)

namespace tensorferry::detail::moe {

inline constexpr uint32_t kWarp = 32;
inline constexpr uint32_t kAllLanes = ~0U;

__device__ __forceinline__ uint32_t lane_index() { return threadIdx.x % kWarp; }

struct Span {
  uint32_t begin;
  uint32_t end;
};

// The first blocks take one item more than the others.
__device__ __forceinline__ Span share_of_block(uint32_t items) {
  const uint32_t each = items / gridDim.x;
  const uint32_t extra = items - each * gridDim.x;
  const uint32_t begin = blockIdx.x * each + lesser(blockIdx.x, extra);
  return {begin, begin + each + (blockIdx.x < extra ? 1 : 0)};
}

// A chunk gives each row 1 << bits neighbouring threads.
struct Chunk {
  uint32_t bits;

  __device__ uint32_t most_rows() const { return lesser(kChunkChoices >> bits, kChunkRows); }
  __device__ uint32_t row() const { return threadIdx.x >> bits; }
  __device__ uint32_t k() const { return threadIdx.x & ((1U << bits) - 1); }
};

// For the thread whose index is the peer's rank.
__device__ __forceinline__ std::byte* await(const Group& group, Turn<Device> turn) {
  while (!turn.poll(group, threadIdx.x)) back_off();
  return turn.message();
}

// True in the threads that finish the half, one for each rank: those of the block that ends last.
__device__ __forceinline__ bool finishes_half(const Group& group) {
  __shared__ bool is_last;
  __syncthreads();
  if (gridDim.x > 1) {
    if (threadIdx.x == 0) is_last = count_arrival(&group.control->finished_blocks, gridDim.x - 1) == gridDim.x - 1;
    __syncthreads();
    if (!is_last) return false;
  }
  return threadIdx.x < group.ranks;
}

// For one whole warp. Replaces `count` values by the sums of those before them, and appends the total.
__device__ __forceinline__ void sum_before_each(uint32_t* values, uint32_t count) {
  uint32_t carried = 0;
  for (uint32_t first = 0; first <= count; first += kWarp) {
    const uint32_t index = first + lane_index();
    const uint32_t own = index < count ? values[index] : 0;
    uint32_t sum = own;
#pragma unroll
    for (uint32_t distance = 1; distance < kWarp; distance *= 2) {
      const uint32_t lower = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane_index() >= distance) sum += lower;
    }
    if (index <= count) values[index] = carried + sum - own;
    carried += __shfl_sync(kAllLanes, sum, kWarp - 1);
  }
}

// The rank whose rows hold `item`, given what sum_before_each made of their counts.
__device__ __forceinline__ uint32_t rank_holding(const uint32_t* firsts, uint32_t ranks, uint32_t item) {
  uint32_t rank = 0;
#pragma unroll
  for (uint32_t step = kMaxRanks / 2; step > 0; step /= 2) {
    if (rank + step < ranks && firsts[rank + step] <= item) rank += step;
  }
  return rank;
}

}  // namespace tensorferry::detail::moe
