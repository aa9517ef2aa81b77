#include "memory/region_index.h"

#include <algorithm>
#include <bit>

namespace tensorferry::detail {

void RegionIndex::insert(const RegionRef& region) {
  if (!by_generation_.emplace(region->generation, region).second) return;
  by_size_class_[std::bit_width(region->length)].emplace(std::pair(region->address, region->generation), region);
}

void RegionIndex::erase(const RegionInfo& region) {
  const auto removed = by_generation_.extract(region.generation);
  if (removed.empty()) return;
  const RegionRecord& known = *removed.mapped();
  const auto size_class = by_size_class_.find(std::bit_width(known.length));
  size_class->second.erase({known.address, known.generation});
  if (size_class->second.empty()) by_size_class_.erase(size_class);
}

RegionRef RegionIndex::find(uint64_t generation) const {
  const auto found = by_generation_.find(generation);
  return found == by_generation_.end() ? nullptr : found->second;
}

RegionRef RegionIndex::covering(uint64_t address, uint64_t length) const {
  const RegionRef* newest = nullptr;
  for (const auto& [bits, regions] : by_size_class_) {
    for (auto entry = std::reverse_iterator(regions.upper_bound({address, UINT64_MAX})); entry != regions.rend();
         ++entry) {
      const RegionRef& region = entry->second;
      if (std::cmp_greater(std::bit_width(address - region->address), bits)) break;
      if (!region->holds(address, length)) continue;
      if (newest == nullptr || region->generation > (*newest)->generation) newest = &region;
    }
  }
  return newest == nullptr ? nullptr : *newest;
}

std::vector<RegionRef> RegionIndex::oldest_first() const {
  std::vector<RegionRef> regions;
  regions.reserve(by_generation_.size());
  for (const auto& entry : by_generation_) regions.push_back(entry.second);
  std::sort(regions.begin(), regions.end(), [](const auto& a, const auto& b) { return a->generation < b->generation; });
  return regions;
}

}  // namespace tensorferry::detail
