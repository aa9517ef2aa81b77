#include "moe/sequencer.h"

#include <algorithm>

#include "base/crypto.h"

namespace tensorferry::detail::moe {

Sequencer::Sequencer(const Group& group, Backend& backend, SendBuffers& send_buffers)
    : group_(group), backend_(backend), send_buffers_(send_buffers), id_(random_value<uint64_t>()) {}

void Sequencer::check_optional(const void* array, const char* name, size_t alignment) const {
  if (array == nullptr) return;
  if (reinterpret_cast<uintptr_t>(array) % alignment != 0) {
    fail(ErrorCode::InvalidArgument, "the {} do not start at a multiple of {} bytes", name, alignment);
  }
  if (!backend_.reaches(array)) fail(ErrorCode::InvalidArgument, "the {} are not on the exchange's device", name);
}

void Sequencer::check_array(const void* array, const char* name, size_t alignment, bool needed) const {
  if (!needed) return;
  if (array == nullptr) fail(ErrorCode::InvalidArgument, "the {} are missing", name);
  check_optional(array, name, alignment);
}

void Sequencer::check_weights(const float* weights, const Shape& shape) const {
  if (weights != nullptr && shape.layout != Layout::ExpertMajor) {
    fail(ErrorCode::InvalidArgument, "only an expert-major combine takes weights; the others get them from dispatch");
  }
  check_optional(weights, "weights", sizeof(float));
}

void Sequencer::plan_output(Operation& operation, const void* rows) const {
  send_buffers_.check_output(operation.exposure(), rows);
  operation.output_rows = rows;
}

void Sequencer::check_delivered(uint32_t send_buffer) const {
  if (send_buffer == 0) return;
  for (const std::shared_ptr<Operation>& each : latest_) {
    if (each && !each->received && send_buffers_.buffer_holding(each->output_rows) == send_buffer) {
      fail(ErrorCode::Busy, "the send buffer is the output of a {} that must be received first",
           each->dispatch ? "dispatch" : "combine");
    }
  }
}

Exposure Sequencer::exposure_for(const Phase& phase, uint64_t rows, bool can_expose) const {
  const Exposure exposure = send_buffers_.exposure_for(phase, rows, can_expose);
  check_delivered(exposure.buffer);
  return exposure;
}

void Sequencer::check_rounds(const Shape& shape, const Exposure& exposure, bool overwrites) const {
  if (count_rounds(shape) == 1) return;
  if (exposure.buffer != 0) fail(ErrorCode::InvalidArgument, "a call with several rounds takes no send buffer");
  if (overwrites) fail(ErrorCode::InvalidArgument, "with several rounds the output cannot overwrite the input");
}

void Sequencer::check_room(uint64_t bytes, const Shape& shape) const {
  if (bytes > group_.message_bytes) {
    fail(ErrorCode::LimitExceeded, "{} needs messages of {} bytes, but the exchange was made for {}", to_string(shape),
         bytes, group_.message_bytes);
  }
  // Rounds take all buffer slots in turn.
  const auto& oldest = latest_[sent_ % group_.slots];
  if (count_rounds(shape) > 1 &&
      std::ranges::any_of(latest_, [](const auto& each) { return each && !each->received; })) {
    fail(ErrorCode::Busy, "a call with several rounds cannot start until all earlier operations have been received");
  }
  if (oldest && !oldest->received) {
    fail(ErrorCode::Busy, "too many exchanges are in flight: with in_flight={}, an earlier {} must be received first",
         group_.slots, oldest->dispatch ? "dispatch" : "combine");
  }
}

void Sequencer::check_handle(const Operation& operation, bool wants_dispatch) const {
  if (operation.owner != id_) fail(ErrorCode::Stale, "the handle belongs to another exchange");
  if (operation.dispatch.has_value() != wants_dispatch) {
    fail(ErrorCode::InvalidArgument, "the handle is not that of a {}", wants_dispatch ? "dispatch" : "combine");
  }
}

void Sequencer::check_unreceived(const Operation& operation, bool wants_dispatch) const {
  check_handle(operation, wants_dispatch);
  if (operation.received) fail(ErrorCode::Stale, "the handle's receive phase has been called already");
}

// A routing has room for the sequence numbers of one follow-up.
void Sequencer::check_can_follow(const Operation& dispatch) const {
  check_handle(dispatch, true);
  if (dispatch.dispatch->repeats) {
    fail(ErrorCode::InvalidArgument, "the handle is that of a repeated dispatch; only the first has the routing");
  }
  if (!dispatch.received) fail(ErrorCode::Busy, "the handle's dispatch has not been received yet");
  if (const auto last = dispatch.last_follow_up.lock(); last && !last->received) {
    fail(ErrorCode::Busy, "another {} with this handle has not been received yet",
         last->combine ? "combine" : "dispatch");
  }
}

void Sequencer::record_send(std::shared_ptr<Operation> operation) {
  send_buffers_.record_send(operation->exposure(), operation);
  if (count_rounds(operation->shape) > 1) latest_.fill(operation);
  latest_[sent_++ % group_.slots] = std::move(operation);
}

}  // namespace tensorferry::detail::moe
