#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "memory/plan.h"
#include "memory/spans.h"

namespace tensorferry::detail {

// One side's pieces of a segment, in order. They stay 32-bit offsets for as long as possible, because at 512 B a piece
// there are only a few nanoseconds for each.
class PieceGroups {
 public:
  // Pieces of one length.
  struct Group {
    AddressScale scale;
    uint32_t length = 0;
    uint32_t first = 0;
    uint32_t count = 0;
    uint32_t lowest = 0;  // These two are offsets.
    uint32_t highest = 0;

    uint64_t bytes() const { return uint64_t{count} * length; }
    uint64_t begin() const { return scale.address(lowest); }
    uint64_t end() const { return scale.address(highest) + length; }
  };

  void add_local(const Slice& slice) { add<&Plan::Piece::local>(slice, slice.local_scale); }
  void add_remote(const Slice& slice) { add<&Plan::Piece::remote>(slice, slice.remote_scale); }
  // `offsets` holds at least one, as the wire has them.
  const Group& add(const AddressScale& scale, uint32_t length, std::string_view offsets);

  size_t bytes() const { return bytes_; }
  size_t count() const { return offsets_.size(); }
  std::span<const Group> groups() const { return groups_; }
  std::span<const uint32_t> offsets_of(const Group& group) const { return {&offsets_[group.first], group.count}; }

  // Both join adjacent pieces.
  Spans spans() const;
  size_t count_spans() const;

 private:
  template <uint32_t Plan::Piece::*kSide>
  void add(const Slice& slice, const AddressScale& scale) {
    uint32_t* offset = append(slice.pieces.size());
    for (const Plan::Piece& piece : slice.pieces) *offset++ = piece.*kSide;
    close_group(scale, static_cast<uint32_t>(slice.length));
  }
  uint32_t* append(size_t count);
  const Group& close_group(const AddressScale& scale, uint32_t length);

  std::vector<Group> groups_;
  std::vector<uint32_t> offsets_;
  size_t bytes_ = 0;
};

}  // namespace tensorferry::detail
