#pragma once

#include "moe/protocol/message.h"
#include "moe/protocol/turn.h"

// The arguments of the four halves, and the steps that both back ends take in them.
namespace tensorferry::detail::moe {

// Where the row for one of this rank's own choices comes back.
struct Home {
  static constexpr uint32_t kRowBits = 24;
  static constexpr uint32_t kNowhere = ~0U;

  uint32_t bits = kNowhere;

  TENSORFERRY_PORTABLE static Home at(uint32_t rank, uint32_t row) { return {rank << kRowBits | row}; }
  TENSORFERRY_PORTABLE bool exists() const { return bits != kNowhere; }
  TENSORFERRY_PORTABLE uint32_t rank() const { return bits >> kRowBits; }
  TENSORFERRY_PORTABLE uint32_t row() const { return bits & ((1U << kRowBits) - 1); }
};

// A row of the experts' output that goes into a row of a combine's message.
struct alignas(8) Origin {
  int32_t row = -1;
  float weight = 0;
};

struct RoutingHeader {
  std::array<Ticket, kMaxRanks> dispatch;
  std::array<Ticket, kMaxRanks> combine;
  std::array<uint32_t, kMaxRanks> returns;
};

// What a dispatch leaves for its combine, in the caller's memory.
struct Routing {
  RoutingHeader* header = nullptr;
  Home* homes = nullptr;      // [max_tokens, top_k]
  Origin* origins = nullptr;  // [ranks, max_returns], and [top_k] more in the packed layout.
};

TENSORFERRY_PORTABLE uint32_t origins_per_return(const Geometry& geometry) {
  return geometry.layout == Layout::Packed ? geometry.top_k : 1;
}

TENSORFERRY_PORTABLE Origin* origins_of(const Geometry& geometry, const Routing& routing, uint32_t rank, uint32_t row) {
  return routing.origins + (uint64_t{rank} * geometry.max_returns + row) * origins_per_return(geometry);
}

struct Half {
  Group group;
  Geometry geometry;
  Routing routing;
  uint32_t tokens = 0;
  // The receive half takes this rank's own rows straight from the input.
  bool bypass = false;

  TENSORFERRY_PORTABLE bool bypasses(uint32_t rank) const { return bypass && rank == group.rank; }
};

struct Dispatch : Half {
  const std::byte* rows = nullptr;
  const uint32_t* scales = nullptr;
  const void* ids = nullptr;
  const float* weights = nullptr;
  bool wide_ids = false;

  bool counts_only = false;
  uint32_t capacity = 0;
  std::byte* out_rows = nullptr;
  uint32_t* out_scales = nullptr;
  int32_t* out_expert_counts = nullptr;
  int32_t* out_rank_counts = nullptr;
  int32_t* out_source_tokens = nullptr;
  int64_t* out_ranges = nullptr;
  int32_t* out_ids = nullptr;
  float* out_weights = nullptr;

  TENSORFERRY_PORTABLE bool quantizes() const { return geometry.format != Format::Bf16 && scales == nullptr; }
  TENSORFERRY_PORTABLE const std::byte* row_of(uint32_t token) const {
    return rows + uint64_t{token} * (quantizes() ? 2 * geometry.hidden : geometry.channel_bytes);
  }
  TENSORFERRY_PORTABLE const uint32_t* scales_of(uint32_t token) const {
    return scales == nullptr ? nullptr : scales + uint64_t{token} * geometry.scale_words;
  }

  // Between the words of one row's scales.
  TENSORFERRY_PORTABLE uint32_t out_scale_stride() const {
    return geometry.layout == Layout::ExpertMajor ? geometry.ranks * geometry.max_tokens : 1;
  }
  TENSORFERRY_PORTABLE uint32_t* out_scales_of(uint32_t row) const {
    const uint32_t within = row % out_scale_stride();
    return out_scales + uint64_t{row - within} * geometry.scale_words + within;
  }
};

struct Combine : Half {
  const std::byte* rows = nullptr;
  const float* weights = nullptr;
  std::byte* out_rows = nullptr;

