#pragma once

#include <mutex>
#include <unordered_map>
#include <vector>

#include "agent/metadata.h"
#include "memory/piece_list.h"

namespace tensorferry::detail {

// What the metadata blobs of one peer have said about its regions. Thread-safe.
class RemoteRegions {
 public:
  // Blobs may come in any order; newer knowledge is never undone.
  void merge(const Metadata& metadata);

  RegionRef find(uint64_t generation) const;
  std::vector<RegionRef> oldest_first() const;
  PreparedList prepare(std::span<const Run> runs, std::optional<MemoryType> type, std::string_view owner_name) const;

 private:
  mutable std::mutex mutex_;
  RegionIndex index_;
  // The owner reuses a slot only after deregistration, which bounds this however many partial blobs arrive.
  std::unordered_map<uint32_t, RegionRef> by_slot_;
  uint64_t complete_up_to_ = 0;
};

}  // namespace tensorferry::detail
