#pragma once

#include <deque>
#include <map>
#include <memory>

#include "base/loop.h"
#include "memory/packer.h"
#include "platform/gpu.h"

namespace tensorferry::detail {

// An agent's work on GPUs, and the loop's way to learn that it has finished. Lives in the loop.
class GpuQueue final : public Pollable, public std::enable_shared_from_this<GpuQueue> {
 public:
  GpuQueue(Loop& loop, unsigned sm_budget) : loop_(loop), sm_budget_(sm_budget) {}

  void launch(Gpu& gpu, const CopyList& list) const;

  void pack(Gpu& gpu, Packer::Work work);
  // Launches what waits to be packed, so that all later work on the GPUs follows it.
  void launch_all_packing();
  // How long it has lately taken from pack() to the end of the kernel.
  Clock::duration packing_delay(TimePoint now) const;

  // `done` owns whatever the work before the event touches.
  void when_reached(std::unique_ptr<GpuEvent> event, Completion done);

  // For work that found no staging block.
  void retry_soon(Task task);

  // Calls `step` when a bulk copy may put one step on the stream, where it cannot be overtaken. The slot lasts as
  // long as its argument.
  using BulkSlot = std::shared_ptr<void>;
  void await_bulk_slot(std::function<void(const BulkSlot&)> step);

  Activity poll(TimePoint now) override;

 private:
  struct Waiter {
    std::unique_ptr<GpuEvent> event;
    Completion done;
  };

  Loop& loop_;
  unsigned sm_budget_;
  std::map<uintptr_t, std::deque<Waiter>> by_stream_;
  std::map<Gpu*, Packer> packers_;
  std::deque<Task> retries_;
  std::deque<std::function<void(const BulkSlot&)>> bulk_steps_;
  const BulkSlot bulk_slots_ = std::make_shared<char>();
};

}  // namespace tensorferry::detail
