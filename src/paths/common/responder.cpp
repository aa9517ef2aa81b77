#include "paths/common/responder.h"

namespace tensorferry::detail {
namespace {

// Acknowledging notices in bulk keeps that work out of a round trip.
constexpr auto kAckDelay = 50us;
constexpr unsigned kNoticesPerAck = 256;

std::string encode(const Outcome& outcome) { return WireWriter().put_outcome(outcome).take(); }

Error revoked_meanwhile() { return {ErrorCode::Stale, "the peer deregistered the region during the transfer"}; }

}  // namespace

Responder::Responder(const Services& services, Inbox& inbox, const Greeting& greeting)
    : FramedLink(services),
      inbox_(inbox),
      peer_name_(greeting.name),
      next_notice_(inbox.position_in(greeting.notice_sequence_id)) {}

void Responder::release_revoked_regions() {
  if (incoming_payload_ && incoming_payload_->uses_revoked_region()) {
    incoming_payload_.reset();
    replies_.back()->outcome = revoked_meanwhile();
  }
  for (const auto& reply : replies_) {
    if (reply->source && reply->source->uses_revoked_region()) *reply = {true, revoked_meanwhile(), nullptr};
  }
  for (const auto& frame : outgoing_) {
    if (frame->payload && frame->payload->uses_revoked_region()) frame->payload->detach();
  }
}

std::shared_ptr<Payload> Responder::begin_frame(const FrameHeader& header, std::string_view control) {
  if (header.type == FrameType::Notice) {
    take_notice(control);
    return nullptr;
  }
  const bool writing = header.type == FrameType::Write;
  if (!writing && header.type != FrameType::Read) fail(ErrorCode::Refused, "an unexpected frame arrived");
  if (replies_.size() == kMaxUnansweredSegments) fail(ErrorCode::Refused, "too many requests are outstanding");

  Reply& reply = *replies_.emplace_back(std::make_shared<Reply>());
  std::shared_ptr<Payload> payload;
  reply.outcome = attempt([&] { payload = resolve(control, writing); });
  if (!writing) {
    reply.source = std::move(payload);
    return nullptr;
  }
  if (payload && payload->size() != header.payload_bytes) {
    fail(ErrorCode::Refused, "a write has {} bytes for pieces of {}", header.payload_bytes, payload->size());
  }
  return payload;
}

void Responder::end_frame(FrameType type, const std::shared_ptr<Payload>& payload) {
  if (type == FrameType::Notice) return;
  const std::shared_ptr<Reply> reply = replies_.back();
  reply->decided = !payload;
  if (!payload) return;
  payload->scatter(services_.gpu_queue, [this, self = shared_from_this(), reply](const Outcome& outcome) {
    *reply = {true, outcome, nullptr};
    wake();
  });
}

std::shared_ptr<Payload> Responder::resolve(std::string_view groups, bool writing) const {
  WireReader reader(groups);
  auto uses = std::make_shared<RegionUses>();
  Spans memory;
  Gpu* gpu = nullptr;
  size_t pieces = 0;
  RegionRef region;
  while (reader.remaining() > 0) {
    const auto group = reader.get<PieceGroup>();
    pieces += std::max<size_t>(group.count, 1);
    if (pieces > kSegmentPieces || uint64_t{group.count} * group.length > kSegmentBytes - memory.bytes()) {
      fail(ErrorCode::Refused, "a segment is larger than the protocol allows");
    }
    if (!region || region->generation != group.generation) {
      region = services_.registry.require(group.generation);
      uses->add(region);
    }
    if (writing && region->read_only) fail(ErrorCode::InvalidArgument, "the {} is read-only", region->to_string());
    Gpu* regions_gpu = region->place.is_vram() ? region->gpu : nullptr;
    if (memory.bytes() > 0 && regions_gpu != gpu) fail(ErrorCode::Refused, "a segment mixes kinds of memory");
    gpu = regions_gpu;
    for (uint32_t i = 0; i < group.count; ++i) {
      const auto address = reader.get<uint64_t>();
      if (!region->holds(address, group.length)) {
        fail(ErrorCode::NotRegistered, "the {} bytes at {:#x} lie outside the peer's region", group.length, address);
      }
      memory.add(address, group.length);
    }
  }
  return std::make_shared<Payload>(std::move(memory), gpu, std::move(uses));
}

// The sender keeps a notice until it is acknowledged, and starts again from the first that was turned away.
void Responder::take_notice(std::string_view control) {
  WireReader reader(control);
  const auto number = reader.get<uint64_t>();
  uint64_t& next = *next_notice_;
  if (next == 0) next = number;
  ++unacknowledged_;
  if (number != next) return;
  turned_away_ = !inbox_.offer(peer_name_, reader.get_raw(reader.remaining()));
  if (!turned_away_) {
    ++next;
  } else if (!std::exchange(warned_of_full_inbox_, true)) {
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
    bool reserved = true;
    if (reply.source) reply.outcome = attempt([&] { reserved = reply.source->reserve(BlockUse::Sending); });
    if (!reserved) return true;
    if (reply.outcome || !reply.source) {
      queue(FrameType::Reply, encode(reply.outcome));
      continue;
    }
    queue(FrameType::Reply, encode({}), reply.source,
          [](OutgoingFrame& frame, const Error& error) { frame = OutgoingFrame(FrameType::Reply, encode(error)); });
  }
  return false;
}

bool Responder::queue_notice_ack(TimePoint now) {
  if (unacknowledged_ == 0 || !has_room()) return false;
  if (!ack_due_) ack_due_ = now + kAckDelay;
  if (now < *ack_due_ && unacknowledged_ < kNoticesPerAck) return true;
  queue(FrameType::NoticeAck, WireWriter().put(*next_notice_).put_flag(std::exchange(turned_away_, false)).bytes());
  unacknowledged_ = 0;
  ack_due_.reset();
  return false;
}

}  // namespace tensorferry::detail
