#include "paths/common/requester.h"

namespace tensorferry::detail {

void Requester::start(const JobRef& job) {
  const Plan& plan = *job->plan;
  const auto flow = std::make_shared<Flow>(Flow{job, PlanCursor(plan), RegionUses::of(plan.local_regions)});
  // The owner checks a segment at a time. Asking first keeps a transfer with one stale region out of the others.
  const bool one_segment = plan.bytes <= kSegmentBytes && plan.piece_count <= kSegmentPieces;
  if (plan.remote_regions.size() > 1 && !one_segment) flow->unchecked_regions = plan.remote_regions.size();
  job->on_stop = [this, flow] { halt(flow, Error(ErrorCode::Cancelled, "stopped")); };
  ready_.push_back(flow);
  wake();
}

void Requester::send_notice(uint64_t number, std::string_view message) {
  if (!is_open()) return;
  queue(FrameType::Notice, WireWriter().put(number).put_raw(message).bytes());
  send_some();
  wake();
}

bool Requester::produce(TimePoint /*now*/) {
  // Flows without a pinned block go to the back, so they hold up nobody else.
  size_t starved = 0;
  while (starved < std::min<size_t>(ready_.size(), 4) && has_room() && unanswered_.size() < kMaxUnansweredSegments) {
    const FlowRef flow = std::move(ready_.front());
    ready_.pop_front();
    if (flow->outcome) continue;
    const Outcome failure = attempt([&] {
      if (flow->unchecked_regions > 0) return request_check(flow);
      if (!request_segment(flow)) ++starved;
      if (!flow->cursor.done()) ready_.push_back(flow);
    });
    if (failure) halt(flow, *failure);
  }
  return starved > 0;
}

void Requester::request_check(const FlowRef& flow) {
  WireWriter control;
  for (size_t i = 0; i < kSegmentPieces && flow->unchecked_regions > 0; ++i) {
    control.put(PieceGroup{flow->job->plan->remote_regions[--flow->unchecked_regions]->generation});
  }
  queue(FrameType::Read, control.bytes());
  unanswered_.push_back({flow});
  ++flow->unsettled;
}

bool Requester::request_segment(const FlowRef& flow) {
  const Plan& plan = *flow->job->plan;
  WireWriter control;
  Spans local;
  PlanCursor after = flow->cursor;
  const size_t bytes = after.take(kSegmentBytes, kSegmentPieces, [&](const Slice& slice) {
    control.put(PieceGroup{plan.remote_regions[slice.batch.remote_region]->generation,
                           static_cast<uint32_t>(slice.length), static_cast<uint32_t>(slice.pieces.size())});
    for (const Plan::Piece& piece : slice.pieces) {
      control.put(slice.remote(piece));
      local.add(slice.local(piece), slice.length);
    }
  });
  Gpu* gpu = plan.local_place().is_vram() ? plan.local_gpu() : nullptr;
  const auto payload = std::make_shared<Payload>(std::move(local), gpu, flow->uses);
  if (plan.is_read()) {
    queue(FrameType::Read, control.bytes());
    unanswered_.push_back({flow, bytes, bytes, payload});
  } else {
    if (!payload->reserve(BlockUse::Sending)) return false;
    queue(FrameType::Write, control.bytes(), payload,
          [this](OutgoingFrame&, const Error& error) { break_link(error); });
    unanswered_.push_back({flow, bytes, 0, nullptr, payload});
  }
  flow->cursor = after;
  ++flow->unsettled;
  return true;
}

std::shared_ptr<Payload> Requester::begin_frame(const FrameHeader& header, std::string_view control) {
  WireReader reader(control);
  if (header.type == FrameType::NoticeAck) {
    const auto next_expected = reader.get<uint64_t>();
    on_notice_ack(next_expected, reader.get_flag());
    return nullptr;
  }
  if (header.type != FrameType::Reply || unanswered_.empty()) fail(ErrorCode::Refused, "an unexpected frame arrived");
  reply_outcome_ = reader.get_outcome();
  Request& request = unanswered_.front();
  if (header.payload_bytes != (reply_outcome_ ? 0 : request.reply_bytes)) {
    fail(ErrorCode::Refused, "a reply has {} bytes instead of {}", header.payload_bytes, request.reply_bytes);
  }
  return reply_outcome_ ? nullptr : request.destination;
}

void Requester::end_frame(FrameType type, const std::shared_ptr<Payload>& payload) {
  if (type != FrameType::Reply) return;
  const FlowRef flow = std::move(unanswered_.front().flow);
  const size_t bytes = unanswered_.front().bytes;
  unanswered_.pop_front();
  if (!flow) return;
  if (payload) {
    return payload->scatter(services_.gpu_queue, [this, self = shared_from_this(), flow,
                                                  bytes](const Outcome& outcome) { settle(flow, bytes, outcome); });
  }
  if (bytes == 0) ready_.push_back(flow);  // The answer to a check.
  settle(flow, bytes, reply_outcome_);
}

void Requester::settle(const FlowRef& flow, size_t bytes, const Outcome& outcome) {
  --flow->unsettled;
  flow->job->bytes_moved += bytes;
  if (outcome) return halt(flow, *outcome);
  end_if_settled(*flow);
}

// Reads can be dropped on the spot. Writes that are on their way will land, so the end waits for their replies.
void Requester::halt(const FlowRef& flow, const Error& reason) {
  if (!flow->outcome) flow->outcome = reason;
  flow->uses.reset();
  for (Request& request : unanswered_) {
    if (request.flow != flow) continue;
    if (const auto source = request.source.lock()) source->detach();
    const bool may_land = request.bytes > request.reply_bytes && is_open();
    if (may_land) continue;
    if (request.destination == incoming_payload_) incoming_payload_.reset();
    request.destination.reset();
    request.flow.reset();
    --flow->unsettled;
  }
  end_if_settled(*flow);
}

void Requester::end_if_settled(Flow& flow) {
  if (!flow.job || flow.unsettled > 0 || (!flow.outcome && !flow.cursor.done())) return;
  flow.uses.reset();
  std::exchange(flow.job, nullptr)->end(flow.outcome);
}

void Requester::on_close(const Error& reason) {
  on_notice_ack = nullptr;
  std::deque<FlowRef> flows = std::exchange(ready_, {});
  for (const Request& request : unanswered_) {
    if (request.flow) flows.push_back(request.flow);
  }
  for (const FlowRef& flow : flows) halt(flow, reason);
  unanswered_.clear();
}

}  // namespace tensorferry::detail
