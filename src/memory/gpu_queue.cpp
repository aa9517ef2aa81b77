#include "memory/gpu_queue.h"

#include "memory/priority_gate.h"

namespace tensorferry::detail {
namespace {
// Thousands of transfers may be waiting for a few blocks.
constexpr size_t kRetriesPerPoll = 16;
constexpr long kBulkSlots = 2;
}  // namespace

void GpuQueue::launch(Gpu& gpu, const CopyList& list) const {
  gpu.launch_copy(list, sm_budget_ == 0 ? gpu.sm_count() : std::min(sm_budget_, gpu.sm_count()));
}

void GpuQueue::pack(Gpu& gpu, Packer::Work work) {
  loop_.activate(shared_from_this());
  packers_.try_emplace(&gpu, *this, gpu).first->second.add(std::move(work));
}

void GpuQueue::launch_all_packing() {
  for (auto& [gpu, packer] : packers_) packer.launch_all();
}

Clock::duration GpuQueue::packing_delay(TimePoint now) const {
  Clock::duration longest{};
  for (const auto& [gpu, packer] : packers_) longest = std::max(longest, packer.delay(now));
  return longest;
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

void GpuQueue::await_bulk_slot(std::function<void(const BulkSlot&)> step) {
  bulk_steps_.push_back(std::move(step));
  loop_.activate(shared_from_this());
}

Activity GpuQueue::poll(TimePoint now) {
  std::vector<std::pair<Waiter, MaybeError>> finished;
  for (auto stream = by_stream_.begin(); stream != by_stream_.end();) {
    auto& waiters = stream->second;
    while (!waiters.empty()) {
      bool reached = true;
      const MaybeError error = error_from([&] { reached = waiters.front().event->reached(); });
      if (!reached) break;
      finished.emplace_back(std::move(waiters.front()), error);
      waiters.pop_front();
    }
    stream = waiters.empty() ? by_stream_.erase(stream) : std::next(stream);
  }
  for (auto& [waiter, error] : finished) std::exchange(waiter.done, nullptr)(error);
  for (size_t left = std::min(retries_.size(), kRetriesPerPoll); left > 0; --left) {
    const Task task = std::move(retries_.front());
    retries_.pop_front();
    task();
  }
  if (!bulk_steps_.empty() && bulk_slots_.use_count() <= kBulkSlots && PriorityGate::bulk_may_step(now)) {
    const auto step = std::move(bulk_steps_.front());
    bulk_steps_.pop_front();
    step(bulk_slots_);
  }
  bool waits = false;
  for (auto& [gpu, packer] : packers_) waits |= packer.launch_if_due(now);
  if (!finished.empty()) return Activity::Busy;
  waits |= !by_stream_.empty() || !retries_.empty() || !bulk_steps_.empty();
  return waits ? Activity::Waiting : Activity::Idle;
}

}  // namespace tensorferry::detail
