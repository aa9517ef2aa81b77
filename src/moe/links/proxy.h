#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "base/log.h"
#include "moe/backend.h"
#include "tensorferry/agent.h"

namespace tensorferry::detail::moe {

// Reaches peers that cannot be mapped. The halves write into a copy of the peer's inbox in host memory, and a thread
// forwards what changes there through a transfer agent. Inboxes are in host memory too, so no kernel is needed.
class Proxy {
 public:
  class Channel;

  Proxy(const std::string& name, const Config& config, const Group& group, Backend& backend, const Log& log);
  ~Proxy();

  std::unique_ptr<Channel> open();

  // Ends a nap, for a caller who knows that work is coming.
  void wake();

 private:
  void work();
  bool pass();

  Group group_;
  Backend& backend_;
  const Log& log_;
  // Buffers that a frozen peer may still write. They must outlast the agent's attempt to close.
  std::vector<std::unique_ptr<Buffer>> unsafe_to_reuse_;
  Agent agent_;
  std::mutex mutex_;
  std::map<uint64_t, Channel*> channels_;
  EventFd wakeup_;
  std::atomic<bool> napping_{false};
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

// One link through the proxy.
class Proxy::Channel {
 public:
  explicit Channel(Proxy& proxy);
  // Forwards what is left, for a second at most.
  ~Channel();

  std::byte* inbox() const { return inbox_->data(); }
  std::byte* outbox() const { return outbox_->data(); }

  // What the far side gives to start().
  std::string invitation() const;
  void start(std::string_view invitation);

 private:
  friend class Proxy;

  // The words of an InboxHeader, in order.
  static constexpr uint32_t kFarewell = offsetof(InboxHeader, farewell) / sizeof(uint64_t);
  static constexpr uint32_t kWords = kFarewell + 1;

  // True while there is something to do.
  bool forward();
  bool forward_changes();
  void forward_word(uint32_t index, uint64_t value);
  void accept(uint32_t index, uint64_t value) const;

  Proxy& proxy_;
  uint64_t id_;
  std::unique_ptr<Buffer> inbox_;
  std::unique_ptr<Buffer> outbox_;
  Region inbox_region_;
  Region outbox_region_;
  std::optional<Peer> peer_;
  uint64_t far_id_ = 0;
  uint64_t far_inbox_ = 0;
  std::array<uint64_t, kWords> forwarded_{};
  std::vector<Transfer> running_;
  bool ended_ = false;
};

}  // namespace tensorferry::detail::moe
