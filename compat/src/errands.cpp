#include "errands.h"

#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <system_error>

#include "tensorferry/transfer.h"

namespace tensorferry::nixl {
namespace {

constexpr size_t kMostWaiting = 65536;
constexpr size_t kMostThreads = 64;

constinit std::atomic<size_t> holding_up_exit{0};

void wait_at_exit() {
  const auto end = std::chrono::steady_clock::now() + kDefaultStopTimeout;
  while (holding_up_exit > 0 && std::chrono::steady_clock::now() < end) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

[[maybe_unused]] const int child_waits_for_none = pthread_atfork(nullptr, nullptr, [] { holding_up_exit = 0; });

}  // namespace

Errands::~Errands() {
  is_closing_ = true;
  {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kDefaultStopTimeout, [this] { return lines_.empty(); });
    is_closed_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  for (const auto& [place, left] : lines_) holding_up_exit -= std::ranges::count_if(left, &Errand::holds_up_exit);
}

void Errands::add(const std::string& place, Errand errand) {
  if (is_inherited()) {
    throw Refusal(NIXL_ERR_INVALID_PARAM, "an agent cannot be used in a forked child; create a new one there");
  }
  // So late that it runs before the clean-up of the libraries that the call needs.
  static constinit std::atomic_flag is_registered;
  if (errand.holds_up_exit && !is_registered.test_and_set() && std::atexit(wait_at_exit) != 0) is_registered.clear();
  const std::lock_guard lock(mutex_);
  if (waiting_ == kMostWaiting) {
    throw Refusal(NIXL_ERR_BACKEND, std::to_string(kMostWaiting) + " metadata calls are waiting already");
  }
  const size_t places = lines_.size() + (lines_.contains(place) ? 0 : 1);
  try {
    if (threads_.size() < std::min(places, kMostThreads)) threads_.emplace_back(&Errands::work, this);
  } catch (const std::system_error& error) {
    if (threads_.empty()) throw Refusal(NIXL_ERR_BACKEND, std::string("cannot start a thread: ") + error.what());
  }
  const auto [line, is_new] = lines_.try_emplace(place);
  std::deque<Errand>& errands = line->second;
  if (errand.is_idempotent && !errands.empty() && errands.back().what == errand.what) return;
  try {
    if (is_new) unattended_.push_back(line);
  } catch (const std::bad_alloc&) {
    lines_.erase(line);  // No thread would ever serve it.
    throw;
  }
  changed_.notify_one();
  holding_up_exit += errands.emplace_back(std::move(errand)).holds_up_exit ? 1 : 0;
  ++waiting_;
}

void Errands::work() {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [this] { return is_closed_ || !unattended_.empty(); });
    if (is_closed_) return;
    const auto line = unattended_.front();
    unattended_.pop_front();
    while (!line->second.empty() && !is_closed_) {
      const Errand errand = std::move(line->second.front());
      line->second.pop_front();
      --waiting_;
      lock.unlock();
      reporter_.attempt(errand.what, errand.call);
      holding_up_exit -= errand.holds_up_exit ? 1 : 0;
      lock.lock();
    }
    lines_.erase(line);
    if (lines_.empty()) changed_.notify_all();
  }
}

}  // namespace tensorferry::nixl
