#pragma once

#include "moe/protocol/counting.h"
#include "moe/protocol/peer_step.h"

// The steps of a follow-up, which is an operation that takes its routing from an earlier dispatch: a combine, or a
// repeated dispatch. Its messages have a row for each return.
namespace tensorferry::detail::moe {

template <class Machine>
TENSORFERRY_PORTABLE DispatchRecord dispatch_record_for(const Phase& phase, uint32_t peer) {
  return {Machine::load_uncached(phase.routing.header->dispatch[peer]),
          Machine::load(&phase.routing.header->returns[peer])};
}

// A follow-up's tag names its dispatch, so two ranks cannot pair different batches.
TENSORFERRY_PORTABLE uint32_t follow_up_tag(const Phase& phase, const LinkState& link, DispatchRecord record) {
  return phase.geometry.tag ^ (is_current(link, record.sequence_id) ? record.sequence_id.sequence ^ 0x5bd1e995 : 0);
}

struct FollowUpSend {
  static constexpr bool kSends = true;

  template <class Machine>
  TENSORFERRY_PORTABLE static PeerStep<Machine> begin(const Phase& phase, uint32_t peer) {
    const DispatchRecord record = dispatch_record_for<Machine>(phase, peer);
    const LinkState link = Machine::load_uncached(phase.group.control->links[peer]);
    return {PeerSync<Machine>::for_send(phase.group, peer, link, follow_up_tag(phase, link, record)), record};
  }
};

struct FollowUpReceive {
  static constexpr bool kSends = false;

  template <class Machine>
  TENSORFERRY_PORTABLE static PeerStep<Machine> begin(const Phase& phase, uint32_t peer) {
    const DispatchRecord record = dispatch_record_for<Machine>(phase, peer);
    const LinkState link = Machine::load_uncached(phase.group.control->links[peer]);
    const SequenceId sent = Machine::load_uncached(phase.routing.header->follow_up[peer]);
    return {PeerSync<Machine>::for_receive(phase.group, peer, link, sent, follow_up_tag(phase, link, record)), record,
            buffers_of<Machine>(phase.group, peer)};
  }
};

template <class Machine>
TENSORFERRY_PORTABLE void record_follow_up(const Phase& phase, const PeerStep<Machine>& step) {
  const SequenceId dispatch = step.dispatch.sequence_id;
  const PeerSync<Machine>& sync = step.sync;
  if (dispatch.generation != 0 && !is_current(sync.link(), dispatch) && sync.link().state == RankState::Active) {
    report_fault<Machine>(phase.group, Fault::StaleHandle);
  }
  const SequenceId sent = phase.routing.header->follow_up[sync.peer()] = sync.record_send(phase.group);
  record_exposure(phase, sync, sent);
}

// The message if the peer had a part in the dispatch too, so that the routing describes its rows. Otherwise null.
template <class Machine>
TENSORFERRY_PORTABLE std::byte* routed_message(const PeerStep<Machine>& step) {
  return is_current(step.sync.link(), step.dispatch.sequence_id) ? step.sync.message() : nullptr;
}

// In the expert-major layout, a token that names an expert twice has the same return slot for both choices.
TENSORFERRY_PORTABLE bool repeats_earlier_slot(const ReturnSlot* slots_of_token, uint32_t k) {
  bool repeats = false;
  for (uint32_t earlier = 0; earlier < k; ++earlier) repeats |= slots_of_token[earlier].bits == slots_of_token[k].bits;
  return repeats;
}

// In the packed layout it has the same source row for both.
TENSORFERRY_PORTABLE bool repeats_earlier_row(const SourceRow* rows_of_return, uint32_t k) {
  bool repeats = false;
  for (uint32_t earlier = 0; earlier < k; ++earlier) repeats |= rows_of_return[earlier].row == rows_of_return[k].row;
  return repeats;
}

}  // namespace tensorferry::detail::moe
