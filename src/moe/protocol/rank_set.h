#pragma once

#include <array>

#include "moe/protocol/portable.h"

namespace tensorferry::detail::moe {

struct RankSet {
  static constexpr uint32_t kWordBits = 32;

  std::array<uint32_t, kMaxRanks / kWordBits> words;

  static RankSet only(uint32_t rank) { return RankSet{}.with(rank); }
  static RankSet all() {
    RankSet set{};
    set.words.fill(~0U);
    return set;
  }

  TENSORFERRY_PORTABLE bool has(uint32_t rank) const { return (words[rank / kWordBits] >> rank % kWordBits & 1) != 0; }
  bool is_empty() const { return words == RankSet{}.words; }

  [[nodiscard]] RankSet with(uint32_t rank) const {
    RankSet set = *this;
    set.words[rank / kWordBits] |= 1U << rank % kWordBits;
    return set;
  }

  [[nodiscard]] RankSet without(uint32_t rank) const {
    RankSet set = *this;
    set.words[rank / kWordBits] &= ~(1U << rank % kWordBits);
    return set;
  }
};

}  // namespace tensorferry::detail::moe
