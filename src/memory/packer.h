#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "base/clock.h"
#include "memory/mapped_vram_check.h"
#include "memory/packing_list.h"

namespace tensorferry::detail {

class GpuQueue;

// Gathers pieces of one GPU's VRAM into staging buffers, and scatters them from there. Beside a model each launch waits
// for one of the model's kernels to end, however little it copies. So one launch runs at a time, and the next takes
// everything that has come up meanwhile, from all of the agent's links. Lives in the loop.
class Packer {
 public:
  struct Work {
    Packing packing;
    Completion done;  // Called later. It owns the pieces and the memory.
  };

  Packer(GpuQueue& queue, Gpu& gpu) : queue_(queue), gpu_(gpu), mapped_(gpu) {}

  void add(Work work);
  // True if work is left for a later call.
  bool launch_if_due(TimePoint now);
  void launch_all();
  // From add() to the end of the last launch, unless that is long past.
  Clock::duration delay(TimePoint now) const;

 private:
  struct Launch {
    std::optional<PackingList> list;  // Until the kernel has ended.
    std::vector<Work> works = {};
    TimePoint begun_at = Clock::now();
  };

  bool awaits_more(TimePoint now) const;
  void drop_unmapped(Launch& launch);
  void launch_first();

  GpuQueue& queue_;
  Gpu& gpu_;
  MappedVramCheck mapped_;
  std::deque<std::shared_ptr<Launch>> waiting_;
  size_t running_ = 0;
  TimePoint added_at_;
  // Of the last launch.
  TimePoint ended_at_;
  Clock::duration last_duration_{};
  Clock::duration last_delay_{};
};

}  // namespace tensorferry::detail
