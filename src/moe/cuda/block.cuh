#pragma once

#include "moe/cuda/launch.h"
#include "moe/cuda/ptx.cuh"
#include "moe/protocol/halves.h"

// How the blocks of a half divide their work. No block waits for another, so a grid need not be resident.
//
// The last one or two warps of a block are its link threads, one for each rank, which take the turns with the peers.
// The other warps are its workers. A half lets the next kernel start as soon as it has recorded its turns, and the link
// threads of the next half then take theirs while the rows of this one still move. Until await_previous_kernel() a half
// reads only links, tickets, flagged messages and the routing of halves before the last, all of it round L1.
#define TENSORFERRY_KERNEL(name, Arguments)                                                \
  extern "C" __global__ void __launch_bounds__(tensorferry::detail::moe::kBlockThreads, 1) \
      name(const __grid_constant__ Arguments half)

namespace tensorferry::detail::moe {

inline constexpr uint32_t kWarpBits = 5;
inline constexpr uint32_t kWarp = 1U << kWarpBits;
inline constexpr uint32_t kAllLanes = ~0U;

__device__ __forceinline__ uint32_t lane_index() { return threadIdx.x % kWarp; }

__device__ __forceinline__ uint32_t worker_count(const Group& group) {
  return blockDim.x - round_up(group.ranks, kWarp);
}
__device__ __forceinline__ bool is_worker(const Group& group) { return threadIdx.x < worker_count(group); }

// The block's barriers.
inline constexpr uint32_t kAmongWorkers = 0;
inline constexpr uint32_t kTurnsTaken = 1;
inline constexpr uint32_t kRowsMoved = 2;
inline constexpr uint32_t kRowsPlaced = 3;
inline constexpr uint32_t kAmongLinks = 4;

__device__ __forceinline__ void meet_workers(const Group& group) { wait_at<kAmongWorkers>(worker_count(group)); }

struct Span {
  uint32_t begin;
  uint32_t end;
};

// Made early, to have its division done when the count is known.
class Sharer {
 public:
  __device__ Span share_of(uint32_t items) const {
    return {first_of(blockIdx.x, items), first_of(blockIdx.x + 1, items)};
  }

 private:
  __device__ uint32_t first_of(uint32_t block, uint32_t items) const {
    return block == gridDim.x ? items : __umulhi(items, block * step_);
  }

  uint32_t step_ = ~0U / gridDim.x + 1;
};

// Exact for numbers up to some thousands, and much quicker than an integer division.
__device__ __forceinline__ uint32_t divide_small(uint32_t value, uint32_t divisor) {
  return static_cast<uint32_t>(__fdividef(static_cast<float>(value) + 0.5F, static_cast<float>(divisor)));
}

// A chunk gives each row 1 << bits neighbouring threads.
struct Chunk {
  uint32_t bits;

  __device__ uint32_t most_rows() const { return lesser(kChunkChoices >> bits, kChunkRows); }
  __device__ uint32_t row() const { return threadIdx.x >> bits; }
  __device__ uint32_t k() const { return threadIdx.x & ((1U << bits) - 1); }

  // For whole warps. Gives a bit for each k of the row, and perhaps higher bits for later rows.
  __device__ uint32_t vote(bool yes) const { return __ballot_sync(kAllLanes, yes) >> (lane_index() - k()); }
};

__device__ __forceinline__ uint32_t bits_below(uint32_t index) { return (1U << index) - 1; }

// For whole warps. The sum over this lane and the lower ones, in groups of 1 << bits lanes.
__device__ __forceinline__ uint32_t sum_so_far(uint32_t value, uint32_t bits = kWarpBits) {
  for (uint32_t distance = 1; distance >> bits == 0; distance *= 2) {
    const uint32_t lower = __shfl_up_sync(kAllLanes, value, distance);
    if ((lane_index() & bits_below(bits)) >= distance) value += lower;
  }
  return value;
}

// For one whole warp. Writes the sum of the values before each of `count`, and then their total.
template <class ValueAt>
__device__ __forceinline__ void sum_before_each(uint32_t* sums, uint32_t count, ValueAt value_at) {
  uint32_t carried = 0;
  for (uint32_t first = 0; first <= count; first += kWarp) {
    const uint32_t index = first + lane_index();
    const uint32_t own = value_at(index);
    const uint32_t sum = carried + sum_so_far(own);
    if (index <= count) sums[index] = sum - own;
    carried = __shfl_sync(kAllLanes, sum, kWarp - 1);
  }
}

__device__ __forceinline__ void sum_before_each(uint32_t* values, uint32_t count) {
  sum_before_each(values, count, [=](uint32_t index) { return index < count ? values[index] : 0; });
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
