#include "moe/send_buffers.h"

#include <bit>

#include "base/limits.h"
#include "moe/sequencer.h"

namespace tensorferry::detail::moe {
namespace {

// A buffer's views start at these many places in turn, so that an earlier view can be told from the latest.
constexpr uint64_t kStarts = 1024;
constexpr uint64_t kStartStep = 1024;

uint64_t stride_for(uint64_t capacity) { return capacity + kStarts * kStartStep; }

}  // namespace

uint64_t SendBuffers::total_bytes(const Group& group, const Config& config) {
  if (!group.has_send_buffers) return 0;
  return round_up<uint64_t>(group.slots * stride_for(config.moe_send_buffer_mib * kMiB), kChunkGranularity);
}

SendBuffers::SendBuffers(const Group& group, const Config& config, Backend& backend)
    : group_(group),
      backend_(backend),
      capacity_(config.moe_send_buffer_mib * kMiB),
      total_bytes_(total_bytes(group, config)),
      memory_(total_bytes_ == 0 ? nullptr : backend.allocate(total_bytes_)) {}

std::shared_ptr<void> SendBuffers::hand_out(uint64_t bytes, Stream stream) {
  if (!memory_ || bytes > capacity_) {
    fail(ErrorCode::LimitExceeded, "a send buffer of {} bytes needs moe_send_buffer_mib={}, but that is {}", bytes,
         std::max<uint64_t>(divide_up<uint64_t>(bytes, kMiB), 1), capacity_ / kMiB);
  }
  const uint32_t index = next_index();
  View& view = views_[index];
  if (const auto operation = view.sent_by.lock(); operation && !operation->received) {
    fail(ErrorCode::Busy, "the next send buffer holds the rows of a {} that must be received first",
         operation->dispatch ? "dispatch" : "combine");
  }
  if (!next_reclaimed_in_ || next_reclaimed_in_ != capture_of(stream))
    backend_.run(Reclaim{group_, 1U << index, RankSet::all()}, stream);
  next_reclaimed_in_.reset();
  view = {index * stride_for(capacity_) + handed_out_++ / group_.slots % kStarts * kStartStep, bytes, true, {}};
  return {memory_, memory_->data() + view.offset};
}

void SendBuffers::await_readers(const RankSet& peers, Stream stream) {
  if (memory_) backend_.run(Reclaim{group_, (1U << group_.slots) - 1, peers.without(group_.rank)}, stream);
}

bool SendBuffers::can_reclaim_next(const Exposure& exposure) const {
  if (exposure.place == 0) return false;
  const View& next = views_[next_index()];
  const auto operation = next.sent_by.lock();
  return !next.is_unsent && (!operation || operation->received);
}

std::optional<SendBuffers::Capture> SendBuffers::capture_of(Stream stream) const {
  const std::optional<uint64_t> id = backend_.capture_of(stream);
  return id ? std::optional(Capture{*id, stream}) : std::nullopt;
}

// An address before the allocation gives a huge offset.
uint64_t SendBuffers::offset_of(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(memory_->data());
}

uint32_t SendBuffers::buffer_holding(const void* address) const {
  const uint64_t index = memory_ ? offset_of(address) / stride_for(capacity_) : group_.slots;
  return index < group_.slots ? 1U << index : 0;
}

// The address must lie in a buffer.
const SendBuffers::View& SendBuffers::unsent_view_at(const void* address, const char* what) const {
  const View& view = views_[std::countr_zero(buffer_holding(address))];
  if (view.is_unsent && offset_of(address) == view.offset) return view;
  fail(ErrorCode::Stale,
       "{} in a send buffer, but not at the start of one that is still to be sent; only the last {} that were handed "
       "out can be used",
       what, group_.slots);
}

Exposure SendBuffers::exposure_for(const Phase& phase, uint64_t rows, bool can_expose) const {
  Exposure exposure{buffer_holding(phase.input.rows)};
  if (exposure.buffer == 0 || rows == 0) return {};
  const View& view = unsent_view_at(phase.input.rows, "the rows lie");
  const uint64_t offset = view.offset;
  if (rows * phase.input.row_bytes > view.bytes) {
    fail(ErrorCode::InvalidArgument, "the rows have {} bytes, but their send buffer has {}",
         rows * phase.input.row_bytes, view.bytes);
  }
  if (!can_expose || phase.input.conversion != Conversion::None) return exposure;
  const uint64_t scale_bytes = phase.geometry.scale_bytes;
  const uint64_t scales = scale_bytes == 0 ? offset : offset_of(phase.input.scales);
  const bool are_dense = phase.input.scale_stride == static_cast<int64_t>(scale_bytes) &&
                         (phase.scale_copy.count <= 1 || phase.scale_copy.source_step == phase.scale_copy.unit);
  if (!are_dense || scales - offset > view.bytes || scales - offset + rows * scale_bytes > view.bytes ||
      scales % kVectorBytes != 0) {
    fail(ErrorCode::InvalidArgument,
         "rows in a send buffer need their scales there too, without gaps and at a multiple of {} bytes", kVectorBytes);
  }
  exposure.place = place_of(offset, scales);
  return exposure;
}

void SendBuffers::check_output(const Exposure& of_input, const void* rows) const {
  const uint32_t buffer = buffer_holding(rows);
  if (buffer == 0) return;
  if (buffer == of_input.buffer) {
    fail(ErrorCode::InvalidArgument, "the output cannot overwrite input in a send buffer, which peers read meanwhile");
  }
  unsent_view_at(rows, "the output lies");
}

void SendBuffers::record_send(const Exposure& exposure, const std::shared_ptr<Operation>& operation) {
  if (exposure.buffer == 0) return;
  View& view = views_[std::countr_zero(exposure.buffer)];
  view.is_unsent = false;
  view.sent_by = operation;
}

}  // namespace tensorferry::detail::moe
