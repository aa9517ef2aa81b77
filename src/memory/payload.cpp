#include "memory/payload.h"

#include "base/scatter.h"

namespace tensorferry::detail {

bool Payload::stage_in_host(BlockUse use, const std::shared_ptr<BlockCounts>& holder) {
  if (size() == 0 || block_) return true;
  block_ = borrow_block(gpu_, use, holder, size());
  stream_.reset();
  return block_ != nullptr;
}

bool Payload::stage_in_vram(StagingVram& buffer, BlockUse use, const std::shared_ptr<StagingVram::Holder>& holder) {
  slot_ = buffer.borrow(size(), use, holder);
  stream_.reset();
  return slot_ != nullptr;
}

Spans& Payload::stream() {
  if (stream_) return *stream_;
  if (staging() == Staging::None) return stream_.emplace(pieces_.spans());
  Spans staged;
  staged.add(staged_address(), size());
  return stream_.emplace(std::move(staged));
}

void Payload::copy(GpuQueue& queue, bool gathering, Completion done) {
  if (staging() == Staging::None || abandoned_) return done(scatter_failure);
  if (gpu_ != nullptr) {
    Completion ended = [self = shared_from_this(), uses = std::move(uses_),
                        done = std::move(done)](const MaybeError& error) mutable {
      uses.reset();
      done(error);
    };
    const MaybeError failure = error_from([&] { queue.pack(*gpu_, {{&pieces_, staged_address(), gathering}, ended}); });
    if (failure) ended(failure);
    return;
  }
  const Spans memory = pieces_.spans();
  ScatterCursor cursor(memory.remaining());
  gathering ? cursor.gather_into(block_.get(), size()) : cursor.scatter_from(block_.get(), size());
  uses_.reset();
  done({});
}

void Payload::detach() {
  if (staging() != Staging::None || in_use_by_transport_ || !uses_) return;  // The gather lets go by itself.
  stream().move_into(detached_);
  uses_.reset();
}

void Payload::abandon() {
  abandoned_ = true;
  if (!in_use_by_transport_) uses_.reset();
}

void Payload::take_back() {
  if (std::exchange(in_use_by_transport_, false)) uses_.reset();
  if (const Task hook = std::exchange(on_reclaimed, nullptr)) hook();
}

}  // namespace tensorferry::detail
