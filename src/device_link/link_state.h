#pragma once

#include "agent/agent_core.h"
#include "device_link/forwarder.h"
#include "rdma/window_requests.h"

namespace tensorferry::detail {

// What is behind a DeviceLink. Thread-safe.
class DeviceLinkState {
 public:
  struct Window {
    std::shared_ptr<PeerState> peer;  // Null for the agent's own memory.
    uint64_t address = 0;
    uint64_t length = 0;
  };

  DeviceLinkState(std::shared_ptr<AgentCore> agent, std::span<const Window> windows, Gpu& gpu, Seconds timeout);
  DeviceLinkState(const DeviceLinkState&) = delete;
  DeviceLinkState& operator=(const DeviceLinkState&) = delete;
  ~DeviceLinkState();

  bool is_inherited() const { return !agent_->lifetime().in_own_process(); }
  device::Link* handle();
  bool is_mapped(size_t window);
  void wake();
  void check();
  void close();

 private:
  // A peer with windows. The first is the agent itself.
  struct Owner {
    std::shared_ptr<PeerState> peer;
    std::shared_ptr<Plan> plan = {};  // Its remote regions hold the windows.

    // These belong to the agent's loop.
    Loop::Subscription posting = {};  // Keeps the connection, and so the peer's pins or grant.
    Loop::Subscription waiting = {};
    CopyRef mapping = {};
    std::shared_ptr<WindowRequests> requests = {};
    Loop::Subscription grant = {};
    std::optional<WindowRequests::Grant> granted = {};
  };

  std::unique_lock<std::mutex> lock_open();
  void add_window(const Window& window);
  void await(uint32_t owner, const std::function<bool()>& is_done_in_loop);
  bool choose_route(uint32_t number);
  void open_over_network(uint32_t number);
  void locate_windows();
  void upload();
  void watch_peers();
  void release();

  const std::shared_ptr<AgentCore> agent_;
  const Services& services_ = agent_->services();
  Gpu& gpu_;
  const Seconds timeout_;
  const TimePoint open_by_ = time_after(timeout_);
  std::vector<Owner> owners_{1};
  std::vector<device::layout::Window> windows_;
  std::vector<size_t> regions_of_windows_;  // Indices into their owners' plans.

  std::optional<LinkStatus> status_;
  std::unique_ptr<ImportedMemory> handle_;
  std::optional<WriteNics> nics_;
  WriteNic* nic_ = nullptr;
  std::shared_ptr<Forwarder> forwarder_;
  Loop::Subscription watch_timer_;
  std::mutex mutex_;
};

}  // namespace tensorferry::detail
