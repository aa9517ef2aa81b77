#pragma once

#include "moe/cuda/links.cuh"

// The protocol for a call with few tokens, whose time goes to kernel boundaries and signalling rather than to rows.
// One kernel runs both phases, and records both at once. If the rows to send are few, one block sends them all and
// signals at once, with no count of finished blocks. The messages, flags and credits are those of peer_sync.h, so each
// rank chooses for itself, and a peer cannot tell. A call that exposes its rows has as little to send, and runs so too.
// Most rank-major calls take the kernels of rank_major_call.cuh instead.
//
// Each block first sends shares of the rows, and then takes part in the receive phase. The receive phase waits for
// peers, which wait for this rank's flag. So no share may belong to a block that has yet to start: blocks take shares
// from a counter until none is left.
//
// Why a peer on another GPU that sees the flag sees the whole message:
//
// 1. A block's workers reach kShareSent after the last store of a share, and its link threads go on from that
//    barrier. This orders those stores before all that the link threads do next.
// 2. If that is the only share, each link thread issues a system-scope fence and stores its peer's flag. A fence
//    is cumulative, so it releases the stores of 1.
// 3. Otherwise its link warp counts the share in sent_shares, with acquire-release semantics. The block that completes
//    the count has thus acquired the stores of all others, and its fence releases those too.
// 4. The peer loads the flag with system-scope acquire semantics before it reads the message.
//
// All blocks agree on the outcome of the wait for a credit, so either every share or none is written to a peer. And no
// block receives before it has completed the count itself or has acquired it. So this rank's own message is
// complete by then, and every input has been read before an output, which may overlap it, is written.
namespace tensorferry::detail::moe {

// For all workers. `taken` is in shared memory. The count of shares need not be known yet.
__device__ __forceinline__ void take_share(const Group& group, uint32_t& taken) {
  if (threadIdx.x == 0) taken = gridDim.x == 1 ? 0 : atomicAdd(&group.control->taken_shares, 1U);
  sync_workers();
}

// For all workers, after take_share(). Calls `send(share, is_first)` for each share that the block gets.
template <class Send>
__device__ __forceinline__ void send_shares(const Group& group, uint32_t& taken, uint32_t count, Send send) {
#pragma unroll 1
  for (bool is_first = true;; is_first = false) {
    const Share share{taken, count};
    barrier_arrive<kShareTaken>(blockDim.x);
    if (share.index >= count) return;
    send(share, is_first);
    barrier_sync<kShareSent>(blockDim.x);
    if (share.is_last()) return;
    take_share(group, taken);
  }
}

// For the link threads. Returns when all shares have been sent. The block that completes them calls `finish_message`,
// and signals the peers.
template <class Finish = Nothing>
__device__ __forceinline__ void complete_send_phase(const Group& group, const uint32_t& taken, uint32_t count,
                                                    const PeerSync<Device>& sync, Finish finish_message = {}) {
  uint32_t* sent = &group.control->sent_shares;
  const bool any_signals = __ballot_sync(kAllLanes, sync.has_signals(group)) != 0;
  Share share{0, count};
  bool completes = false;
#pragma unroll 1
  do {
    barrier_sync<kShareTaken>(blockDim.x);
    share.index = taken;
    if (share.index >= share.count) break;
    barrier_sync<kShareSent>(blockDim.x);
    const bool counts = share.count > 1 && lane_index() == 0;
    completes = share.count == 1 ||
                __ballot_sync(kAllLanes, counts && count_ordered_arrival(sent, ~0U) + 1 == share.count) != 0;
    __syncwarp();
    if (completes) finish_message();
    if (completes && any_signals) sync.signal();
  } while (!share.is_last());

  if (!completes) {
    while (Device::load_acquire(sent) != share.count) spin();
  } else if (share.count == 1 && gridDim.x > 1) {
    if (!any_signals) flush_writes();
    if (lane_index() == 0) Device::store(sent, 1U);
  }
}

// For the link threads that record the call. All blocks have left the send phase by then.
__device__ __forceinline__ void reset_shares(const Group& group) {
  if (lane_index() == 0) group.control->sent_shares = group.control->taken_shares = 0;
}

}  // namespace tensorferry::detail::moe
