#pragma once

#include <array>

#include "moe/protocol/portable.h"

// All that changes between calls. It lives in device memory, so a captured graph sees it change.
namespace tensorferry::detail::moe {

inline constexpr uint32_t kMaxBanks = 2;

// Every link wraps its counter within its first operations, so that wrapping is never a rare event.
inline constexpr uint32_t kFirstSequence = 0xfffffff0;

// A sequence number and a tag in one word, which is stored whole and never cleared.
TENSORFERRY_PORTABLE constexpr uint64_t make_signal(uint32_t sequence, uint32_t tag) {
  return uint64_t{sequence} << 32 | tag;
}

// Starts each inbox, and a message for each bank follows. One peer writes an inbox, for one link: a later link has
// other memory, so a peer that writes late reaches nothing that is read.
struct alignas(128) InboxHeader {
  std::array<uint64_t, kMaxBanks> flags{};    // The message in the bank is whole.
  std::array<uint64_t, kMaxBanks> credits{};  // The peer has read our message of this sequence.
  uint64_t heartbeat = 0;                     // Changes while the peer is held up by another rank.
  uint64_t farewell = 0;                      // The RankState to adopt when the peer has ended the link.
};

struct alignas(16) LinkState {
  std::byte* inbox = nullptr;
  std::byte* outbox = nullptr;  // The peer's inbox, or the proxy's copy of it.
  uint32_t generation = 0;      // Counts this rank's links from 1.
  uint32_t sequence = 0;        // Of the next message. It advances only while the peer is active.
  uint32_t verdict = 0;         // The RankState on which the blocks of the running half have agreed, or 0.
  RankState state = RankState::Unconnected;
  uint8_t unreceived = 0;  // A bit for each bank whose operation is between its halves.
};

struct Control {
  std::array<LinkState, kMaxRanks> links{};
  uint64_t timeout_ns = 0;
  // The blocks of the running half that have done each, counted for every 32 ranks.
  std::array<uint32_t, kMaxRanks / 32> have_waited{};
  std::array<uint32_t, kMaxRanks / 32> have_moved{};
};

enum class Fault : uint8_t { BadExpert, TooManyRows, RowsWithheld, TooManyInFlight, StaleHandle, Count };

inline constexpr uint64_t kPeerEnded = ~uint64_t{0};

// Host memory that the device can touch, so that the two tell each other things without a launch or a wait.
struct Report {
  // Written by the host, for mapped peers: kPeerEnded, or a heartbeat that the peer's host sends.
  std::array<uint64_t, kMaxRanks> news{};

  // Written by the device.
  std::array<uint32_t, kMaxRanks> states{};
  std::array<uint32_t, kMaxRanks> masked_by_caller{};  // Which `states` does not show of a rank that was dropped.
  std::array<uint32_t, kMaxRanks> left_out{};  // Since its link last changed, a dispatch could not send it tokens.
  std::array<uint32_t, static_cast<size_t>(Fault::Count)> faults{};
};

// Constant for the life of an exchange.
struct Group {
  Control* control = nullptr;
  Report* report = nullptr;
  uint64_t message_bytes = 0;
  uint32_t rank = 0;
  uint32_t ranks = 0;
  uint32_t banks = 0;
  float missing_weight = 0;  // Of the row of zeros that stands for an absent rank's.

  TENSORFERRY_PORTABLE uint32_t bank_of(uint32_t sequence) const { return sequence & (banks - 1); }
  TENSORFERRY_PORTABLE uint64_t offset_of(uint32_t bank) const { return sizeof(InboxHeader) + bank * message_bytes; }
  TENSORFERRY_PORTABLE uint64_t inbox_bytes() const { return offset_of(banks); }
};

// Names one operation on one link. A send half writes it, and later halves of the same token batch read it.
struct alignas(8) Ticket {
  uint32_t generation = 0;  // 0 if the peer had no part in it.
  uint32_t sequence = 0;
};

TENSORFERRY_PORTABLE InboxHeader& header_of(std::byte* inbox) { return *reinterpret_cast<InboxHeader*>(inbox); }

// The banks start out free.
inline InboxHeader fresh_inbox_header(const Group& group) {
  InboxHeader header;
  for (uint32_t bank = 0; bank < group.banks; ++bank) {
    header.credits[bank] = make_signal(kFirstSequence + bank - group.banks, 0);
  }
  return header;
}

}  // namespace tensorferry::detail::moe
