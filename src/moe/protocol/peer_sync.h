#pragma once

#include "moe/protocol/message.h"
#include "moe/protocol/state.h"

// The protocol between two ranks. Message n of a link goes into buffer slot n % slots of the receiver's inbox.
//
//   Send phase:     wait for credit n - slots -> write the message -> store flag n
//   Receive phase:  wait for flag n           -> read the message  -> store credit n
//
// A flag is stored with release semantics, and a credit once all loads of the message are complete. Both are loaded
// with acquire semantics, at system scope. So a receiver that sees flag n sees all of message n, and a sender that sees
// credit n overwrites nothing that is still being read. A flag also carries a tag, which is a hash of the kind of call
// and its shape. The right number with the wrong tag means that the two ranks made different calls.
//
// `Machine` is Device or Host. It supplies the system-scope load, load_acquire, store and store_release; fence and
// publish, which together make one release for several stores; acquire_fence, which orders later accesses after earlier
// loads; full_fence, which orders any two accesses; compare_and_swap and add among the blocks of a kernel;
// load_uncached, which reads a struct past the L1 cache; now_ns; and kReadsPerPoll, how often a poll reads its signal
// before anything else.
namespace tensorferry::detail::moe {

// If rank A waits for B, and B waits for a dead C, then A must not time out on B. So a rank that waits sends heartbeats
// to all active peers, and a heartbeat restarts the timeout of whoever waits for its sender.
//
// Ranks that wait for each other in a cycle would keep each other waiting for ever in this way. So a heartbeat carries
// a hop count, one more than that of the last heartbeat from the rank that its sender waits for. Along a chain the
// count stays below the number of ranks, but in a cycle it keeps growing. A rank stops sending once the count has
// reached twice the number of ranks and it has waited this many timeouts. One timeout later the cycle's waits end.
inline constexpr uint64_t kTimeoutsOfHeartbeats = 3;
inline constexpr uint64_t kHeartbeatsPerTimeout = 4;
inline constexpr uint64_t kLongestHeartbeatNs = 100'000'000;
inline constexpr uint64_t kMostHops = 0x3ff;
static_assert(kMostHops >= uint64_t{2} * kMaxRanks);

TENSORFERRY_PORTABLE constexpr uint64_t make_heartbeat(uint64_t now_ns, uint64_t hops) {
  return (now_ns & ~kMostHops) | hops;
}

TENSORFERRY_PORTABLE uint64_t heartbeat_period(uint64_t timeout_ns) {
  return lesser(timeout_ns / kHeartbeatsPerTimeout, kLongestHeartbeatNs);
}

template <class Machine>
TENSORFERRY_PORTABLE void send_heartbeats(const Group& group, uint64_t heartbeat) {
  TENSORFERRY_NO_UNROLL
  for (uint32_t peer = 0; peer < group.ranks; ++peer) {
    const LinkState& link = group.control->links[peer];
    if (link.state == RankState::Active) Machine::store(&outgoing_header(group, peer, link).heartbeat, heartbeat);
  }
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
  InboxHeader& header = outgoing_header(group, peer, group.control->links[peer]);
  Machine::store_release(&header.close_reason, static_cast<uint64_t>(theirs));
  set_state<Machine>(group, peer, state);
}

TENSORFERRY_PORTABLE bool is_unreceived(const Group& group, const LinkState& link, uint32_t sequence) {
  return (link.unreceived >> group.slot_of(sequence) & 1) != 0;
}

// Whether the operation was made on the present link, and not on one that has been replaced.
TENSORFERRY_PORTABLE bool is_current(const LinkState& link, SequenceId sequence_id) {
  return sequence_id.generation != 0 && sequence_id.generation == link.generation;
}

struct Signal {
  uint64_t* word;  // Null for none.
  uint64_t value;
};

// What a phase stores in a peer's inbox when it has moved its rows.
struct OwedSignals {
  Signal flag;
  Signal credit;
  const uint64_t* length;  // That in the message's header, if the flag is a doorbell. Otherwise null.

