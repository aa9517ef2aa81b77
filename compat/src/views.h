#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "nixl_types.h"
#include "tensorferry/device_link.h"

namespace tensorferry::nixl {

// An agent's memory views. Each is a device link, and its handle is the link's.
class Views {
 public:
  explicit Views(Seconds timeout) : timeout_(timeout) {}

  nixlMemViewH open(Agent& agent, std::span<const Window> windows);
  // Throws what went wrong on it, after it has been released.
  void release(nixlMemViewH view);
  void release_all();

 private:
  const Seconds timeout_;
  std::mutex mutex_;
  std::map<nixlMemViewH, std::unique_ptr<DeviceLink>> links_;
};

}  // namespace tensorferry::nixl
