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

template <class Visit>
bool RegionIndex::search(uint64_t first, uint64_t last, Visit visit) const {
  for (const auto& [bits, regions] : by_size_class_) {
    for (auto entry = std::reverse_iterator(regions.upper_bound({last, UINT64_MAX})); entry != regions.rend();
         ++entry) {
      const RegionRef& region = entry->second;
      if (region->address < first && std::cmp_greater(std::bit_width(first - region->address), bits)) break;
      if (visit(region)) return true;
    }
  }
  return false;
}

RegionRef RegionIndex::covering(uint64_t address, uint64_t length) const {
  const RegionRef* newest = nullptr;
  search(address, address, [&](const RegionRef& region) {
    const bool is_newer = newest == nullptr || region->generation > (*newest)->generation;
    if (is_newer && region->holds(address, length)) newest = &region;
    return false;
  });
  return newest == nullptr ? nullptr : *newest;
}

RegionRef RegionIndex::oldest_covering(uint64_t address, uint64_t length, const Filter& accepts) const {
  const RegionRef* oldest = nullptr;
  search(address, address, [&](const RegionRef& region) {
    const bool is_older = oldest == nullptr || region->generation < (*oldest)->generation;
    if (is_older && region->holds(address, length) && accepts(*region)) oldest = &region;
    return false;
  });
  return oldest == nullptr ? nullptr : *oldest;
}

bool RegionIndex::overlaps_another(const RegionInfo& region) const {
  if (region.length == 0) return false;
  return search(region.address, region.address + region.length - 1, [&](const RegionRef& other) {
    return other->generation != region.generation && other->length > 0 &&
           other->address + other->length > region.address;
  });
}

std::vector<RegionRef> RegionIndex::oldest_first() const {
  std::vector<RegionRef> regions;
  regions.reserve(by_generation_.size());
  for (const auto& entry : by_generation_) regions.push_back(entry.second);
  std::sort(regions.begin(), regions.end(), [](const auto& a, const auto& b) { return a->generation < b->generation; });
  return regions;
}

}  // namespace tensorferry::detail
