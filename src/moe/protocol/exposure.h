#pragma once

#include "moe/protocol/peer_sync.h"
#include "moe/protocol/phases.h"
#include "moe/protocol/rank_set.h"

// Rows that move once. Each rank maps the send buffers of its mapped peers. If a send phase's input lies in one, it
// exposes the rows: its messages say where they lie, and the receive phases read them from there.
//
// 1. Exposed rows are complete before they are read. The send phase starts after the kernel that wrote them has ended,
//    and its flag is a system-scope release, as for any message.
// 2. They are not overwritten while they are read. A reader stores its credit as soon as it has read them, and the
//    owner reclaims a buffer before it hands it out again: it waits for the credits of all messages that exposed it.
// 3. A reader that was too late finds out. The owner ends the link when the wait misses its deadline, and fences
//    before anything overwrites the rows. The reader fences after its last read, and then looks whether the link has
//    ended. So if it read a new byte, it sees the end. A link that ends in good order reclaims all buffers first, so
//    its end is never seen by a reader that has yet to store its credit.
// 4. No rank writes another's send buffer or output, so a dropped rank that runs late still damages nothing.
namespace tensorferry::detail::moe {

// A place has two offsets from the first send buffer, in vectors, and its top bit set.
inline constexpr uint64_t kIsPlace = uint64_t{1} << 63;
inline constexpr uint64_t kOffsetMask = (uint64_t{1} << 31) - 1;

TENSORFERRY_PORTABLE uint64_t place_of(uint64_t rows_offset, uint64_t scales_offset) {
  return kIsPlace | scales_offset / kVectorBytes << 32 | rows_offset / kVectorBytes;
}

template <class Machine>
TENSORFERRY_PORTABLE const std::byte* buffers_of(const Group& group, uint32_t peer) {
  return group.has_send_buffers ? Machine::load_uncached(group.control->exposures[peer].peer_buffers) : nullptr;
}

TENSORFERRY_PORTABLE bool exposes_to(const Phase& phase, const LinkState& link) {
  return phase.exposure.place != 0 && link.shares_send_buffers();
}

// For a send phase's PeerRows.
TENSORFERRY_PORTABLE Source exposed_input(const Phase& phase, const LinkState& link) {
  return exposes_to(phase, link) ? phase.source_of(0) : Source{};
}

// For after PeerSync::record_send(), with what that gave.
template <class Machine>
TENSORFERRY_PORTABLE void record_exposure(const Phase& phase, const PeerSync<Machine>& sync, SequenceId sent) {
  if (phase.exposure.buffer == 0) return;
  const uint32_t peer = sync.peer();
  Control& control = *phase.group.control;
  if (peer == phase.group.rank) {
    // The host refuses a buffer that is sent twice, but it does not see graph replays.
    if ((control.reclaimed_buffers & phase.exposure.buffer) == 0)
      report_fault<Machine>(phase.group, Fault::StaleSendBuffer);
    control.reclaimed_buffers = (control.reclaimed_buffers & ~phase.exposure.buffer) | phase.exposure.reclaims;
  } else if (sent.generation != 0 && exposes_to(phase, sync.link())) {
    control.exposures[peer].sequences[phase.group.slot_of(sent.sequence)] = sent.sequence;
    control.exposures[peer].buffers[phase.group.slot_of(sent.sequence)] = phase.exposure.buffer;
  }
}

// Gives the first of the rows that the peer's message exposes, or null. `peer_buffers` is from buffers_of().
template <class Machine>
TENSORFERRY_PORTABLE Source find_exposed(const Group& group, PeerSync<Machine>& sync, const std::byte* peer_buffers) {
  if (peer_buffers == nullptr || sync.message() == nullptr) return {};
  const uint64_t place = sync.header().bytes;
  if ((place & kIsPlace) == 0) return {};
  sync.credit_at_once(group);
  return {peer_buffers + (place & kOffsetMask) * kVectorBytes,
          peer_buffers + (place >> 32 & kOffsetMask) * kVectorBytes};
}

TENSORFERRY_PORTABLE Source exposed_row(const Geometry& geometry, const Source& first, uint32_t row) {
  return {first.channels + uint64_t{row} * geometry.channel_bytes, first.scales + uint64_t{row} * geometry.scale_bytes};
}

// For after the last read of exposed rows. True, and reported, if their owner may have overwritten them.
template <class Machine>
TENSORFERRY_PORTABLE bool has_exposure_ended(const Group& group, const PeerSync<Machine>& sync, const Source& exposed) {
  if (!group.has_send_buffers || exposed.channels == nullptr) return false;
  Machine::acquire_fence();
  if (Machine::load(&header_of(sync.link().inbox).close_reason) == 0) return false;
  report_fault<Machine>(group, Fault::ExposureEnded);
  return true;
}

// Waits until peers have read what was exposed in some send buffers. Its steps run for each slot in turn.
struct Reclaim {
  Group group;
  uint32_t buffers = 0;  // A bit for each.
  RankSet peers = {};    // With this rank's own, the buffers may be sent again.

  TENSORFERRY_PORTABLE uint32_t buffers_for(uint32_t peer) const { return peers.has(peer) ? buffers : 0; }
};

// Empty if nothing in this slot is exposed to the peer, or no credit will come.
template <class Machine>
TENSORFERRY_PORTABLE PeerSync<Machine> sync_for_reclaim(const Group& group, uint32_t buffers, uint32_t peer,
                                                        uint32_t slot) {
  const LinkState link = Machine::load_uncached(group.control->links[peer]);
  const Exposures exposures = Machine::load_uncached(group.control->exposures[peer]);
  // A later message in the same slot has waited for the credit already.
  const bool is_open =
      (exposures.buffers[slot] & buffers) != 0 && link.sequence - exposures.sequences[slot] <= group.slots;
  if (!is_open || (link.state != RankState::Active && link.state != RankState::Masked)) return {};
  return PeerSync<Machine>::for_credit(group, peer, link, exposures.sequences[slot]);
}

template <class Machine>
TENSORFERRY_PORTABLE void record_reclaim(const Group& group, uint32_t buffers, uint32_t peer, uint32_t slot,
                                         const PeerSync<Machine>& sync) {
  Control& control = *group.control;
  if (peer == group.rank) control.reclaimed_buffers |= buffers;
  if ((control.exposures[peer].buffers[slot] & buffers) == 0) return;
  control.exposures[peer].buffers[slot] = 0;
  if (sync.link().inbox != nullptr) sync.apply_outcome(group);
  if (control.links[peer].state != RankState::Active) Machine::full_fence();
}

}  // namespace tensorferry::detail::moe
