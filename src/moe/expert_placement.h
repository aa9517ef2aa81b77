#pragma once

#include "moe/fault_reporter.h"
#include "moe/sequencer.h"

namespace tensorferry::detail::moe {

using tensorferry::moe::ExpertChoices;
using tensorferry::moe::PlacementTable;

// The host's side of a rank's placement table. It has no memory until it gets a table. A call that it refuses has
// changed nothing. One thread at a time.
class ExpertPlacement {
 public:
  ExpertPlacement(const Group& group, uint32_t slots_per_rank, Backend& backend, const Sequencer& sequencer,
                  FaultReporter& reporter)
      : group_(group), slots_per_rank_(slots_per_rank), backend_(backend), sequencer_(sequencer), reporter_(reporter) {}

  void set(const PlacementTable& table, Stream stream);
  void find_slots(const ExpertChoices& choices, void* slots, Stream stream);
  void read_load(int64_t* load, bool reset, Stream stream);

 private:
  uint32_t slot_count() const { return group_.ranks * slots_per_rank_; }
  void check_sizes(const PlacementTable& table) const;
  void require_table() const;
  void append_layer(const PlacementTable& table, uint32_t layer, std::vector<uint32_t>& words) const;
  void allocate(const PlacementTable& table, size_t words, Stream stream);

  const Group& group_;
  const uint32_t slots_per_rank_;
  Backend& backend_;
  const Sequencer& sequencer_;
  FaultReporter& reporter_;

  // The first table fixes all of these, because captured graphs hold them.
  uint32_t layers_ = 0;
  uint32_t experts_ = 0;
  uint64_t* load_ = nullptr;
  uint32_t* table_ = nullptr;
  UnservedExperts unserved_;
};

}  // namespace tensorferry::detail::moe
