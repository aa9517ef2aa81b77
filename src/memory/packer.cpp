#include "memory/packer.h"

#include <bit>

#include "memory/gpu_queue.h"

namespace tensorferry::detail {
namespace {

// Where launches take long, the first segments of a transfer wait a little for the others, to share one with them.
constexpr auto kSlowLaunch = 500us;
constexpr auto kLongestPause = 50us;
constexpr auto kLongestWaitForMore = 400us;

// What a launch has shown of the model's kernels holds for this long.
constexpr auto kDelayLifetime = 500ms;

}  // namespace

void Packer::add(Work work) {
  if (waiting_.empty() || !waiting_.back()->list->has_room_for(work.packing))
    waiting_.push_back(std::make_shared<Launch>(Launch{PackingList(gpu_)}));
  Launch& launch = *waiting_.back();
  launch.works.reserve(std::bit_ceil(launch.works.size() + 1));  // So that no entry is left without its work.
  launch.list->add(work.packing);
  launch.works.push_back(std::move(work));
  added_at_ = Clock::now();
}

bool Packer::launch_if_due(TimePoint now) {
  if (!waiting_.empty() && running_ == 0 && !awaits_more(now)) launch_first();
  return !waiting_.empty();
}

void Packer::launch_all() {
  while (!waiting_.empty()) launch_first();
}

Clock::duration Packer::delay(TimePoint now) const { return now - ended_at_ < kDelayLifetime ? last_delay_ : 0s; }

bool Packer::awaits_more(TimePoint now) const {
  return last_duration_ > kSlowLaunch && now - added_at_ < kLongestPause &&
         now - waiting_.front()->begun_at < kLongestWaitForMore;
}

// Only now, since an engine that unmaps its memory first waits for the kernels that are launched, and for no others.
void Packer::drop_unmapped(Launch& launch) {
  mapped_.begin_launch();
  const size_t dropped = std::erase_if(launch.works, [this](Work& work) {
    const MaybeError failure = error_from([&] { mapped_.require(*work.packing.pieces); });
    if (failure) queue_.retry_soon([done = work.done, failure] { done(failure); });
    return failure.has_value();
  });
  if (dropped == 0) return;
  launch.list->clear();
  for (const Work& work : launch.works) launch.list->add(work.packing);
}

void Packer::launch_first() {
  const std::shared_ptr<Launch> launch = std::move(waiting_.front());
  waiting_.pop_front();
  const Completion ended = [this, launch, started_at = Clock::now()](const MaybeError& error) {
    --running_;
    ended_at_ = Clock::now();
    last_duration_ = ended_at_ - started_at;
    last_delay_ = ended_at_ - launch->begun_at;
    launch->list.reset();
    for (Work& work : launch->works) std::exchange(work.done, nullptr)(error);
  };
  drop_unmapped(*launch);
  if (launch->works.empty()) return;
  std::unique_ptr<GpuEvent> event;
  const MaybeError failure = error_from([&] {
    queue_.launch(gpu_, launch->list->list());
    event = gpu_.mark();
  });
  failure ? queue_.retry_soon([ended, failure] { ended(failure); }) : queue_.when_reached(std::move(event), ended);
  ++running_;
}

}  // namespace tensorferry::detail
