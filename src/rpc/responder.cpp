#include "rpc/responder.h"

#include "rpc/segment_pieces.h"

namespace tensorferry::detail {
namespace {

// Acknowledging notices in bulk keeps that work out of a round trip.
constexpr auto kAckDelay = 50us;
constexpr unsigned kNoticesPerAck = 256;

std::string encode(const MaybeError& error) { return WireWriter().put_status(error).take(); }

Error revoked_meanwhile() {
  return {ErrorCode::Stale, "the peer deregistered the region or ended the lease during the transfer"};
}

}  // namespace

Responder::Responder(const Services& services, NotificationQueue& notifications, const ConnectRequest& request)
    : FramedLink(services),
      notifications_(notifications),
      peer_name_(request.name),
      connection_id_(request.connection_id),
      next_notice_(notifications.position_in(request.notice_sequence_id)) {}

void Responder::release_revoked_regions() {
  for (const auto& reply : replies_) {
    const PayloadRef payload = reply->source ? reply->source : reply->destination;
    if (!payload || !payload->uses_revoked_region()) continue;
    reply->error = revoked_meanwhile();
    reply->source.reset();
    payload->abandon();
    reclaim(payload);
  }
  detach_revoked();
}

void Responder::on_close(const Error& /*reason*/) {
  for (const auto& reply : std::exchange(replies_, {})) {
    if (reply->destination) reply->destination->abandon();
  }
  // The peer's next link may write to the same pieces, and within one launch the old bytes could land last.
  services_.gpu_queue.launch_all_packing();
}

std::pair<FrameType, std::string> Responder::substitute_for(uint64_t /*segment*/, const Error& failure) {
  return {FrameType::Reply, encode(failure)};
}

PayloadRef Responder::begin_frame(const FrameHeader& header, std::string_view control) {
  if (header.type == FrameType::Notice) {
    take_notice(control);
    return nullptr;
  }
  const bool writing = header.type == FrameType::Write;
  const bool inquiring = header.type == FrameType::Inquiry;
  if (!writing && !inquiring && header.type != FrameType::Read) fail(ErrorCode::Refused, "an unexpected frame arrived");
  if (replies_.size() == kMaxUnansweredSegments) fail(ErrorCode::Refused, "too many requests are outstanding");

  Reply& reply = *replies_.emplace_back(std::make_shared<Reply>(Reply{next_segment_++, header.flags}));
  if (inquiring) {
    reply.answer = answer_inquiry(control);
    return nullptr;
  }
  PayloadRef& payload = writing ? reply.destination : reply.source;
  reply.error = error_from([&] { payload = resolve_pieces(services_.registry, control, writing); });
  if (payload) payload->faces_vram = header.flags.from_vram != 0;
  if (writing && payload && payload->size() != header.payload_bytes) {
    fail(ErrorCode::Refused, "a write has {} bytes for pieces of {}", header.payload_bytes, payload->size());
  }
  return reply.destination;
}

void Responder::end_frame(const FrameHeader& header) {
  if (header.type == FrameType::Notice) return;
  const std::shared_ptr<Reply> reply = replies_.back();
  if (header.type != FrameType::Write || header.flags.by_channel == 0 || header.payload_bytes == 0)
    return finish_request(reply, header.payload_sum);
  expect(reply->segment, header.payload_bytes, reply->destination,
         [this, reply, sum = header.payload_sum](const MaybeError& failure) {
           if (!failure) finish_request(reply, sum);
         });
}

void Responder::finish_request(const std::shared_ptr<Reply>& reply, uint32_t sum) {
  const Completion decide = [this, self = shared_from_this(), reply](const MaybeError& error) {
    reply->decided = true;
    if (!reply->error) reply->error = error;
    wake();
  };
  const PayloadRef payload = std::move(reply->destination);
  if (!payload) return decide({});
  reply->answer = staging_note_for(*payload);
  land(payload, sum, decide);
}

std::string Responder::staging_note_for(const Payload& payload) const {
  StagingNote note = StagingNote::of(payload);
  if (payload.gpu() != nullptr) note.packing_delay = services_.gpu_queue.packing_delay(Clock::now());
  WireWriter writer;
  note.write(writer);
  return writer.take();
}

std::string Responder::answer_inquiry(std::string_view control) const {
  if (control.size() > kSegmentPieces * sizeof(uint64_t)) {
    fail(ErrorCode::Refused, "an inquiry is larger than the protocol allows");
  }
  WireWriter answer;
  for (WireReader reader(control); reader.remaining() > 0;) {
    answer.put(services_.registry.last_contemporary(reader.get<uint64_t>()));
  }
  return answer.take();
}

// The sender keeps a notice until it is acknowledged, and starts again from the first that was rejected.
void Responder::take_notice(std::string_view control) {
  WireReader reader(control);
  const auto number = reader.get<uint64_t>();
  uint64_t& next = *next_notice_;
  if (next == 0) next = number;
  ++unacknowledged_;
  if (number != next) return;
  const auto kind = reader.get<NoticeKind>();
  rejected_ = false;
  if (kind == NoticeKind::LeaseReturn) {
    notifications_.on_lease_return(peer_name_, reader.get<uint64_t>());
  } else {
    rejected_ = !notifications_.offer(peer_name_, reader.get_raw(reader.remaining()));
  }
  if (!rejected_) {
    ++next;
  } else if (!std::exchange(warned_of_full_queue_, true)) {
    services_.log(LogLevel::Warning, "too many notifications are unread; {} must hold further ones back",
                  quote(peer_name_));
  }
}

bool Responder::produce(TimePoint now) {
  const bool ack_waits = queue_notice_ack(now);
  return queue_replies() || ack_waits;
}

bool Responder::queue_replies() {
  for (; has_room() && !replies_.empty() && replies_.front()->decided; replies_.pop_front()) {
    Reply& reply = *replies_.front();
    bool queued = true;
    if (reply.source) reply.error = error_from([&] { queued = queue_with_payload(reply); });
    if (!queued) return true;
    if (reply.error || !reply.source) queue(FrameType::Reply, encode(reply.error) + reply.answer);
  }
  return false;
}

bool Responder::queue_with_payload(const Reply& reply) {
  if (!prepare_to_send(*reply.source, reply.flags)) return false;
  queue(FrameType::Reply, encode({}) + staging_note_for(*reply.source), {reply.flags.by_channel}, reply.segment,
        reply.source);
  return true;
}

bool Responder::queue_notice_ack(TimePoint now) {
  if (unacknowledged_ == 0 || !has_room()) return false;
  if (!ack_due_) ack_due_ = now + kAckDelay;
  if (now < *ack_due_ && unacknowledged_ < kNoticesPerAck) return true;
  queue(FrameType::NoticeAck, WireWriter().put(*next_notice_).put_flag(std::exchange(rejected_, false)).bytes());
  unacknowledged_ = 0;
  ack_due_.reset();
  return false;
}

}  // namespace tensorferry::detail
