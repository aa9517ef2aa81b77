#pragma once

#include <optional>

#include "memory/job.h"
#include "memory/piece_groups.h"
#include "platform/copy_entry.h"

// Write the copy kernel's list into pinned memory.
namespace tensorferry::detail {

// Cuts pieces into tiles, so that every warp gets work.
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
  void add(Slice slice, Direction direction);
  // Between scattered pieces and the place where they lie one after the other.
  void add_packed(AddressScale scale, std::span<const uint32_t> offsets, uint64_t length, uint64_t packed,
                  bool gathering);

  CopyList list(uint64_t bytes) const;

 private:
  CopyEntry* begin_;
  CopyEntry* end_;
  uint64_t tile_;
};

class NarrowEntryWriter {
 public:
  // Empty unless the copy's pieces have one length that fits a tile, and 32 bits can count its memory on each side.
  static std::optional<NarrowEntryWriter> if_suited(std::byte* memory, uint64_t tile, const Copy& copy);

  // For packing this group and others near it, with the same length. Empty if that does not fit a tile.
  static std::optional<NarrowEntryWriter> around(std::byte* memory, uint64_t tile, const PieceGroups::Group& first,
                                                 uint64_t packed, bool gathering);

  void add(const Slice& slice, Direction direction);
  // False, with nothing added, unless the pieces have the list's length and its scales can name them.
  bool add_packed(const PieceGroups::Group& group, std::span<const uint32_t> offsets, uint64_t packed, bool gathering);

  CopyList list(uint64_t bytes) const;
  // Entries are stored past the cache, and so in no order with other stores until this or list() is called.
  static void finish_stores();

 private:
  NarrowEntryWriter(std::byte* memory, const CopyList& list)
      : entries_(reinterpret_cast<NarrowCopyEntry*>(memory)), list_(list) {}

  template <class EntryAt>
  void append(size_t count, EntryAt entry_at);

  NarrowCopyEntry* entries_;
  CopyList list_;
};

}  // namespace tensorferry::detail
