#pragma once

#include "moe/protocol/counting.h"
#include "moe/protocol/peer_step.h"

// The steps that both back ends take in a dispatch.
namespace tensorferry::detail::moe {

struct DispatchSend {
  static constexpr bool kSends = true;
  static constexpr bool kCountsRows = false;

  template <class Machine>
  TENSORFERRY_PORTABLE static PeerStep<Machine> begin(const Dispatch& phase, uint32_t peer) {
    const LinkState link = Machine::load_uncached(phase.group.control->links[peer]);
    return {PeerSync<Machine>::for_send(phase.group, peer, link, phase.geometry.tag)};
  }

  template <class Machine>
  TENSORFERRY_PORTABLE static PeerRows describe(const Dispatch& phase, PeerStep<Machine>& step) {
    return {exposed_input(phase, step.sync.link()), step.sync.message(), 0, 0};
  }
};

template <class Machine>
TENSORFERRY_PORTABLE void record_send(const Dispatch& phase, const PeerSync<Machine>& sync) {
  const SequenceId sent = phase.routing.header->dispatch[sync.peer()] = sync.record_send(phase.group);
  record_exposure(phase, sync, sent);
}

template <class Machine>
TENSORFERRY_PORTABLE void record_receive(const Dispatch& phase, const PeerSync<Machine>& sync, uint32_t tokens,
                                         uint32_t returns) {
  if (!sync.record_receive(phase.group)) phase.routing.header->dispatch[sync.peer()] = {};
  phase.routing.header->returns[sync.peer()] = returns;
  count_tokens(phase, sync, tokens);
}

// An id as it lies in memory. A GPU stalls at the first use of what it loads, so that is left to expert_for().
struct RawId {
  int32_t low = -1;
  int32_t high = -1;
};

TENSORFERRY_PORTABLE RawId load_id(const Dispatch& phase, uint32_t choice) {
  const auto* words = static_cast<const int32_t*>(phase.id_of(choice));
  return {words[0], words[phase.wide_ids ? 1 : 0]};
}

// The expert of one choice, or -1.
template <class Machine>
TENSORFERRY_PORTABLE int32_t expert_for(const Dispatch& phase, RawId id) {
  const bool fits_32_bits = !phase.wide_ids || id.high == id.low >> 31;
  if (fits_32_bits && static_cast<uint32_t>(id.low) + 1 <= phase.geometry.experts()) return id.low;
  report_fault<Machine>(phase.group, Fault::BadExpert);
  return -1;
}

// `message` is null for a rank that has no part in this dispatch. Tokens for such a rank are reported.
template <class Machine>
TENSORFERRY_PORTABLE void write_header(const Dispatch& phase, uint32_t peer, std::byte* message, bool exposes,
                                       uint32_t tokens, uint32_t expert_rows) {
  const uint32_t returns = phase.geometry.layout == Layout::ExpertMajor ? expert_rows : tokens;
  phase.routing.header->own_returns[peer] = returns;
  if (message != nullptr) {
    const uint64_t bytes = exposes ? phase.exposure.place : phase.geometry.offset_of(tokens);
    message_header(message) = {bytes, tokens, returns};
  } else if (tokens != 0) {
    Machine::store(&phase.group.report->left_out[peer], 1U);
  }
}

// What a receiver may trust of a dispatch's header. A rank beyond the shape has no place for its rows.
template <class Machine>
TENSORFERRY_PORTABLE MessageHeader trusted_header(const Dispatch& phase, const PeerSync<Machine>& sync) {
  if (sync.message() == nullptr) return {};
  const Geometry& geometry = phase.geometry;
  const MessageHeader header = sync.header();
  if (sync.peer() < geometry.ranks) {
    return {header.bytes, lesser(header.rows, geometry.max_tokens), lesser(header.returns, geometry.max_returns)};
  }
  if (header.rows == 0) return {};
  report_fault<Machine>(phase.group, Fault::TooManyRows);
  return {0, 0, kWithheld};
}

// This rank's own header must have been read before describe().
struct DispatchReceive {
  static constexpr bool kSends = false;
  static constexpr bool kCountsRows = true;

  template <class Machine>
  TENSORFERRY_PORTABLE static PeerStep<Machine> begin(const Dispatch& phase, uint32_t peer) {
    const LinkState link = Machine::load_uncached(phase.group.control->links[peer]);
    const SequenceId sent = Machine::load_uncached(phase.routing.header->dispatch[peer]);
    return {PeerSync<Machine>::for_receive(phase.group, peer, link, sent, phase.geometry.tag),
            {},
            buffers_of<Machine>(phase.group, peer)};
  }

