#pragma once

#include "moe/protocol/portable.h"

// What DeepEP V2 hands out beside a dispatch's own outputs. As PyTorch operations these would be up to seven kernels.
namespace tensorferry::detail::moe {

// Both arrays have `count` ids of 32 or 64 bits.
struct IdCopy {
  const void* source = nullptr;
  void* target = nullptr;
  uint32_t count = 0;
  bool has_wide_source = false;
  bool has_wide_target = false;
};

// Where each group of rows ends, if each starts at a multiple of `alignment`.
struct RunningSum {
  const int32_t* counts = nullptr;
  int32_t* ends = nullptr;
  uint32_t groups = 0;  // At most kMaxExpertsPerRank.
  uint32_t alignment = 1;
  bool includes_padding = false;
};

struct Summary {
  IdCopy sent_ids;
  IdCopy received_ids;
  RunningSum ranks;
  RunningSum experts;
};

TENSORFERRY_PORTABLE void copy_id(const IdCopy& copy, uint32_t index) {
  const int64_t id = copy.has_wide_source ? static_cast<const int64_t*>(copy.source)[index]
                                          : static_cast<const int32_t*>(copy.source)[index];
  if (copy.has_wide_target) {
    static_cast<int64_t*>(copy.target)[index] = id;
  } else {
    static_cast<int32_t*>(copy.target)[index] = static_cast<int32_t>(id);
  }
}

TENSORFERRY_PORTABLE uint32_t padded(const RunningSum& sum, uint32_t count) { return round_up(count, sum.alignment); }

// `first` is the sum of the lower groups' padded counts.
TENSORFERRY_PORTABLE void write_end(const RunningSum& sum, uint32_t group, uint32_t first, uint32_t count) {
  sum.ends[group] = static_cast<int32_t>(first + (sum.includes_padding ? padded(sum, count) : count));
}

}  // namespace tensorferry::detail::moe
