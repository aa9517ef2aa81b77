#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>

#include "base/crypto.h"
#include "base/loop.h"
#include "platform/locked_memory.h"
#include "rdma/library.h"

namespace tensorferry::detail {

// A library's worker on one NIC, and the rails that use it. It outlives them briefly, for their last operations.
class RdmaWorker final : public Pollable, public std::enable_shared_from_this<RdmaWorker> {
 public:
  // One that misses events polls for this long after its last work, and then ever more rarely. A peer that has been
  // silent for half as long therefore calls for attention on the link's socket.
  static constexpr auto kAttention = 2ms;

  // On any thread.
  RdmaWorker(Loop& loop, RdmaNic nic, const RdmaLibrary& library);
  Loop& loop() const { return loop_; }
  const RdmaNic& nic() const { return nic_; }
  bool misses_events() const { return native_->misses_events(); }
  void expect_message();

  // On any thread. A lane without one-sided reads has this worker copy what a peer reads, which takes polling, and for
  // VRAM the GPU's context. `gpu` is null for DRAM.
  void begin_grant(Gpu* gpu);
  void end_grant() { --grants_; }

  // All else is in its loop, after open().
  void open();
  std::unique_ptr<rdma::Endpoint> make_endpoint(std::function<void(const Error&)> on_failure);
  // Where endpoints pair up in order, it first catches up with those that the peer's worker had made, and gives that
  // count of this worker.
  uint64_t connect(rdma::Endpoint& endpoint, const std::string& peer_address, uint64_t made_by_peer);
  // That count as it is now, for two ends that connect at the same time.
  uint64_t made_for(const std::string& peer_address) const;
  [[nodiscard]] Loop::Subscription receive(uint64_t rail, std::function<void(rdma::Arrival)> on_arrival);

  // Around calls that start operations. `gpu` is null unless their buffers are VRAM.
  void work_on(Gpu* gpu, const Task& calls);

  Activity poll(TimePoint now) override;

 private:
  void wake() { loop_.activate(shared_from_this()); }
  void pay_attention();
  bool progress();
  Activity rest(TimePoint now);
  void look_later(TimePoint now);

  Loop& loop_;
  const RdmaNic nic_;
  const bool pairs_in_order_;
  std::optional<LockedMemoryReserve> reserve_;
  std::unordered_map<uint64_t, std::function<void(rdma::Arrival)>> rails_;
  std::map<Digest, uint64_t> made_;
  std::atomic<Gpu*> gpu_{nullptr};
  std::atomic<size_t> grants_{0};
  TimePoint busy_at_;
  std::unique_ptr<rdma::Worker> native_;
  Loop::Subscription watch_;
  Loop::Subscription look_timer_;
};

// Those of a link, one for each NIC that it uses.
using RdmaWorkers = std::vector<std::shared_ptr<RdmaWorker>>;

}  // namespace tensorferry::detail
