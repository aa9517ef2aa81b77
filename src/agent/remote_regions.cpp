#include "agent/remote_regions.h"

#include <unordered_set>

#include "base/limits.h"

namespace tensorferry::detail {

void RemoteRegions::merge(const Metadata& metadata) {
  const std::lock_guard lock(mutex_);
  for (const RegionRef& region : metadata.regions) {
    if (region->generation <= complete_up_to_) continue;
    RegionRef& known = by_slot_[region->slot];
    if (known && known->generation >= region->generation) continue;
    if (known) index_.erase(*known);
    known = region;
    index_.insert(region);
  }
  if (!metadata.complete_up_to) return;
  complete_up_to_ = std::max(complete_up_to_, *metadata.complete_up_to);
  std::unordered_set<uint64_t> listed;
  for (const RegionRef& region : metadata.regions) listed.insert(region->generation);
  std::erase_if(by_slot_, [&](const auto& entry) {
    const RegionInfo& region = *entry.second;
    const bool deregistered = region.generation <= *metadata.complete_up_to && !listed.contains(region.generation);
    if (deregistered) index_.erase(region);
    return deregistered;
  });
}

RegionRef RemoteRegions::find(uint64_t generation) const {
  const std::lock_guard lock(mutex_);
  return index_.find(generation);
}

std::vector<RegionRef> RemoteRegions::oldest_first() const {
  const std::lock_guard lock(mutex_);
  return index_.oldest_first();
}

PreparedList RemoteRegions::prepare(std::span<const Run> runs, std::optional<MemoryType> type,
                                    std::string_view owner_name) const {
  const std::lock_guard lock(mutex_);
  return {runs, type, index_, owner_name};
}

RegionRef RemoteRegions::oldest_covering(uint64_t address, uint64_t length, const RegionIndex::Filter& accepts) const {
  const std::lock_guard lock(mutex_);
  return index_.oldest_covering(address, length, accepts);
}

std::vector<uint64_t> RemoteRegions::overlapped(std::span<const RegionRef> regions) const {
  const std::lock_guard lock(mutex_);
  std::vector<uint64_t> generations;
  for (const RegionRef& region : regions) {
    if (index_.overlaps_another(*region)) generations.push_back(region->generation);
  }
  return generations;
}

void RemoteRegions::note_deregistered(uint64_t generation, uint64_t last_contemporary) {
  if (last_contemporaries_.size() >= 2 * kMaxRegions) last_contemporaries_.clear();  // The peer can be asked again.
  last_contemporaries_.emplace(generation, last_contemporary);
}

uint64_t RemoteRegions::last_contemporary(uint64_t generation) const {
  if (last_contemporaries_.empty()) return 0;
  const auto found = last_contemporaries_.find(generation);
  return found == last_contemporaries_.end() ? 0 : found->second;
}

}  // namespace tensorferry::detail
