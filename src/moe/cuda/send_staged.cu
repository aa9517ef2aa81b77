// Copies a send phase's staged messages to host memory, and signals each. See staging.cuh.
#include "moe/cuda/staging.cuh"

namespace tensorferry::detail::moe::send_staged {

// Each rank begins with the next one, so that they do not all send to the same rank at once.
__device__ __forceinline__ void run(const Group& group) {
  await_previous_kernel();
  uint32_t staged = 0;
#pragma unroll 1
  for (uint32_t distance = 1; distance < group.ranks; ++distance) {
    const PeerStep<Device>& step = WaitResults<Device>::of(group).steps[(group.rank + distance) % group.ranks];
    if (step.staged_for == nullptr || staged++ % gridDim.x != blockIdx.x) continue;
    const MessageCopy copy{step.sync.message(), step.staged_for, message_header(step.sync.message()).bytes};
    for (uint64_t offset = 0; offset < copy.bytes;) offset = copy_piece(copy, offset);
    barrier_sync<kAmongAll>(blockDim.x);
    if (threadIdx.x == 0) step.sync.signal();  // Its fence is cumulative, so it covers the other threads' stores.
  }
}

}  // namespace tensorferry::detail::moe::send_staged

TENSORFERRY_KERNEL(tensorferry_send_staged, tensorferry::detail::moe::Group) {
  tensorferry::detail::moe::send_staged::run(phase);
}
