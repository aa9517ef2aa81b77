#pragma once

#include <algorithm>
#include <numeric>
#include <span>

#include "moe/cpu/host.h"
#include "moe/protocol/exposure.h"
#include "moe/waiting.h"

// How a phase on the CPU waits for its peers, and finds their rows.
namespace tensorferry::detail::moe {

using Messages = std::array<std::byte*, kMaxRanks>;
using RankCounts = std::array<uint32_t, kMaxRanks + 1>;

// Ranks may share cores, so a wait yields at once and then sleeps for a sixteenth of what it has lasted.
template <class IsOver>
void poll_until(IsOver is_over) {
  const TimePoint began = Clock::now();
  for (Interrupts interrupts(began); !is_over();) {
    if (const auto waited = Clock::now() - began; waited < 1ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, 5ms));
      interrupts.check();
    }
  }
}

// A phase's PeerSync for each rank. The constructor returns when all their waits are over. Until a phase has recorded
// them it has had no effect, so one that throws can be repeated.
class PeerSyncs {
 public:
  template <class MakeSync>
  PeerSyncs(const Group& group, MakeSync make_sync) : PeerSyncs(group) {
    for (uint32_t peer = 0; peer < group.ranks; ++peer) syncs_[peer] = make_sync(peer);
    await_all();
  }
  PeerSyncs(const PeerSyncs&) = delete;
  PeerSyncs& operator=(const PeerSyncs&) = delete;

  // Also runs if await_all() throws, since the constructor delegates.
  ~PeerSyncs() {
    for (uint32_t peer = 0; peer < group_.ranks; ++peer) group_.control->links[peer].outcome = 0;
  }

  PeerSync<Host>& operator[](uint32_t peer) { return syncs_[peer]; }
  const PeerSync<Host>* begin() const { return syncs_.data(); }
  const PeerSync<Host>* end() const { return begin() + group_.ranks; }

 private:
  explicit PeerSyncs(const Group& group) : group_(group) {}

  void await_all() {
    poll_until([this] {
      bool all_over = true;
      for (PeerSync<Host>& sync : std::span(syncs_).first(group_.ranks)) all_over &= sync.poll(group_);
      return all_over;
    });
  }

  const Group& group_;
  std::array<PeerSync<Host>, kMaxRanks> syncs_;
};

inline Messages messages_of(const PeerSyncs& syncs) {
  Messages messages{};
  for (const PeerSync<Host>& sync : syncs) messages[sync.peer()] = sync.message();
  return messages;
}

using ExposedRows = std::array<Source, kMaxRanks>;

inline ExposedRows find_all_exposed(const Group& group, PeerSyncs& syncs) {
  ExposedRows exposed{};
  for (uint32_t peer = 0; peer < group.ranks; ++peer) {
    exposed[peer] = find_exposed(group, syncs[peer], buffers_of<Host>(group, peer));
  }
  return exposed;
}

inline bool has_any_exposure_ended(const Group& group, const PeerSyncs& syncs, const ExposedRows& exposed) {
  return std::ranges::any_of(syncs,
                             [&](const auto& sync) { return has_exposure_ended(group, sync, exposed[sync.peer()]); });
}

inline void exclusive_sum(std::span<uint32_t> counts) {
  std::exclusive_scan(counts.begin(), counts.end(), counts.begin(), 0U);
}

// Turns an index into the rows of all ranks into a rank and a row of that rank's.
inline std::pair<uint32_t, uint32_t> locate(const RankCounts& firsts, size_t item) {
  const auto rank = std::upper_bound(firsts.begin(), firsts.end(), item) - firsts.begin() - 1;
  return {rank, item - firsts[rank]};
}

}  // namespace tensorferry::detail::moe
