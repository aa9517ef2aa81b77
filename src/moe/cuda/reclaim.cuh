#pragma once

#include "moe/cuda/links.cuh"
#include "moe/protocol/exposure.h"

namespace tensorferry::detail::moe {

// Waits until one peer has read what was exposed to it in these send buffers.
__device__ __forceinline__ void await_reader(const Group& group, uint32_t buffers, uint32_t peer) {
#pragma unroll 1
  for (uint32_t slot = 0; slot < group.slots; ++slot) {
    record_reclaim(group, buffers, peer, slot, await(group, sync_for_reclaim<Device>(group, buffers, peer, slot)));
  }
}

// For the link thread that has recorded a whole call. The other buffer was exposed by the previous message or an
// earlier one, so the credit that came with the peer's flag nearly always shows that it has been read.
__device__ __forceinline__ void reclaim_in_call(const Phase& phase, const PeerSync<Device>& sync) {
  if (phase.exposure.reclaims == 0 || !sync.link().shares_send_buffers() || sync.has_next_credit()) return;
  await_reader(phase.group, phase.exposure.reclaims, sync.peer());
}

}  // namespace tensorferry::detail::moe
