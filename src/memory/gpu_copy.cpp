#include "memory/gpu_copy.h"

#include "base/scatter.h"
#include "memory/entry_writer.h"
#include "memory/payload.h"
#include "memory/pinned_block.h"

namespace tensorferry::detail {
namespace {

// Issues a copy in steps, a few ahead, and ends it when the last has finished.
class SteppedCopy : public std::enable_shared_from_this<SteppedCopy> {
 public:
  SteppedCopy(GpuQueue& queue, Gpu& gpu, CopyRef copy)
      : queue_(queue), gpu_(gpu), copy_(std::move(copy)), cursor_(copy_->plan) {}
  virtual ~SteppedCopy() = default;

  void advance() {
    bool starved = false;
    while (!outcome_ && !cursor_.done() && in_flight_ < kStepsInFlight && !starved) {
      record(attempt([&] {
        copy_->check();
        starved = !issue_step();
      }));
    }
    if (in_flight_ > 0) return;
    if (starved) return queue_.retry_soon([self = shared_from_this()] { self->advance(); });
    copy_->finish(outcome_);
  }

 protected:
  // False if there is no pinned block for it.
  virtual bool issue_step() = 0;

  // Counts a step as in flight. The result ends it, and must be called from the loop later.
  Completion begin_step(uint64_t bytes) {
    ++in_flight_;
    return [self = shared_from_this(), bytes](const Outcome& outcome) {
      --self->in_flight_;
      self->copy_->job->bytes_moved += bytes;
      self->record(outcome);
      self->advance();
    };
  }

  void record(const Outcome& outcome) {
    if (!outcome_) outcome_ = outcome;
  }

  GpuQueue& queue_;
  Gpu& gpu_;
  CopyRef copy_;
  PlanCursor cursor_;

 private:
  static constexpr unsigned kStepsInFlight = 3;

  unsigned in_flight_ = 0;
  Outcome outcome_;
};

class KernelCopy final : public SteppedCopy {
 public:
  using SteppedCopy::SteppedCopy;

 private:
  // A step cannot be recalled, so its size bounds how long a cancellation waits.
  static constexpr uint64_t kStepBytes = 256 * kMiB;
  static constexpr uint64_t kStepPieces = 32768;
  static constexpr uint64_t kTile = 16 * kKiB;
  static constexpr uint64_t kSmallCopyTile = 4 * kKiB;
  static_assert((kStepPieces + kStepBytes / kTile) * sizeof(CopyEntry) <= kPinnedBlockBytes);

  bool issue_step() override {
    PinnedBlock borrowed = borrow_pinned_block(gpu_, BlockUse::CopyList);
    if (!borrowed) return false;
    const std::shared_ptr<std::byte> block = std::move(borrowed);
    const uint64_t tile = copy_->plan.bytes < 16 * kMiB ? kSmallCopyTile : kTile;
    auto narrow = NarrowEntryWriter::if_suited(block.get(), tile, *copy_);
    const uint64_t bytes = narrow ? launch(*narrow) : launch(EntryWriter(block.get(), tile));
    auto event = gpu_.mark();
    queue_.when_reached(std::move(event), [block, done = begin_step(bytes)](const Outcome& outcome) { done(outcome); });
    return true;
  }

  template <class Writer>
  uint64_t launch(Writer writer) {
    const uint64_t bytes = cursor_.take(
        kStepBytes, kStepPieces, [&](const Slice& slice) { writer.add(copy_->mapped(slice), copy_->plan.direction); });
    queue_.launch(gpu_, writer.list(bytes));
    return bytes;
  }
};

// Takes no SMs, but pays a driver call for each piece.
class EngineCopy final : public SteppedCopy {
 public:
  using SteppedCopy::SteppedCopy;

  // Within one GPU the driver's copy is no faster than the kernel and knows no SM budget.
  static bool suits(const Plan& plan) {
    const Place& local = plan.local_place();
    const Place& remote = plan.remote_place();
    if (local.is_vram() && remote.is_vram() && local.gpu == remote.gpu) return false;
    // The engine pauses between pieces; over PCIe that costs 15% at 2 MiB.
    const uint64_t least_piece = local.is_vram() && remote.is_vram() ? 64 * kMiB : 8 * kMiB;
    return plan.bytes / plan.piece_count >= least_piece;
  }

 private:
  bool issue_step() override {
    uint64_t bytes = 0;
    // Copies that were queued before a failure must still be waited for.
    record(attempt([&] { bytes = cursor_.take(256 * kMiB, 32, [this](const Slice& slice) { issue(slice); }); }));
    auto event = gpu_.mark();
    queue_.when_reached(std::move(event), begin_step(bytes));
    return true;
  }

  void issue(const Slice& unmapped) {
    const Slice slice = copy_->mapped(unmapped);
    for (const Plan::Piece& piece : slice.pieces) {
      const uint64_t local = slice.local(piece);
      const uint64_t remote = slice.remote(piece);
      gpu_.copy_with_engine(copy_->plan.is_read() ? local : remote, copy_->plan.is_read() ? remote : local,
                            slice.length);
    }
  }
};

class StagedCopy final : public SteppedCopy {
 public:
  using SteppedCopy::SteppedCopy;

 private:
  bool issue_step() override {
    const bool local_is_vram = copy_->plan.local_place().is_vram();
    const bool into_vram = local_is_vram == copy_->plan.is_read();
    Spans vram;
    Spans dram;
    PlanCursor after = cursor_;
    const uint64_t bytes = after.take(kSegmentBytes, kSegmentPieces, [&](const Slice& slice) {
      for (const Plan::Piece& piece : slice.pieces) {
        (local_is_vram ? vram : dram).add(slice.local(piece), slice.length);
        (local_is_vram ? dram : vram).add(slice.remote(piece), slice.length);
      }
    });
    const auto payload = std::make_shared<Payload>(std::move(vram), &gpu_, nullptr);
    if (!payload->reserve(BlockUse::CopyList)) return false;
    cursor_ = after;

    // A failed launch calls back at once, which advance() does not expect.
    const Completion end_step = [&queue = queue_, done = begin_step(bytes)](const Outcome& outcome) {
      queue.retry_soon([done, outcome] { done(outcome); });
    };
    auto* staged = static_cast<std::byte*>(payload->stream().remaining().front().iov_base);
    if (into_vram) {
      ScatterCursor(dram.remaining()).gather_into(staged, bytes);
      payload->scatter(queue_, end_step);
    } else {
      payload->gather(queue_, [dram = std::move(dram), staged, end_step](const Outcome& outcome) {
        if (!outcome) ScatterCursor(dram.remaining()).scatter_from(staged, dram.bytes());
        end_step(outcome);
      });
    }
    return true;
  }
};

}  // namespace

void start_gpu_copy(GpuQueue& queue, Gpu& gpu, CopyRef copy) {
  if (EngineCopy::suits(copy->plan)) return std::make_shared<EngineCopy>(queue, gpu, std::move(copy))->advance();
  std::make_shared<KernelCopy>(queue, gpu, std::move(copy))->advance();
}

void start_staged_copy(GpuQueue& queue, Gpu& gpu, CopyRef copy) {
  // Even the first step copies on the CPU, which the posting thread should not wait for.
  queue.retry_soon([staged = std::make_shared<StagedCopy>(queue, gpu, std::move(copy))] { staged->advance(); });
}

}  // namespace tensorferry::detail
