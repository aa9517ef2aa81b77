#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <utility>

#include "moe/cpu/host.h"
#include "moe/protocol/peer_step.h"
#include "moe/waiting.h"

// How a phase on the CPU waits for its peers, and finds their rows.
namespace tensorferry::detail::moe {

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

// A phase's PeerStep and PeerRows for each rank. The constructors return when all their waits are over. Until a phase
// has recorded them it has had no effect, so one that throws can be repeated.
class PeerSyncs {
 public:
  template <class Begin>
  PeerSyncs(const Group& group, Begin begin) : PeerSyncs(group) {
    for (uint32_t peer = 0; peer < group.ranks; ++peer) std::construct_at(&steps_[peer], begin(peer));
    poll_until([this] {
      bool all_over = true;
      for (PeerStep<Host>& step : std::span(steps_).first(group_.ranks)) all_over &= step.sync.poll(group_);
      return all_over;
    });
  }

  // See peer_step.h.
  template <class Kind, class Waits>
  requires std::derived_from<Kind, Phase> PeerSyncs(const Kind& phase, Waits /*waits*/)
      : PeerSyncs(phase.group, [&](uint32_t peer) { return Waits::template begin<Host>(phase, peer); }) {
    steps_[group_.rank].sync.read_header();
    uint32_t total = 0;
    for (uint32_t peer = 0; peer < group_.ranks; ++peer) {
      rows_[peer] = Waits::describe(phase, steps_[peer]);
      total += std::exchange(rows_[peer].first, total);
    }
    rows_[group_.ranks] = {{}, nullptr, total, 0};
  }

  PeerSyncs(const PeerSyncs&) = delete;
  PeerSyncs& operator=(const PeerSyncs&) = delete;

  // Also runs if the wait throws, since the constructors delegate.
  ~PeerSyncs() {
    for (uint32_t peer = 0; peer < group_.ranks; ++peer) group_.control->links[peer].outcome = 0;
  }

  const PeerStep<Host>* begin() const { return steps_.data(); }
  const PeerStep<Host>* end() const { return begin() + group_.ranks; }
  const PeerRows* rows() const { return rows_.data(); }
  uint32_t total_rows() const { return rows_[group_.ranks].first; }

  // Turns an index into the rows of all ranks into a rank and a row of that rank's.
  std::pair<uint32_t, uint32_t> locate(size_t item) const {
    const PeerRows* holder = std::ranges::upper_bound(rows(), rows() + group_.ranks, item, {}, &PeerRows::first) - 1;
    return {holder - rows(), item - holder->first};
  }

  bool has_any_exposure_ended() const {
    return std::ranges::any_of(*this, [this](const PeerStep<Host>& step) {
      return has_exposure_ended(group_, step.sync, rows_[step.sync.peer()].exposed);
    });
  }

 private:
  explicit PeerSyncs(const Group& group) : group_(group) {}

  const Group& group_;
  union {  // So that a small group does not initialise all of them.
    std::array<PeerStep<Host>, kMaxRanks> steps_;
  };
  std::array<PeerRows, kMaxRanks + 1> rows_;
};

}  // namespace tensorferry::detail::moe
