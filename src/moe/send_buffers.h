#pragma once

#include "moe/backend.h"

namespace tensorferry::detail::moe {

struct Operation;

// A rank's send buffers, which are one allocation, and what the host knows of their use. One thread at a time.
class SendBuffers {
 public:
  SendBuffers(const Group& group, const Config& config, Backend& backend);

  // Of the allocation, on every rank of the group.
  static uint64_t total_bytes(const Group& group, const Config& config);

  const ShareableBuffer* memory() const { return memory_.get(); }  // Null if there are none.

  // The bit of the buffer that hand_out() takes next, or 0 if there are none.
  uint32_t next_buffer() const { return memory_ ? 1U << next_index() : 0; }
  // Queues the wait for the next buffer's readers.
  std::shared_ptr<void> hand_out(uint64_t bytes, Stream stream);
  // For before the links to these peers end.
  void await_readers(const RankSet& peers, Stream stream);

  // Its bit, or 0.
  uint32_t buffer_holding(const void* address) const;
  // For a send phase that reads so many rows. Throws if they lie in a buffer, but not as it was handed out.
  // `can_expose` is false for a phase that must copy its rows wherever they lie.
  Exposure exposure_for(const Phase& phase, uint64_t rows, bool can_expose) const;
  // Throws if the rows of an operation's output lie in a buffer that peers may read while they are written.
  void check_output(const Exposure& of_input, const void* rows) const;
  void record_send(const Exposure& exposure, const std::shared_ptr<Operation>& operation);

  // Calls `run(reclaims)` for a whole call, and gives what that gives. In a graph, a call that exposes its rows also
  // reclaims the next buffer, so that handing it out takes no kernel. Outside one, a replay could come in between.
  template <class Run>
  bool run_reclaiming_next(const Exposure& exposure, Stream stream, Run run) {
    const std::optional<Capture> capture = can_reclaim_next(exposure) ? capture_of(stream) : std::nullopt;
    if (!run(capture ? 1U << next_index() : 0)) return false;
    if (capture) next_reclaimed_in_ = capture;
    return true;
  }

  void release() { memory_.reset(); }

 private:
  // Where the latest view of one buffer lies in the allocation.
  struct View {
    uint64_t offset = 0;
    uint64_t bytes = 0;
    bool is_unsent = false;
    std::weak_ptr<Operation> sent_by;
  };

  // Only the calls on one stream of a capture run in order.
  using Capture = std::pair<uint64_t, Stream>;

  uint64_t offset_of(const void* address) const;
  const View& unsent_view_at(const void* address, const char* what) const;
  uint32_t next_index() const { return handed_out_ % group_.slots; }
  bool can_reclaim_next(const Exposure& exposure) const;
  std::optional<Capture> capture_of(Stream stream) const;

  const Group& group_;
  Backend& backend_;
  const uint64_t capacity_;
  const uint64_t total_bytes_;
  std::shared_ptr<ShareableBuffer> memory_;
  uint64_t handed_out_ = 0;
  std::array<View, kMaxBufferSlots> views_;
  std::optional<Capture> next_reclaimed_in_;
};

}  // namespace tensorferry::detail::moe