  template <class Machine>
  TENSORFERRY_PORTABLE void store() const {
    constexpr size_t kFlagToLength = (offsetof(InboxHeader, lengths) - offsetof(InboxHeader, flags)) / sizeof(uint64_t);
    if (length != nullptr) Machine::store(flag.word + kFlagToLength, Machine::load(length));
    Machine::fence();
    // The credit goes first, so that the peer is likely to find it beside the flag.
    if (credit.word != nullptr) Machine::publish(credit.word, credit.value);
    if (flag.word != nullptr) Machine::publish(flag.word, flag.value);
  }
};

// The synchronisation of one phase with one peer. It goes through these steps, in this order:
//
//   1. for_send() or for_receive() works out, from a copy of the LinkState, which word to wait for, where the message
//      is and which signals the peer is owed. There is no wait for this rank itself, or for a peer that is not active.
//   2. poll() is repeated until the wait has an outcome:
//        Active      the expected signal came
//        Mismatched  a flag came with another tag, or the peer closed the link for that reason
//        Gone        the peer closed the link, or its process ended
//        TimedOut    neither the signal nor a heartbeat came within the timeout
//      Only with Active is there a message() to write or read. The phase goes on with the other peers in any case.
//   3. record_send() or record_receive() updates the LinkState, and ends the link unless the outcome was Active.
//   4. signal() stores the flag and any credit, or return_credit() the credit alone.
//
// On a GPU every block runs steps 1 and 2 on a PeerSync of its own, unless a wait kernel does so for all. Step 3 runs
// in a block that is last to finish step 2, so all blocks have copied the same LinkState. Step 4 runs in the block that
// is last to have moved its rows.
template <class Machine>
class PeerSync {
 public:
  PeerSync() = default;

  TENSORFERRY_PORTABLE static PeerSync for_send(const Group& group, uint32_t peer, const LinkState& link,
                                                uint32_t tag) {
    PeerSync sync(peer, link, link.sequence);
    sync.takes_part_ = link.state == RankState::Active && !is_unreceived(group, link, link.sequence);
    if (!sync.takes_part_) return sync;
    const uint32_t slot = group.slot_of(link.sequence);
    sync.message_ = link.outbox + group.offset_of(slot);
    sync.owed_.flag = {&outgoing_header(group, peer, link).flags[slot], make_signal(link.sequence, tag)};
    if (peer == group.rank) {
      if (group.has_metrics) sync.began_ = Machine::now_ns();
      return sync;
    }
    if (link.kind == LinkKind::Network) sync.owed_.length = &message_header(sync.message_).bytes;
    if (!link.has_credit) sync.wait_for(sync.next_credit(group));
    // The credit that for_receive() held back.
    if (group.slots > 1 && !is_unreceived(group, link, link.sequence - 1)) sync.owe_credit(group, link.sequence - 1);
    return sync;
  }

  TENSORFERRY_PORTABLE static PeerSync for_receive(const Group& group, uint32_t peer, const LinkState& link,
                                                   SequenceId sequence_id, uint32_t tag) {
    PeerSync sync(peer, link, sequence_id.sequence);
    sync.has_sequence_id_ = sequence_id.generation != 0;
    sync.takes_part_ = is_current(link, sequence_id) && link.sequence - 1 - sequence_id.sequence < group.slots &&
                       is_unreceived(group, link, sequence_id.sequence);
    if (!sync.takes_part_) return sync;
    // The peer's next message goes into the other slot, so it does not need the credit for the latest one yet. That
    // credit goes with this rank's next flag, which saves this phase a fence. A masked peer gets no next flag.
    const bool sends_next = group.slots > 1 && sequence_id.sequence == link.sequence - 1;
    if (peer != group.rank && (!sends_next || link.state == RankState::Masked)) {
      sync.owe_credit(group, sequence_id.sequence);
    }
    if (link.state != RankState::Active) return sync;
    const uint32_t slot = group.slot_of(sequence_id.sequence);
    sync.message_ = link.inbox + group.offset_of(slot);
    sync.receives_ = true;
    if (peer != group.rank) sync.wait_for({&header_of(link.inbox).flags[slot], make_signal(sequence_id.sequence, tag)});
    return sync;
  }

  // For a send phase that is recorded only after its receive phase has waited too, so each needs a word to agree in.
  TENSORFERRY_PORTABLE PeerSync recorded_later() const {
    PeerSync sync = *this;
    sync.is_recorded_later_ = true;
    return sync;
  }

