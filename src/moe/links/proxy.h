#pragma once

#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "base/fork.h"
#include "base/log.h"
#include "moe/backend.h"
#include "moe/links/channel.h"
#include "moe/links/host_heartbeat.h"
#include "tensorferry/agent.h"

namespace tensorferry::detail::moe {

// Reaches peers that cannot be mapped. The phases write into a copy of the peer's inbox in host memory, and a thread
// forwards what changes there through a transfer agent. Inboxes are in host memory too, so no kernel is needed.
class Proxy {
 public:
  class Channel;

  Proxy(const std::string& name, const Config& config, const Group& group, Backend& backend,
        const HostHeartbeat& heartbeat, const Log& log);
  ~Proxy();

  std::unique_ptr<Channel> open();

  // Ends a nap, for a caller who knows that work is coming.
  void wake();

 private:
  struct RegisteredBuffer {
    std::unique_ptr<Buffer> buffer;
    std::optional<Region> region = {};
  };

  void work();
  bool pass();
  void free_unused(Seconds timeout);

  const uint32_t forks_ = fork_count();
  Group group_;
  Backend& backend_;
  const HostHeartbeat& heartbeat_;
  const Log& log_;
  // Of channels that have ended; a frozen peer may still write them. They must outlast the agent's attempt to close.
  std::list<RegisteredBuffer> unused_;
  std::unique_ptr<Agent> agent_;
  bool holds_port_ = false;
  std::mutex mutex_;
  std::map<uint64_t, Channel*> channels_;
  EventFd wakeup_;
  std::atomic<bool> napping_{false};
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

// One link through the proxy. The last thing that each side sends is a close message with its close_reason, which the
// other answers with its own. After both, neither has anything on its way to an agent that may close.
class Proxy::Channel final : public moe::Channel {
 public:
  explicit Channel(Proxy& proxy);
  ~Channel() override { release(); }

  std::byte* inbox() const override { return buffers_.front().buffer->data(); }
  std::byte* outbox() const override { return buffers_.back().buffer->data(); }

  // What the far side gives to start().
  std::string connection_info() const;
  void start(std::string_view connection_info);
  // Does not wait. Throws if no path reaches the peer.
  bool has_reached_peer() const;

  CloseState close_state() const override;

 private:
  friend class Proxy;

  // The words of an InboxHeader, in order, and one that stays between the proxies: how many messages have arrived.
  static constexpr uint32_t kHeartbeat = offsetof(InboxHeader, heartbeat) / sizeof(uint64_t);
  static constexpr uint32_t kCloseReason = offsetof(InboxHeader, close_reason) / sizeof(uint64_t);
  static constexpr uint32_t kReceipt = kCloseReason + 1;

  void release();

  // True while there is something to do.
  bool forward();
  bool forward_changes();
  bool poll_transfers();
  void forward_word(uint32_t index, uint64_t value);
  void forward_message(uint32_t slot, uint64_t flag);
  void send_close(uint64_t close_reason);
  std::string encode(uint32_t index, uint64_t value) const;
  void accept(uint32_t index, uint64_t value);

  Proxy& proxy_;
  uint64_t id_;
  std::list<RegisteredBuffer> buffers_;  // The inbox and the outbox.
  std::optional<Peer> peer_;
  uint64_t far_id_ = 0;
  uint64_t far_inbox_ = 0;
  std::optional<Transfer> probe_;
  MaybeError probe_failure_;

  std::array<uint64_t, kCloseReason> forwarded_{};
  uint64_t forwarded_host_heartbeat_ = 0;
  // A buffer slot is written again only after the peer has read it, so it has one transfer at most.
  std::array<std::optional<Transfer>, kMaxBufferSlots> running_;

  uint64_t messages_sent_ = 0;
  uint64_t messages_confirmed_ = 0;
  uint64_t messages_arrived_ = 0;
  std::optional<TimePoint> receipt_due_at_;

  std::optional<TimePoint> close_sent_at_;
  bool peer_has_closed_ = false;
  bool is_lost_ = false;
};

}  // namespace tensorferry::detail::moe
