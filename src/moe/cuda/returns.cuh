#pragma once

#include "moe/cuda/wait_kernel.cuh"
#include "moe/protocol/combine.h"

// What the kernels share that work through the returns which this rank owes: a combine's send phase, and the receive
// phase of a repeated dispatch.
namespace tensorferry::detail::moe {

// One return, as the experts' rank knows it.
struct Return {
  const SourceRow* source_rows = nullptr;
  std::byte* row = nullptr;  // In the message; null if there is none.
  uint32_t rank = 0;
};

// For all workers. Waits for the link warp, and gives the number of returns.
__device__ __forceinline__ uint32_t await_returns(const Group& group, const PeerRows* peers) {
  barrier_sync<kPeersSynced>(blockDim.x);
  return peers[group.ranks].first;
}

__device__ __forceinline__ Return find_return(const Phase& phase, const PeerRows* peers, uint32_t item) {
  const uint32_t rank = rank_holding(peers, phase.group.ranks, item);
  const uint32_t row = item - peers[rank].first;
  std::byte* message = peers[rank].message;
  return {source_rows_of(phase.geometry, phase.routing, rank, row),
          message == nullptr ? nullptr : message + phase.geometry.offset_of(row), rank};
}

// For whole warps. False if all of a combine's rows are read in place. A large group is not searched.
__device__ __forceinline__ bool any_may_travel(const Group& group, const PeerRows* peers) {
  const bool travels = has_peer(group) && !peers[lane_index()].is_exposed(group) && rows_from(peers, lane_index()) != 0;
  return __ballot_sync(kAllLanes, travels) != 0 || group.ranks > kWarp;
}

// These three are for all workers.
__device__ __forceinline__ void carry_weights(const Combine& phase, const PeerRows* peers, Share share) {
  const uint32_t each = phase.geometry.carried_weights;
  if (each == 0) return;
  for_each_in(share, peers[phase.group.ranks].first * each, [&](uint32_t index) {
    const Return found = find_return(phase, peers, index / each);
    carry_weight(phase, found.source_rows, index % each, found.row);
  });
}

__device__ __forceinline__ void keep_weights(const Combine& phase, Share share) {
  for_each_in(share, phase.weight_count(),
              [&](uint32_t index) { phase.routing.combine_weights[index] = phase.weights[index]; });
}

__device__ __forceinline__ void finish_sending(const Combine& phase, const PeerRows* peers) {
  carry_weights(phase, peers, share_of_block());
  barrier_arrive<kRowsMoved>(blockDim.x);
  keep_weights(phase, share_of_block());  // No peer needs them, so this runs while the link threads signal.
}

}  // namespace tensorferry::detail::moe