  template <class Machine>
  TENSORFERRY_PORTABLE static PeerRows describe(const Dispatch& phase, PeerStep<Machine>& step) {
    PeerSync<Machine>& sync = step.sync;
    return {find_exposed(phase.group, sync, step.peer_buffers), sync.message(), trusted_header(phase, sync).rows,
            phase.previous == nullptr ? 0 : Machine::load(&phase.previous->next_in_output[sync.peer()])};
  }
};

// Gives the expert's rows from one rank. In the layouts with a row for each token it gives the ids that name the
// expert, of which a token may have several.
TENSORFERRY_PORTABLE uint32_t read_count(const Geometry& geometry, std::byte* message, uint32_t expert) {
  const uint32_t most = geometry.has_expert_rows() ? geometry.max_tokens : geometry.max_tokens * geometry.top_k;
  return message == nullptr ? 0 : lesser(expert_counts_in(message)[expert], most);
}

// Tells the caller which of an expert's rows came from one rank.
TENSORFERRY_PORTABLE void publish_range(const Dispatch& phase, uint32_t expert, uint32_t rank, uint32_t first,
                                        uint32_t count) {
  if (phase.out_ranges != nullptr) {
    phase.out_ranges[expert * phase.geometry.ranks + rank] = static_cast<int64_t>(uint64_t{first} << 32 | count);
  }
  if (rank == phase.geometry.ranks - 1 && phase.out_expert_counts != nullptr) {
    phase.out_expert_counts[expert] = static_cast<int32_t>(first + count);
  }
}

// The rows that an expert takes up in the output.
TENSORFERRY_PORTABLE uint32_t extent_of_expert(const Geometry& geometry, uint32_t count) {
  return geometry.layout == Layout::Packed ? round_up(count, geometry.alignment) : geometry.rows_per_expert();
}

// Where the rows of one dispatch go.
struct Placement {
  const PeerRows* peers;
  const uint32_t* expert_firsts;  // [experts_per_rank + 1]: rows of the lower experts.
  const uint32_t* within_expert;  // [experts_per_rank, ranks]: rows of the expert from the lower ranks.
};

// The other layouts have room for any rows.
TENSORFERRY_PORTABLE bool may_overflow(const Geometry& geometry) {
  return geometry.layout == Layout::Packed || geometry.layout == Layout::Flat;
}

TENSORFERRY_PORTABLE bool overflows(const Dispatch& phase, const Placement& placement) {
  const Geometry& geometry = phase.geometry;
  if (phase.counts_only || !may_overflow(geometry)) return false;
  if (geometry.layout == Layout::Packed) return placement.expert_firsts[geometry.experts_per_rank] > phase.capacity;
  if (phase.previous != nullptr) return placement.peers[0].first_in_output == kWithheld;
  return placement.peers[geometry.ranks].first > phase.capacity;
}

// The tokens that a receive phase is to copy, unless they overflow.
TENSORFERRY_PORTABLE uint32_t tokens_to_deliver(const Dispatch& phase, const PeerRows* peers) {
  return phase.counts_only || phase.totals_only ? 0 : peers[phase.geometry.ranks].first;
}

template <class Machine>
TENSORFERRY_PORTABLE void record_receive(const Dispatch& phase, const PeerSync<Machine>& sync,
                                         const Placement& placement) {
  if (phase.counts_only) {
    sync.apply_outcome(phase.group);
    return;
  }
  const bool withholds = overflows(phase, placement);
  const MessageHeader header = trusted_header(phase, sync);
  record_receive(phase, sync, header.rows, withholds && header.returns != 0 ? kWithheld : header.returns);
  if (!phase.totals_only && phase.previous == nullptr) return;
  const PeerRows& peer = placement.peers[sync.peer()];
  const uint32_t next = phase.totals_only ? peer.first : peer.first_in_output + header.rows;
  phase.routing.header->next_in_output[sync.peer()] = withholds ? kWithheld : next;
}

// An output that is too small gets nothing, and zero counts keep the experts inside it. Runs for each of the
// shape's experts.
template <class Machine>
TENSORFERRY_PORTABLE void retract_counts(const Dispatch& phase, uint32_t index) {
  if (index == 0) report_fault<Machine>(phase.group, Fault::TooManyRows);
  if (index < phase.geometry.experts_per_rank && phase.out_expert_counts != nullptr) phase.out_expert_counts[index] = 0;
  if (index < phase.geometry.ranks && phase.out_rank_counts != nullptr) phase.out_rank_counts[index] = 0;
  if (phase.out_ranges != nullptr) phase.out_ranges[index] = 0;
}

TENSORFERRY_PORTABLE Source source_of_arrival(const Dispatch& phase, const PeerRows* peers, uint32_t rank,
                                              std::byte* row, uint32_t token) {
  if (peers[rank].is_exposed(phase.group)) return exposed_row(phase.geometry, peers[rank].exposed, token);
  return phase.bypasses(rank) ? phase.source_of(token) : source_in_message(phase.geometry, row);
}

// `expert` is the local expert that has the row in the expert-major layout, and 0 in the others.
TENSORFERRY_PORTABLE Target target_in_output(const Dispatch& phase, uint32_t row, uint32_t expert) {
  const Geometry& geometry = phase.geometry;
  const uint32_t in_expert = row - expert * geometry.rows_per_expert();
  uint64_t offset = uint64_t{row} * geometry.scale_bytes;
  if (phase.scale_order == ScaleOrder::Columns) {
    offset = uint64_t{row - in_expert} * geometry.scale_bytes + 4 * in_expert;
  } else if (phase.scale_order == ScaleOrder::Tiles) {
    const uint64_t tile = uint64_t{expert} * divide_up(geometry.rows_per_expert(), kTileRows) + in_expert / kTileRows;
    offset = tile * kTileRows * geometry.scale_bytes + 4 * (in_expert % 32 * 4 + in_expert % kTileRows / 32);
  }
  return {phase.out_rows + uint64_t{row} * geometry.channel_bytes, phase.out_scales + offset};
}

// A token that names an expert twice has one row there, with both weights.
TENSORFERRY_PORTABLE float row_weight_for(const Geometry& geometry, const Choice* choices, int16_t expert) {
  float weight = 0;
  for (uint32_t k = 0; k < geometry.top_k; ++k) weight += choices[k].expert == expert ? choices[k].weight : 0;
  return weight;
}

// Writes the outputs and the routing for one received choice, and returns where its row is to be copied. `sent` is the
// token's row in the message.
TENSORFERRY_PORTABLE Target place_choice(const Dispatch& phase, const Placement& placement, uint32_t rank,
                                         uint32_t message_row, std::byte* sent, uint32_t k, const Choice& choice) {
  const Geometry& geometry = phase.geometry;
  const uint32_t expert = static_cast<uint32_t>(int32_t{choice.expert}) - phase.group.rank * geometry.experts_per_rank;
  const bool is_local = expert < geometry.experts_per_rank;
  uint32_t row = phase.capacity;
  if (geometry.layout == Layout::RankMajor) {
    row = message_row + rank * geometry.max_tokens;
  } else if (geometry.layout == Layout::Flat) {
    const PeerRows& peer = placement.peers[rank];
    row = message_row + (phase.previous == nullptr ? peer.first : peer.first_in_output);
  } else if (is_local) {
    row = placement.expert_firsts[expert] + placement.within_expert[expert * geometry.ranks + rank] + choice.position;
  }
  const bool fits = row < phase.capacity;
  const SourceRow source_row{fits ? static_cast<int32_t>(row) : -1, is_local ? choice.weight : 0};

  if (geometry.layout == Layout::ExpertMajor) {
    if (is_local && choice.return_row < geometry.max_returns) {
      *source_rows_of(geometry, phase.routing, rank, choice.return_row) = source_row;
    }
  } else if (geometry.layout == Layout::Packed) {
    source_rows_of(geometry, phase.routing, rank, message_row)[k] = source_row;
  } else {
    const uint64_t index = uint64_t{row} * geometry.top_k + k;
    if (fits && phase.out_ids != nullptr) phase.out_ids[index] = is_local ? static_cast<int32_t>(expert) : -1;
    if (fits && phase.out_weights != nullptr) phase.out_weights[index] = source_row.weight;
    if (k != 0) return {};
    *source_rows_of(geometry, phase.routing, rank, message_row) = source_row;
  }
  if (!fits) return {};
  if (phase.out_source_tokens != nullptr)
    phase.out_source_tokens[row] = static_cast<int32_t>(phase.first_token + choice.token);
  if (phase.out_row_weights != nullptr) {
    phase.out_row_weights[row] = row_weight_for(geometry, choices_in(geometry, sent), choice.expert);
  }
  return target_in_output(phase, row, geometry.layout == Layout::ExpertMajor ? expert : 0);
}

// How many rows of the output a receive phase looks at, to clear the choices of those that it does not fill. With
// rounds, all are cleared beforehand.
TENSORFERRY_PORTABLE uint32_t rows_to_look_at(const Dispatch& phase) {
  return phase.geometry.has_expert_rows() || phase.previous != nullptr ? 0 : phase.capacity;
}

// These are for one of those rows.
TENSORFERRY_PORTABLE bool is_filled(const Dispatch& phase, const PeerRows* peers, uint32_t row) {
  const Geometry& geometry = phase.geometry;
  if (geometry.layout == Layout::Flat) return row < tokens_to_deliver(phase, peers);
  const uint32_t rank = lesser(row / geometry.max_tokens, geometry.ranks - 1);
  return row - rank * geometry.max_tokens < rows_from(peers, rank);
}

TENSORFERRY_PORTABLE void clear_choice(const Dispatch& phase, uint32_t index) {
  if (phase.out_ids != nullptr) phase.out_ids[index] = -1;
  if (phase.out_weights != nullptr) phase.out_weights[index] = 0;
}

TENSORFERRY_PORTABLE void clear_choices(const Dispatch& phase, uint32_t row) {
  const uint32_t top_k = phase.geometry.top_k;
  for (uint32_t index = row * top_k; index < (row + 1) * top_k; ++index) clear_choice(phase, index);
}

}  // namespace tensorferry::detail::moe
