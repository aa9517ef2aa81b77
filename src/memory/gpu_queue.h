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
    const uint64_t tile = tile_;  // Members would be read again after each store.
    CopyEntry* entry = end_;
    for (; length > tile; length -= tile, destination += tile, source += tile) {
      *entry++ = CopyEntry::make(destination, source, tile);
    }
    *entry = CopyEntry::make(destination, source, length);
    end_ = entry + 1;
  }

  // For pieces of one length. `locate` gives a piece's destination and source. The last loop vectorises.
  template <class Piece, class Locate>
  void add_each(std::span<const Piece> pieces, uint64_t length, Locate locate) {
    if (length > tile_) {
      for (const Piece& piece : pieces) add(locate(piece).first, locate(piece).second, length);
      return;
    }
    CopyEntry* __restrict entry = end_;
    for (const Piece& piece : pieces) *entry++ = CopyEntry::make(locate(piece).first, locate(piece).second, length);
    end_ = entry;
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
