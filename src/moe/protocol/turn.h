#pragma once

#include "moe/protocol/state.h"

// The protocol between two ranks. A send half waits for the bank's credit, writes its message and raises the flag;
// a receive half waits for the flag, reads and returns the credit.
//
// Machine supplies system-wide load, load_acquire, store, store_release and compare_and_swap; fence and publish, which
// together make a release; fresh, which reads round any cache; and now_ns.
namespace tensorferry::detail::moe {

// A rank that waits sends heartbeats, or one death would make the others mask it too. Each says how many ranks lie
// between its sender and the silent one. Among ranks that wait for each other that number grows without end, so they
// stop sending once it is impossible and this many timeouts have passed. One timeout later their waits end.
inline constexpr uint64_t kTimeoutsOfHeartbeats = 3;
inline constexpr uint64_t kHeartbeatsPerTimeout = 4;
inline constexpr uint64_t kLongestHeartbeatNs = 100'000'000;
inline constexpr uint64_t kMostHops = 0xff;

TENSORFERRY_PORTABLE constexpr uint64_t make_heartbeat(uint64_t now_ns, uint64_t hops) {
  return (now_ns & ~kMostHops) | hops;
}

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

TENSORFERRY_PORTABLE bool is_current(const LinkState& link, Ticket ticket) {
  return ticket.generation != 0 && ticket.generation == link.generation;
}

// One half's dealings with one peer. Every block of the half polls a Turn of its own, and all come to the same end.
// Then one of them records it, and one signals the peer once all have moved their rows.
template <class Machine>
class Turn {
 public:
  Turn() = default;

  TENSORFERRY_PORTABLE static Turn to_send(const Group& group, uint32_t peer, const LinkState& link, uint32_t tag) {
    Turn turn(peer, link, link.sequence);
    turn.is_open_ = link.state == RankState::Active && !is_unreceived(group, link, link.sequence);
    if (!turn.is_open_) return turn;
    const uint32_t bank = group.bank_of(link.sequence);
    turn.message_ = link.outbox + group.offset_of(bank);
    turn.flag_ = {&header_of(link.outbox).flags[bank], make_signal(link.sequence, tag)};
    if (peer == group.rank) return turn;
    turn.wait_for(&header_of(link.inbox).credits[bank], make_signal(link.sequence - group.banks, 0));
    if (group.banks > 1 && !is_unreceived(group, link, link.sequence - 1)) turn.owe_credit(group, link.sequence - 1);
    return turn;
  }

  TENSORFERRY_PORTABLE static Turn to_receive(const Group& group, uint32_t peer, const LinkState& link, Ticket ticket,
                                              uint32_t tag) {
    Turn turn(peer, link, ticket.sequence);
    turn.has_ticket_ = ticket.generation != 0;
    turn.is_open_ = is_current(link, ticket) && link.sequence - 1 - ticket.sequence < group.banks &&
                    is_unreceived(group, link, ticket.sequence);
    if (!turn.is_open_) return turn;
    // The peer has the other bank for its next message, so the credit for the latest can go with this rank's next flag.
    if (peer != group.rank && (group.banks == 1 || ticket.sequence != link.sequence - 1)) {
      turn.owe_credit(group, ticket.sequence);
    }
    if (link.state != RankState::Active) return turn;
    const uint32_t bank = group.bank_of(ticket.sequence);
    turn.message_ = link.inbox + group.offset_of(bank);
    if (peer != group.rank) turn.wait_for(&header_of(link.inbox).flags[bank], make_signal(ticket.sequence, tag));
    return turn;
  }

  // Looks once. True when the wait is over.
  TENSORFERRY_PORTABLE bool poll(const Group& group) {
    if (word_ == nullptr) return true;
    uint32_t* agreed = &group.control->links[peer_].verdict;
    uint32_t verdict = look();
    if (__builtin_expect(verdict, kActive) == 0) {
      verdict = Machine::load(agreed);
      if (verdict == 0) verdict = give_up(group);
      if (verdict == 0) return false;
    }
    // A signal that comes at the deadline must count for every block or for none.
    const uint32_t earlier = Machine::compare_and_swap(agreed, 0, verdict);
    verdict_ = earlier != 0 ? earlier : verdict;
    if (verdict_ == kActive && !acquired_) static_cast<void>(Machine::load_acquire(word_));
    if (verdict_ != kActive) message_ = nullptr;
    if (verdict_ != kActive) flag_ = credit_ = {};
    word_ = nullptr;
    return true;
  }

  // The rest is for after the wait. Null if the peer has no part in this half.
  TENSORFERRY_PORTABLE std::byte* message() const { return message_; }
  TENSORFERRY_PORTABLE uint32_t peer() const { return peer_; }
  TENSORFERRY_PORTABLE const LinkState& link() const { return link_; }  // As the half found it.

  // Applies what the blocks agreed on. False if that ends the link.
  TENSORFERRY_PORTABLE bool settle(const Group& group) const {
    group.control->links[peer_].verdict = 0;
    if (verdict_ != kActive) end_link<Machine>(group, peer_, static_cast<RankState>(verdict_));
    return verdict_ == kActive;
  }

  TENSORFERRY_PORTABLE Ticket record_send(const Group& group) const {
    if (!is_open_ && link_.state == RankState::Active) abandon_unreceived(group);
    if (!is_open_ || !settle(group)) return {};
    if (peer_ == group.rank) Machine::store(flag_.word, uint64_t{0});
    group.control->links[peer_].sequence = sequence_ + 1;
    group.control->links[peer_].unreceived = link_.unreceived | 1U << group.bank_of(sequence_);
    return {link_.generation, sequence_};
  }

