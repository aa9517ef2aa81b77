#pragma once

#include <array>

#include "moe/protocol/portable.h"

// The state of an exchange.
//
// A CUDA graph replays each kernel with the arguments that it was captured with. So the arguments (a Group and the
// caller's arrays) hold nothing that changes from one call to the next. Sequence numbers, masks, peer pointers and the
// timeout are in the control block, in device memory, which each kernel reads when it runs. A replay therefore uses
// the next sequence number and the present members of the group, exactly as an eager call would.
//
//   Memory       Lies in            Written by                               Read by
//   Control      device memory      this rank's kernels, in stream order     the same
//   An inbox     device memory (*)  one peer, or its NIC, or the proxy       this rank's kernels
//   Report       host memory        kernels and host, each its own fields    the other side
//
// (*) Or host memory, for a link through the proxy. The host writes Control only to initialise it, and later changes
// it by queueing a Command. On the CPU back end, "device memory" is shared memory and a "kernel" is a function call.
namespace tensorferry::detail::moe {

// An inbox has a buffer slot, which holds one message, for each operation that may be in flight.
inline constexpr uint32_t kMaxBufferSlots = 2;

// Every link wraps its counter within its first operations, so that wrapping is never a rare event.
inline constexpr uint32_t kFirstSequence = 0xfffffff0;

// A flag or a credit: a sequence number and a tag in one word, which is stored atomically. A reader waits for the exact
// value that it expects, so a peer's signal is never cleared, and an old one is never taken for a new one.
TENSORFERRY_PORTABLE constexpr uint64_t make_signal(uint32_t sequence, uint32_t tag) {
  return uint64_t{sequence} << 32 | tag;
}

// The start of an inbox, which its buffer slots follow. An inbox belongs to one link with one peer. A later link with
// that rank gets other memory, so a dropped peer that writes late reaches nothing that is still read.
struct alignas(128) InboxHeader {
  std::array<uint64_t, kMaxBufferSlots> flags{};    // The peer's message in this slot is complete.
  std::array<uint64_t, kMaxBufferSlots> credits{};  // The peer has read our message with this number.
  uint64_t heartbeat = 0;                           // Changes while the peer waits for another rank.
  uint64_t close_reason = 0;                        // The RankState to adopt once the peer has ended the link.
  std::array<uint64_t, kMaxBufferSlots> lengths{};  // In a doorbell alone: the bytes of the message that a flag is for.
};

enum class LinkKind : uint8_t {
  Own,
  Mapped,
  MappedWithSendBuffers,  // Each of the two ranks also maps the other's.
  Network,
  Proxy,
  Count
};

// This rank's end of its link with one rank, itself included. Every operation sends one message each way on every
// active link, even an empty one, so both ends count the same sequence numbers and one counter serves both directions.
struct alignas(16) LinkState {
  std::byte* inbox = nullptr;
  std::byte* outbox = nullptr;  // The peer's inbox, or a channel's copy of it.
  uint32_t generation = 0;      // Counts this rank's links from 1.
  uint32_t sequence = 0;        // Of the next message. It advances only while the peer is active.
  uint32_t outcome = 0;         // The RankState that ended the running phase's wait, or 0. See PeerSync::poll().
  RankState state = RankState::Unconnected;
  uint8_t unreceived = 0;   // A bit for each buffer slot whose operation has sent but not yet received.
  bool has_credit = false;  // A receive phase has acquired the credit that the next message needs.
  LinkKind kind = LinkKind::Own;

  TENSORFERRY_PORTABLE bool shares_send_buffers() const { return kind == LinkKind::MappedWithSendBuffers; }
};

// What this rank has exposed to one peer. See exposure.h.
struct alignas(8) Exposures {
  const std::byte* peer_buffers = nullptr;  // The peer's send buffers. Null unless each rank maps the other's.
  std::array<uint32_t, kMaxBufferSlots> sequences{};  // Of the latest message in each slot that exposed its rows.
  std::array<uint32_t, kMaxBufferSlots> buffers{};  // A bit for the send buffer that they lie in, or 0 once reclaimed.
};

enum class OperationKind : uint8_t { Dispatch, Combine, Count };

// What the metrics show. See counting.h.
struct Counters {
  static constexpr uint32_t kBuckets = 18;  // Each has twice the bound of the one before. One more takes the rest.
  static constexpr uint64_t kFirstBoundNs = 8000;

  struct Operations {
    std::array<uint64_t, static_cast<size_t>(LinkKind::Count)> received_bytes{};
    std::array<uint64_t, kBuckets + 1> by_duration{};
    uint64_t nanoseconds = 0;
  };

