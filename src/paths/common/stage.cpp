#include "paths/common/stage.h"

#include <cstring>

#include "memory/entry_writer.h"

namespace tensorferry::detail {

void require_running(const Job& job) {
  if (job.stopping) fail(ErrorCode::Cancelled, "stopped");
}

Stage::Stage(const GpuQueue& queue, Gpu* gpu, const Job& job) : queue_(queue), gpu_(gpu) {
  thread_local const auto holder = std::make_shared<BlockCounts>();
  while (!(block_ = borrow_block(gpu, BlockUse::Storage, holder))) {
    require_running(job);
    std::this_thread::sleep_for(200us);
  }
}

void Stage::copy(bool gathering) {
  if (gpu_ != nullptr && !placed_.empty()) {
    run_kernel(gathering);
  } else {
    for (const Placed& piece : placed_) {
      void* memory = reinterpret_cast<void*>(piece.address);
      std::memcpy(gathering ? data() + piece.at : memory, gathering ? memory : data() + piece.at, piece.length);
    }
  }
  placed_.clear();
}

void Stage::run_kernel(bool gathering) {
  EntryWriter writer(data() + kSegmentBytes, kStagingTile);
  uint64_t bytes = 0;
  for (const Placed& piece : placed_) {
    const auto staged = reinterpret_cast<uint64_t>(data() + piece.at);
    writer.add(gathering ? staged : piece.address, gathering ? piece.address : staged, piece.length);
    bytes += piece.length;
  }
  queue_.launch(*gpu_, writer.list(bytes));
  const auto event = gpu_->mark();
  // Other threads keep the GPU and the disk busy meanwhile, and spinning would only fight them for the driver's lock.
  for (Clock::duration nap = 10us; !event->reached(); nap = std::min<Clock::duration>(nap * 5 / 4, 1ms)) {
    std::this_thread::sleep_for(nap);
  }
}

}  // namespace tensorferry::detail
