#include "base/interruption.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/error.h"

namespace tensorferry::detail {
namespace {

thread_local Interruptible* innermost_interruptible = nullptr;

}  // namespace

Interruptible::Interruptible(bool (*check)()) : check_(check), outer_(std::exchange(innermost_interruptible, this)) {}

Interruptible::~Interruptible() { innermost_interruptible = outer_; }

void Interruptible::fail_if_it_was_interrupted() const {
  if (interrupted_) fail_if_interrupted();
}

bool can_be_interrupted() { return innermost_interruptible != nullptr; }

bool is_interrupted() {
  Interruptible* const call = innermost_interruptible;
  if (call == nullptr) return false;
  if (!call->interrupted_ && Clock::now() - call->checked_at_ >= kInterruptionInterval) {
    innermost_interruptible = nullptr;  // What the check calls is not part of this call.
    call->interrupted_ = call->check_();
    innermost_interruptible = call;
    call->checked_at_ = Clock::now();
  }
  return call->interrupted_;
}

void fail_if_interrupted() {
  if (is_interrupted()) fail(ErrorCode::Cancelled, "the call was interrupted");
}

void fail_if_interrupted_by_now() {
  if (innermost_interruptible != nullptr) innermost_interruptible->checked_at_ -= kInterruptionInterval;
  fail_if_interrupted();
}

bool wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, TimePoint deadline,
                const std::function<bool()>& done) {
  if (!can_be_interrupted()) return changed.wait_until(lock, deadline, done);
  while (!changed.wait_until(lock, std::min(deadline, Clock::now() + kInterruptionInterval), done)) {
    if (Clock::now() >= deadline) return false;
    lock.unlock();
    fail_if_interrupted();
    lock.lock();
  }
  return true;
}

bool nap_until(const std::function<bool()>& done, TimePoint deadline) {
  for (Clock::duration nap = 10us; !done(); nap = std::min<Clock::duration>(nap * 2, 5ms)) {
    if (Clock::now() >= deadline) return false;
    fail_if_interrupted();
    std::this_thread::sleep_for(nap);
  }
  return true;
}

void pause_for(Clock::duration span) {
  std::this_thread::sleep_for(span);
  fail_if_interrupted();
}

}  // namespace tensorferry::detail