  TENSORFERRY_PORTABLE const std::byte* row_of(int32_t row) const {
    return rows + static_cast<uint64_t>(row) * geometry.channel_bytes;
  }
};

// The expert of one choice, or -1.
template <class Machine>
TENSORFERRY_PORTABLE int32_t read_expert(const Dispatch& half, uint32_t index) {
  const int64_t id =
      half.wide_ids ? static_cast<const int64_t*>(half.ids)[index] : static_cast<const int32_t*>(half.ids)[index];
  if (id >= -1 && id < int64_t{half.geometry.experts()}) return static_cast<int32_t>(id);
  report_fault<Machine>(half.group, Fault::BadExpert);
  return -1;
}

TENSORFERRY_PORTABLE MessageHeader dispatch_header(const Geometry& geometry, uint32_t tokens, uint32_t expert_rows) {
  return {geometry.offset_of(tokens), tokens, geometry.layout == Layout::ExpertMajor ? expert_rows : tokens};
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

// Turns one expert's count from each rank into first rows within the expert. Returns their sum.
TENSORFERRY_PORTABLE uint32_t place_ranks(const Dispatch& half, uint32_t expert, uint32_t* counts, bool publish) {
  const Geometry& geometry = half.geometry;
  uint32_t total = 0;
  for (uint32_t rank = 0; rank < geometry.ranks; ++rank) {
    uint32_t& cell = counts[rank * geometry.experts_per_rank + expert];
    const uint32_t count = lesser(cell, geometry.max_tokens);
    if (publish && half.out_ranges != nullptr) {
      half.out_ranges[expert * geometry.ranks + rank] = static_cast<int64_t>(uint64_t{total} << 32 | count);
    }
    cell = total;
    total += count;
  }
  if (publish && half.out_expert_counts != nullptr) half.out_expert_counts[expert] = static_cast<int32_t>(total);
  return total;
}

// The rows that an expert takes up in the output.
TENSORFERRY_PORTABLE uint32_t extent_of_expert(const Geometry& geometry, uint32_t count) {
  return geometry.layout == Layout::Packed ? round_up(count, geometry.alignment) : geometry.ranks * geometry.max_tokens;
}

// Where the rows of one dispatch go.
struct Placement {
  const uint32_t* rank_firsts;    // [ranks + 1]: tokens from the lower ranks.
  const uint32_t* expert_firsts;  // [experts_per_rank + 1]: rows of the lower experts.
  const uint32_t* within_expert;  // [ranks, experts_per_rank]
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

struct alignas(16) Source {
  const std::byte* channels;  // Null to skip the row.
  const uint32_t* scales;
};

struct alignas(16) Target {
  std::byte* channels;  // Null for none.
  uint32_t* scales;
};

TENSORFERRY_PORTABLE Target target_in_message(const Geometry& geometry, std::byte* row) {
  return {row, reinterpret_cast<uint32_t*>(row + geometry.channel_bytes)};
}

TENSORFERRY_PORTABLE Target target_in_output(const Dispatch& half, int32_t row) {
  if (row < 0) return {};
  return {half.out_rows + static_cast<uint64_t>(row) * half.geometry.channel_bytes, half.out_scales_of(row)};
}

TENSORFERRY_PORTABLE Source source_in_input(const Dispatch& half, uint32_t token) {
  return {half.row_of(token), half.scales_of(token)};
}

TENSORFERRY_PORTABLE Source source_of_arrival(const Dispatch& half, uint32_t rank, std::byte* row, uint32_t token) {
  if (half.bypasses(rank)) return source_in_input(half, token);
  return {row, target_in_message(half.geometry, row).scales};
}

// Writes all that belongs to one received choice but the row itself. Returns the row to fill, or -1.
TENSORFERRY_PORTABLE int32_t place_choice(const Dispatch& half, const Placement& placement, uint32_t rank,
                                          uint32_t slot, uint32_t k, const Choice& choice) {
  const Geometry& geometry = half.geometry;
  const auto expert = static_cast<uint32_t>(int32_t{choice.expert});
  uint32_t row = slot + (geometry.layout == Layout::Flat ? placement.rank_firsts[rank] : rank * geometry.max_tokens);
  bool wanted = true;
  if (geometry.has_expert_rows()) {
    wanted = expert < geometry.experts_per_rank;
    if (wanted) {
      row = placement.expert_firsts[expert] + placement.within_expert[rank * geometry.experts_per_rank + expert] +
            choice.position;
    }
  }
  const bool fits = wanted && row < half.capacity;
  const Origin origin{fits ? static_cast<int32_t>(row) : -1, choice.weight};

  if (geometry.layout == Layout::Packed) {
    origins_of(geometry, half.routing, rank, slot)[k] = origin;
  } else if (geometry.layout == Layout::ExpertMajor) {
    if (wanted && choice.return_row < geometry.max_returns) {
      *origins_of(geometry, half.routing, rank, choice.return_row) = origin;
    }
  } else {
    if (fits && half.out_ids != nullptr) half.out_ids[uint64_t{row} * geometry.top_k + k] = choice.expert;
    if (fits && half.out_weights != nullptr) half.out_weights[uint64_t{row} * geometry.top_k + k] = choice.weight;
    if (k != 0) return -1;
    *origins_of(geometry, half.routing, rank, slot) = origin;
  }
  if (fits && half.out_source_tokens != nullptr) half.out_source_tokens[row] = static_cast<int32_t>(choice.token);
  return origin.row;
}

// In the layouts with a row for each token, marks one choice of the output as unused if no token fills its row.
TENSORFERRY_PORTABLE void blank_if_unused(const Dispatch& half, const uint32_t* rank_firsts, uint32_t index) {
  const Geometry& geometry = half.geometry;
  const uint32_t row = index / geometry.top_k;
  const uint32_t rank = lesser(row / geometry.max_tokens, geometry.ranks - 1);
  const bool used = geometry.layout == Layout::Flat
                        ? row < rank_firsts[geometry.ranks]
                        : row - rank * geometry.max_tokens < rank_firsts[rank + 1] - rank_firsts[rank];
  if (!used && half.out_ids != nullptr) half.out_ids[index] = -1;
  if (!used && half.out_weights != nullptr) half.out_weights[index] = 0;
}

template <class Machine>
TENSORFERRY_PORTABLE Turn<Machine> turn_to_send(const Half& half, uint32_t peer) {
  return Turn<Machine>::to_send(half.group, peer, LinkState(half.group.control->links[peer]));
}

template <class Machine>
TENSORFERRY_PORTABLE Turn<Machine> turn_to_receive(const Dispatch& half, uint32_t peer) {
  return Turn<Machine>::to_receive(half.group, peer, LinkState(half.group.control->links[peer]),
                                   half.routing.header->dispatch[peer], half.geometry.tag);
}

template <class Machine>
TENSORFERRY_PORTABLE Turn<Machine> turn_to_receive(const Combine& half, uint32_t peer) {
  const LinkState link = half.group.control->links[peer];
  return Turn<Machine>::to_receive(half.group, peer, link, half.routing.header->combine[peer],
                                   answering_tag(half.geometry.tag, link, half.routing.header->dispatch[peer]));
}

// Whether the peer had a part in the dispatch, and is still the same.
TENSORFERRY_PORTABLE bool shares_dispatch(const Combine& half, uint32_t peer) {
  return is_current(half.group.control->links[peer], half.routing.header->dispatch[peer]);
}

TENSORFERRY_PORTABLE MessageHeader combine_header(const Combine& half, uint32_t peer) {
  const uint32_t returns = half.routing.header->returns[peer];
  if (!shares_dispatch(half, peer)) return {half.geometry.offset_of(0), 0, 0};
  const uint32_t rows = returns == kWithheld || half.bypasses(peer) ? 0 : returns;
  return {half.geometry.offset_of(rows), rows, returns};
}

// The combine's message if it holds the rows that this rank expects, or else null.
template <class Machine>
TENSORFERRY_PORTABLE std::byte* with_expected_rows(const Combine& half, uint32_t peer, std::byte* message) {
  if (message == nullptr) return nullptr;
  const bool is_withheld = message_header(message).returns == kWithheld;
  if (is_withheld) report_fault<Machine>(half.group, Fault::RowsWithheld);
  return shares_dispatch(half, peer) && !is_withheld ? message : nullptr;
}

// A row to add, or null, and its weight.
struct alignas(16) Term {
  const std::byte* row;
  float weight;
};

TENSORFERRY_PORTABLE Term term_to_send(const Combine& half, Origin origin) {
  return origin.row < 0 ? Term{} : Term{half.row_of(origin.row), origin.weight};
}

// `messages` has null for the ranks whose rows are left out.
TENSORFERRY_PORTABLE Term term_to_receive(const Combine& half, std::byte* const* messages, Home home, float weight) {
  if (!home.exists() || messages[home.rank()] == nullptr) return {};
  if (!half.bypasses(home.rank())) {
    return {messages[home.rank()] + half.geometry.offset_of(home.row()), weight};
  }
  return term_to_send(half, {origins_of(half.geometry, half.routing, home.rank(), home.row())->row, weight});
}

template <class Machine>
TENSORFERRY_PORTABLE void finish_sending(const Dispatch& half, uint32_t peer) {
  const LinkState link = half.group.control->links[peer];
  half.routing.header->dispatch[peer] = finish_send<Machine>(half.group, peer, link, half.geometry.tag);
}

template <class Machine>
TENSORFERRY_PORTABLE void finish_sending(const Combine& half, uint32_t peer) {
  const LinkState link = half.group.control->links[peer];
  const Ticket dispatch = half.routing.header->dispatch[peer];
  if (dispatch.generation != 0 && !is_current(link, dispatch) && link.state == RankState::Active) {
    report_fault<Machine>(half.group, Fault::StaleHandle);
  }
  const uint32_t tag = answering_tag(half.geometry.tag, link, dispatch);
  half.routing.header->combine[peer] = finish_send<Machine>(half.group, peer, link, tag);
}

template <class Machine>
TENSORFERRY_PORTABLE void finish_receiving(const Dispatch& half, uint32_t peer, uint32_t returns) {
  const LinkState link = half.group.control->links[peer];
  if (half.counts_only) {
    settle<Machine>(half.group, peer, link);
    return;
  }
  Ticket& ticket = half.routing.header->dispatch[peer];
  if (!finish_receive<Machine>(half.group, peer, link, ticket)) ticket = {};
  half.routing.header->returns[peer] = returns;
}

template <class Machine>
TENSORFERRY_PORTABLE void finish_receiving(const Combine& half, uint32_t peer) {
  const LinkState link = half.group.control->links[peer];
  finish_receive<Machine>(half.group, peer, link, half.routing.header->combine[peer]);
}

}  // namespace tensorferry::detail::moe
