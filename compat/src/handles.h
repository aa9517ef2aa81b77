#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "status.h"
#include "tensorferry/agent.h"

class nixlDlistH {
 public:
  tensorferry::PieceList pieces;
  nixl_mem_t type;
  bool is_local;
  std::optional<tensorferry::Peer> peer;  // Empty for the agent itself.
};

class nixlXferReqH {
 public:
  tensorferry::Transfer transfer;
  std::optional<tensorferry::Peer> peer;
  nixlBackendH* backend;
  std::optional<std::string> message;
  // Why the latest post failed. Programs ignore what a post returns and poll, and must not see an earlier success.
  mutable std::atomic<nixl_status_t> failure = NIXL_SUCCESS;
};

namespace tensorferry::nixl {

// Owns the handles of one kind, so that those that a program never releases end with their agent.
template <class Handle>
class Handles {
 public:
  Handle* adopt(std::unique_ptr<Handle> handle) {
    const std::lock_guard lock(mutex_);
    Handle* address = handle.get();
    owned_.emplace(address, std::move(handle));
    return address;
  }

  std::unique_ptr<Handle> take(const Handle* handle) {
    const std::lock_guard lock(mutex_);
    auto node = owned_.extract(handle);
    if (node.empty()) throw Refusal(NIXL_ERR_INVALID_PARAM, "the handle was released or belongs to another agent");
    return std::move(node.mapped());
  }

 private:
  std::mutex mutex_;
  std::unordered_map<const Handle*, std::unique_ptr<Handle>> owned_;
};

}  // namespace tensorferry::nixl
