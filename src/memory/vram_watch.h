#pragma once

#include <map>
#include <mutex>
#include <thread>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "memory/access_tables.h"

// An application may put other physical memory under a registered range of VRAM without telling anyone, as vLLM's sleep
// mode does. Its own kernels follow, but a peer's mapping and a NIC's registration stay with the old memory.
namespace tensorferry::detail {

// The allocations that were under a region at one time.
struct Backing {
  RegionRef region;
  uint32_t version = 0;
  std::vector<VramAllocation> allocations;
  std::atomic<bool> replaced{false};

  // Asks the driver about those that overlap the range.
  bool is_intact(uint64_t address, uint64_t length) const;
};

using BackingRef = std::shared_ptr<const Backing>;

// Notices when the memory under a region is replaced: at once if a peer asks through the shared table, and otherwise
// within a fraction of a second, so that everyone lets go of the old memory. Thread-safe.
class VramWatch {
 public:
  // `on_replaced` is called on any thread, and must not call back.
  VramWatch(const GenerationTable& table, std::function<void(const RegionRef&)> on_replaced)
      : table_(table), on_replaced_(std::move(on_replaced)) {}
  ~VramWatch() { stop(); }

  // What is under the region as far as is known, watched until it is replaced or the region is revoked. Throws
  // ErrorCode::Stale if part of the region has no memory.
  BackingRef watch(const RegionRef& region);

  // Looks at every watched region now.
  void sweep();

  void stop();

 private:
  // The bit by which peers ask about an allocation, its address and its id. Regions may share one.
  using Key = std::tuple<uint32_t, uint64_t, uint64_t>;

  void work();
  bool wanted_are_intact();
  void sweep_locked();

  const GenerationTable& table_;
  const std::function<void(const RegionRef&)> on_replaced_;
  std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<Backing>> by_generation_;
  std::map<Key, size_t> regions_by_allocation_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace tensorferry::detail
