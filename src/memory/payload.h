#pragma once

#include <memory>

#include "memory/gpu_queue.h"
#include "memory/pinned_block.h"
#include "memory/region.h"
#include "memory/spans.h"

namespace tensorferry::detail {

// The local memory of one segment, in a form that the CPU can stream: DRAM as it is, VRAM through a pinned block.
class Payload : public std::enable_shared_from_this<Payload> {
 public:
  // `gpu` is null for DRAM.
  Payload(Spans memory, Gpu* gpu, std::shared_ptr<RegionUses> uses)
      : size_(memory.bytes()), memory_(std::move(memory)), gpu_(gpu), uses_(std::move(uses)) {}

  // Must have succeeded before anything below. False while no pinned block is free.
  bool reserve(BlockUse use);

  // What is left to stream.
  Spans& stream() { return block_ ? staged_ : memory_; }
  size_t size() const { return size_; }

  // Makes the bytes ready to stream, or puts streamed bytes in place. For DRAM `done` is called at once.
  void gather(GpuQueue& queue, Completion done) { run_kernel(queue, true, std::move(done)); }
  void scatter(GpuQueue& queue, Completion done) { run_kernel(queue, false, std::move(done)); }

  bool uses_revoked_region() const { return uses_ && uses_->any_revoked(); }

  // For an outgoing payload: lets go of the registered memory, copying what has not been streamed yet.
  void detach();

 private:
  void run_kernel(GpuQueue& queue, bool gathering, Completion done);

  size_t size_;
  Spans memory_;
  Gpu* gpu_;
  std::shared_ptr<RegionUses> uses_;
  PinnedBlock block_;
  Spans staged_;
  std::vector<std::byte> detached_;
};

}  // namespace tensorferry::detail
