#pragma once

#include "moe/protocol/peer_sync.h"
#include "moe/protocol/rank_set.h"

// The placement table, which turns logical experts into the slots of their live replicas. A slot is what a dispatch
// takes for an expert, so the phases know nothing of the table. Like the control block, it lies in device memory and
// changes only in stream order, so a captured graph follows it.
namespace tensorferry::detail::moe {

// A layer's table is a word for each expert and then a word for each slot. A word holds two numbers.
//
//   An expert's word    the index of its first replica, and how many it has
//   A replica's word    its rank, and its slot. The replicas are ordered by expert, then by slot.
TENSORFERRY_PORTABLE uint32_t table_word(uint32_t high, uint32_t low) { return high << 16 | low; }
TENSORFERRY_PORTABLE uint32_t high_half(uint32_t word) { return word >> 16; }
TENSORFERRY_PORTABLE uint32_t low_half(uint32_t word) { return word & 0xffff; }
static_assert(kMaxExperts <= 0xffff);

// Host memory, in which the device names the experts that a token needed while no replica was live.
struct UnservedExperts {
  uint64_t* any = nullptr;  // Set after one of the others, so that the host need not read them all.
  uint32_t* each = nullptr;
};

// Its pointers are those of one layer.
struct SlotLookup {
  Group group;
  const uint32_t* table = nullptr;
  uint64_t* load = nullptr;
  UnservedExperts unserved = {};
  uint32_t table_words = 0;
  uint32_t experts = 0;
  uint32_t top_k = 0;
  uint32_t choices = 0;
  bool wide_ids = false;
  const void* ids = nullptr;
  void* slots = nullptr;
};

// A part of a new table. It travels in the kernel's arguments, which may have 4 KiB, so no host memory has to outlive
// the call.
struct TableWrite {
  static constexpr uint32_t kMostWords = 1000;

  uint32_t* destination = nullptr;
  uint32_t count = 0;
  std::array<uint32_t, kMostWords> words{};
};

struct LoadRead {
  uint64_t* load = nullptr;
  int64_t* out = nullptr;
  uint32_t count = 0;
  bool resets = false;
};

template <class Machine>
TENSORFERRY_PORTABLE bool is_live(const Group& group, uint32_t rank) {
  return rank < group.ranks && Machine::load_uncached(group.control->links[rank]).state == RankState::Active;
}

// Of an expert's n live replicas, a token takes number (token + rank) % n. The rank is added because all ranks may
// have a single token.
template <class Machine>
TENSORFERRY_PORTABLE uint32_t slot_for(const SlotLookup& lookup, const RankSet& live, uint32_t choice,
                                       uint32_t expert) {
  const uint32_t word = lookup.table[expert];
  const uint32_t* replicas = lookup.table + lookup.experts + high_half(word);
  uint32_t candidates = 0;
  TENSORFERRY_NO_UNROLL
  for (uint32_t i = 0; i < low_half(word); ++i) candidates += live.has(high_half(replicas[i])) ? 1 : 0;
  if (candidates == 0) {
    Machine::store(&lookup.unserved.each[expert], 1U);
    Machine::store_release(lookup.unserved.any, uint64_t{1});
    return low_half(replicas[0]);  // Not -1, so that `nan_for_missing` marks the token.
  }
  uint32_t to_skip = candidates == 1 ? 0 : (choice / lookup.top_k + lookup.group.rank) % candidates;
  TENSORFERRY_NO_UNROLL
  for (uint32_t i = 0; i + 1 < low_half(word); ++i) {
    if (live.has(high_half(replicas[i])) && to_skip-- == 0) return low_half(replicas[i]);
  }
  return low_half(replicas[low_half(word) - 1]);
}

// Runs once for each choice.
template <class Machine>
TENSORFERRY_PORTABLE void look_up(const SlotLookup& lookup, const RankSet& live, uint32_t choice) {
  const int64_t id = lookup.wide_ids ? static_cast<const int64_t*>(lookup.ids)[choice]
                                     : static_cast<const int32_t*>(lookup.ids)[choice];
  int32_t slot = -1;
  if (id >= 0 && id < lookup.experts) {
    Machine::add(&lookup.load[id], 1);
    slot = static_cast<int32_t>(slot_for<Machine>(lookup, live, choice, static_cast<uint32_t>(id)));
  } else if (id != -1) {
    report_fault<Machine>(lookup.group, Fault::BadExpert);
  }
  if (lookup.wide_ids) {
    static_cast<int64_t*>(lookup.slots)[choice] = slot;
  } else {
    static_cast<int32_t*>(lookup.slots)[choice] = slot;
  }
}

// Runs once for each word of the load.
TENSORFERRY_PORTABLE void copy_load(const LoadRead& read, uint32_t index) {
  read.out[index] = static_cast<int64_t>(read.load[index]);
  if (read.resets) read.load[index] = 0;
}

}  // namespace tensorferry::detail::moe
