#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "tensorferry/agent.h"

namespace tensorferry {

namespace detail {
class DeviceLinkState;
}

namespace device {
struct Link;
}

// A range of VRAM within one registration. One of no bytes keeps a place in the list.
struct Window {
  std::optional<Peer> owner;  // Empty for the agent's own memory.
  uint64_t address = 0;
  uint64_t length = 0;
};

struct DeviceLinkOptions {
  std::optional<int> device = {};  // The GPU whose kernels use the link. Empty takes the thread's current one.
  Seconds timeout{30};             // For opening the link, and for each wait of a kernel.
};

// Lets kernels write into peers' registered VRAM, through the calls in tensorferry/device/link.cuh. They name each
// window by its position in the list. The peers' programs take no part.
class TENSORFERRY_API DeviceLink {
 public:
  // Waits until every window is mapped or can be written by RDMA. The windows of one peer must lie on one GPU.
  DeviceLink(Agent& agent, std::span<const Window> windows, const DeviceLinkOptions& options = {});
  DeviceLink(const DeviceLink&) = delete;
  DeviceLink& operator=(const DeviceLink&) = delete;
  // Closes the link, and logs what close() would throw.
  ~DeviceLink();

  // In VRAM, for the kernels. It is valid until close().
  device::Link* handle() const;
  bool is_mapped(size_t window) const;

  // The thread behind network windows naps when it has had no request for 5 ms. This makes it poll for 5 ms again, so
  // call it before launching a kernel or graph after a pause. It does not wait.
  void wake();

  // Throws if a peer has failed, which lasts, or if a kernel's call has failed since the last check.
  void check() const;

  // Only after the last kernel that uses the link has ended, and before the agent closes. It waits for what they have
  // queued, and throws if some of that did not arrive. The link is closed even then.
  void close();

 private:
  std::unique_ptr<detail::DeviceLinkState> state_;
};

}  // namespace tensorferry
