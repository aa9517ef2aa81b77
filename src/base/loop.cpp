#include "base/loop.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/prctl.h>

#include <array>
#include <cstdlib>
#include <future>

#include "base/memory_reserve.h"

namespace tensorferry::detail {
namespace {

// An assisting caller that leaves without a word delays the loop by at most this long.
constexpr auto kStandby = 250us;
constexpr auto kShortestNap = 20us;
constexpr auto kLongPause = 1s;
constexpr auto kLongestSleep = 1s;
// Assisting callers leave the system call out of most passes, which are about shared memory.
constexpr auto kDescriptorInterval = 10us;

}  // namespace

Loop::Loop(const Log& log, const char* thread_name, Clock::duration spin, Clock::duration long_pause_nap)
    : log_(log),
      spin_(spin),
      long_pause_nap_(long_pause_nap),
      epoll_(check_system(epoll_create1(EPOLL_CLOEXEC), "create an epoll descriptor")),
      thread_(start_thread(thread_name, [this] { drive(); })) {}

template <class Action>
void Loop::guarded(const Action& action) const {
  if (const MaybeError error = error_from(action)) log_(LogLevel::Error, "internal failure: {}", error->what());
}

void Loop::run(Task task) {
  // A caller should not be the one to wait for memory, since it may be the one to free some.
  if (is_short_of_memory() || !try_lock()) return post(std::move(task));
  const WaitingForMemory waiting;
  run_queued_tasks();
  guarded(task);
  task = nullptr;  // What it captured may own subscriptions.
  unlock_after_assist();
}

void Loop::post(Task task) {
  {
    const std::lock_guard lock(queue_mutex_);
    queue_.push_back(std::move(task));
    has_queued_ = true;
  }
  wake_if_sleeping();
}

void Loop::call(const Task& task) {
  auto finished = std::make_shared<std::promise<MaybeError>>();
  auto result = finished->get_future();
  run([&task, finished] { finished->set_value(error_from(task)); });
  if (const MaybeError error = result.get()) throw Error(*error);
}

Activity Loop::assist(TimePoint now) {
  assisted_at_.store(now, std::memory_order_relaxed);
  if (!try_lock()) return Activity::Waiting;
  const Activity activity = pass(now, active_.empty() || now - descriptors_checked_at_ > kDescriptorInterval);
  if (activity == Activity::Busy) assisted_at_.store(Clock::now(), std::memory_order_relaxed);
  unlock_after_assist();
  return activity;
}

void Loop::stop_assisting() {
  assisted_at_ = TimePoint{};
  if (driver_ == Driver::Standby) wakeup_.set();
}

void Loop::stop() {
  if (stopping_.exchange(true)) return;
  wakeup_.set();
  thread_.join();
  driver_ = Driver::Stopped;
  run([this] { active_.clear(); });
}

void Loop::activate(const std::shared_ptr<Pollable>& pollable) {
  assert_in_loop();
  pollable->activated_ = true;
  if (driver_ == Driver::Stopped || pollable->polled_) return;
  active_.push_back(pollable);
  pollable->polled_ = true;  // Only now, or a failure to add it would keep it from ever being polled.
}

Loop::Subscription Loop::watch(int fd, uint32_t epoll_events, Task handler) {
  assert_in_loop();
  const uint64_t id = next_id_++;
  epoll_event event{.events = epoll_events | EPOLLET, .data = {.u64 = id}};
  check_system(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event), "watch a descriptor");
  watches_.emplace(id, std::make_shared<Task>(std::move(handler)));
  return Subscription([this, fd, id] {
    assert_in_loop();
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
    const auto removed = watches_.extract(id);
  });
}

Loop::Subscription Loop::at(TimePoint time, Task handler) {
  assert_in_loop();
  const TimerKey key{time, next_id_++};
  timers_.emplace(key, std::move(handler));
  // Extracted rather than erased: destroying a handler may cancel other timers.
  return Subscription([this, key] {
    assert_in_loop();
    const auto removed = timers_.extract(key);
  });
}

bool Loop::try_lock() {
  if (locked_ || locked_.exchange(true)) return false;
  if constexpr (kIsCheckedBuild) holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  return true;
}

void Loop::unlock() {
  if constexpr (kIsCheckedBuild) holder_.store({}, std::memory_order_relaxed);
  locked_ = false;
}

// After stop(), whoever destroys the loop's objects is their only user.
void Loop::abort_unless_in_loop() const {
  if (holder_.load(std::memory_order_relaxed) == std::this_thread::get_id() || driver_ == Driver::Stopped) return;
  log_(LogLevel::Error, "internal failure: a thread outside the loop used what only the loop may use");
  std::abort();
}

