#include "paths/common/framed_link.h"

namespace tensorferry::detail {
namespace {

// A reply usually comes within this time, and polling for it is cheaper than being woken.
constexpr auto kLinger = 100us;

// One poll keeps the loop from other links for about 100 us at most.
constexpr size_t kBytesPerPoll = 256 * kKiB;
constexpr size_t kPartsPerPoll = 256;

// Small frames are joined to save system calls.
constexpr size_t kMostJoinedBytes = 16 * kKiB;

void append_frame(std::string& bytes, FrameType type, std::string_view control, size_t payload_bytes) {
  const FrameHeader header{type, static_cast<uint32_t>(control.size()), static_cast<uint32_t>(payload_bytes)};
  bytes.append(reinterpret_cast<const char*>(&header), sizeof header).append(control);
}

}  // namespace

FramedLink::OutgoingFrame::OutgoingFrame(FrameType type, std::string_view control,
                                         std::shared_ptr<Payload> frame_payload)
    : payload(std::move(frame_payload)) {
  head.reserve(sizeof(FrameHeader) + control.size());
  append_frame(head, type, control, payload ? payload->size() : 0);
}

void FramedLink::open(std::unique_ptr<ByteStream> stream, std::function<void(const Error&)> on_lost) {
  stream_ = std::move(stream);
  on_lost_ = std::move(on_lost);
  stream_->on_ready = [this] { wake(); };
  wake();
}

void FramedLink::close(const Error& reason) {
  if (!is_open()) return;
  stream_.reset();
  on_lost_ = nullptr;
  outgoing_.clear();
  incoming_payload_.reset();
  on_close(reason);
}

void FramedLink::break_link(const Error& reason) {
  broken_ = reason;
  wake();
}

Activity FramedLink::poll(TimePoint now) {
  if (!is_open()) return Activity::Idle;
  bool busy = false;
  const Outcome failure = broken_ ? broken_ : attempt([&] {
    starved_ = false;
    busy = receive_some();
    starved_ |= produce(now);
    busy |= send_some();
  });
  if (failure) {
    const auto on_lost = std::move(on_lost_);
    // The owner goes first, so that whoever the failed jobs wake already finds the link gone.
    on_lost(*failure);
    close(*failure);
    return Activity::Idle;
  }
  if (busy) return Activity::Busy;
  if (starved_ || now - busy_at_ < kLinger) return Activity::Waiting;
  return stream_->prepare_to_sleep(!outgoing_.empty() && outgoing_.front()->ready) ? Activity::Idle : Activity::Waiting;
}

void FramedLink::queue(FrameType type, std::string_view control) {
  OutgoingFrame* last = outgoing_.empty() ? nullptr : outgoing_.back().get();
  if (last != nullptr && !last->payload && !last->started && last->head.size() < kMostJoinedBytes) {
    return append_frame(last->head, type, control, 0);
  }
  outgoing_.push_back(std::make_shared<OutgoingFrame>(type, control));
}

void FramedLink::queue(FrameType type, std::string_view control, const std::shared_ptr<Payload>& payload,
                       std::function<void(OutgoingFrame&, const Error&)> on_failure) {
  const auto frame = outgoing_.emplace_back(std::make_shared<OutgoingFrame>(type, control, payload));
  frame->ready = false;
  payload->gather(services_.gpu_queue,
                  [self = shared_from_this(), frame, on_failure = std::move(on_failure)](const Outcome& failure) {
                    frame->ready = !failure;
                    if (failure) on_failure(*frame, *failure);
                    self->wake();
                  });
}

bool FramedLink::send_some() {
  size_t total = 0;
  while (total < kBytesPerPoll && !outgoing_.empty() && outgoing_.front()->ready) {
    OutgoingFrame& frame = *outgoing_.front();
    Spans& spans = frame.payload ? frame.payload->stream() : frame.head_alone;
    if (!std::exchange(frame.started, true)) spans.prepend(frame.head.data(), frame.head.size());
    const size_t sent = stream_->send(spans.remaining());
    if (sent == 0) break;
    total += sent;
    spans.advance(sent);
    if (spans.bytes() == 0) outgoing_.pop_front();
  }
  if (total > 0) busy_at_ = Clock::now();
  return total > 0;
}

bool FramedLink::receive_some() {
  size_t total = 0;
  for (size_t part = 0; part < kPartsPerPoll && total < kBytesPerPoll; ++part) {
    const size_t received = receive_part();
    if (received == 0) break;
    total += received;
    missing_ -= received;
    while (missing_ == 0) finish_part();
  }
  if (total > 0) busy_at_ = Clock::now();
  return total > 0;
}

size_t FramedLink::receive_part() {
  iovec flat{};
  if (stage_ == Stage::Header) {
    flat = {reinterpret_cast<char*>(&header_ + 1) - missing_, missing_};
  } else if (stage_ == Stage::Control) {
    flat = {control_.data() + control_.size() - missing_, missing_};
  } else if (!incoming_payload_) {
    control_.resize(64 * kKiB);
    flat = {control_.data(), std::min(control_.size(), missing_)};
  } else {
    starved_ = !incoming_payload_->reserve(BlockUse::Receiving);
    if (starved_) return 0;
    const size_t received = stream_->receive(incoming_payload_->stream().remaining());
    incoming_payload_->stream().advance(received);
    return received;
  }
  return stream_->receive({&flat, 1});
}

void FramedLink::finish_part() {
  switch (stage_) {
    case Stage::Header:
      if (header_.control_bytes > kMaxControlBytes || header_.payload_bytes > kSegmentBytes) {
        fail(ErrorCode::Refused, "a frame of {} + {} bytes is too large", header_.control_bytes, header_.payload_bytes);
      }
      control_.resize(header_.control_bytes);
      missing_ = header_.control_bytes;
      stage_ = Stage::Control;
      break;
    case Stage::Control:
      incoming_payload_ = begin_frame(header_, control_);
      missing_ = header_.payload_bytes;
      stage_ = Stage::Payload;
      break;
    case Stage::Payload:
      missing_ = sizeof header_;
      stage_ = Stage::Header;
      end_frame(header_.type, std::exchange(incoming_payload_, nullptr));
      break;
  }
}

}  // namespace tensorferry::detail
