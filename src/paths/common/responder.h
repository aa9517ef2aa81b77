#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "paths/common/framed_link.h"
#include "paths/common/inbox.h"

namespace tensorferry::detail {

// The acceptor's end of a link: serves a peer's segments from registered memory and takes its notices.
class Responder final : public FramedLink {
 public:
  Responder(const Services& services, Inbox& inbox, const Greeting& greeting);

  // Lets go of every revoked region, however long the peer takes over the frames that used it.
  void release_revoked_regions();

 private:
  struct Reply {
    bool decided = false;
    Outcome outcome;
    std::shared_ptr<Payload> source;
  };

  std::shared_ptr<Payload> begin_frame(const FrameHeader& header, std::string_view control) override;
  void end_frame(FrameType type, const std::shared_ptr<Payload>& payload) override;
  bool produce(TimePoint now) override;
  void on_close(const Error& /*reason*/) override { replies_.clear(); }

  std::shared_ptr<Payload> resolve(std::string_view groups, bool writing) const;
  void take_notice(std::string_view control);
  bool queue_replies();
  bool queue_notice_ack(TimePoint now);

  Inbox& inbox_;
  std::string peer_name_;
  Inbox::Position next_notice_;
  unsigned unacknowledged_ = 0;
  bool turned_away_ = false;
  bool warned_of_full_inbox_ = false;
  std::optional<TimePoint> ack_due_;
  std::deque<std::shared_ptr<Reply>> replies_;
};

}  // namespace tensorferry::detail
