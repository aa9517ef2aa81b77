#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>

#include "base/descriptor.h"

namespace tensorferry::detail {

// Compared by peers to learn which paths are worth trying.
struct HostIdentity {
  std::array<uint8_t, 16> boot{};
  uint64_t network_namespace = 0;
  uint64_t process = 0;

  static HostIdentity current();

  bool same_host(const HostIdentity& other) const { return boot == other.boot; }
  bool same_network(const HostIdentity& other) const {
    return same_host(other) && network_namespace == other.network_namespace;
  }
  bool same_process(const HostIdentity& other) const { return same_host(other) && process == other.process; }
};

// Puts two starts of an agent in order. Both are in nanoseconds.
struct StartTime {
  int64_t since_boot = 0;  // Comparable on one host, and never set back.
  int64_t wall_clock = 0;  // Between hosts, as good as their clocks agree.

  static StartTime now();
};

// Tells that a process has ended even when a forked child keeps its sockets open, and whatever its PID namespace.
class ProcessHandle {
 public:
  explicit ProcessHandle(UniqueFd pidfd) : pidfd_(std::move(pidfd)) {}

  explicit operator bool() const { return static_cast<bool>(pidfd_); }
  int fd() const { return pidfd_.get(); }
  bool has_exited() const;

 private:
  UniqueFd pidfd_;
};

// Lies in shared memory, where the kernel marks it when its holder dies. Reading it takes no system call, and the
// mark comes before the dying process's memory, VRAM and PID are given away.
class LifeSign {
 public:
  // The calling thread holds it until it ends; the memory must stay mapped that long.
  void hold();
  bool holder_ended() const;

 private:
  pthread_mutex_t robust_mutex_;
};

// For a peer's ProcessHandle. Empty where the kernel or a sandbox refuses pidfd_open.
UniqueFd open_own_process();

// The read end of a pipe that this process alone could write to. It hangs up at an exit and also at an exec, which a
// ProcessHandle does not see. By then no thread of the old program runs.
UniqueFd open_own_program();
bool has_hung_up(const UniqueFd& pipe);

// For a word in shared memory, between processes. The wait may end early.
void wait_for_change(const std::atomic<uint32_t>& word, uint32_t seen, std::chrono::nanoseconds longest);
void wake_waiter(const std::atomic<uint32_t>& word);

// The cores that this thread may run on.
unsigned usable_cores();

enum class PageAccess : uint8_t { None, ReadOnly, ReadWrite };

// What the CPU may do with every page of a range, found without crashing, changing it or touching more than a few
// pages.
PageAccess probe_pages(uint64_t address, uint64_t length);

}  // namespace tensorferry::detail
