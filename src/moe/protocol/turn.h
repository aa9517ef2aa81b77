#pragma once

#include "moe/protocol/state.h"

// The protocol between two ranks. A send half waits for the bank's credit, writes its message and raises the flag;
// a receive half waits for the flag, reads and returns the credit. A half leaves the links as they are until its
// finish, which runs once, after all its blocks.
//
// Machine supplies system-wide load, load_acquire, store and store_release, compare_and_swap, and now_ns.
namespace tensorferry::detail::moe {

// A rank that waits sends heartbeats, or one death would make the others mask it too. They stretch a wait to at
// most this many timeouts, so that ranks that wait for each other still end.
inline constexpr uint64_t kMostTimeouts = 4;
inline constexpr uint64_t kHeartbeatsPerTimeout = 4;

template <class Machine>
TENSORFERRY_PORTABLE void report_fault(const Group& group, Fault fault) {
  Machine::store(&group.report->faults[static_cast<size_t>(fault)], 1U);
}

template <class Machine>
TENSORFERRY_PORTABLE void set_state(const Group& group, uint32_t peer, RankState state) {
  group.control->links[peer].state = state;
  Machine::store(&group.report->states[peer], static_cast<uint32_t>(state));
}

// Tells the peer too, which then need not wait for its own deadline.
template <class Machine>
TENSORFERRY_PORTABLE void end_link(const Group& group, uint32_t peer, RankState state) {
  const RankState theirs = state == RankState::Mismatched ? state : RankState::Gone;
  Machine::store_release(&header_of(group.control->links[peer].outbox).farewell, static_cast<uint64_t>(theirs));
  set_state<Machine>(group, peer, state);
}

TENSORFERRY_PORTABLE bool is_unreceived(const Group& group, const LinkState& link, uint32_t sequence) {
  return (link.unreceived >> group.bank_of(sequence) & 1) != 0;
}

TENSORFERRY_PORTABLE bool can_send(const Group& group, const LinkState& link) {
  return link.state == RankState::Active && !is_unreceived(group, link, link.sequence);
}

TENSORFERRY_PORTABLE bool is_current(const LinkState& link, Ticket ticket) {
  return ticket.generation != 0 && ticket.generation == link.generation;
}

TENSORFERRY_PORTABLE bool is_open(const Group& group, const LinkState& link, Ticket ticket) {
  return is_current(link, ticket) && link.sequence - 1 - ticket.sequence < group.banks &&
         is_unreceived(group, link, ticket.sequence);
}

// A combine's tag names the dispatch that it answers, so two ranks cannot pair different batches.
TENSORFERRY_PORTABLE uint32_t answering_tag(uint32_t tag, const LinkState& link, Ticket dispatch) {
  return is_current(link, dispatch) ? tag ^ dispatch.sequence ^ 0x5bd1e995 : tag;
}

// One half's wait for one peer.
template <class Machine>
class Turn {
 public:
  Turn() = default;

  TENSORFERRY_PORTABLE static Turn to_send(const Group& group, uint32_t peer, const LinkState& link) {
    Turn turn;
    if (!can_send(group, link)) return turn;
    const uint32_t bank = group.bank_of(link.sequence);
    turn.message_ = link.outbox + group.offset_of(bank);
    if (peer == group.rank) return turn;
    turn.wait_for(link, &header_of(link.inbox).credits[bank], make_signal(link.sequence - group.banks, 0));
    return turn;
  }

  TENSORFERRY_PORTABLE static Turn to_receive(const Group& group, uint32_t peer, const LinkState& link, Ticket ticket,
                                              uint32_t tag) {
    Turn turn;
    if (link.state != RankState::Active || !is_open(group, link, ticket)) return turn;
    const uint32_t bank = group.bank_of(ticket.sequence);
    turn.message_ = link.inbox + group.offset_of(bank);
    if (peer == group.rank) return turn;
    turn.wait_for(link, &header_of(link.inbox).flags[bank], make_signal(ticket.sequence, tag));
    turn.needs_agreement_ = true;
    return turn;
  }

  // Looks once. True when the wait is over.
  TENSORFERRY_PORTABLE bool poll(const Group& group, uint32_t peer) {
    if (word_ == nullptr) return true;
    uint32_t* agreed = &group.control->links[peer].verdict;
    uint32_t verdict = look();
    if (verdict == 0) verdict = Machine::load(agreed);
    if (verdict == 0) verdict = give_up(group);
    if (verdict == 0) return false;
    // A message that comes at the deadline must count for every block or for none.
    if (needs_agreement_ || verdict != kActive) {
      const uint32_t earlier = Machine::compare_and_swap(agreed, 0, verdict);
      if (earlier != 0) verdict = earlier;
    }
    if (verdict == kActive && !acquired_) static_cast<void>(Machine::load_acquire(word_));
    if (verdict != kActive) message_ = nullptr;
    word_ = nullptr;
    return true;
  }

  // After the wait. Null if the peer has no part in this half.
  TENSORFERRY_PORTABLE std::byte* message() const { return message_; }

