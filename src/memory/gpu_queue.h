#pragma once

#include <deque>
#include <map>
#include <memory>
#include <span>

#include "base/loop.h"
#include "platform/gpu.h"

namespace tensorferry::detail {

// Writes copy entries, cutting pieces into tiles so that every warp gets work.
class EntryWriter {
 public:
  EntryWriter(std::byte* memory, uint64_t tile)
      : begin_(reinterpret_cast<CopyEntry*>(memory)), end_(begin_), tile_(tile) {}

  void add(uint64_t destination, uint64_t source, uint64_t length) {
    for (; length > tile_; length -= tile_, destination += tile_, source += tile_) {
      *end_++ = CopyEntry::make(destination, source, tile_);
    }
    *end_++ = CopyEntry::make(destination, source, length);
  }

  std::span<const CopyEntry> entries() const { return {begin_, end_}; }

 private:
  CopyEntry* begin_;
  CopyEntry* end_;
  uint64_t tile_;
};

// An agent's work on GPUs, and the loop's way to learn that it has finished. Lives in the loop.
class GpuQueue final : public Pollable, public std::enable_shared_from_this<GpuQueue> {
 public:
  GpuQueue(Loop& loop, unsigned sm_budget) : loop_(loop), sm_budget_(sm_budget) {}

  void launch(Gpu& gpu, const EntryWriter& writer, uint64_t bytes) const;

  // `done` owns whatever the work before the event touches.
  void when_reached(std::unique_ptr<GpuEvent> event, Completion done);

  // For work that found no pinned block.
  void retry_soon(Task task);

  Activity poll(TimePoint now) override;

 private:
  struct Waiter {
    std::unique_ptr<GpuEvent> event;
    Completion done;
  };

  Loop& loop_;
  unsigned sm_budget_;
  std::map<uintptr_t, std::deque<Waiter>> by_stream_;
  std::deque<Task> retries_;
};

}  // namespace tensorferry::detail
