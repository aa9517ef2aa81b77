#include "memory/packing_list.h"

namespace tensorferry::detail {
namespace {

size_t most_entries_of(const Packing& packing) {
  return packing.pieces->count() + packing.pieces->bytes() / kStagingTile;
}

}  // namespace

bool PackingList::has_room_for(const Packing& packing) const {
  return most_entries_ + most_entries_of(packing) <= kLargeSegmentBytes / sizeof(CopyEntry);
}

void PackingList::add(const Packing& packing) {
  packings_.push_back(packing);
  most_entries_ += most_entries_of(packing);
  bytes_ += packing.pieces->bytes();
  if (packings_.size() == 1)
    narrow_ = NarrowEntryWriter::around(block_.get(), kStagingTile, packing.pieces->groups().front(), packing.staged,
                                        packing.gathering);
  if (!narrow_) return add_wide(packing);
  const bool is_added = add_narrow(packing);
  NarrowEntryWriter::finish_stores();  // Wide entries may take their place, and another thread may launch them.
  if (is_added) return;
  narrow_.reset();
  for (const Packing& each : packings_) add_wide(each);
}

void PackingList::clear() {
  narrow_.reset();
  wide_ = {block_.get(), kStagingTile};
  packings_.clear();
  most_entries_ = bytes_ = 0;
}

bool PackingList::add_narrow(const Packing& packing) {
  uint64_t staged = packing.staged;
  for (const PieceGroups::Group& group : packing.pieces->groups()) {
    if (!narrow_->add_packed(group, packing.pieces->offsets_of(group), staged, packing.gathering)) return false;
    staged += group.bytes();
  }
  return true;
}

void PackingList::add_wide(const Packing& packing) {
  uint64_t staged = packing.staged;
  for (const PieceGroups::Group& group : packing.pieces->groups()) {
    wide_.add_packed(group.scale, packing.pieces->offsets_of(group), group.length, staged, packing.gathering);
    staged += group.bytes();
  }
}

}  // namespace tensorferry::detail