  // For after such a send phase's wait. It gives what for_receive() would give after record_send().
  TENSORFERRY_PORTABLE PeerSync for_own_receive(const Group& group) const {
    LinkState link = link_;
    link.sequence = sequence_ + 1;
    link.has_credit = false;
    link.unreceived |= 1U << group.slot_of(sequence_);
    const SequenceId sent = message_ == nullptr ? SequenceId{} : SequenceId{link_.generation, sequence_};
    return for_receive(group, peer_, link, sent, static_cast<uint32_t>(owed_.flag.value));
  }

  // Waits for the credit for one message, whose slot has not been written since.
  TENSORFERRY_PORTABLE static PeerSync for_credit(const Group& group, uint32_t peer, const LinkState& link,
                                                  uint32_t sequence) {
    PeerSync sync(peer, link, sequence);
    sync.wait_for(sync.credit_for(group, sequence));
    return sync;
  }

  // True if poll() would end the wait with Active. It writes nothing.
  TENSORFERRY_PORTABLE bool is_signalled() const {
    return word_ == nullptr || Machine::load_acquire(word_) == expected_;
  }

  // Reads the signal unless it has come. True if it has, and then poll() does not read it again.
  TENSORFERRY_PORTABLE bool look() { return word_ == nullptr || acquired_ || read_signal() == kActive; }

  // Does not block. True when the wait is over.
  TENSORFERRY_PORTABLE bool poll(const Group& group) {
    if (word_ == nullptr) return true;
    uint32_t* agreed = outcome_word(group);
    uint32_t outcome = acquired_ ? kActive : 0;
    TENSORFERRY_NO_UNROLL
    for (uint32_t reads = 0; outcome == 0 && reads < Machine::kReadsPerPoll; ++reads) outcome = read_signal();
    if (__builtin_expect(outcome, kActive) == 0) {
      outcome = Machine::load(agreed);
      if (outcome == 0) outcome = check_liveness(group);
      if (outcome == 0) return false;
    }
    // A signal that comes at the deadline must count for every block or for none. So the first block to reach an
    // outcome stores it, and the others adopt that one. A block that adopts Active has yet to acquire the signal.
    // With no branch between them, a GPU has the loads and the swap on their way at once. The next credit has usually
    // come with the flag, and noting that spares the next send phase its wait and its swap.
    const bool has_flag = acquired_ && receives_;
    if (has_flag) read_header();
    const Signal credit = next_credit(group);
    const uint32_t earlier = Machine::compare_and_swap(agreed, 0, outcome);
    has_next_credit_ = has_flag && Machine::load_acquire(credit.word) == credit.value;
    outcome_ = earlier != 0 ? earlier : outcome;
    if (outcome_ == kActive && !acquired_) {
      static_cast<void>(Machine::load_acquire(word_));
      if (receives_) read_header();
    }
    if (outcome_ != kActive) message_ = nullptr;
    if (outcome_ != kActive) owed_ = {};
    word_ = nullptr;
    return true;
  }

  // The methods from here on are for after the wait. Null if the peer has no part in this phase.
  TENSORFERRY_PORTABLE std::byte* message() const { return message_; }
  TENSORFERRY_PORTABLE uint32_t peer() const { return peer_; }
  // In a receive phase that has a message(). This rank's own takes a call of read_header(), once it is complete.
  TENSORFERRY_PORTABLE const MessageHeader& header() const { return header_; }
  TENSORFERRY_PORTABLE void read_header() {
    if (message_ != nullptr) header_ = Machine::load_uncached(message_header(message_));
  }
  // In a receive phase: the peer has read all of this rank's messages but those that may still be in flight.
  TENSORFERRY_PORTABLE bool has_next_credit() const { return has_next_credit_; }
  TENSORFERRY_PORTABLE const LinkState& link() const { return link_; }  // As the phase found it.

  // For the metrics, on this rank's link to itself: when the operation's send phase began.
  TENSORFERRY_PORTABLE uint64_t* began_word(const Group& group) const {
    return &group.control->counters.began_ns[group.slot_of(sequence_)];
  }

  // The phase is to use this copy of the message.
  TENSORFERRY_PORTABLE void use_copy(std::byte* copy) { message_ = copy; }

