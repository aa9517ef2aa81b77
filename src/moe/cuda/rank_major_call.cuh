#pragma once

#include "moe/cuda/links.cuh"

// The protocol for a whole call in the rank-major layout, where a row's place in the output depends on no other rank.
// The time of such a call goes to signalling and to the instructions between two signals, so it does the least of both:
//
// - A share is one peer's message. The block that writes it also fences and stores that peer's flag, so no blocks are
//   counted unless a message is so long that it has several parts.
// - This rank sends itself no message. Its own rows go straight to the output while the flags are on their way.
// - The link warp polls from the start, and has worked out all that it can before the flags come.
//
// Messages, flags and credits are those of peer_sync.h, so each rank chooses for itself, and a peer cannot tell. As in
// whole_call.cuh, blocks take shares from a counter, so none belongs to a block that has yet to start.
//
// Why a peer on another GPU that sees the flag sees the whole message:
//
// 1. The workers' stores to a part come before a barrier, after which one worker goes on.
// 2. If the message has several parts, that worker counts this one with acquire-release semantics, and goes on only if
//    it is the last. It has then acquired the stores of the other parts.
// 3. It issues a system-scope fence, which is cumulative and so releases all those stores, and stores the flag.
// 4. The peer loads the flag with system-scope acquire semantics before it reads the message.
//
// Outputs are written while other blocks still read inputs, so the host chooses these kernels only if none overlap.
namespace tensorferry::detail::moe::rank_major {

// Restates as constants what the host has checked, so that the compiler drops what the shared steps do for other calls.
template <class Kind>
__device__ __forceinline__ Kind as_rank_major(Kind phase) {
  phase.geometry.layout = Layout::RankMajor;
  phase.geometry.ranks = phase.group.ranks = lesser(phase.group.ranks, kWarp);
  phase.geometry.carried_weights = 0;
  phase.scale_copy.word_stride = 1;
  phase.bypass = true;
  phase.has_wait_kernel = false;
  return phase;
}

// Into how many parts to cut messages of up to so many rows. One block writes two sooner than two can agree that they
// have.
__device__ __forceinline__ uint32_t count_parts(const Group& group, uint32_t rows) {
  if (rows <= 2) return 1;
  return lesser(divide_up(rows, 2U), greater(divide_small(gridDim.x, greater(group.ranks - 1, 1U)), 1U));
}

// What the link warp tells the workers before they send.
struct Outgoing {
  std::array<std::byte*, kWarp> messages;
  std::array<OwedSignals, kWarp> signals;
  uint32_t parts;  // Of every message.
  uint32_t taken_share;

  // For the whole link warp, with the most rows that each lane's peer may get.
  __device__ void plan(const Group& group, const PeerSync<Device>& sync, uint32_t rows) {
    const uint32_t most_rows = __reduce_max_sync(kAllLanes, rows);
    if (lane_index() == 0) parts = count_parts(group, most_rows);
    messages[lane_index()] = sync.message();
    signals[lane_index()] = sync.owed();
  }

  // For all workers, which see the share after their next barrier.
  __device__ void take_share(const Group& group) {
    if (threadIdx.x == kWarp) taken_share = group.ranks == 1 ? 0 : atomicAdd(&group.control->taken_shares, 1U);
  }
};

// For all workers. Calls `write(peer, message, part)` for each share that the block gets, and signals that peer.
// `message` is null for a peer that has no part in the call.
template <class Write>
__device__ __forceinline__ void send_messages(const Group& group, Outgoing& outgoing, Write write) {
  const uint32_t parts = outgoing.parts;
  const uint32_t peers = group.ranks - 1;
#pragma unroll 1
  for (uint32_t share = outgoing.taken_share; share < peers * parts; share = outgoing.taken_share) {
    const uint32_t part = share < peers ? 0 : divide_small(share, peers);
    const uint32_t other = share - part * peers;
    const uint32_t peer = other < group.rank ? other : other + 1;
    std::byte* message = outgoing.messages[peer];
    write(peer, message, Share{part, parts});
    sync_workers();
    if (threadIdx.x == 0 && message != nullptr &&
        (parts == 1 || count_ordered_arrival(&group.control->sent_parts[peer], parts - 1) == parts - 1)) {
      outgoing.signals[peer].store<Device>();
    }
    if (share + 1 == peers * parts) return;
    outgoing.take_share(group);
    sync_workers();
  }
}

// This warp's share of the work of a whole grid. Neighbours are in different blocks, so that a few rows use many SMs.
// Rows start at a block's last warp and all else at its first, so that neither waits for the other.
__device__ __forceinline__ Share warp_among_rows() {
  const uint32_t warps = worker_count() / kWarp;
  return {(warps - 1 - threadIdx.x / kWarp) * gridDim.x + blockIdx.x, warps * gridDim.x};
}

// For the link threads that record the call. All blocks have passed kShareSent by then.
__device__ __forceinline__ void reset_taken_shares(const Group& group) {
  if (lane_index() == 0) group.control->taken_shares = 0;
}

}  // namespace tensorferry::detail::moe::rank_major
