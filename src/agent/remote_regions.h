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
  RegionRef oldest_covering(uint64_t address, uint64_t length, const RegionIndex::Filter& accepts) const;
  // The generations of those among `regions` whose place another could take.
  std::vector<uint64_t> overlapped(std::span<const RegionRef> regions) const;

  // In the loop: what the peer has said of regions that it has deregistered. See Registry::last_contemporary().
  void note_deregistered(uint64_t generation, uint64_t last_contemporary);
  uint64_t last_contemporary(uint64_t generation) const;

 private:
  mutable std::mutex mutex_;
  RegionIndex index_;
  // The owner reuses a slot only after deregistration, which bounds this however many partial blobs arrive.
  std::unordered_map<uint32_t, RegionRef> by_slot_;
  uint64_t complete_up_to_ = 0;

  std::unordered_map<uint64_t, uint64_t> last_contemporaries_;  // The loop's own.
};

}  // namespace tensorferry::detail
