#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/descriptor.h"
#include "base/fork.h"
#include "tensorferry/transfer.h"

namespace tensorferry::python {

// Lets an event loop await any number of transfers with one descriptor, and without a library thread ever needing
// the GIL.
class EndQueue {
 public:
  int descriptor() const { return shared_->event.get(); }

  // The tokens of the waiters whose transfers have ended.
  std::vector<uint64_t> take() const {
    const detail::ForkSafeLock lock(shared_->mutex);
    std::vector<uint64_t> tokens;
    for (const auto& [token, queue] : shared_->ended) tokens.push_back(token);
    shared_->ended.clear();
    shared_->event.clear();
    return tokens;
  }

 private:
  friend class EndWaiters;
  struct Shared;
  // An entry moves from a transfer to its queue without taking memory, since a callback must not throw.
  using Waiters = std::map<uint64_t, std::weak_ptr<Shared>>;

  struct Shared {
    std::mutex mutex;
    detail::EventFd event;
    Waiters ended;
  };

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

// All who await one transfer. A callback cannot be taken back, so they share one, and a waiter that gives up leaves
// nothing behind.
class EndWaiters {
 public:
  explicit EndWaiters(Transfer transfer) : transfer_(std::move(transfer)) {}

  // The token may come early, for the end of the post before.
  void add(const EndQueue& queue, uint64_t token) const {
    {
      const detail::ForkSafeLock lock(shared_->mutex);
      shared_->waiters.emplace(token, queue.shared_);
      if (std::exchange(shared_->has_callback, true)) return;
    }
    try {
      transfer_.on_end([shared = shared_] { shared->wake_all(); });
    } catch (const std::exception&) {
      shared_->wake_all();  // Others may have counted on this callback.
      throw;
    }
  }

  void remove(uint64_t token) const {
    const detail::ForkSafeLock lock(shared_->mutex);
    shared_->waiters.erase(token);
  }

 private:
  struct Shared {
    std::mutex mutex;
    EndQueue::Waiters waiters;
    bool has_callback = false;

    void wake_all() {
      const detail::ForkSafeLock lock(mutex);
      has_callback = false;
      while (!waiters.empty()) {
        auto waiter = waiters.extract(waiters.begin());
        if (const auto queue = waiter.mapped().lock()) {
          const std::lock_guard queue_lock(queue->mutex);
          queue->ended.insert(std::move(waiter));
          queue->event.set();
        }
      }
    }
  };

  Transfer transfer_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace tensorferry::python
