#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

// A forked child has its parent's memory and descriptors but none of its other threads. With these it holds nothing
// that peers take for the parent, and finds no lock that will never be released.
namespace tensorferry::detail {

// Only the fork handler writes it.
inline constinit std::atomic<uint32_t> forks_so_far{0};

// Differs in a forked child.
inline uint32_t fork_count() { return forks_so_far.load(std::memory_order_relaxed); }

// Makes a fork() on another thread wait for as long as it lives, so keep it short. It may be nested.
class ForkDelay {
 public:
  ForkDelay();
  ForkDelay(const ForkDelay&) = delete;
  ForkDelay& operator=(const ForkDelay&) = delete;
  ~ForkDelay();
};

// Locks state that a child inherits: it is never held at a fork.
class ForkSafeLock {
 public:
  explicit ForkSafeLock(std::mutex& mutex) : lock_(mutex) {}

 private:
  ForkDelay delay_;
  std::lock_guard<std::mutex> lock_;
};

// For UniqueFd. A child closes every marked descriptor before fork() returns.
void close_in_children(int fd, bool marked) noexcept;

// The process's one T, for state that a child must not inherit: it gets a new one. It is never destroyed, because
// threads may use it while the process exits. Threads that race may each construct one, of which one is kept.
template <class T>
T& per_process() {
  struct Instance {
    T value{};
    uint32_t forks = fork_count();
    Instance* parents = nullptr;  // Keeps leak checkers from reporting it.
  };
  static constinit std::atomic<Instance*> current{nullptr};
  Instance* seen = current.load(std::memory_order_acquire);
  if (seen != nullptr && seen->forks == fork_count()) return seen->value;
  auto fresh = std::make_unique<Instance>();
  fresh->parents = seen;
  return current.compare_exchange_strong(seen, fresh.get()) ? fresh.release()->value : seen->value;
}

}  // namespace tensorferry::detail