  // True if the peer's message is read.
  TENSORFERRY_PORTABLE bool record_receive(const Group& group) const {
    if (!is_open_) {
      if (has_ticket_ && link_.state == RankState::Active) report_fault<Machine>(group, Fault::StaleHandle);
      return false;
    }
    free_bank(group);
    return settle(group) && link_.state == RankState::Active;
  }

  // This rank's own flag is raised only along with others, and nobody waits for it. It merely lets a receive half
  // begin before the kernel ahead of it has ended.
  TENSORFERRY_PORTABLE bool sees_own_flag(const Group& group) const {
    return message_ == nullptr || Machine::load_acquire(&header_of(link_.inbox).flags[group.bank_of(sequence_)]) != 0;
  }

  TENSORFERRY_PORTABLE bool has_signals(const Group& group) const {
    return peer_ != group.rank && (flag_.word != nullptr || credit_.word != nullptr);
  }

  TENSORFERRY_PORTABLE void signal() const {
    Machine::fence();
    if (flag_.word != nullptr) Machine::publish(flag_.word, flag_.value);
    if (credit_.word != nullptr) Machine::publish(credit_.word, credit_.value);
  }

 private:
  static constexpr auto kActive = static_cast<uint32_t>(RankState::Active);

  struct Signal {
    uint64_t* word = nullptr;
    uint64_t value = 0;
  };

  TENSORFERRY_PORTABLE Turn(uint32_t peer, const LinkState& link, uint32_t sequence)
      : link_(link), peer_(peer), sequence_(sequence) {}

  TENSORFERRY_PORTABLE void wait_for(const uint64_t* word, uint64_t expected) {
    word_ = word;
    expected_ = expected;
  }

  TENSORFERRY_PORTABLE void owe_credit(const Group& group, uint32_t sequence) {
    credit_ = {&header_of(link_.outbox).credits[group.bank_of(sequence)], make_signal(sequence, 0)};
  }

  TENSORFERRY_PORTABLE void free_bank(const Group& group) const {
    group.control->links[peer_].unreceived = link_.unreceived & ~(1U << group.bank_of(sequence_));
  }

  // Only a graph can send into a bank that it has not received. Its ticket for that is lost, so it would stay shut.
  TENSORFERRY_PORTABLE void abandon_unreceived(const Group& group) const {
    report_fault<Machine>(group, Fault::TooManyInFlight);
    free_bank(group);
    if (peer_ != group.rank) end_link<Machine>(group, peer_, RankState::Mismatched);
  }

  TENSORFERRY_PORTABLE uint32_t look() {
    const uint64_t signal = Machine::load_acquire(word_);
    acquired_ = signal == expected_;
    if (acquired_) return kActive;
    return signal >> 32 == expected_ >> 32 ? static_cast<uint32_t>(RankState::Mismatched) : 0;
  }

  TENSORFERRY_PORTABLE uint32_t give_up(const Group& group) {
    const InboxHeader& header = header_of(link_.inbox);
    if (const uint64_t farewell = Machine::load(&header.farewell); farewell != 0) {
      static_cast<void>(Machine::load_acquire(&header.farewell));
      return unless_signalled(static_cast<uint32_t>(farewell));
    }
    const uint64_t now = Machine::now_ns();
    const uint64_t heartbeat = Machine::load(&header.heartbeat);
    if (began_ == 0) {
      began_ = beat_at_ = heard_at_ = now;
    } else if (heartbeat != heartbeat_) {
      heard_at_ = now;
      hops_ = static_cast<uint8_t>(lesser((heartbeat & kMostHops) + 1, kMostHops));
    }
    heartbeat_ = heartbeat;
    const uint64_t timeout = group.control->timeout_ns;
    if (now - beat_at_ > lesser(timeout / kHeartbeatsPerTimeout, kLongestHeartbeatNs)) {
      beat_at_ = now;
      // A GPU reads this across the bus, so a wait of usual length never does.
      const uint64_t news = Machine::load_acquire(&group.report->news[peer_]);
      if (news == kPeerEnded) return unless_signalled(static_cast<uint32_t>(RankState::Gone));
      if (static_cast<uint32_t>(news) != news_) heard_at_ = now;
      news_ = static_cast<uint32_t>(news);
      if (hops_ < 2 * group.ranks || now - began_ < kTimeoutsOfHeartbeats * timeout) {
        beat(group, make_heartbeat(now, hops_));
      }
    }
    return now - heard_at_ <= timeout ? 0 : unless_signalled(static_cast<uint32_t>(RankState::TimedOut));
  }

  // The peer may have signalled just before it left, or while this rank was suspended.
  TENSORFERRY_PORTABLE uint32_t unless_signalled(uint32_t verdict) {
    const uint32_t last_word = look();
    return last_word != 0 ? last_word : verdict;
  }

  TENSORFERRY_PORTABLE static void beat(const Group& group, uint64_t heartbeat) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (uint32_t peer = 0; peer < group.ranks; ++peer) {
      const LinkState& link = group.control->links[peer];
      if (link.state == RankState::Active) Machine::store(&header_of(link.outbox).heartbeat, heartbeat);
    }
  }

  LinkState link_;
  uint32_t peer_ = 0;
  uint32_t sequence_ = 0;
  uint32_t verdict_ = kActive;
  bool is_open_ = false;
  bool has_ticket_ = false;
  std::byte* message_ = nullptr;
  Signal flag_;
  Signal credit_;

  const uint64_t* word_ = nullptr;
  uint64_t expected_ = 0;
  bool acquired_ = false;
  uint8_t hops_ = 0;
  uint32_t news_ = 0;
  uint64_t began_ = 0;
  uint64_t beat_at_ = 0;
  uint64_t heard_at_ = 0;
  uint64_t heartbeat_ = 0;
};

}  // namespace tensorferry::detail::moe
