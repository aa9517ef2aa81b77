#include "paths/common/storage_pool.h"

#include "memory/right_of_way.h"

namespace tensorferry::detail {

StoragePool::StoragePool(const char* name, unsigned threads) {
  const Outcome failure = attempt([&] {
    threads_.resize(threads);
    for (std::thread& thread : threads_) thread = start_thread(name, [this] { serve(); });
  });
  if (!failure) return;
  stop();
  fail(ErrorCode::System, "cannot start the storage threads: {}", failure->what());
}

void StoragePool::start(const std::shared_ptr<StorageWork>& work) {
  {
    const std::lock_guard lock(mutex_);
    if (stopping_) fail(ErrorCode::Released, "the agent is closed");
    enqueue_if_ready(work);
  }
  has_work_.notify_one();
}

void StoragePool::hurry(const std::shared_ptr<StorageWork>& work) {
  std::unique_lock lock(mutex_);
  if (!work->has_steps()) return;
  dequeue(*work);
  work->drop_steps();
  if (work->has_steps()) {
    work->is_bulk = false;
    work->place_ = queue_.insert(queue_.begin(), work);
    has_work_.notify_one();
  } else if (work->running_ == 0) {
    lock.unlock();
    work->finish();
  }
}

void StoragePool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) {
    if (thread.joinable()) thread.join();
  }
}

void StoragePool::serve() {
  std::unique_lock lock(mutex_);
  for (;;) {
    has_work_.wait(lock, [this] { return stopping_ || !queue_.empty() || !bulk_queue_.empty(); });
    if (Queue* queue = next_queue()) {
      run_step(queue->front(), lock);
    } else if (bulk_queue_.empty()) {
      return;
    } else {
      has_work_.wait_for(lock, 500us);
    }
  }
}

// Null if there is nothing but bulk work that must wait.
StoragePool::Queue* StoragePool::next_queue() {
  const TimePoint now = Clock::now();
  if (!queue_.empty()) RightOfWay::note_normal_step(now);
  if (!bulk_queue_.empty() && RightOfWay::bulk_may_step(now)) return &bulk_queue_;
  return queue_.empty() ? nullptr : &queue_;
}

void StoragePool::run_step(std::shared_ptr<StorageWork> work, std::unique_lock<std::mutex>& lock) {
  dequeue(*work);
  Task step = work->next_step();
  ++work->running_;
  enqueue_if_ready(work);
  const bool more = !queue_.empty() || !bulk_queue_.empty();
  lock.unlock();

  if (more) has_work_.notify_one();  // Threads wake each other, which keeps the post short.
  std::exchange(step, nullptr)();

  lock.lock();
  if (--work->running_ > 0 || work->has_steps()) return enqueue_if_ready(work);
  lock.unlock();
  std::exchange(work, nullptr)->finish();
  lock.lock();
}

void StoragePool::enqueue_if_ready(const std::shared_ptr<StorageWork>& work) {
  if (work->place_ || !work->has_steps() || work->running_ >= work->most_at_once) return;
  work->place_ = queue_of(*work).insert(queue_of(*work).end(), work);
}

void StoragePool::dequeue(StorageWork& work) {
  if (const auto place = std::exchange(work.place_, std::nullopt)) queue_of(work).erase(*place);
}

}  // namespace tensorferry::detail