void Loop::unlock_after_assist() {
  const bool work_left = !active_.empty() || (!timers_.empty() && timers_.begin()->first.first < sleeps_until_);
  unlock();
  if (work_left || has_queued_) wake_if_sleeping();
}

void Loop::wake_if_sleeping() {
  Driver seen = driver_;
  if (seen == Driver::Sleeping && driver_.compare_exchange_strong(seen, Driver::Running)) wakeup_.set();
  if (seen == Driver::Stopped) drain_after_stop();
}

void Loop::drain_after_stop() {
  while (has_queued_ && try_lock()) {
    run_queued_tasks();
    unlock();
  }
}

void Loop::drive() {
  prctl(PR_SET_TIMERSLACK, 1000);  // The default of 50 us would triple the shortest nap.
  TimePoint busy_at;
  bool was_idle = true;
  while (!stopping_) {
    TimePoint now = Clock::now();
    if (now - assisted_at_.load() < kStandby) {
      driver_ = Driver::Standby;
      if (assisted_at_.load() != TimePoint{}) sleep(kStandby, false);
      continue;
    }
    if (!try_lock()) {
      std::this_thread::yield();
      continue;
    }
    const Activity activity = pass(now, true);
    if (activity == Activity::Busy || was_idle) busy_at = now = Clock::now();
    was_idle = active_.empty();
    if (!was_idle && now - busy_at < spin_) {
      unlock();
      if (activity != Activity::Busy) std::this_thread::yield();
      continue;
    }
    sleeps_until_ = now + (was_idle ? kLongestSleep : nap_after(now - busy_at));
    if (!timers_.empty()) sleeps_until_ = std::min(sleeps_until_, timers_.begin()->first.first);
    const auto span = sleeps_until_ - now;
    driver_ = Driver::Sleeping;
    unlock();
    sleep(has_queued_ ? Clock::duration{} : span, true);
  }
}

Clock::duration Loop::nap_after(Clock::duration without_work) const {
  if (without_work >= kLongPause) return long_pause_nap_;
  return std::clamp<Clock::duration>(without_work / 16, kShortestNap, kLongestNap);
}

void Loop::sleep(Clock::duration span, bool watch_descriptors) {
  const int64_t nanoseconds = std::max<int64_t>(std::chrono::nanoseconds(span).count(), 0);
  const timespec timeout{nanoseconds / std::nano::den, nanoseconds % std::nano::den};
  std::array<pollfd, 2> fds{{{wakeup_.get(), POLLIN, 0}, {epoll_.get(), POLLIN, 0}}};
  ppoll(fds.data(), watch_descriptors ? 2 : 1, &timeout, nullptr);
  driver_ = Driver::Running;
  if (fds[0].revents != 0) wakeup_.clear();
}

Activity Loop::pass(TimePoint now, bool check_descriptors) {
  bool busy = run_queued_tasks();
  if (check_descriptors) {
    descriptors_checked_at_ = now;
    busy |= dispatch_events();
  }
  const Activity polled = poll_active(now);
  fire_timers(now);
  return busy ? Activity::Busy : polled;
}

bool Loop::run_queued_tasks() {
  if (!has_queued_) return false;
  std::vector<Task> tasks;
  {
    const std::lock_guard lock(queue_mutex_);
    tasks.swap(queue_);
    has_queued_ = false;
  }
  for (const Task& task : tasks) guarded(task);
  return true;
}

bool Loop::dispatch_events() {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  for (int i = 0; i < count; ++i) {
    const uint64_t id = events[i].data.u64;
    const auto found = watches_.find(id);
    if (found == watches_.end()) continue;
    const std::shared_ptr<Task> handler = found->second;  // It may end its own watch.
    guarded(*handler);
  }
  return count > 0;
}

void Loop::fire_timers(TimePoint now) {
  while (!timers_.empty() && timers_.begin()->first.first <= now) guarded(timers_.extract(timers_.begin()).mapped());
}

Activity Loop::poll_active(TimePoint now) {
  Activity most = Activity::Idle;
  for (size_t i = 0; i < active_.size();) {  // By index: polling may activate more.
    Pollable& pollable = *active_[i];
    pollable.activated_ = false;
    Activity activity = Activity::Idle;
    guarded([&] { activity = pollable.poll(now); });
    most = std::max(most, activity);
    if (activity != Activity::Idle || pollable.activated_) {
      ++i;
      continue;
    }
    pollable.polled_ = false;
    const std::shared_ptr<Pollable> removed = std::move(active_[i]);
    active_.erase(active_.begin() + static_cast<ptrdiff_t>(i));
  }
  return most;
}

}  // namespace tensorferry::detail
