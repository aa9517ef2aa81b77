#pragma once

#include <cstdint>
#include <vector>

#include "base/error.h"
#include "tensorferry/memory.h"

namespace tensorferry::detail {

struct EveryIndex {
  int64_t operator[](size_t position) const { return static_cast<int64_t>(position); }
};

// Calls `visit` with something that gives the index at a position.
template <class Visit>
void with_indices(const Indices& indices, Visit&& visit) {
  if (indices.picks_all()) return visit(EveryIndex{});
  if (indices.width() == sizeof(int32_t)) return visit(static_cast<const int32_t*>(indices.data()));
  visit(static_cast<const int64_t*>(indices.data()));
}

// For calls that take block numbers, where "all" means nothing.
inline std::vector<int64_t> listed_blocks(const Indices& blocks, size_t most) {
  if (blocks.picks_all()) fail(ErrorCode::InvalidArgument, "the blocks must be listed");
  if (blocks.size() > most)
    fail(ErrorCode::LimitExceeded, "{} blocks are listed; the limit is {}", blocks.size(), most);
  std::vector<int64_t> values(blocks.size());
  with_indices(blocks, [&](auto given) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = given[i];
  });
  return values;
}

}  // namespace tensorferry::detail
