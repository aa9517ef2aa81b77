// Writes nothing that the next kernel reads early, so it lets that one start at once, as a lookup does. See
// placement.cu. Its grid has an even number of blocks, and at least four.
#include "moe/protocol/summary.h"

#include "moe/cuda/block.cuh"

namespace tensorferry::detail::moe::summary {

// For a whole block, with a thread for each group. Each warp sums its own, and then adds the totals of the lower warps.
__device__ __forceinline__ void add_up(const RunningSum& sum) {
  __shared__ std::array<uint32_t, kMaxExpertsPerRank / kWarp> totals;
#pragma unroll 1
  for (uint32_t group = threadIdx.x; group - threadIdx.x < sum.groups; group += blockDim.x) {
    const uint32_t count = group < sum.groups ? sum.counts[group] : 0;
    const uint32_t within_warp = inclusive_sum(padded(sum, count));
    const uint32_t warp = group / kWarp;
    if (lane_index() == kWarp - 1) totals[warp] = within_warp;
    barrier_sync<kAmongAll>(blockDim.x);
    const uint32_t lower_warps = __reduce_add_sync(kAllLanes, lane_index() < warp ? totals[lane_index()] : 0);
    if (group < sum.groups) write_end(sum, group, lower_warps + within_warp - padded(sum, count), count);
  }
}

__device__ __forceinline__ void copy_ids(const IdCopy& copy, Share blocks) {
#pragma unroll 1
  for (uint32_t i = blocks.index * blockDim.x + threadIdx.x; i < copy.count; i += blocks.count * blockDim.x) {
    copy_id(copy, i);
  }
}

// Each of the four parts has blocks of its own, so that none waits for another's loads.
__device__ __forceinline__ void run(const Summary& summary) {
  static_assert(kMaxExpertsPerRank % kSmallBlockThreads == 0 && kMaxExpertsPerRank <= kWarp * kWarp);
  allow_next_kernel();
  await_previous_kernel();
  if (blockIdx.x < 2) return add_up(blockIdx.x == 0 ? summary.ranks : summary.experts);
  copy_ids(blockIdx.x % 2 == 0 ? summary.sent_ids : summary.received_ids, {blockIdx.x / 2 - 1, gridDim.x / 2 - 1});
}

}  // namespace tensorferry::detail::moe::summary

TENSORFERRY_KERNEL(tensorferry_summarize, tensorferry::detail::moe::Summary) {
  tensorferry::detail::moe::summary::run(phase);
}
