#pragma once

#include <array>
#include <map>
#include <memory>

#include "base/crypto.h"
#include "paths/ucx/registrations.h"

namespace tensorferry::detail {

// An agent's UCX, which starts with the first link that needs it. Lives in the loop.
//
// UCX pairs the endpoints between two workers in the order in which each side made them. So links that an agent
// dials and links that it accepts have separate workers, and the two ends compare how many they have made.
class UcxHub final : public Pollable, public std::enable_shared_from_this<UcxHub> {
 public:
  enum class Side : uint8_t { Dialer, Acceptor };

  explicit UcxHub(const Services& services) : services_(services) {}

  // Before any link. UCX may use TCP only on the interface that has this address.
  void set_tcp_address(std::string address) { tcp_address_ = std::move(address); }

  // Why trying is pointless, as far as can be told without loading UCX.
  Outcome objection() const;

  // `started` is called later, unless the subscription has ended. What follows needs it to have succeeded.
  [[nodiscard]] Loop::Subscription start(Side side, Completion started);

  const std::string& address(Side side) { return part(side).worker->address(); }
  uint64_t endpoints_made(Side side, const std::string& peer_address) { return part(side).made[sha256(peer_address)]; }
  std::unique_ptr<ucx::Endpoint> connect(Side side, const std::string& peer_address, std::function<void(const Error&)> on_failure);
  [[nodiscard]] Loop::Subscription receive(Side side, uint64_t link, std::function<void(ucx::Arrival)> on_arrival);

  UcxRegistrations& registrations() { return *registrations_; }
  bool handles_vram() const { return handles_vram_; }
  // Around calls that start work on buffers. `gpu` is null unless they are VRAM.
  void work_on(Gpu* gpu, const Task& calls);

  void release(const RegionInfo& revoked);
  // After all links have closed.
  void close();

  Activity poll(TimePoint now) override;

 private:
  struct Part {
    std::shared_ptr<ucx::Worker> worker;
    Loop::Subscription watch;
    bool starting = false;
    std::map<uint64_t, Completion> waiters;
    std::unordered_map<uint64_t, std::function<void(ucx::Arrival)>> links;
    std::map<Digest, uint64_t> made;
  };

  Part& part(Side side) { return parts_.at(static_cast<size_t>(side)); }
  void wake() { services_.loop.activate(shared_from_this()); }
  std::shared_ptr<ucx::Worker> make_worker(Side side);
  void on_started(Side side, const Outcome& failure, std::shared_ptr<ucx::Worker> worker);

  const Services& services_;
  std::string tcp_address_;
  std::shared_ptr<ucx::Context> context_;  // Made by a chore, before the first on_started().
  std::shared_ptr<UcxRegistrations> registrations_;
  std::array<Part, 2> parts_;
  uint64_t next_waiter_ = 0;
  bool handles_vram_ = false;
  bool closed_ = false;
  Gpu* gpu_ = nullptr;
  TimePoint busy_at_;
};

}  // namespace tensorferry::detail
