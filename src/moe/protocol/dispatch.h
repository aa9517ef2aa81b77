#pragma once

#include "moe/protocol/halves.h"
#include "moe/protocol/turn.h"

// The steps that both back ends take in a dispatch.
namespace tensorferry::detail::moe {

template <class Machine>
TENSORFERRY_PORTABLE Turn<Machine> turn_to_send(const Dispatch& half, uint32_t peer) {
  return Turn<Machine>::to_send(half.group, peer, Machine::fresh(half.group.control->links[peer]), half.geometry.tag);
}

template <class Machine>
TENSORFERRY_PORTABLE Turn<Machine> turn_to_receive(const Dispatch& half, uint32_t peer) {
  return Turn<Machine>::to_receive(half.group, peer, Machine::fresh(half.group.control->links[peer]),
                                   Machine::fresh(half.routing.header->dispatch[peer]), half.geometry.tag);
}

template <class Machine>
TENSORFERRY_PORTABLE void record_send(const Dispatch& half, const Turn<Machine>& turn) {
  half.routing.header->dispatch[turn.peer()] = turn.record_send(half.group);
}

template <class Machine>
TENSORFERRY_PORTABLE void record_receive(const Dispatch& half, const Turn<Machine>& turn, uint32_t returns) {
  if (half.counts_only) {
    turn.settle(half.group);
    return;
  }
  if (!turn.record_receive(half.group)) half.routing.header->dispatch[turn.peer()] = {};
  half.routing.header->returns[turn.peer()] = returns;
}

// An id as it lies in memory. A GPU stalls at the first use of what it loads, so that is left to expert_for().
struct RawId {
  int32_t low = -1;
  int32_t high = -1;
};

TENSORFERRY_PORTABLE RawId load_id(const Dispatch& half, uint32_t choice) {
  const auto* words = static_cast<const int32_t*>(half.id_of(choice));
  return {words[0], words[half.wide_ids ? 1 : 0]};
}

// The expert of one choice, or -1.
template <class Machine>
TENSORFERRY_PORTABLE int32_t expert_for(const Dispatch& half, RawId id) {
  const bool fits_32_bits = !half.wide_ids || id.high == id.low >> 31;
  if (fits_32_bits && static_cast<uint32_t>(id.low) + 1 <= half.geometry.experts()) return id.low;
  report_fault<Machine>(half.group, Fault::BadExpert);
  return -1;
}

TENSORFERRY_PORTABLE MessageHeader dispatch_header(const Geometry& geometry, uint32_t tokens, uint32_t expert_rows) {
  return {geometry.offset_of(tokens), tokens, geometry.layout == Layout::ExpertMajor ? expert_rows : tokens};
}

// For a rank that has no part in this dispatch.
template <class Machine>
TENSORFERRY_PORTABLE void leave_out(const Dispatch& half, uint32_t peer, uint32_t tokens) {
  if (tokens != 0) Machine::store(&half.group.report->left_out[peer], 1U);
}

// What a receiver may trust of a dispatch's header. A rank beyond the shape has no place for its rows.
template <class Machine>
TENSORFERRY_PORTABLE MessageHeader read_header(const Dispatch& half, uint32_t peer, std::byte* message) {
  if (message == nullptr) return {};
  const Geometry& geometry = half.geometry;
  const MessageHeader header = message_header(message);
  if (peer < geometry.ranks) {
    return {header.bytes, lesser(header.rows, geometry.max_tokens), lesser(header.returns, geometry.max_returns)};
  }
  if (header.rows == 0) return {};
  report_fault<Machine>(half.group, Fault::TooManyRows);
  return {0, 0, kWithheld};
}

// A count is of the expert's rows where it has rows, and otherwise of the ids that name it, of which a token may have
// several.
TENSORFERRY_PORTABLE uint32_t read_count(const Geometry& geometry, std::byte* message, uint32_t expert) {
  const uint32_t most = geometry.has_expert_rows() ? geometry.max_tokens : geometry.max_tokens * geometry.top_k;
  return message == nullptr ? 0 : lesser(expert_counts_in(message)[expert], most);
}

// Tells the caller which of an expert's rows came from one rank.
TENSORFERRY_PORTABLE void publish_range(const Dispatch& half, uint32_t expert, uint32_t rank, uint32_t first,
                                        uint32_t count) {
  if (half.out_ranges != nullptr) {
    half.out_ranges[expert * half.geometry.ranks + rank] = static_cast<int64_t>(uint64_t{first} << 32 | count);
  }
  if (rank == half.geometry.ranks - 1 && half.out_expert_counts != nullptr) {
    half.out_expert_counts[expert] = static_cast<int32_t>(first + count);
  }
}

// The rows that an expert takes up in the output.
TENSORFERRY_PORTABLE uint32_t extent_of_expert(const Geometry& geometry, uint32_t count) {
  return geometry.layout == Layout::Packed ? round_up(count, geometry.alignment) : geometry.ranks * geometry.max_tokens;
}

// Where the rows of one dispatch go.
struct Placement {
  const uint32_t* rank_firsts;    // [ranks + 1]: tokens from the lower ranks.
  const uint32_t* expert_firsts;  // [experts_per_rank + 1]: rows of the lower experts.
  const uint32_t* within_expert;  // [experts_per_rank, ranks]: rows of the expert from the lower ranks.
};

TENSORFERRY_PORTABLE bool overflows(const Dispatch& half, const Placement& placement) {
  const Geometry& geometry = half.geometry;
  if (geometry.layout == Layout::Packed) return placement.expert_firsts[geometry.experts_per_rank] > half.capacity;
  return geometry.layout == Layout::Flat && placement.rank_firsts[geometry.ranks] > half.capacity;
}

// An output that is too small gets nothing, and zero counts keep the experts inside it. Runs for each of the
// shape's experts.
template <class Machine>
TENSORFERRY_PORTABLE void retract_counts(const Dispatch& half, uint32_t index) {
  if (index == 0) report_fault<Machine>(half.group, Fault::TooManyRows);
  if (index < half.geometry.experts_per_rank && half.out_expert_counts != nullptr) half.out_expert_counts[index] = 0;
  if (index < half.geometry.ranks && half.out_rank_counts != nullptr) half.out_rank_counts[index] = 0;
  if (half.out_ranges != nullptr) half.out_ranges[index] = 0;
}

TENSORFERRY_PORTABLE Target target_in_message(const Geometry& geometry, std::byte* row) {
  return {row, reinterpret_cast<uint32_t*>(row + geometry.channel_bytes)};
}

TENSORFERRY_PORTABLE Source source_in_input(const Dispatch& half, uint32_t token) {
  return {half.row_of(token), half.scales_of(token)};
}

TENSORFERRY_PORTABLE Source source_of_arrival(const Dispatch& half, uint32_t rank, std::byte* row, uint32_t token) {
  if (half.bypasses(rank)) return source_in_input(half, token);
  return {row, target_in_message(half.geometry, row).scales};
}

// Writes all that belongs to one received choice but the row itself, and says where that goes.
TENSORFERRY_PORTABLE Target place_choice(const Dispatch& half, const Placement& placement, uint32_t rank, uint32_t slot,
                                         uint32_t k, const Choice& choice) {
  const Geometry& geometry = half.geometry;
  const uint32_t expert = static_cast<uint32_t>(int32_t{choice.expert}) - half.group.rank * geometry.experts_per_rank;
  const bool is_local = expert < geometry.experts_per_rank;
  uint32_t row = half.capacity;
  uint32_t in_expert = 0;
  if (!geometry.has_expert_rows()) {
    row = slot + (geometry.layout == Layout::Flat ? placement.rank_firsts[rank] : rank * geometry.max_tokens);
  } else if (is_local) {
    in_expert = placement.within_expert[expert * geometry.ranks + rank] + choice.position;
    row = placement.expert_firsts[expert] + in_expert;
  }
  const bool fits = row < half.capacity;
  const Origin origin{fits ? static_cast<int32_t>(row) : -1, is_local ? choice.weight : 0};

  if (geometry.layout == Layout::ExpertMajor) {
    if (is_local && choice.return_row < geometry.max_returns) {
      *origins_of(geometry, half.routing, rank, choice.return_row) = origin;
    }
  } else if (geometry.layout == Layout::Packed) {
    origins_of(geometry, half.routing, rank, slot)[k] = origin;
  } else {
    const uint64_t index = uint64_t{row} * geometry.top_k + k;
    if (fits && half.out_ids != nullptr) half.out_ids[index] = is_local ? static_cast<int32_t>(expert) : -1;
    if (fits && half.out_weights != nullptr) half.out_weights[index] = origin.weight;
    if (k != 0) return {};
    *origins_of(geometry, half.routing, rank, slot) = origin;
  }
  if (!fits) return {};
  if (half.out_source_tokens != nullptr) half.out_source_tokens[row] = static_cast<int32_t>(choice.token);
  const uint32_t column = geometry.layout == Layout::ExpertMajor ? in_expert : 0;
  return {half.out_rows + uint64_t{row} * geometry.channel_bytes,
          half.out_scales + uint64_t{row - column} * geometry.scale_words + column};
}

// These two are for one choice of the output, in the layouts with a row for each token.
TENSORFERRY_PORTABLE bool is_filled(const Geometry& geometry, const uint32_t* rank_firsts, uint32_t index) {
  const uint32_t row = index / geometry.top_k;
  if (geometry.layout == Layout::Flat) return row < rank_firsts[geometry.ranks];
  const uint32_t rank = lesser(row / geometry.max_tokens, geometry.ranks - 1);
  return row - rank * geometry.max_tokens < rank_firsts[rank + 1] - rank_firsts[rank];
}

TENSORFERRY_PORTABLE void blank(const Dispatch& half, uint32_t index) {
  if (half.out_ids != nullptr) half.out_ids[index] = -1;
  if (half.out_weights != nullptr) half.out_weights[index] = 0;
}

}  // namespace tensorferry::detail::moe
