#include "memory/payload.h"

#include "base/scatter.h"
#include "memory/entry_writer.h"

namespace tensorferry::detail {
namespace {

constexpr uint64_t kTile = 4 * kKiB;
static_assert(kSegmentBytes + (kSegmentPieces + kSegmentBytes / kTile) * sizeof(CopyEntry) <= kPinnedBlockBytes);

}  // namespace

bool Payload::reserve(BlockUse use) {
  if (gpu_ == nullptr || size_ == 0 || block_) return true;
  block_ = borrow_pinned_block(*gpu_, use);
  if (block_) staged_.add(block_.get(), size_);
  return block_ != nullptr;
}

void Payload::run_kernel(GpuQueue& queue, bool gathering, Completion done) {
  if (!block_) return done({});
  EntryWriter writer(block_.get() + kSegmentBytes, kTile);
  auto staged = reinterpret_cast<uint64_t>(block_.get());
  for (const iovec& span : memory_.remaining()) {
    const auto vram = reinterpret_cast<uint64_t>(span.iov_base);
    writer.add(gathering ? staged : vram, gathering ? vram : staged, span.iov_len);
    staged += span.iov_len;
  }
  std::unique_ptr<GpuEvent> event;
  const Outcome failure = attempt([&] {
    queue.launch(*gpu_, writer.list(size_));
    event = gpu_->mark();
  });
  if (failure) return done(failure);
  queue.when_reached(std::move(event), [self = shared_from_this(), done = std::move(done)](const Outcome& outcome) {
    self->uses_.reset();
    done(outcome);
  });
}

void Payload::detach() {
  if (block_ || !uses_) return;  // The gather lets go of VRAM by itself.
  detached_.resize(memory_.bytes());
  ScatterCursor(memory_.remaining()).gather_into(detached_.data(), detached_.size());
  memory_.clear();
  memory_.add(detached_.data(), detached_.size());
  uses_.reset();
}

}  // namespace tensorferry::detail
