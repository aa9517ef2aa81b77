#pragma once

// A small allocation that fails halfway through a step of the loop would leave its state inconsistent: a transfer that
// never ends, or a reply that is matched with the wrong request. So the library's own allocations fall back on a
// reserve, which lets running work finish. The application's allocations are not affected.
namespace tensorferry::detail {

// For the calls that start new work. Refills the reserve, and throws ErrorCode::System if it cannot.
void require_memory_reserve();

// Whether part of the reserve has been used since it was last refilled.
bool is_short_of_memory();

// While this lives, a small allocation of this thread that finds the reserve used up waits for memory and does not
// throw. The reserve can go at any time, because a block that is freed is any thread's to take.
class WaitingForMemory {
 public:
  WaitingForMemory();
  WaitingForMemory(const WaitingForMemory&) = delete;
  WaitingForMemory& operator=(const WaitingForMemory&) = delete;
  ~WaitingForMemory();
};

}  // namespace tensorferry::detail
