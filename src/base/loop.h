#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/log.h"
#include "base/thread.h"

namespace tensorferry::detail {

#ifdef TENSORFERRY_CHECKED
inline constexpr bool kIsCheckedBuild = true;
#else
inline constexpr bool kIsCheckedBuild = false;
#endif

enum class Activity : uint8_t {
  Idle,     // Stop polling; something will activate it again.
  Waiting,  // Nothing happened, but only polling can tell when something does.
  Busy,
};

class Pollable {
 public:
  virtual ~Pollable() = default;

  // Does a bounded slice of work.
  virtual Activity poll(TimePoint now) = 0;

 private:
  friend class Loop;
  bool polled_ = false;
  bool activated_ = false;
};

// Runs an agent's tasks, timers, descriptor events and pollables one at a time ("in the loop"). Whichever thread
// holds the loop's lock runs them: its own thread by default, or a caller that would otherwise spin.
class Loop {
 public:
  // Ends a watch or a timer when it is destroyed, which must happen in the loop.
  class Subscription {
   public:
    Subscription() = default;
    explicit Subscription(Task cancel) : cancel_(std::move(cancel)) {}
    Subscription(Subscription&& other) noexcept : cancel_(std::exchange(other.cancel_, nullptr)) {}
    Subscription& operator=(Subscription other) noexcept {
      cancel_.swap(other.cancel_);
      return *this;
    }
    ~Subscription() {
      if (cancel_) cancel_();
    }
    explicit operator bool() const { return static_cast<bool>(cancel_); }

   private:
    Task cancel_;
  };

  // Sleeping and waking costs about as much as spinning for this long.
  static constexpr Clock::duration kUsualSpin = 100us;
  static constexpr Clock::duration kLongestNap = 1ms;

  // While a pollable waits, the loop's thread polls for `spin` after the last work, and then naps. Its naps grow to
  // kLongestNap, and after a second without work they last `long_pause_nap`.
  explicit Loop(const Log& log, const char* thread_name = "tf-loop", Clock::duration spin = kUsualSpin,
                Clock::duration long_pause_nap = kLongestNap);
  ~Loop() { stop(); }

  // From any thread; tasks keep their order. run() uses the calling thread if the loop is free, post() never does,
  // and call() returns after the task has run.
  void run(Task task);
  void post(Task task);
  void call(const Task& task);

  // Runs one pass on the calling thread. While callers keep doing so, the loop's own thread stays off the CPU.
  Activity assist(TimePoint now);
  // Tells the loop's own thread to take over at once.
  void stop_assisting();

  // Ends the loop's own thread. Later tasks run on the thread that brings them.
  void stop();

  // In a checked build, aborts unless the calling thread is in the loop. Otherwise it does nothing.
  void assert_in_loop() const {
    if constexpr (kIsCheckedBuild) abort_unless_in_loop();
  }

  // In the loop only. A watch is edge-triggered, and a timer fires once.
  void activate(const std::shared_ptr<Pollable>& pollable);
  [[nodiscard]] Subscription watch(int fd, uint32_t epoll_events, Task handler);
  [[nodiscard]] Subscription at(TimePoint time, Task handler);

 private:
  enum class Driver : uint8_t { Running, Standby, Sleeping, Stopped };
  using TimerKey = std::pair<TimePoint, uint64_t>;

  bool try_lock();
  void unlock();
  void abort_unless_in_loop() const;
  void unlock_after_assist();
  void wake_if_sleeping();
  void drain_after_stop();
  void drive();
  Clock::duration nap_after(Clock::duration without_work) const;
  void sleep(Clock::duration span, bool watch_descriptors);

  Activity pass(TimePoint now, bool check_descriptors);
  bool run_queued_tasks();
  bool dispatch_events();
  void fire_timers(TimePoint now);
  Activity poll_active(TimePoint now);
  // A template, since making a Task can fail for lack of memory too.
  template <class Action>
  void guarded(const Action& action) const;

  const Log& log_;
  const Clock::duration spin_;
  const Clock::duration long_pause_nap_;
  UniqueFd epoll_;
  EventFd wakeup_;

  std::atomic<bool> locked_{false};
  std::atomic<std::thread::id> holder_;  // In checked builds only.
  std::atomic<Driver> driver_{Driver::Running};
  std::atomic<bool> stopping_{false};
  std::atomic<TimePoint> assisted_at_{};

  std::mutex queue_mutex_;
  std::vector<Task> queue_;
  std::atomic<bool> has_queued_{false};

  // Owned by the holder of the lock.
  uint64_t next_id_ = 0;
  std::unordered_map<uint64_t, std::shared_ptr<Task>> watches_;
  std::map<TimerKey, Task> timers_;
  std::vector<std::shared_ptr<Pollable>> active_;
  TimePoint sleeps_until_;
  TimePoint descriptors_checked_at_;

  std::thread thread_;
};

}  // namespace tensorferry::detail
