#pragma once

#include <cstdint>
#include <string>

#include "base/limits.h"
#include "base/wire.h"

// The protocol of a link, over TCP or a shared ring. A frame is a header, a control part and a payload.
//
// A transfer is cut into segments that each name their own pieces, so the owner keeps no state for a transfer and
// checks every range as it arrives. Each Read and Write gets one Reply, in order.
namespace tensorferry::detail {

enum class FrameType : uint32_t {
  Read = 1,       // control: groups
  Write = 2,      // control: groups; payload: the bytes
  Reply = 3,      // control: an outcome; payload: the bytes of a successful Read
  Notice = 4,     // control: its number, then the message
  NoticeAck = 5,  // control: the number expected next, and a flag if a notice was turned away
};

struct FrameHeader {
  FrameType type{};
  uint32_t control_bytes = 0;
  uint32_t payload_bytes = 0;
};

// Followed by `count` 64-bit addresses. With a count of 0 it only asks whether the region is still registered.
struct PieceGroup {
  uint64_t generation = 0;
  uint32_t length = 0;
  uint32_t count = 0;
};

inline constexpr size_t kMaxControlBytes = kMaxNotificationBytes + sizeof(uint64_t);
inline constexpr size_t kMaxUnansweredSegments = 32;

// The dialer's part of the handshake.
struct Greeting {
  std::string name;
  uint64_t notice_sequence_id = 0;

  std::string encode() const { return WireWriter().put_string(name).put(notice_sequence_id).take(); }
  static Greeting decode(std::string_view bytes) {
    WireReader reader(bytes);
    return {std::string(reader.get_string(kMaxNameBytes)), reader.get<uint64_t>()};
  }
};

}  // namespace tensorferry::detail
