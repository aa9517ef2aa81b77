#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "memory/job.h"
#include "paths/common/framed_link.h"

namespace tensorferry::detail {

// The dialer's end of a link: streams jobs, a segment of each in turn, and sends notices.
class Requester final : public FramedLink {
 public:
  explicit Requester(const Services& services) : FramedLink(services) {}

  void start(const JobRef& job);

  // Written to the stream before this returns, unless the stream is backed up.
  void send_notice(uint64_t number, std::string_view message);
  std::function<void(uint64_t next_expected, bool turned_away)> on_notice_ack;

 private:
  struct Flow {
    JobRef job;
    PlanCursor cursor;
    std::shared_ptr<RegionUses> uses;
    size_t unchecked_regions = 0;
    unsigned unsettled = 0;  // Replies and kernels that the job's end must wait for.
    Outcome outcome = {};
  };
  using FlowRef = std::shared_ptr<Flow>;

  struct Request {
    FlowRef flow;  // Null once the answer no longer matters.
    size_t bytes = 0;
    size_t reply_bytes = 0;
    std::shared_ptr<Payload> destination = {};
    std::weak_ptr<Payload> source = {};
  };

  std::shared_ptr<Payload> begin_frame(const FrameHeader& header, std::string_view control) override;
  void end_frame(FrameType type, const std::shared_ptr<Payload>& payload) override;
  bool produce(TimePoint now) override;
  void on_close(const Error& reason) override;

  void request_check(const FlowRef& flow);
  bool request_segment(const FlowRef& flow);
  void settle(const FlowRef& flow, size_t bytes, const Outcome& outcome);
  void halt(const FlowRef& flow, const Error& reason);
  static void end_if_settled(Flow& flow);

  std::deque<FlowRef> ready_;
  std::deque<Request> unanswered_;
  Outcome reply_outcome_;
};

}  // namespace tensorferry::detail
