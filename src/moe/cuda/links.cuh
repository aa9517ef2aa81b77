#pragma once

#include "moe/cuda/block.cuh"
#include "moe/protocol/peer_step.h"

// What a block's link warp does. Its lanes beyond the group's ranks only keep it whole.
namespace tensorferry::detail::moe {

static_assert(kMostRanksOfLinkWarp == kWarp);

// In shared memory. The link warp fills it in for the workers.
using BlockPeers = std::array<PeerRows, kWarp + 1>;

__device__ __forceinline__ bool has_peer(const Group& group) { return lane_index() < group.ranks; }

template <class Waits, class Kind>
__device__ __forceinline__ PeerStep<Device> begin_step(const Kind& phase) {
  return has_peer(phase.group) ? Waits::template begin<Device>(phase, lane_index()) : PeerStep<Device>{};
}

__device__ __forceinline__ PeerSync<Device> await(const Group& group, PeerSync<Device> sync) {
  while (!sync.poll(group)) back_off();
  return sync;
}

// For a whole warp. Lanes that ended their waits one by one would take turns at the loads which follow a flag, so they
// stay together for as long as flags usually take.
__device__ __forceinline__ void look_together(PeerSync<Device>& sync) {
#pragma unroll 1
  for (uint32_t reads = 0; reads < Device::kReadsPerPoll && __ballot_sync(kAllLanes, !sync.look()) != 0; ++reads)
    spin();
}

__device__ __forceinline__ PeerSync<Device> await_together(const Group& group, PeerSync<Device> sync) {
  look_together(sync);
  sync = await(group, sync);
  __syncwarp();
  return sync;
}

__device__ __forceinline__ void tell_workers() {
  __syncwarp();
  barrier_arrive<kPeersSynced>(blockDim.x);
}

// For after the wait. Lets the workers go on, and returns when the previous kernel has ended.
template <class Waits, class Kind>
__device__ __forceinline__ void describe_peers(const Kind& phase, PeerStep<Device>& step, BlockPeers& peers) {
  PeerRows rows = has_peer(phase.group) ? Waits::describe(phase, step) : PeerRows{};
  if constexpr (Waits::kCountsRows) {
    // The workers wait for each step of this sum, so it covers only the ranks and the total behind them.
    __syncwarp();
    const uint32_t end = inclusive_sum(rows.first, lesser(bit_width(phase.group.ranks), kWarpBits));
    rows.first = end - rows.first;
    if (lane_index() == kWarp - 1) peers[kWarp].first = end;
  }
  peers[lane_index()] = rows;
  tell_workers();
  await_previous_kernel();
}

// The link warp's part of a send phase, until the workers know where to write.
template <class Waits, class Kind>
__device__ __forceinline__ PeerStep<Device> await_credits(const Kind& phase, BlockPeers& peers,
                                                          bool is_whole_call = false) {
  PeerStep<Device> step = begin_step<Waits>(phase);
  step.sync = await(phase.group, is_whole_call ? step.sync.recorded_later() : step.sync);
  describe_peers<Waits>(phase, step, peers);
  return step;
}

// For the receive phase of a whole call.
__device__ __forceinline__ PeerStep<Device> step_after(const Group& group, const PeerStep<Device>& sent) {
  return {sent.sync.for_own_receive(group), sent.dispatch,
          has_peer(group) ? buffers_of<Device>(group, lane_index()) : nullptr};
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
  if (arrives_last(&group.control->have_waited, count_arrival)) {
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
  return any_signals && arrives_last(&group.control->have_moved, count_ordered_arrival);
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
  if (arrives_last(&group.control->have_moved, count_arrival)) sync.return_credit();
}

}  // namespace tensorferry::detail::moe
