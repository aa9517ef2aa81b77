#include "moe/waiting.h"

#include <atomic>

#include "base/fork.h"
#include "platform/gpu.h"

namespace tensorferry::detail::moe {
namespace {

constexpr auto kLongestStoreCall = 30s;

std::atomic<void (*)()> interrupt_check{nullptr};
thread_local bool interrupts_allowed = true;
thread_local TimePoint store_deadline = TimePoint::max();

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void Interrupts::check() {
  if (Clock::now() - checked_at_ < kPeriod) return;
  const uint32_t forks = fork_count();
  if (const auto ask = interrupt_check.load(); ask != nullptr && interrupts_allowed) ask();
  // The child of a signal handler would otherwise take the parent's messages, from the memory that they share.
  if (fork_count() != forks) fail(ErrorCode::Released, "a forked child cannot go on with its parent's call");
  checked_at_ = Clock::now();
}

void drain_stream(int device, tensorferry::moe::Stream stream) {
  Gpu& gpu = start_gpu(device);
  std::unique_ptr<GpuEvent> end;
  gpu.within_context([&] { end = mark_application_stream(stream, &gpu); });
  const TimePoint began = Clock::now();
  for (Interrupts interrupts(began); !end->reached(); interrupts.check()) {
    // At first it spins, as the driver's own wait does.
    Clock::now() - began < Interrupts::kPeriod ? std::this_thread::yield() : std::this_thread::sleep_for(100us);
  }
}

NoInterrupts::NoInterrupts() : were_allowed_(std::exchange(interrupts_allowed, false)) {}

NoInterrupts::~NoInterrupts() { interrupts_allowed = were_allowed_; }

StoreDeadline::StoreDeadline(TimePoint deadline) : outer_(std::exchange(store_deadline, deadline)) {}

StoreDeadline::~StoreDeadline() { store_deadline = outer_; }

TimePoint StoreDeadline::of_call() { return std::min(store_deadline, Clock::now() + kLongestStoreCall); }

void CallMutex::lock() {
  std::unique_lock lock(mutex_);
  if (holder_ == std::this_thread::get_id()) {
    fail(ErrorCode::Busy, "the exchange was called from within another of its calls, as by a signal handler");
  }
  const auto is_free = [this] { return holder_ == std::thread::id(); };
  while (!is_free()) {
    Interrupts interrupts;
    if (freed_.wait_for(lock, Interrupts::kPeriod, is_free)) break;
    lock.unlock();
    interrupts.check();
    lock.lock();
  }
  holder_ = std::this_thread::get_id();
}

void CallMutex::unlock() {
  const std::lock_guard lock(mutex_);
  holder_ = {};
  freed_.notify_one();
}

bool CallMutex::is_held_here() {
  const std::lock_guard lock(mutex_);
  return holder_ == std::this_thread::get_id();
}

}  // namespace tensorferry::detail::moe
