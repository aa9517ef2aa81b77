// The memory that a DeviceLink shares with kernels. Programs use it only through link.cuh. It may change in any
// release, and a kernel that was compiled for another version gets Status::BadArgument.
#pragma once

#include <cstdint>

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are no device functions.
namespace tensorferry::device {
namespace layout {

inline constexpr uint64_t kVersion = 1;
inline constexpr uint32_t kMostWindows = 4096;
inline constexpr uint32_t kQueueLength = 4096;
inline constexpr uint64_t kNoTicket = ~uint64_t{0};

struct Window {
  unsigned char* mapped;  // Null if it is reached over the network.
  uint64_t address;       // At its owner, and as aligned as the mapping.
  uint64_t length;
  uint32_t owner;  // Its index in Doorbell::owners.
};

enum class Operation : uint16_t { Put, Signal, Add };

// Requests are numbered by tickets, and number n goes to place n % kQueueLength.
struct Request {
  uint64_t operand;  // The source of a put, or the value of a signal or addition.
  uint64_t offset;
  uint64_t length;
  uint16_t window;
  Operation operation;
  uint32_t stamp;  // The ticket plus 1, stored last.
};

struct Owner {
  uint64_t oldest_pending;  // The first ticket that the host has taken for it and that is not visible yet.
  uint64_t has_failed;
};

enum Fault : uint8_t { kBadArgument, kWaitTimedOut, kQueueFull, kFaults };

// In host memory. Kernels write `faults` and `requests`, and the host the rest.
struct Doorbell {
  uint64_t taken;  // The host has copied the requests before this ticket.
  uint64_t faults[kFaults];
  Owner owners[kMostWindows + 1];
  alignas(128) Request requests[kQueueLength];
};

}  // namespace layout

// In VRAM.
struct Link {
  uint64_t version;
  layout::Doorbell* doorbell;
  uint64_t timeout_ns;
  uint64_t window_count;
  uint64_t tickets;      // The next one to give out.
  uint64_t known_taken;  // At most Doorbell::taken, which is slow to read.
  uint64_t is_blocked;   // A request has given up its place, so the host takes no later one.
  layout::Window windows[layout::kMostWindows];
};

}  // namespace tensorferry::device
// NOLINTEND(modernize-avoid-c-arrays)