  // For a receive phase whose peer needs the credit before its next message.
  TENSORFERRY_PORTABLE void credit_at_once(const Group& group) { owe_credit(group, sequence_); }

  // Applies what the blocks agreed on. False if that ends the link.
  TENSORFERRY_PORTABLE bool apply_outcome(const Group& group) const {
    *outcome_word(group) = 0;
    if (outcome_ != kActive) end_link<Machine>(group, peer_, static_cast<RankState>(outcome_));
    return outcome_ == kActive;
  }

  TENSORFERRY_PORTABLE SequenceId record_send(const Group& group) const {
    if (!takes_part_ && link_.state == RankState::Active) abandon_unreceived(group);
    if (!takes_part_ || !apply_outcome(group)) return {};
    if (peer_ == group.rank) Machine::store(owed_.flag.word, uint64_t{0});
    if (peer_ == group.rank && group.has_metrics) Machine::store(began_word(group), began_);
    group.control->links[peer_].sequence = sequence_ + 1;
    group.control->links[peer_].has_credit = false;
    group.control->links[peer_].unreceived = link_.unreceived | 1U << group.slot_of(sequence_);
    return {link_.generation, sequence_};
  }

  // True if the peer's message is read.
  TENSORFERRY_PORTABLE bool record_receive(const Group& group) const {
    if (!takes_part_) {
      if (has_sequence_id_ && link_.state == RankState::Active) report_fault<Machine>(group, Fault::StaleHandle);
      return false;
    }
    free_slot(group);
    if (has_next_credit_) group.control->links[peer_].has_credit = true;
    return apply_outcome(group) && link_.state == RankState::Active;
  }

  // These two let look() read the flag of this rank's message to itself, so that a receive phase may read that message
  // before the previous kernel has ended. record_send() clears the flag, and signal() sets it only if peers are
  // signalled too. Nobody waits for it: if it is not seen, the receive phase waits for the previous kernel instead.
  TENSORFERRY_PORTABLE void look_for_own_flag(const Group& group, uint32_t tag) {
    const Signal flag{&header_of(link_.inbox).flags[group.slot_of(sequence_)], make_signal(sequence_, tag)};
    if (message_ != nullptr && flag.value != 0) wait_for(flag);
  }
  // True if it was seen.
  TENSORFERRY_PORTABLE bool stop_looking_for_own_flag() {
    word_ = nullptr;
    return acquired_ || message_ == nullptr;
  }

  TENSORFERRY_PORTABLE bool is_waiting() const { return word_ != nullptr; }

  TENSORFERRY_PORTABLE bool has_signals(const Group& group) const {
    return peer_ != group.rank && (owed_.flag.word != nullptr || owed_.credit.word != nullptr);
  }

  TENSORFERRY_PORTABLE const OwedSignals& owed() const { return owed_; }
  TENSORFERRY_PORTABLE void signal() const { owed_.store<Machine>(); }

  // In its place, for a receive phase. The peer reads nothing that this phase wrote, so no store need be waited for.
  TENSORFERRY_PORTABLE void return_credit() const {
    Machine::acquire_fence();
    if (owed_.credit.word != nullptr) Machine::publish(owed_.credit.word, owed_.credit.value);
  }

 private:
  static constexpr auto kActive = static_cast<uint32_t>(RankState::Active);

  TENSORFERRY_PORTABLE PeerSync(uint32_t peer, const LinkState& link, uint32_t sequence)
      : link_(link), peer_(peer), sequence_(sequence) {}

  TENSORFERRY_PORTABLE uint32_t* outcome_word(const Group& group) const {
    return is_recorded_later_ ? &group.control->send_outcomes[peer_] : &group.control->links[peer_].outcome;
  }

  TENSORFERRY_PORTABLE void wait_for(Signal signal) {
    word_ = signal.word;
    expected_ = signal.value;
  }

  TENSORFERRY_PORTABLE Signal credit_for(const Group& group, uint32_t sequence) const {
    return {&header_of(link_.inbox).credits[group.slot_of(sequence)], make_signal(sequence, 0)};
  }

  TENSORFERRY_PORTABLE Signal next_credit(const Group& group) const {
    return credit_for(group, link_.sequence - group.slots);
  }

