#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "base/loop.h"
#include "memory/payload.h"
#include "net/byte_stream.h"
#include "paths/common/frames.h"
#include "paths/common/route.h"

namespace tensorferry::detail {

// Moves frames over a stream; the two ends of a link build on it. Lives in the loop.
class FramedLink : public Pollable, public std::enable_shared_from_this<FramedLink> {
 public:
  void open(std::unique_ptr<ByteStream> stream, std::function<void(const Error&)> on_lost);
  bool is_open() const { return stream_ != nullptr; }

  // Does not call `on_lost`. Not from within one of the link's own callbacks.
  void close(const Error& reason);

  Activity poll(TimePoint now) final;

 protected:
  struct OutgoingFrame {
    OutgoingFrame(FrameType type, std::string_view control, std::shared_ptr<Payload> frame_payload = nullptr);

    std::string head;
    std::shared_ptr<Payload> payload;
    Spans head_alone;
    bool ready = true;  // False while the payload is being gathered.
    bool started = false;
  };

  explicit FramedLink(const Services& services) : services_(services) {}

  // Returns where the frame's payload goes, or null to discard it. Throws if the peer broke the protocol.
  virtual std::shared_ptr<Payload> begin_frame(const FrameHeader& header, std::string_view control) = 0;
  virtual void end_frame(FrameType type, const std::shared_ptr<Payload>& payload) = 0;
  // Queues more frames. True if some must wait for a reason that raises no event.
  virtual bool produce(TimePoint now) = 0;
  virtual void on_close(const Error& reason) = 0;

  // Few frames are queued at a time, since each may hold a pinned block.
  bool has_room() const { return outgoing_.size() < 4; }
  void queue(FrameType type, std::string_view control);
  // The payload has been reserved. If gathering it fails, `on_failure` must replace the frame or break the link.
  void queue(FrameType type, std::string_view control, const std::shared_ptr<Payload>& payload,
             std::function<void(OutgoingFrame&, const Error&)> on_failure);
  bool send_some();
  void wake() { services_.loop.activate(shared_from_this()); }
  void break_link(const Error& reason);

  const Services& services_;
  std::deque<std::shared_ptr<OutgoingFrame>> outgoing_;
  std::shared_ptr<Payload> incoming_payload_;  // Reset it to discard the rest.

 private:
  enum class Stage : uint8_t { Header, Control, Payload };

  bool receive_some();
  size_t receive_part();
  void finish_part();

  std::unique_ptr<ByteStream> stream_;
  std::function<void(const Error&)> on_lost_;
  Outcome broken_;
  TimePoint busy_at_;
  bool starved_ = false;

  Stage stage_ = Stage::Header;
  size_t missing_ = sizeof(FrameHeader);
  FrameHeader header_;
  std::string control_;
};

}  // namespace tensorferry::detail
