#pragma once

#include "moe/protocol/halves.h"
#include "moe/protocol/turn.h"

// The steps that both back ends take in a combine.
namespace tensorferry::detail::moe {

// What the dispatch left about one peer.
struct Past {
  Ticket ticket;
  uint32_t returns = 0;
};

template <class Machine>
TENSORFERRY_PORTABLE Past past_with(const Combine& half, uint32_t peer) {
  return {Machine::fresh(half.routing.header->dispatch[peer]), Machine::load(&half.routing.header->returns[peer])};
}

// A combine's tag names the dispatch that it answers, so two ranks cannot pair different batches.
TENSORFERRY_PORTABLE uint32_t answering_tag(const Combine& half, const LinkState& link, Past past) {
  return half.geometry.tag ^ (is_current(link, past.ticket) ? past.ticket.sequence ^ 0x5bd1e995 : 0);
}

template <class Machine>
TENSORFERRY_PORTABLE Turn<Machine> turn_to_send(const Combine& half, uint32_t peer, Past past) {
  const LinkState link = Machine::fresh(half.group.control->links[peer]);
  return Turn<Machine>::to_send(half.group, peer, link, answering_tag(half, link, past));
}

template <class Machine>
TENSORFERRY_PORTABLE Turn<Machine> turn_to_receive(const Combine& half, uint32_t peer, Past past) {
  const LinkState link = Machine::fresh(half.group.control->links[peer]);
  return Turn<Machine>::to_receive(half.group, peer, link, Machine::fresh(half.routing.header->combine[peer]),
                                   answering_tag(half, link, past));
}

template <class Machine>
TENSORFERRY_PORTABLE void record_send(const Combine& half, const Turn<Machine>& turn, Past past) {
  if (past.ticket.generation != 0 && !is_current(turn.link(), past.ticket) && turn.link().state == RankState::Active) {
    report_fault<Machine>(half.group, Fault::StaleHandle);
  }
  half.routing.header->combine[turn.peer()] = turn.record_send(half.group);
}

template <class Machine>
TENSORFERRY_PORTABLE MessageHeader combine_header(const Combine& half, const Turn<Machine>& turn, Past past) {
  const uint32_t returns = turn.message() != nullptr && is_current(turn.link(), past.ticket) ? past.returns : 0;
  const uint32_t rows = returns == kWithheld || half.bypasses(turn.peer()) ? 0 : returns;
  return {half.geometry.offset_of(rows), rows, returns};
}

// The combine's message if it holds the rows that this rank expects, or else null. It does not read this rank's own.
template <class Machine>
TENSORFERRY_PORTABLE std::byte* with_expected_rows(const Combine& half, const Turn<Machine>& turn, Past past) {
  if (turn.message() == nullptr || !is_current(turn.link(), past.ticket)) return nullptr;
  const uint32_t returns = turn.peer() == half.group.rank ? past.returns : message_header(turn.message()).returns;
  if (returns == kWithheld) report_fault<Machine>(half.group, Fault::RowsWithheld);
  return returns == kWithheld ? nullptr : turn.message();
}

TENSORFERRY_PORTABLE Term term_to_send(const Combine& half, Origin origin) {
  return origin.row < 0 ? Term{} : Term{half.row_of(origin.row), origin.weight};
}

// `messages` has null for the ranks whose rows are left out.
template <class Machine>
TENSORFERRY_PORTABLE const std::byte* row_to_receive(const Combine& half, std::byte* const* messages, Home home) {
  if (!home.exists() || messages[home.rank()] == nullptr) return nullptr;
  if (!half.bypasses(home.rank())) return messages[home.rank()] + half.geometry.offset_of(home.row());
  return term_to_send(half, Machine::fresh(*origins_of(half.geometry, half.routing, home.rank(), home.row()))).row;
}

TENSORFERRY_PORTABLE Term term_to_receive(const Combine& half, Home home, const std::byte* row, uint32_t choice) {
  if (row == nullptr) return {nullptr, home.exists() ? half.group.missing_weight : 0};
  return {row, half.weights == nullptr ? 1 : half.weights[choice]};
}

}  // namespace tensorferry::detail::moe
