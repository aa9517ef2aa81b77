#include "memory/piece_groups.h"

#include <cstring>

#include "base/vectorised.h"

namespace tensorferry::detail {
namespace {

// Unlike std::minmax, this vectorises.
struct FindBounds {
  [[gnu::always_inline]] static void run(std::span<const uint32_t> offsets, PieceGroups::Group* group) {
    uint32_t lowest = UINT32_MAX;
    uint32_t highest = 0;
    for (const uint32_t offset : offsets) {
      lowest = std::min(lowest, offset);
      highest = std::max(highest, offset);
    }
    group->lowest = lowest;
    group->highest = highest;
  }
};

}  // namespace

const PieceGroups::Group& PieceGroups::add(const AddressScale& scale, uint32_t length, std::string_view offsets) {
  std::memcpy(append(offsets.size() / sizeof(uint32_t)), offsets.data(), offsets.size());
  return close_group(scale, length);
}

uint32_t* PieceGroups::append(size_t count) {
  offsets_.resize(offsets_.size() + count);
  return &offsets_[offsets_.size() - count];
}

const PieceGroups::Group& PieceGroups::close_group(const AddressScale& scale, uint32_t length) {
  const uint32_t first = groups_.empty() ? 0 : groups_.back().first + groups_.back().count;
  const auto count = static_cast<uint32_t>(offsets_.size() - first);
  Group& group = groups_.emplace_back(Group{scale, length, first, count});
  run_vectorised<FindBounds>(offsets_of(group), &group);
  bytes_ += group.bytes();
  return group;
}

Spans PieceGroups::spans() const {
  Spans spans;
  spans.reserve(offsets_.size() + 1);  // A frame's head goes in front.
  for (const Group& group : groups_) {
    for (const uint32_t offset : offsets_of(group)) spans.add(group.scale.address(offset), group.length);
  }
  return spans;
}

size_t PieceGroups::count_spans() const {
  size_t spans = offsets_.size();
  uint64_t end = 0;
  for (const Group& group : groups_) {
    const std::span<const uint32_t> offsets = offsets_of(group);
    if (group.scale.address(offsets.front()) == end) --spans;
    end = group.scale.address(offsets.back()) + group.length;
    const auto step = static_cast<uint32_t>(uint64_t{group.length} >> group.scale.unit);
    if (uint64_t{step} << group.scale.unit != group.length) continue;
    uint32_t adjacent = 0;
    for (size_t i = 1; i < offsets.size(); ++i) adjacent += offsets[i] - offsets[i - 1] == step ? 1 : 0;
    spans -= adjacent;
  }
  return spans;
}

}  // namespace tensorferry::detail
