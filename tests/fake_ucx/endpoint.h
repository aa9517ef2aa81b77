// One end of a reliable connection: how it pairs up, fails and closes.
#pragma once

#include "worker.h"

struct ucp_ep : std::enable_shared_from_this<ucp_ep> {
 public:
  ucp_ep(ucp_worker& owner, const fake_ucx::Address& other, uint64_t number);

  bool is_up() const { return status == UCS_OK; }
  fake_ucx::Cut cut() const;
  // Runs `step` when the next packet gets through, or when the endpoint is no longer up and has been flushed. A silent
  // cut holds it back until it heals, as retransmission would.
  void transmit(fake_ucx::Task step);
  // Fails the endpoint unless the other end would answer now.
  bool reaches_peer();

  void fail(ucs_status_t cause);
  // Fails it without telling its user.
  void stop(ucs_status_t cause);
  // Moves its messages along.
  void exchange();

  ucp_worker& worker;
  const fake_ucx::Address peer;
  const uint64_t place;
  ucs_status_t status = UCS_OK;
  ucp_err_handler_t on_error{};
  // Only an endpoint that ucp_ep_create() has given out has the first.
  std::unique_ptr<fake_ucx::Wire> outgoing, incoming;
  size_t unacknowledged_fragments = 0;  // Of writes.
  std::vector<fake_ucx::RequestRef> flushes;
  std::vector<fake_ucx::Task> held_back_writes;

 private:
  void attempt(const fake_ucx::Task& step);

  fake_ucx::Clock::time_point flushed_at_;
  bool has_seen_the_end_ = false;
};

namespace fake_ucx {

// As in UCX, the endpoint comes into being here if its worker has not created it yet.
void attach_incoming(ucp_worker& worker, const std::string& greeting, std::unique_ptr<Wire> wire);

// In messages.cpp.
void deliver(ucp_ep& endpoint, std::string frame);

}  // namespace fake_ucx
