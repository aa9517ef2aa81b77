#pragma once

#include <map>

#include "rdma/library.h"
#include "rdma/window_messages.h"

namespace tensorferry::detail {

// The writer's end of the messages in window_messages.h. Lives in the loop.
class WindowRequests final : public MessageHandler, public std::enable_shared_from_this<WindowRequests> {
 public:
  struct Grant {
    std::string address;
    std::vector<std::string> keys;
  };

  // The first call brings the grant or a failure, and a second one the failure that has ended the grant.
  using Answered = std::function<void(const MaybeError& failure, Grant grant)>;

  explicit WindowRequests(const RdmaLibrary& rdma_library) : library(rdma_library) {}
  void use(const std::shared_ptr<FramedLink>& link) { link_ = link; }

  // The grant lasts until the subscription ends.
  [[nodiscard]] Loop::Subscription open(const std::string& own_address, std::span<const RegionRef> regions,
                                        Answered answered);

  void on_message(std::string_view bytes) override;
  void on_close(const Error& reason, std::unique_ptr<ByteStream> stream) override;

  const RdmaLibrary& library;

 private:
  std::weak_ptr<FramedLink> link_;
  uint64_t last_id_ = 0;
  std::map<uint64_t, Answered> open_;
};

}  // namespace tensorferry::detail
