#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>

#include "base/clock.h"

// Lets the caller of a blocking call end it early, as Python does at Ctrl-C.
namespace tensorferry::detail {

// How often a wait asks. A shorter call never does.
inline constexpr auto kInterruptionInterval = std::chrono::milliseconds(20);

// While it lives, the waits of this thread ask `check` whether to give up. `check` may call the library.
class Interruptible {
 public:
  explicit Interruptible(bool (*check)());
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();

  // For a call that went on to its end after one of its waits had given up. It does not ask again.
  void fail_if_it_was_interrupted() const;

 private:
  friend bool is_interrupted();
  friend void fail_if_interrupted_by_now();

  bool (*const check_)();
  Interruptible* const outer_;
  TimePoint checked_at_ = Clock::now();
  bool interrupted_ = false;
};

bool can_be_interrupted();
// Once true, it stays so for the rest of the call.
bool is_interrupted();
// Throws ErrorCode::Cancelled.
void fail_if_interrupted();
// The same, however recently it asked: for a call that has slept and is about to take what it cannot put back.
void fail_if_interrupted_by_now();

// The waits below throw as fail_if_interrupted() does. False means that the deadline came first.
bool wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, TimePoint deadline,
                const std::function<bool()>& done);
// For states that other processes change, or that end too rarely to be worth a signal.
bool nap_until(const std::function<bool()>& done, TimePoint deadline);
void pause_for(Clock::duration span);

// For a mutex that its holder keeps while it waits.
template <class Mutex>
std::unique_lock<Mutex> lock_interruptibly(Mutex& mutex) {
  if (!can_be_interrupted()) return std::unique_lock(mutex);
  nap_until([&mutex] { return mutex.try_lock(); }, TimePoint::max());
  return {mutex, std::adopt_lock};
}

}  // namespace tensorferry::detail
