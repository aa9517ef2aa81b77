#pragma once

#include "moe/cuda/links.cuh"

// Through the proxy a message takes three hops: over PCIe to host memory, over the network, and over PCIe again. A
// phase that wrote or read all its messages at once would keep the network idle meanwhile. So each of the proxy's peers
// has a staging buffer in device memory, and the hops of different peers' messages overlap:
//
// - A send phase writes to the staging buffers. Another kernel then copies one message after the other to host memory,
//   and stores each one's flag at once.
// - A receive phase's wait kernel copies each message that has come, for as long as it waits for others. The phase
//   reads the rest from host memory, as it would have.
//
// A staging buffer is in use only within one phase, so it serves both directions.
namespace tensorferry::detail::moe {

struct MessageCopy {
  const std::byte* source;
  std::byte* target;
  uint64_t bytes;
};

__device__ __forceinline__ std::byte* staging_buffer_for(const Phase& phase, const PeerSync<Device>& sync) {
  return phase.stages && sync.message() != nullptr ? phase.group.control->staging_buffers[sync.peer()] : nullptr;
}

// For a whole block. Copies a piece from `offset` on, and gives where that ends.
__device__ __forceinline__ uint64_t copy_piece(const MessageCopy& copy, uint64_t offset) {
  std::array<uint4, 8> vectors{};
  const uint64_t step = blockDim.x * kVectorBytes;
  const uint64_t first = offset + threadIdx.x * kVectorBytes;
#pragma unroll
  for (uint32_t i = 0; i < vectors.size(); ++i) {
    if (first + i * step < copy.bytes) vectors[i] = load_vector(copy.source + first + i * step);
  }
#pragma unroll
  for (uint32_t i = 0; i < vectors.size(); ++i) {
    if (first + i * step < copy.bytes) store_vector(copy.target + first + i * step, vectors[i]);
  }
  return offset + vectors.size() * step;
}

// For after a send phase's wait.
__device__ __forceinline__ void stage_outgoing(const Phase& phase, PeerStep<Device>& step) {
  std::byte* staging_buffer = staging_buffer_for(phase, step.sync);
  if (staging_buffer == nullptr) return;
  step.staged_for = step.sync.message();
  step.sync.use_copy(staging_buffer);
}

// For a whole block, in which each thread has a sync, perhaps an empty one. Returns when all their waits are over.
__device__ __forceinline__ void await_and_stage_incoming(const Phase& phase, PeerSync<Device>& sync) {
  constexpr uint32_t kLooksPerPoll = 1024;  // A poll also checks the deadline, but takes many reads of host memory.
  __shared__ std::array<MessageCopy, kMaxRanks> queue;
  __shared__ uint32_t queued;
  __shared__ uint32_t waiting;
  if (threadIdx.x == 0) queued = 0;
  if (threadIdx.x == 0) waiting = phase.group.ranks;
  barrier_sync<kAmongAll>(blockDim.x);
  bool waits = threadIdx.x < phase.group.ranks;
  uint32_t own_place = kMaxRanks;
  uint32_t copied = 0;
  uint64_t offset = 0;
#pragma unroll 1
  for (uint32_t looks = 1;; ++looks) {
    if (waits && (sync.look() || looks % kLooksPerPoll == 0) && sync.poll(phase.group)) {
      waits = false;
      atomicAdd(&waiting, ~0U);
      if (std::byte* target = staging_buffer_for(phase, sync); target != nullptr) {
        own_place = atomicAdd(&queued, 1U);
        queue[own_place] = {sync.message(), target, lesser(sync.header().bytes, phase.group.message_bytes)};
      }
    }
    barrier_sync<kAmongAll>(blockDim.x);
    if (waiting == 0) break;
    if (copied == queued) {
      back_off();
    } else if (offset = copy_piece(queue[copied], offset); offset >= queue[copied].bytes) {
      offset = 0;
      ++copied;
    }
    barrier_sync<kAmongAll>(blockDim.x);
  }
  if (own_place < copied) sync.use_copy(queue[own_place].target);
}

}  // namespace tensorferry::detail::moe