  TENSORFERRY_PORTABLE void owe_credit(const Group& group, uint32_t sequence) {
    owed_.credit = {&outgoing_header(group, peer_, link_).credits[group.slot_of(sequence)], make_signal(sequence, 0)};
  }

  TENSORFERRY_PORTABLE void free_slot(const Group& group) const {
    group.control->links[peer_].unreceived = link_.unreceived & ~(1U << group.slot_of(sequence_));
  }

  // The host refuses a send into a slot whose last operation has not been received, but it does not see graph replays.
  // That operation's sequence id may have been overwritten, so nothing would ever free the slot. This frees it, and
  // ends the link, because the two ranks are now out of step.
  TENSORFERRY_PORTABLE void abandon_unreceived(const Group& group) const {
    report_fault<Machine>(group, Fault::TooManyInFlight);
    free_slot(group);
    if (peer_ != group.rank) end_link<Machine>(group, peer_, RankState::Mismatched);
  }

  // This and the next two give an outcome, or 0 to go on waiting.
  TENSORFERRY_PORTABLE uint32_t read_signal() {
    const uint64_t signal = Machine::load_acquire(word_);
    acquired_ = signal == expected_;
    if (acquired_) return kActive;
    return signal >> 32 == expected_ >> 32 ? static_cast<uint32_t>(RankState::Mismatched) : 0;
  }

  // Sends this rank's heartbeats too.
  TENSORFERRY_PORTABLE uint32_t check_liveness(const Group& group) {
    const InboxHeader& header = header_of(link_.inbox);
    if (const uint64_t close_reason = Machine::load(&header.close_reason); close_reason != 0) {
      static_cast<void>(Machine::load_acquire(&header.close_reason));
      return unless_signal_came(static_cast<uint32_t>(close_reason));
    }
    const uint64_t now = Machine::now_ns();
    const uint64_t heartbeat = Machine::load(&header.heartbeat);
    if (began_ == 0) {
      began_ = heartbeat_sent_at_ = heard_at_ = now;
    } else if (heartbeat != heartbeat_) {
      heard_at_ = now;
      hops_ = static_cast<uint16_t>(lesser((heartbeat & kMostHops) + 1, kMostHops));
    }
    heartbeat_ = heartbeat;
    const uint64_t timeout = group.control->timeout_ns;
    if (now - heartbeat_sent_at_ > heartbeat_period(timeout)) {
      heartbeat_sent_at_ = now;
      // This is in host memory, which is slow for a GPU to read, so it is read only once a heartbeat period.
      const uint64_t peer_status = Machine::load_acquire(&group.report->peer_status[peer_]);
      if (peer_status == kPeerEnded) return unless_signal_came(static_cast<uint32_t>(RankState::Gone));
      if (static_cast<uint32_t>(peer_status) != peer_status_) heard_at_ = now;
      peer_status_ = static_cast<uint32_t>(peer_status);
      if (hops_ < 2 * group.ranks || now - began_ < kTimeoutsOfHeartbeats * timeout) {
        send_heartbeats<Machine>(group, make_heartbeat(now, hops_));
      }
    }
    return now - heard_at_ <= timeout ? 0 : unless_signal_came(static_cast<uint32_t>(RankState::TimedOut));
  }

  // The peer may have signalled just before it left, or while this rank was suspended.
  TENSORFERRY_PORTABLE uint32_t unless_signal_came(uint32_t outcome) {
    const uint32_t signalled = read_signal();
    return signalled != 0 ? signalled : outcome;
  }

  LinkState link_;
  uint32_t peer_ = 0;
  uint32_t sequence_ = 0;
  uint32_t outcome_ = kActive;
  bool takes_part_ = false;
  bool has_sequence_id_ = false;
  bool is_recorded_later_ = false;
  bool receives_ = false;
  bool has_next_credit_ = false;
  std::byte* message_ = nullptr;
  MessageHeader header_;
  OwedSignals owed_{};

  const uint64_t* word_ = nullptr;
  uint64_t expected_ = 0;
  bool acquired_ = false;
  uint16_t hops_ = 0;
  uint32_t peer_status_ = 0;
  uint64_t began_ = 0;
  uint64_t heartbeat_sent_at_ = 0;
  uint64_t heard_at_ = 0;
  uint64_t heartbeat_ = 0;
};

}  // namespace tensorferry::detail::moe
