#pragma once

#include "moe/cuda/block.cuh"
#include "moe/protocol/turn.h"

// What a block's link threads do. Those beyond the group's ranks only keep their warp whole.
namespace tensorferry::detail::moe {

__device__ __forceinline__ uint32_t peer_of_thread(const Group& group) { return threadIdx.x - worker_count(group); }
__device__ __forceinline__ bool has_peer(const Group& group) { return peer_of_thread(group) < group.ranks; }

__device__ __forceinline__ Turn<Device> await(const Group& group, Turn<Device> turn) {
  while (!turn.poll(group)) back_off();
  return turn;
}

// True in the block that comes last.
template <class Count>
__device__ __forceinline__ bool arrives_last(uint32_t* counter, Count count) {
  if (gridDim.x == 1) return true;
  __syncwarp();
  const bool is_last =
      __ballot_sync(kAllLanes, lane_index() == 0 && count(counter, gridDim.x - 1) == gridDim.x - 1) != 0;
  __syncwarp();
  return is_last;
}

// Records the turn once every block has taken it, and signals the peer once every block has moved its rows.
template <class Record>
__device__ __forceinline__ void conclude(const Group& group, const Turn<Device>& turn, bool signals, Record record) {
  const uint32_t warp = peer_of_thread(group) / kWarp;
  if (arrives_last(&group.control->have_waited[warp], count_arrival)) {
    if (has_peer(group)) record();
    flush_writes();
  }
  __syncwarp();
  if (group.ranks > kWarp) wait_at<kAmongLinks>(2 * kWarp);
  admit_next_kernel();

  const bool any_signals = __ballot_sync(kAllLanes, signals && turn.has_signals(group)) != 0;
  wait_at<kRowsMoved>(blockDim.x);
  if (any_signals && arrives_last(&group.control->have_moved[warp], count_ordered_arrival)) turn.signal();
}

}  // namespace tensorferry::detail::moe
