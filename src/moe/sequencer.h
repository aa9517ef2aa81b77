#pragma once

#include <mutex>

#include "moe/backend.h"
#include "moe/geometry.h"
#include "moe/private_calls.h"
#include "moe/send_buffers.h"

namespace tensorferry::detail::moe {

using tensorferry::moe::Arrivals;
using tensorferry::moe::Sums;

// The host's record of a dispatch or a combine.
struct Operation {
  uint64_t owner = 0;
  Shape shape;
  std::optional<Dispatch> dispatch = {};
  std::optional<Combine> combine = {};
  const float* kept_weights = nullptr;  // In the routing. An expert-major combine applies them unless it gets others.
  const void* output_rows = nullptr;    // Where its receive phase is to deliver, once that is known.
  uint32_t scale_size = 4;
  uint64_t result_rows = 0;  // Of a combine's input.
  uint32_t sent_messages = 0;
  uint32_t received_messages = 0;
  bool received = false;
  std::weak_ptr<Operation> last_follow_up = {};

  const Exposure& exposure() const { return dispatch ? dispatch->exposure : combine->exposure; }
};

// Checks the caller's arrays and the order of the calls, and turns them into phases. A call that it refuses has sent
// nothing. One thread at a time. The plans are in plan_dispatch.cpp and plan_combine.cpp.
class Sequencer {
 public:
  Sequencer(const Group& group, Backend& backend, SendBuffers& send_buffers);

  std::shared_ptr<Operation> plan_dispatch(const Shape& shape, const Tokens& tokens, void* routing,
                                           bool rows_stay) const;
  std::shared_ptr<Operation> plan_repeat(Operation& dispatch, const Tokens& tokens) const;
  std::shared_ptr<Operation> restore(const PastDispatch& dispatch) const;
  std::shared_ptr<Operation> plan_combine(Operation& dispatch, const Results& results, bool rows_stay,
                                          const float* weights = nullptr) const;

  Dispatch plan_count(const Operation& dispatch, int32_t* expert_counts, int32_t* rank_counts) const;
  Dispatch plan_receive(Operation& dispatch, const Arrivals& arrivals) const;
  Combine plan_receive(Operation& combine, const Sums& sums) const;
  // Part of plan_receive(). A caller that knows the output earlier can have it refused before anything is sent.
  void plan_output(Operation& operation, const void* rows) const;
  // Throws if an operation in flight has yet to deliver into the send buffer with this bit.
  void check_delivered(uint32_t send_buffer) const;

  void record_send(std::shared_ptr<Operation> operation);

  // Throws unless the array is absent, or aligned and on the device.
  void check_optional(const void* array, const char* name, size_t alignment) const;
  // The same, but it must not be absent. Does nothing unless it is `needed`.
  void check_array(const void* array, const char* name, size_t alignment, bool needed) const;

 private:
  Dispatch read_tokens(const Geometry& geometry, const Tokens& tokens) const;
  Exposure exposure_for(const Phase& phase, uint64_t rows, bool can_expose) const;
  RowSignals read_signals(const Geometry& geometry, const tensorferry::moe::Signals& signals) const;

  void check_weights(const float* weights, const Shape& shape) const;
  void check_rounds(const Shape& shape, const Exposure& exposure, bool overwrites) const;
  void check_room(uint64_t bytes, const Shape& shape) const;
  void check_handle(const Operation& operation, bool wants_dispatch) const;
  void check_can_follow(const Operation& dispatch) const;
  void check_unreceived(const Operation& operation, bool wants_dispatch) const;

  const Group& group_;
  Backend& backend_;
  SendBuffers& send_buffers_;
  uint64_t id_;
  uint64_t sent_ = 0;
  std::array<std::shared_ptr<Operation>, kMaxBufferSlots> latest_;
};

}  // namespace tensorferry::detail::moe
