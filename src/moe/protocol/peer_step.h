#pragma once

#include "moe/protocol/exposure.h"

// Each kind of phase describes its wait in a struct, so that one piece of code can run that of any:
//
//   begin(phase, peer)      gives a PeerStep whose sync is ready to be polled
//   describe(phase, step)   gives the peer's PeerRows, once the wait is over
//   kSends                  says whether it is a send phase
//   kCountsRows             says whether their `first` is used
namespace tensorferry::detail::moe {

// What the dispatch recorded in the routing for one peer.
struct DispatchRecord {
  SequenceId sequence_id;
  uint32_t returns = 0;
};

// What a phase keeps for one peer from its start to its end.
template <class Machine>
struct PeerStep {
  PeerSync<Machine> sync;
  DispatchRecord dispatch = {};             // In a follow-up.
  const std::byte* peer_buffers = nullptr;  // In a receive phase that may find exposed rows.
  std::byte* staged_for = nullptr;          // In a send phase that writes a copy of the message: where that is to go.
};

// What a wait kernel leaves for the kernel that moves the rows. It lies behind the control block.
template <class Machine>
struct WaitResults {
  static constexpr uint64_t kOffset = round_up(sizeof(Control), alignof(InboxHeader));

  std::array<PeerRows, kMaxRanks + 1> peers;
  std::array<PeerStep<Machine>, kMaxRanks> steps;

  TENSORFERRY_PORTABLE static WaitResults& of(const Group& group) {
    return *reinterpret_cast<WaitResults*>(reinterpret_cast<std::byte*>(group.control) + kOffset);
  }
};

}  // namespace tensorferry::detail::moe
