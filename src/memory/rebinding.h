#pragma once

#include <functional>

#include "memory/plan.h"

// Moves the pieces of a plan from regions that were deregistered to overlapping ones that remain.
namespace tensorferry::detail {

// What is known about the regions of one side of a plan.
struct Survivors {
  // As Registry::last_contemporary(): 0 unless the region is known to be deregistered.
  std::function<uint64_t(const RegionRecord&)> last_contemporary;
  // As RegionIndex::oldest_covering(), among those that are not.
  std::function<RegionRef(uint64_t address, uint64_t length, const RegionIndex::Filter&)> oldest_covering;
};

// Null if a piece is left without a region.
PlanRef rebind(const Plan& plan, const Survivors& local, const Survivors& remote);

}  // namespace tensorferry::detail
