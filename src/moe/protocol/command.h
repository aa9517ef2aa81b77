#pragma once

#include "moe/protocol/peer_sync.h"
#include "moe/protocol/rank_set.h"

// Changes of membership, which run between operations and in their order.
namespace tensorferry::detail::moe {

struct Command {
  // Suspend is a Mask that the caller did not ask for.
  enum class Action : uint8_t { Install, Remove, Mask, Suspend, Unmask, SetTimeout, ReadMask };

  Group group;
  Action action = Action::Mask;
  RankSet peers = {};
  LinkState link = {};
  const std::byte* peer_buffers = nullptr;
  std::byte* staging_buffer = nullptr;
  uint64_t timeout_ns = 0;
  int32_t* mask = nullptr;
};

// Runs once for each rank of the group.
template <class Machine>
TENSORFERRY_PORTABLE void apply(const Command& command, uint32_t peer) {
  using Action = Command::Action;
  const Group& group = command.group;
  LinkState& link = group.control->links[peer];
  const bool healthy = link.state == RankState::Active || link.state == RankState::Masked;
  if (command.action == Action::SetTimeout && peer == 0) group.control->timeout_ns = command.timeout_ns;
  if (command.action == Action::ReadMask) command.mask[peer] = link.state == RankState::Active ? 0 : 1;
  if (!command.peers.has(peer)) return;

  if (command.action != Action::Suspend && command.action != Action::Remove) {
    Machine::store(&group.report->masked_by_caller[peer], command.action == Action::Mask ? 1U : 0U);
  }
  if (command.action == Action::Install || command.action == Action::Remove) {
    if (healthy) end_link<Machine>(group, peer, RankState::Gone);
    link = command.link;
    group.control->exposures[peer] = {command.peer_buffers};
    group.control->staging_buffers[peer] = command.staging_buffer;
    Machine::store(&group.report->left_out[peer], 0U);
    set_state<Machine>(group, peer, link.state);
  } else if (healthy && command.action != Action::Unmask) {
    set_state<Machine>(group, peer, RankState::Masked);
  } else if (healthy) {
    uint64_t close_reason = Machine::load(&header_of(link.inbox).close_reason);
    if (close_reason == 0 && Machine::load(&group.report->peer_status[peer]) == kPeerEnded)
      close_reason = static_cast<uint64_t>(RankState::Gone);
    if (link.unreceived != 0) close_reason = 0;  // A message that the peer sent before it left may still be read.
    set_state<Machine>(group, peer, close_reason != 0 ? static_cast<RankState>(close_reason) : RankState::Active);
  }
}

}  // namespace tensorferry::detail::moe
