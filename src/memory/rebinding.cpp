#include "memory/rebinding.h"

#include <unordered_map>

#include "memory/storage_plan.h"

namespace tensorferry::detail {
namespace {

// Numbers anew the regions that one side of a plan ends up with.
class ReboundSide {
 public:
  ReboundSide(const std::vector<RegionRef>& bound, const Survivors& survivors, bool is_written)
      : survivors_(survivors), is_written_(is_written) {
    for (const RegionRef& region : bound) {
      Former& former = formers_.emplace_back(Former{region, survivors.last_contemporary(*region), region});
      if (former.last_contemporary != 0) former.whole = find(former, region->address, region->length);
    }
  }

  // Whether all pieces of the former region stay together.
  bool stays_whole(uint32_t former) const { return formers_[former].whole != nullptr; }

  // The new number for a range of the former region; empty if no region holds it.
  std::optional<uint32_t> number_for(uint32_t former, uint64_t address, uint64_t length) {
    const RegionRef region = stays_whole(former) ? formers_[former].whole : find(formers_[former], address, length);
    if (!region) return std::nullopt;
    const uint32_t number = numbers_.try_emplace(region.get(), regions.size()).first->second;
    if (number == regions.size()) regions.push_back(region);
    return number;
  }

  std::vector<RegionRef> regions;

 private:
  struct Former {
    RegionRef region;
    uint64_t last_contemporary;
    RegionRef whole;
  };

  // The oldest is the most likely to outlast the transfer. All regions of a side have one place.
  RegionRef find(const Former& former, uint64_t address, uint64_t length) const {
    return survivors_.oldest_covering(address, length, [&](const RegionInfo& region) {
      return region.generation <= former.last_contemporary && region.place == former.region->place &&
             !(is_written_ && region.read_only);
    });
  }

  const Survivors& survivors_;
  bool is_written_;
  std::vector<Former> formers_;
  std::unordered_map<const RegionRecord*, uint32_t> numbers_;
};

// Stored pieces were joined across regions, so each is followed from region to region.
bool rebind_stored_pieces(const Plan& plan, ReboundSide& local) {
  RegionIndex formers;
  std::unordered_map<uint64_t, uint32_t> numbers;
  for (const RegionRef& region : plan.local_regions) {
    formers.insert(region);
    numbers.emplace(region->generation, numbers.size());
  }
  for (const StoragePlan::Item& item : plan.storage->items) {
    for (const StoredPiece& piece : item.pieces) {
      for (uint64_t address = piece.address; address < piece.address + piece.length;) {
        const RegionRef former = formers.covering(address, 1);
        const auto number = local.number_for(numbers.at(former->generation), address, 1);
        if (!number) return false;
        const RegionInfo& region = *local.regions[*number];
        address = std::min(former->address + former->length, region.address + region.length);
      }
    }
  }
  return !local.regions.empty();
}

// Cuts the batches wherever their pieces go to different regions.
bool rebind_batches(const Plan& plan, ReboundSide& local, ReboundSide& remote, std::vector<Plan::Batch>& batches) {
  const Plan::Piece last_cell = plan.cell_offsets ? plan.cell_offsets->back() : Plan::Piece{};
  for (const Plan::Batch& batch : plan.batches) {
    const bool stays_whole = local.stays_whole(batch.local_region) && remote.stays_whole(batch.remote_region);
    const uint32_t step = stays_whole ? batch.count : 1;
    for (uint32_t first = batch.first; first < batch.first + batch.count; first += step) {
      const Plan::Piece piece = plan.pieces.get()[first];
      const auto near =
          local.number_for(batch.local_region, AddressScale{batch.local_base, plan.local_unit}.address(piece.local),
                           last_cell.local + batch.length);
      const auto far = remote.number_for(batch.remote_region,
                                         AddressScale{batch.remote_base, plan.remote_unit}.address(piece.remote),
                                         last_cell.remote + batch.length);
      if (!near || !far) return false;
      if (first == batch.first || batches.back().local_region != *near || batches.back().remote_region != *far) {
        batches.push_back({batch.length, batch.local_base, batch.remote_base, first, 0, *near, *far});
      }
      batches.back().count += step;
    }
  }
  return true;
}

}  // namespace

PlanRef rebind(const Plan& plan, const Survivors& local, const Survivors& remote) {
  ReboundSide near(plan.local_regions, local, plan.is_read());
  ReboundSide far(plan.remote_regions, remote, !plan.is_read());
  std::vector<Plan::Batch> batches;
  if (!(plan.storage ? rebind_stored_pieces(plan, near) : rebind_batches(plan, near, far, batches))) return nullptr;
  auto rebound = std::make_shared<Plan>(plan);
  rebound->local_regions = std::move(near.regions);
  rebound->remote_regions = std::move(far.regions);
  rebound->batches = std::move(batches);
  rebound->is_aligned_in_regions = false;
  return rebound;
}

}  // namespace tensorferry::detail
