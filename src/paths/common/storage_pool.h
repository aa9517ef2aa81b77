#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/thread.h"

namespace tensorferry::detail {

// Blocking work that comes in steps, which may run side by side.
class StorageWork {
 public:
  virtual ~StorageWork() = default;

  // These three are called under the pool's lock. A new work has a step, and no step throws.
  virtual bool has_steps() const = 0;
  virtual Task next_step() = 0;
  // Gives up the steps that are left, unless one is needed to clean up.
  virtual void drop_steps() = 0;

  // Called once, after the last step has ended.
  virtual void finish() = 0;

  unsigned most_at_once = UINT32_MAX;
  bool is_bulk = false;

 private:
  friend class StoragePool;
  unsigned running_ = 0;
  std::optional<std::list<std::shared_ptr<StorageWork>>::iterator> place_;
};

// Threads on which works take turns, step by step. Thread-safe.
class StoragePool {
 public:
  StoragePool(const char* name, unsigned threads);
  ~StoragePool() { stop(); }

  // Throws once the pool has stopped.
  void start(const std::shared_ptr<StorageWork>& work);
  // For a work that was told to stop: it need not wait for its turn to end.
  void hurry(const std::shared_ptr<StorageWork>& work);

  // Runs the steps that are left first.
  void stop();

 private:
  using Queue = std::list<std::shared_ptr<StorageWork>>;

  void serve();
  Queue* next_queue();
  void run_step(std::shared_ptr<StorageWork> work, std::unique_lock<std::mutex>& lock);
  Queue& queue_of(const StorageWork& work) { return work.is_bulk ? bulk_queue_ : queue_; }
  void enqueue_if_ready(const std::shared_ptr<StorageWork>& work);
  void dequeue(StorageWork& work);

  std::mutex mutex_;
  std::condition_variable has_work_;
  Queue queue_;
  Queue bulk_queue_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace tensorferry::detail
