#pragma once

#include "moe/cuda/block.cuh"
#include "moe/protocol/peer_sync.h"

// What a block's link threads do. Those beyond the group's ranks only keep their warp whole.
namespace tensorferry::detail::moe {

__device__ __forceinline__ uint32_t peer_of_thread(const Group& group) { return threadIdx.x - worker_count(group); }
__device__ __forceinline__ bool has_peer(const Group& group) { return peer_of_thread(group) < group.ranks; }

__device__ __forceinline__ PeerSync<Device> await(const Group& group, PeerSync<Device> sync) {
  while (!sync.poll(group)) back_off();
  return sync;
}

// The same for a whole warp. Lanes that ended their waits one by one would take turns at the loads which follow a flag,
// so they stay together for as long as flags usually take.
__device__ __forceinline__ PeerSync<Device> await_together(const Group& group, PeerSync<Device> sync) {
#pragma unroll 1
  for (uint32_t reads = 0; reads < Device::kReadsPerPoll && __ballot_sync(kAllLanes, !sync.look()) != 0; ++reads)
    spin();
  sync = await(group, sync);
  __syncwarp();
  return sync;
}

__device__ __forceinline__ void sync_links(const Group& group) {
  group.ranks > kWarp ? barrier_sync<kAmongLinks>(2 * kWarp) : __syncwarp();
}

// Lets the workers go on. The link warps meet first, since racecheck follows only one warp that arrives at a barrier.
__device__ __forceinline__ void tell_workers(const Group& group) {
  sync_links(group);
  barrier_arrive<kPeersSynced>(blockDim.x);
}

// Turns the counts that the link threads have written, one each, into what exclusive_sum makes of them.
__device__ __forceinline__ void sum_over_links(const Group& group, uint32_t* counts) {
  sync_links(group);
  if (peer_of_thread(group) < kWarp) exclusive_sum(counts, group.ranks);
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

template <class Record>
__device__ __forceinline__ void record_once(const Group& group, Record record) {
  if (arrives_last(&group.control->have_waited[peer_of_thread(group) / kWarp], count_arrival)) {
    if (has_peer(group)) record();
    flush_writes();
  }
  __syncwarp();
}

struct Nothing {
  __device__ void operator()() const {}
};

template <class Record>
__device__ __forceinline__ void record_and_allow_next(const Group& group, Record record) {
  record_once(group, record);
  // One thread's call counts for its whole block, so neither link warp may call before the other has recorded.
  sync_links(group);
  allow_next_kernel();
}

// Waits for this block's workers. True in the block that is to signal the peers, if any is owed a signal.
//
// The signal covers the rows of all blocks: a block's workers reach kRowsMoved after their last store to a message,
// its link warp then increments have_moved with acquire-release semantics, and the block that increments it last
// issues a system-scope fence before it stores the signal.
__device__ __forceinline__ bool is_last_to_send(const Group& group, const PeerSync<Device>& sync) {
  const bool any_signals = __ballot_sync(kAllLanes, sync.has_signals(group)) != 0;
  barrier_sync<kRowsMoved>(blockDim.x);
  return any_signals && arrives_last(&group.control->have_moved[peer_of_thread(group) / kWarp], count_ordered_arrival);
}

// Ends a send phase. Calls `record` once every block has finished its wait, and signals the peer once every block has
// moved its rows.
template <class Record>
__device__ __forceinline__ void record_and_signal(const Group& group, const PeerSync<Device>& sync, Record record) {
  record_and_allow_next(group, record);
  if (is_last_to_send(group, sync)) sync.signal();
}

// Ends a receive phase. Waits for this block's workers, calls `check`, and returns the credit if one is owed now.
//
// A credit must follow loads only. A worker reaches kRowsMoved after the stores that use what it has loaded, so its
// loads are complete by then. Acquire fences keep the count and the credit behind them, and unlike a release they do
// not wait for the rows that are on their way to the output.
template <class Check = Nothing>
__device__ __forceinline__ void finish_reading(const Group& group, const PeerSync<Device>& sync, bool has_read = true,
                                               Check check = {}) {
  const bool any_credits = __ballot_sync(kAllLanes, has_read && sync.has_signals(group)) != 0;
  barrier_sync<kRowsMoved>(blockDim.x);
  check();
  if (!any_credits) return;
  Device::acquire_fence();
  if (arrives_last(&group.control->have_moved[peer_of_thread(group) / kWarp], count_arrival)) sync.return_credit();
}

}  // namespace tensorferry::detail::moe
