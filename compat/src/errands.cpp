#include "errands.h"

#include <algorithm>

#include "tensorferry/transfer.h"

namespace tensorferry::nixl {
namespace {

constexpr size_t kMostWaiting = 65536;
constexpr size_t kMostThreads = 64;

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
}

void Errands::add(const std::string& place, Errand errand) {
  const std::lock_guard lock(mutex_);
  if (waiting_ == kMostWaiting) {
    throw Refusal(NIXL_ERR_BACKEND, std::to_string(kMostWaiting) + " metadata calls are waiting already");
  }
  const size_t places = lines_.size() + (lines_.contains(place) ? 0 : 1);
  if (threads_.size() < std::min(places, kMostThreads)) threads_.emplace_back(&Errands::work, this);
  const auto [line, is_new] = lines_.try_emplace(place);
  std::deque<Errand>& errands = line->second;
  if (errand.is_idempotent && !errands.empty() && errands.back().what == errand.what) return;
  errands.push_back(std::move(errand));
  ++waiting_;
  if (!is_new) return;
  unattended_.push_back(line);
  changed_.notify_one();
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
      lock.lock();
    }
    lines_.erase(line);
    if (lines_.empty()) changed_.notify_all();
  }
}

}  // namespace tensorferry::nixl
