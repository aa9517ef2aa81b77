#include "memory/registry.h"

#include <mutex>

#include "base/error.h"
#include "base/memory_reserve.h"
#include "platform/host.h"

namespace tensorferry::detail {
namespace {

// Shared by all agents, so that one agent never mistakes another's Region for its own.
std::atomic<uint64_t> last_generation{0};

constexpr size_t kMostRememberedOverlaps = size_t{1} << 17;

bool matches(const RegionInfo& known, const Region& region) {
  return !known.is_lease && known.address == region.address && known.length == region.length;
}

[[noreturn]] void fail_unknown(const Region& region) {
  fail(ErrorCode::NotRegistered, "the region of {} bytes at {:#x} is not registered with this agent", region.length,
       region.address);
}

RegionRef examine(uint64_t address, uint64_t length, std::optional<MemoryType> declared, bool read_only) {
  if (address + length < address || address + length > CopyEntry::kAddressMask) {
    fail(ErrorCode::InvalidArgument, "the {} bytes at {:#x} wrap or pass the end of the address space", length,
         address);
  }
  auto region = std::make_shared<RegionRecord>(RegionInfo{0, 0, address, length, {}, read_only});
  Place& place = region->place;
  if (length == 0) {
    place.type = declared.value_or(MemoryType::Dram);
    return region;
  }
  const GpuPlacement placement = locate_on_gpu(address, length);
  place.type = placement.vram ? MemoryType::Vram : MemoryType::Dram;
  region->gpu = placement.gpu;
  if (placement.gpu != nullptr) place.gpu = placement.gpu->uuid();
  if (!placement.vram) {
    const PageAccess access = probe_pages(address, length);
    if (access == PageAccess::None) {
      fail(ErrorCode::InvalidArgument, "the {} bytes at {:#x} are not all accessible memory{}", length, address,
           built_with_cuda() ? "" : " (this build of TensorFerry has no CUDA support)");
    }
    region->read_only |= access == PageAccess::ReadOnly;
    region->shared_memory = SharedMemory::find(address, length);
    place.pinned = placement.gpu != nullptr;
    place.shared = region->shared_memory != nullptr;
  }
  if (declared && *declared != place.type) {
    fail(ErrorCode::InvalidArgument, "the memory at {:#x} is {} but was declared as {}", address, to_string(place.type),
         to_string(*declared));
  }
  return region;
}

}  // namespace

RegionRef Registry::add(uint64_t address, uint64_t length, std::optional<MemoryType> declared, bool read_only) {
  RegionRef region = examine(address, length, declared, read_only);
  const std::lock_guard lock(mutex_);
  enter_locked(region);
  live_.insert(region);
  if (region->place.is_vram() && region->gpu != nullptr) ++vram_regions_[region->gpu];
  return region;
}

RegionRef Registry::add_lease() {
  auto lease = std::make_shared<RegionRecord>(RegionInfo{.place = {}, .is_lease = true});
  const std::lock_guard lock(mutex_);
  enter_locked(lease);
  return lease;
}

void Registry::enter_locked(const RegionRef& region) {
  if (closed_) fail(ErrorCode::Released, "the agent is closed");
  require_memory_reserve();
  if (unforgotten_.size() == kMaxRegions) {
    fail(ErrorCode::LimitExceeded, "an agent can have at most {} regions and leases", kMaxRegions);
  }
  region->generation = newest_generation_ = ++last_generation;
  region->slot = free_slots_.empty() ? static_cast<uint32_t>(unforgotten_.size()) : free_slots_.back();
  if (!free_slots_.empty()) free_slots_.pop_back();
  unforgotten_.emplace(region->generation, region);
  generations_.publish(*region);
}

RegionRef Registry::revoke(const Region& region) {
  const std::lock_guard lock(mutex_);
  const auto found = unforgotten_.find(region.generation);
  if (found == unforgotten_.end() || !matches(*found->second, region)) fail_unknown(region);
  revoke_locked(found->second);
  return found->second;
}

void Registry::revoke_lease(const RegionRef& lease) {
  const std::lock_guard lock(mutex_);
  revoke_locked(lease);
}

void Registry::revoke_locked(const RegionRef& region) {
  if (region->revoked.exchange(true)) return;
  generations_.revoke(*region);
  live_.erase(*region);
  if (!closed_ && region->generation < newest_generation_ && live_.overlaps_another(*region)) {
    if (last_contemporaries_.size() == kMostRememberedOverlaps)
      last_contemporaries_.erase(last_contemporaries_.begin());
    last_contemporaries_.emplace(region->generation, newest_generation_);
  }
  const bool counted = region->place.is_vram() && region->gpu != nullptr;
  if (counted && --vram_regions_[region->gpu] == 0) vram_regions_.erase(region->gpu);
}

void Registry::forget(const RegionRecord& region) {
  const std::lock_guard lock(mutex_);
  const auto removed = unforgotten_.extract(region.generation);
  if (removed.empty()) return;
  free_slots_.push_back(region.slot);
  removed.mapped()->shared_memory.reset();  // Old lists may keep the record for long.
}

std::vector<RegionRef> Registry::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  std::vector<RegionRef> regions;
  for (const auto& entry : unforgotten_) revoke_locked(regions.emplace_back(entry.second));
  return regions;
}

RegionRef Registry::require(uint64_t generation) const {
  const std::shared_lock lock(mutex_);
  RegionRef region = live_.find(generation);
  if (!region) fail(ErrorCode::Stale, "the peer has deregistered the region; its current metadata is needed");
  return region;
}

RegionRef Registry::require(const Region& region) const {
  const std::shared_lock lock(mutex_);
  RegionRef known = live_.find(region.generation);
  if (!known || !matches(*known, region)) fail_unknown(region);
  return known;
}

RegionRef Registry::require_lease(uint64_t generation) const {
  const std::shared_lock lock(mutex_);
  const auto found = unforgotten_.find(generation);
  if (found == unforgotten_.end() || !found->second->is_lease) throw lease_ended();
  return found->second;
}

RegionRef Registry::covering(uint64_t address, uint64_t length) const {
  const std::shared_lock lock(mutex_);
  return live_.covering(address, length);
}

RegionRef Registry::oldest_covering(uint64_t address, uint64_t length, const RegionIndex::Filter& accepts) const {
  const std::shared_lock lock(mutex_);
  return live_.oldest_covering(address, length, accepts);
}

uint64_t Registry::last_contemporary(uint64_t generation) const {
  const std::shared_lock lock(mutex_);
  if (live_.find(generation)) return 0;
  const auto found = last_contemporaries_.find(generation);
  return found == last_contemporaries_.end() ? generation : found->second;
}

Registry::Snapshot Registry::snapshot() const {
  const std::shared_lock lock(mutex_);
  return {live_.oldest_first(), newest_generation_};
}

PreparedList Registry::prepare(std::span<const Run> runs, std::optional<MemoryType> type) const {
  const std::shared_lock lock(mutex_);
  return {runs, type, live_, "this agent"};
}

std::vector<Gpu*> Registry::gpus() const {
  const std::shared_lock lock(mutex_);
  std::vector<Gpu*> gpus;
  for (const auto& entry : vram_regions_) gpus.push_back(entry.first);
  return gpus;
}

Gpu* Registry::only_gpu() const {
  const std::shared_lock lock(mutex_);
  return vram_regions_.size() == 1 ? vram_regions_.begin()->first : nullptr;
}

}  // namespace tensorferry::detail
