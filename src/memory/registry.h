#pragma once

#include <map>
#include <optional>
#include <shared_mutex>
#include <unordered_map>
#include <vector>

#include "memory/access_tables.h"
#include "memory/piece_list.h"
#include "memory/region_index.h"

namespace tensorferry::detail {

// The regions that an agent owns. Thread-safe.
class Registry {
 public:
  struct Snapshot {
    std::vector<RegionRef> regions;
    uint64_t newest_generation = 0;  // A region up to this one that is not listed has been deregistered.
  };

  RegionRef add(uint64_t address, uint64_t length, std::optional<MemoryType> declared, bool read_only);
  // It is in no snapshot and no list.
  RegionRef add_lease();

  // Deregistration has two steps: revoke() admits no new access, and forget() follows once the last has ended.
  // revoke() may be repeated until then.
  RegionRef revoke(const Region& region);
  void revoke_lease(const RegionRef& lease);
  void forget(const RegionRecord& region);

  // Revokes everything and refuses further regions. Returns all that is not forgotten.
  std::vector<RegionRef> close();

  // These throw if there is no such live region.
  RegionRef require(uint64_t generation) const;
  RegionRef require(const Region& region) const;
  RegionRef require_lease(uint64_t generation) const;

  // Null if no one region holds the range.
  RegionRef covering(uint64_t address, uint64_t length) const;
  RegionRef oldest_covering(uint64_t address, uint64_t length, const RegionIndex::Filter& accepts) const;

  // 0 while the region is registered. Afterwards, a live region up to the generation that this gives was registered
  // at the same time as it, so where the two overlap they are the same memory. A later one may reuse the address.
  uint64_t last_contemporary(uint64_t generation) const;

  Snapshot snapshot() const;
  PreparedList prepare(std::span<const Run> runs, std::optional<MemoryType> type) const;

  // Those that hold registered VRAM.
  std::vector<Gpu*> gpus() const;
  // The GPU that holds all registered VRAM; null if there is none or there are several.
  Gpu* only_gpu() const;

  const GenerationTable& generations() const { return generations_; }

 private:
  void enter_locked(const RegionRef& region);
  void revoke_locked(const RegionRef& region);

  mutable std::shared_mutex mutex_;
  GenerationTable generations_;
  RegionIndex live_;
  std::unordered_map<uint64_t, RegionRef> unforgotten_;
  std::unordered_map<Gpu*, size_t> vram_regions_;
  std::map<uint64_t, uint64_t> last_contemporaries_;  // Of the latest revoked regions that overlapped another.
  std::vector<uint32_t> free_slots_;
  uint64_t newest_generation_ = 0;
  bool closed_ = false;
};

}  // namespace tensorferry::detail