 private:
  static constexpr auto kActive = static_cast<uint32_t>(RankState::Active);

  TENSORFERRY_PORTABLE void wait_for(const LinkState& link, const uint64_t* word, uint64_t expected) {
    header_ = &header_of(link.inbox);
    word_ = word;
    expected_ = expected;
  }

  TENSORFERRY_PORTABLE uint32_t look() {
    const uint64_t signal = Machine::load_acquire(word_);
    acquired_ = signal == expected_;
    if (acquired_) return kActive;
    return signal >> 32 == expected_ >> 32 ? static_cast<uint32_t>(RankState::Mismatched) : 0;
  }

  TENSORFERRY_PORTABLE uint32_t give_up(const Group& group) {
    if (const uint64_t farewell = Machine::load(&header_->farewell); farewell != 0) {
      static_cast<void>(Machine::load_acquire(&header_->farewell));
      const uint32_t last_word = look();  // The peer may have signalled just before it left.
      return last_word != 0 ? last_word : static_cast<uint32_t>(farewell);
    }
    const uint64_t now = Machine::now_ns();
    const uint64_t heartbeat = Machine::load(&header_->heartbeat);
    if (began_ == 0) began_ = beat_at_ = heard_at_ = now;
    if (heartbeat != heartbeat_) heard_at_ = now;
    heartbeat_ = heartbeat;
    const uint64_t timeout = group.control->timeout_ns;
    if (now - beat_at_ > timeout / kHeartbeatsPerTimeout) beat(group, beat_at_ = now);
    if (now - heard_at_ <= timeout && now - began_ <= kMostTimeouts * timeout) return 0;
    const uint32_t last_word = look();  // This rank may have been suspended since it looked.
    return last_word != 0 ? last_word : static_cast<uint32_t>(RankState::TimedOut);
  }

  TENSORFERRY_PORTABLE static void beat(const Group& group, uint64_t now) {
    for (uint32_t peer = 0; peer < group.ranks; ++peer) {
      const LinkState& link = group.control->links[peer];
      if (link.state == RankState::Active) Machine::store(&header_of(link.outbox).heartbeat, now);
    }
  }

  std::byte* message_ = nullptr;
  const InboxHeader* header_ = nullptr;
  const uint64_t* word_ = nullptr;
  uint64_t expected_ = 0;
  uint64_t began_ = 0;
  uint64_t beat_at_ = 0;
  uint64_t heard_at_ = 0;
  uint64_t heartbeat_ = 0;
  bool needs_agreement_ = false;
  bool acquired_ = false;
};

// Applies what the blocks agreed on. False if that ends the link.
template <class Machine>
TENSORFERRY_PORTABLE bool settle(const Group& group, uint32_t peer, const LinkState& link) {
  if (link.verdict == 0) return true;
  group.control->links[peer].verdict = 0;
  const auto verdict = static_cast<RankState>(link.verdict);
  if (verdict != RankState::Active) end_link<Machine>(group, peer, verdict);
  return verdict == RankState::Active;
}

// Only a graph can send into a bank that it has not received. Its ticket for that is lost, so the bank would stay shut.
template <class Machine>
TENSORFERRY_PORTABLE void abandon_unreceived(const Group& group, uint32_t peer, const LinkState& link) {
  report_fault<Machine>(group, Fault::TooManyInFlight);
  group.control->links[peer].unreceived = link.unreceived & ~(1U << group.bank_of(link.sequence));
  if (peer != group.rank) end_link<Machine>(group, peer, RankState::Mismatched);
}

template <class Machine>
TENSORFERRY_PORTABLE Ticket finish_send(const Group& group, uint32_t peer, const LinkState& link, uint32_t tag) {
  if (!can_send(group, link)) {
    if (link.state == RankState::Active) abandon_unreceived<Machine>(group, peer, link);
    return {};
  }
  if (!settle<Machine>(group, peer, link)) return {};
  const uint32_t bank = group.bank_of(link.sequence);
  if (peer != group.rank) Machine::store_release(&header_of(link.outbox).flags[bank], make_signal(link.sequence, tag));
  group.control->links[peer].sequence = link.sequence + 1;
  group.control->links[peer].unreceived = link.unreceived | 1U << bank;
  return {link.generation, link.sequence};
}

// True if the peer's message was read.
template <class Machine>
TENSORFERRY_PORTABLE bool finish_receive(const Group& group, uint32_t peer, const LinkState& link, Ticket ticket) {
  if (!is_open(group, link, ticket)) {
    if (ticket.generation != 0 && link.state == RankState::Active) report_fault<Machine>(group, Fault::StaleHandle);
    return false;
  }
  const uint32_t bank = group.bank_of(ticket.sequence);
  group.control->links[peer].unreceived = link.unreceived & ~(1U << bank);
  if (!settle<Machine>(group, peer, link)) return false;
  if (peer != group.rank)
    Machine::store_release(&header_of(link.outbox).credits[bank], make_signal(ticket.sequence, 0));
  return link.state == RankState::Active;
}

}  // namespace tensorferry::detail::moe
