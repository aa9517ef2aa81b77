#pragma once

#include "moe/cuda/links.cuh"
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

// The link threads fill it in, with each rank's count in `rank_firsts`.
struct Returns {
  std::array<uint32_t, kMaxRanks + 1> rank_firsts;
  std::array<std::byte*, kMaxRanks> messages;
  std::array<bool, kMaxRanks> exposes;  // For a combine.

  // For the link threads, when they have filled it in.
  __device__ void publish(const Group& group) {
    sum_over_links(group, rank_firsts.data());
    tell_workers(group);
  }

  // For all workers. Waits for that, and gives the total.
  __device__ uint32_t await_counts(const Group& group) const {
    barrier_sync<kPeersSynced>(blockDim.x);
    return rank_firsts[group.ranks];
  }

  // For whole warps, once the counts are summed. False if all of a combine's rows are read in place.
  __device__ bool any_travel(const Group& group) const {
    bool travels = false;
    for (uint32_t rank = lane_index(); rank < group.ranks; rank += kWarp) {
      travels |= !exposes[rank] && rank_firsts[rank] != rank_firsts[rank + 1];
    }
    return __ballot_sync(kAllLanes, travels) != 0;
  }

  __device__ Return find(const Phase& phase, uint32_t item) const {
    const uint32_t rank = rank_holding(rank_firsts.data(), phase.group.ranks, item);
    const uint32_t row = item - rank_firsts[rank];
    std::byte* message = messages[rank];
    return {source_rows_of(phase.geometry, phase.routing, rank, row),
            message == nullptr ? nullptr : message + phase.geometry.offset_of(row), rank};
  }
};

// The link threads' part of a combine's send phase.
struct CombineLink {
  PeerSync<Device> sync;
  DispatchRecord dispatch;

  // Returns when the previous kernel has ended.
  __device__ CombineLink(const Combine& phase, Returns& returns, bool is_whole_call = false) {
    if (const uint32_t peer = peer_of_thread(phase.group); has_peer(phase.group)) {
      dispatch = dispatch_record_for<Device>(phase, peer);
      sync = sync_for_send<Device>(phase, peer, dispatch);
      returns.exposes[peer] = exposes_to(phase, sync.link());
      sync = await(phase.group, is_whole_call ? sync.recorded_later() : sync);
      returns.messages[peer] = sync.message();
      returns.rank_firsts[peer] = rows_to_write(phase, sync, dispatch);
    }
    returns.publish(phase.group);
    await_previous_kernel();
  }

  __device__ void write_header(const Combine& phase) const {
    if (sync.message() != nullptr) message_header(sync.message()) = combine_header(phase, sync, dispatch);
  }

  __device__ void record(const Combine& phase) const {
    write_header(phase);
    record_send(phase, sync, dispatch);
  }
};

// These three are for all workers.
__device__ __forceinline__ void carry_weights(const Combine& phase, const Returns& returns, Share share) {
  const uint32_t each = phase.geometry.carried_weights;
  if (each == 0) return;
  for_each_in(share, phase.group, returns.rank_firsts[phase.group.ranks] * each, [&](uint32_t index) {
    const Return found = returns.find(phase, index / each);
    carry_weight(phase, found.source_rows, index % each, found.row);
  });
}

__device__ __forceinline__ void keep_weights(const Combine& phase, Share share) {
  for_each_in(share, phase.group, phase.weight_count(),
              [&](uint32_t index) { phase.routing.combine_weights[index] = phase.weights[index]; });
}

__device__ __forceinline__ void finish_sending(const Combine& phase, const Returns& returns) {
  carry_weights(phase, returns, share_of_block());
  barrier_arrive<kRowsMoved>(blockDim.x);
  keep_weights(phase, share_of_block());  // No peer needs them, so this runs while the link threads signal.
}

}  // namespace tensorferry::detail::moe