  std::array<Operations, static_cast<size_t>(OperationKind::Count)> operations{};
  uint64_t sent_tokens = 0;
  uint64_t received_tokens = 0;
  std::array<uint64_t, kMaxExpertsPerRank> expert_tokens{};
  std::array<uint64_t, kMaxBufferSlots> began_ns{};  // Of the operations in flight.
};

// The control block.
struct Control {
  std::array<LinkState, kMaxRanks> links{};
  uint64_t timeout_ns = 0;
  // How many blocks of the running kernel have finished their waits, and how many have moved their rows. Each wraps to
  // 0 when the last block arrives.
  uint32_t have_waited = 0;
  uint32_t have_moved = 0;
  // For a kernel that runs a whole call, which resets them. See whole_call.cuh.
  uint32_t taken_shares = 0;
  uint32_t sent_shares = 0;
  std::array<uint32_t, kMaxRanks> send_outcomes{};
  std::array<uint32_t, kMaxRanks> sent_parts{};  // Of each peer's message. It wraps to 0. See rank_major_call.cuh.
  // Set while a combine sends that rank rows whose signal did not come.
  std::array<uint32_t, kMaxRanks> unsignalled{};
  std::array<Exposures, kMaxRanks> exposures{};
  std::array<std::byte*, kMaxRanks> staging_buffers{};  // One message each, for the proxy's peers. See staging.cuh.
  uint32_t reclaimed_buffers = 0;  // A bit for each send buffer that has been reclaimed since it was last sent.
  Counters counters = {};
};

// Bad input that only the device can see.
enum class Fault : uint8_t {
  BadExpert,
  TooManyRows,
  RowsWithheld,
  TooManyInFlight,
  StaleHandle,
  SignalMissing,
  PeerSignalMissing,
  StaleSendBuffer,
  ExposureEnded,
  Count
};

inline constexpr uint64_t kPeerEnded = ~uint64_t{0};

// Host memory that the device can touch, so that the two tell each other things without a launch or a wait.
struct Report {
  // Written by the host, but not for the proxy's peers: kPeerEnded, or a heartbeat that the peer's host sends.
  std::array<uint64_t, kMaxRanks> peer_status{};

  // Written by the device. `states` mirrors LinkState::state.
  std::array<uint32_t, kMaxRanks> states{};
  std::array<uint32_t, kMaxRanks> masked_by_caller{};  // `states` does not show this for a dropped rank.
  std::array<uint32_t, kMaxRanks> left_out{};          // A dispatch had tokens for it that it could not send.
  std::array<uint32_t, static_cast<size_t>(Fault::Count)> faults{};
  // For a network link, whose outbox the host cannot read. What it would store in that header goes here.
  std::array<InboxHeader, kMaxRanks> doorbells{};
};

// Constant for the life of an exchange.
struct Group {
  Control* control = nullptr;
  Report* report = nullptr;
  uint64_t message_bytes = 0;
  uint32_t rank = 0;
  uint32_t ranks = 0;
  uint32_t slots = 0;
  bool has_send_buffers = false;
  bool has_metrics = false;
  float missing_weight = 0;  // 0 or NaN. A combine adds zeros times this for a rank that is not active.

  TENSORFERRY_PORTABLE uint32_t slot_of(uint32_t sequence) const { return sequence & (slots - 1); }
  TENSORFERRY_PORTABLE uint64_t offset_of(uint32_t slot) const { return sizeof(InboxHeader) + slot * message_bytes; }
  TENSORFERRY_PORTABLE uint64_t inbox_bytes() const { return offset_of(slots); }
};

// Names one operation on one link. A send phase stores it in the routing, where the receive phase and the combine find
// it. The generation shows them whether the link has been replaced since.
struct alignas(8) SequenceId {
  uint32_t generation = 0;  // 0 if the peer had no part in it.
  uint32_t sequence = 0;
};

TENSORFERRY_PORTABLE InboxHeader& header_of(std::byte* inbox) { return *reinterpret_cast<InboxHeader*>(inbox); }

// Where this rank stores its signals to a peer.
TENSORFERRY_PORTABLE InboxHeader& outgoing_header(const Group& group, uint32_t peer, const LinkState& link) {
  return link.kind == LinkKind::Network ? group.report->doorbells[peer] : header_of(link.outbox);
}

// The buffer slots start out free, as if the messages before the first had been read.
inline InboxHeader initial_inbox_header(const Group& group) {
  InboxHeader header;
  for (uint32_t slot = 0; slot < group.slots; ++slot) {
    header.credits[slot] = make_signal(kFirstSequence + slot - group.slots, 0);
  }
  return header;
}

}  // namespace tensorferry::detail::moe
