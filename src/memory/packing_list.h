#pragma once

#include <optional>

#include "memory/entry_writer.h"
#include "memory/piece_groups.h"
#include "memory/staging_block.h"

namespace tensorferry::detail {

// Scattered pieces, and the place where they lie one after the other.
struct Packing {
  const PieceGroups* pieces = nullptr;
  uint64_t staged = 0;
  bool gathering = false;
};

// The copy kernel's list for the packings that share a launch. Writing it is most of the host's work for small pieces,
// so it has narrow entries for as long as all pieces suit them.
class PackingList {
 public:
  explicit PackingList(Gpu& gpu) : block_(borrow_block(&gpu, BlockUse::Packing, {}, kLargeSegmentBytes)) {}

  bool has_room_for(const Packing& packing) const;
  // The pieces must last until the last add().
  void add(const Packing& packing);
  void clear();

  CopyList list() const { return narrow_ ? narrow_->list(bytes_) : wide_.list(bytes_); }

 private:
  bool add_narrow(const Packing& packing);
  void add_wide(const Packing& packing);

  StagingBlock block_;
  std::vector<Packing> packings_;
  size_t most_entries_ = 0;
  uint64_t bytes_ = 0;
  std::optional<NarrowEntryWriter> narrow_;
  EntryWriter wide_{block_.get(), kStagingTile};
};

}  // namespace tensorferry::detail
