#include "memory/gpu_queue.h"

namespace tensorferry::detail {
namespace {
// Thousands of transfers may be waiting for a few blocks.
constexpr size_t kRetriesPerPoll = 16;
}  // namespace

void GpuQueue::launch(Gpu& gpu, const CopyList& list) const {
  gpu.launch_copy(list, sm_budget_ == 0 ? gpu.sm_count() : std::min(sm_budget_, gpu.sm_count()));
}

void GpuQueue::when_reached(std::unique_ptr<GpuEvent> event, Completion done) {
  auto& waiters = by_stream_[event->stream()];
  waiters.push_back({std::move(event), std::move(done)});
  loop_.activate(shared_from_this());
}

void GpuQueue::retry_soon(Task task) {
  retries_.push_back(std::move(task));
  loop_.activate(shared_from_this());
}

Activity GpuQueue::poll(TimePoint /*now*/) {
  std::vector<std::pair<Waiter, Outcome>> finished;
  for (auto stream = by_stream_.begin(); stream != by_stream_.end();) {
    auto& waiters = stream->second;
    while (!waiters.empty()) {
      bool reached = true;
      const Outcome outcome = attempt([&] { reached = waiters.front().event->reached(); });
      if (!reached) break;
      finished.emplace_back(std::move(waiters.front()), outcome);
      waiters.pop_front();
    }
    stream = waiters.empty() ? by_stream_.erase(stream) : std::next(stream);
  }
  for (auto& [waiter, outcome] : finished) std::exchange(waiter.done, nullptr)(outcome);
  for (size_t left = std::min(retries_.size(), kRetriesPerPoll); left > 0; --left) {
    const Task task = std::move(retries_.front());
    retries_.pop_front();
    task();
  }
  if (!finished.empty()) return Activity::Busy;
  return by_stream_.empty() && retries_.empty() ? Activity::Idle : Activity::Waiting;
}

}  // namespace tensorferry::detail
