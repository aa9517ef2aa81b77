#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "rpc/connect_request.h"
#include "rpc/framed_link.h"
#include "rpc/notification_queue.h"

namespace tensorferry::detail {

// The acceptor's end of a link: serves a peer's segments from registered memory and takes its notices.
class Responder final : public FramedLink {
 public:
  Responder(const Services& services, NotificationQueue& notifications, const ConnectRequest& request);

  uint64_t connection_id() const { return connection_id_; }

  // Lets go of every revoked region, however long the peer takes over the frames that used it.
  void release_revoked_regions();

 private:
  struct Reply {
    uint64_t segment = 0;
    FrameFlags flags = {};  // Of the request.
    bool decided = false;
    MaybeError error = {};
    PayloadRef source = {};
    PayloadRef destination = {};
    std::string answer = {};  // To an Inquiry, or the StagingNote of a Write.
  };

  PayloadRef begin_frame(const FrameHeader& header, std::string_view control) override;
  void end_frame(const FrameHeader& header) override;
  bool produce(TimePoint now) override;
  void on_close(const Error& reason) override;
  std::pair<FrameType, std::string> substitute_for(uint64_t segment, const Error& failure) override;

  std::string staging_note_for(const Payload& payload) const;
  std::string answer_inquiry(std::string_view control) const;
  void finish_request(const std::shared_ptr<Reply>& reply, uint32_t sum);
  void take_notice(std::string_view control);
  bool queue_replies();
  bool queue_with_payload(const Reply& reply);
  bool queue_notice_ack(TimePoint now);

  NotificationQueue& notifications_;
  std::string peer_name_;
  uint64_t connection_id_;
  uint64_t next_segment_ = 0;
  NotificationQueue::Position next_notice_;
  unsigned unacknowledged_ = 0;
  bool rejected_ = false;
  bool warned_of_full_queue_ = false;
  std::optional<TimePoint> ack_due_;
  std::deque<std::shared_ptr<Reply>> replies_;
};

}  // namespace tensorferry::detail
