#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <unordered_map>
#include <utility>
#include <vector>

#include "memory/region.h"

namespace tensorferry::detail {

// Finds regions by generation and by address. Regions may overlap.
class RegionIndex {
 public:
  void insert(const RegionRef& region);
  void erase(const RegionInfo& region);

  RegionRef find(uint64_t generation) const;

  // The newest region that holds the whole range: an older one may be a stale view of a reused address.
  RegionRef covering(uint64_t address, uint64_t length) const;

  // The oldest of those that hold the whole range and are accepted.
  using Filter = std::function<bool(const RegionInfo&)>;
  RegionRef oldest_covering(uint64_t address, uint64_t length, const Filter& accepts) const;

  // Whether another region shares a byte with this one, which need not be in the index.
  bool overlaps_another(const RegionInfo& region) const;

  std::vector<RegionRef> oldest_first() const;

 private:
  using ByAddress = std::map<std::pair<uint64_t, uint64_t>, RegionRef>;

  // Visits the regions that start at or before `last` and may reach `first`, until `visit` returns true.
  template <class Visit>
  bool search(uint64_t first, uint64_t last, Visit visit) const;

  std::unordered_map<uint64_t, RegionRef> by_generation_;
  // Sorted by the bit width of their length first, which bounds how far back a search must look.
  std::map<unsigned, ByAddress> by_size_class_;
};

}  // namespace tensorferry::detail
