#pragma once

#include <mutex>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/samples.h"
#include "moe/protocol/placement.h"

namespace tensorferry::detail::moe {

bool is_dropped(RankState state);
const char* why_dropped(RankState state);

// Turns what the device reports into warnings and errors. Any thread may ask, and none waits for the device.
class FaultReporter {
 public:
  FaultReporter(const Group& group, const Log& log) : group_(group), log_(log) {}

  RankState state_of(uint32_t peer) const;

  // Warns of what is new, and keeps it for check().
  void poll();
  void check();

  // Polls too, since graph replays make no call that would.
  void report(Samples& samples, const std::string& labels);

  // Call when the peer's link has been removed. check() throws for one that was active, until forget().
  void unlink(uint32_t peer, bool was_active);
  // Call when connect has failed for the peer. check() throws once a dispatch has had tokens for it, until forget().
  void expect(uint32_t peer);
  // Call when the peer has a new link, or the caller has disconnected it.
  void forget(uint32_t peer);
  // Call when the exchange gets a placement, which promises that no token is left out. From then on check() throws for
  // experts without a live replica, and for any dispatch with tokens for a rank that is not active.
  void watch_placement(UnservedExperts unserved, uint32_t layers, uint32_t experts);

 private:
  void note(ErrorCode code, const std::string& sentence);
  void note_loss(uint32_t peer, RankState state);
  void poll_placement();
  void note_unserved();

  const Group& group_;
  const Log& log_;
  std::mutex mutex_;
  std::array<bool, kMaxRanks> is_noted_{};
  std::array<bool, kMaxRanks> is_expected_{};
  // For each rank that operations leave out although the caller expects it: the state in which it was lost.
  std::array<std::optional<RankState>, kMaxRanks> missed_;
  uint64_t masks_ = 0;
  uint64_t timeouts_ = 0;
  uint32_t warned_faults_ = 0;
  std::optional<ErrorCode> first_code_;
  std::vector<std::string> unchecked_;

  UnservedExperts unserved_;
  uint32_t layers_ = 0;
  uint32_t experts_ = 0;
  std::set<uint32_t> unchecked_experts_;  // Each is layer * experts_ + expert.
  bool has_warned_of_experts_ = false;
};

}  // namespace tensorferry::detail::moe
