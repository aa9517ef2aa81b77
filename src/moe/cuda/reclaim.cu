// Waits until peers have read what was exposed in a send buffer. It runs in one warp, with a lane for every 32nd rank.
//
// The credits have nearly always come already. Then no link changes, and the kernel writes nothing that the next one
// reads early. So it lets that one start at once, as if it followed the previous kernel directly. See block.cuh.
#include "moe/cuda/reclaim.cuh"

namespace tensorferry::detail::moe::reclaim {

template <class Visit>
__device__ __forceinline__ void for_each_slot(const Group& group, Visit visit) {
#pragma unroll 1
  for (uint32_t peer = lane_index(); peer < group.ranks; peer += kWarp) {
#pragma unroll
    for (uint32_t slot = 0; slot < kMaxBufferSlots; ++slot) {
      if (slot < group.slots) visit(peer, slot);
    }
  }
}

__device__ __forceinline__ void run(const Reclaim& reclaim) {
  const Group& group = reclaim.group;
  bool must_wait = false;
  for_each_slot(group, [&](uint32_t peer, uint32_t slot) {
    must_wait |= !sync_for_reclaim<Device>(group, reclaim.buffers_for(peer), peer, slot).is_signalled();
  });
  if (__ballot_sync(kAllLanes, must_wait) == 0) {
    allow_next_kernel();
    await_previous_kernel();
    return for_each_slot(group, [&](uint32_t peer, uint32_t slot) {
      record_reclaim<Device>(group, reclaim.buffers_for(peer), peer, slot, {});
    });
  }
  await_previous_kernel();
#pragma unroll 1
  for (uint32_t peer = lane_index(); peer < group.ranks; peer += kWarp)
    await_reader(group, reclaim.buffers_for(peer), peer);
  flush_writes();  // As a command does.
}

}  // namespace tensorferry::detail::moe::reclaim

TENSORFERRY_KERNEL(tensorferry_reclaim, tensorferry::detail::moe::Reclaim) {
  tensorferry::detail::moe::reclaim::run(phase);
}
