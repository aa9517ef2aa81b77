#pragma once

#include <cstring>

#include "moe/protocol/follow_up.h"

// The steps that both back ends take in a combine.
namespace tensorferry::detail::moe {

// In the layouts with a row for each token, the results for one rank lie one after the other. So a message that exposes
// them needs only the index of the first, which it has in its header's `rows`.
TENSORFERRY_PORTABLE bool has_consecutive_returns(const Geometry& geometry) { return !geometry.has_expert_rows(); }

template <class Machine>
TENSORFERRY_PORTABLE uint32_t returns_owed(const PeerSync<Machine>& sync, DispatchRecord record) {
  return routed_message(sync, record) == nullptr ? 0 : record.returns;
}

// How many rows of the peer's message the send phase writes to.
template <class Machine>
TENSORFERRY_PORTABLE uint32_t rows_to_write(const Combine& phase, const PeerSync<Machine>& sync,
                                            DispatchRecord record) {
  const bool header_suffices =
      exposes_to(phase, sync.link()) && has_consecutive_returns(phase.geometry) && phase.geometry.carried_weights == 0;
  const uint32_t returns = returns_owed(sync, record);
  return returns == kWithheld || phase.bypasses(sync.peer()) || header_suffices ? 0 : returns;
}

// For a rank that is owed consecutive returns.
template <class Machine>
TENSORFERRY_PORTABLE uint32_t first_result_for(const Combine& phase, uint32_t rank) {
  if (phase.geometry.layout == Layout::RankMajor) return rank * phase.geometry.max_tokens;
  return Machine::load_uncached(*source_rows_of(phase.geometry, phase.routing, rank, 0)).row;
}

template <class Machine>
TENSORFERRY_PORTABLE MessageHeader combine_header(const Combine& phase, const PeerSync<Machine>& sync,
                                                  DispatchRecord record) {
  const uint32_t returns = returns_owed(sync, record);
  const uint32_t rows = rows_to_write(phase, sync, record);
  if (!exposes_to(phase, sync.link())) return {phase.geometry.offset_of(rows), rows, returns};
  const bool has_first = has_consecutive_returns(phase.geometry) && returns != 0 && returns != kWithheld;
  return {phase.exposure.place, has_first ? first_result_for<Machine>(phase, sync.peer()) : 0, returns};
}

// Gives the exposed row from which the returns' indices count, or null.
template <class Machine>
TENSORFERRY_PORTABLE Source find_exposed_results(const Combine& phase, PeerSync<Machine>& sync,
                                                 const std::byte* peer_buffers) {
  const Source exposed = find_exposed(phase.group, sync, peer_buffers);
  return exposed.channels == nullptr ? exposed : exposed_row(phase.geometry, exposed, sync.header().rows);
}

// The combine's message if it holds the rows that this rank expects, or else null. It does not read this rank's own.
template <class Machine>
TENSORFERRY_PORTABLE std::byte* with_expected_rows(const Combine& phase, const PeerSync<Machine>& sync,
                                                   DispatchRecord record) {
  std::byte* message = routed_message(sync, record);
  if (message == nullptr) return nullptr;
  const uint32_t returns = sync.peer() == phase.group.rank ? record.returns : sync.header().returns;
  if (returns < kUnsignalled) return message;
  report_fault<Machine>(phase.group, returns == kWithheld ? Fault::RowsWithheld : Fault::PeerSignalMissing);
  return returns == kWithheld ? nullptr : message;
}

TENSORFERRY_PORTABLE Source source_to_send(const Combine& phase, SourceRow source_row) {
  return source_row.row < 0 ? Source{} : phase.source_of(source_row.row);
}

// A message that exposes rows which are not consecutive has each one's index where its channels would be.
TENSORFERRY_PORTABLE int32_t& exposed_index_in(std::byte* row) { return *reinterpret_cast<int32_t*>(row); }

// For source row k of one return, in the packed layout.
TENSORFERRY_PORTABLE Term term_to_send(const Combine& phase, const SourceRow* source_rows, uint32_t k) {
  const SourceRow source_row = source_rows[k];
  if (source_row.row < 0 || (phase.geometry.unweighted && repeats_earlier_row(source_rows, k))) return {};
  return {phase.row_of(source_row.row), phase.geometry.unweighted ? 1 : source_row.weight, 0};
}

// Writes carried weight k of one return into its row of the message.
TENSORFERRY_PORTABLE void carry_weight(const Combine& phase, const SourceRow* source_rows, uint32_t k, std::byte* row) {
  const Geometry& geometry = phase.geometry;
  const int64_t source = source_rows[geometry.layout == Layout::Packed ? k : 0].row;
  const int64_t index = geometry.has_expert_rows() ? source : source * geometry.top_k + k;
  weights_in(geometry, row)[k] = source < 0 ? 0 : phase.carried_weights[index];
}

// What a receive phase has from each rank.
struct Replies {
  std::array<std::byte*, kMaxRanks> messages;  // Null for the ranks whose rows are left out.
  std::array<Source, kMaxRanks> exposed;
};

template <class Machine>
TENSORFERRY_PORTABLE SourceRow own_result(const Combine& phase, uint32_t row) {
  const Geometry& geometry = phase.geometry;
  if (geometry.layout == Layout::RankMajor) return {static_cast<int32_t>(phase.group.rank * geometry.max_tokens + row)};
  return Machine::load_uncached(*source_rows_of(geometry, phase.routing, phase.group.rank, row));
}

template <class Machine>
TENSORFERRY_PORTABLE Source row_to_receive(const Combine& phase, const Replies& replies, ReturnSlot slot) {
  if (!slot.exists() || replies.messages[slot.rank()] == nullptr) return {};
  const Geometry& geometry = phase.geometry;
  if (phase.bypasses(slot.rank())) return source_to_send(phase, own_result<Machine>(phase, slot.row()));
  std::byte* row = replies.messages[slot.rank()] + geometry.offset_of(slot.row());
  const Source& exposed = replies.exposed[slot.rank()];
  if (exposed.channels == nullptr) return source_in_message(geometry, row);
  if (has_consecutive_returns(geometry)) return exposed_row(geometry, exposed, slot.row());
  return exposed_index_in(row) < 0 ? Source{} : exposed_row(geometry, exposed, exposed_index_in(row));
}

TENSORFERRY_PORTABLE void receive_carried_weight(const Combine& phase, const Replies& replies, uint32_t choice) {
  const Geometry& geometry = phase.geometry;
  const uint32_t k = choice % geometry.top_k;
  const bool is_expert_major = geometry.layout == Layout::ExpertMajor;
  const ReturnSlot* slots = phase.routing.return_slots + (is_expert_major ? choice : choice - k);
  float sum = 0;
  for (uint32_t i = 0; i < geometry.carried_weights; ++i) {
    if (!slots[i].exists()) continue;
    std::byte* message = replies.messages[slots[i].rank()];
    sum += message == nullptr
               ? phase.group.missing_weight
               : weights_in(geometry, message + geometry.offset_of(slots[i].row()))[is_expert_major ? 0 : k];
  }
  phase.out_carried_weights[choice] = sum;
}

TENSORFERRY_PORTABLE Term term_to_receive(const Combine& phase, ReturnSlot return_slot, const Source& row,
                                          uint32_t token, uint32_t k) {
  if (row.channels == nullptr) return {nullptr, return_slot.exists() ? phase.group.missing_weight : 0, 0};
  const auto scales = static_cast<int32_t>(phase.geometry.scale_bytes == 0 ? 0 : (row.scales - row.channels) / 4);
  const uint32_t first = token * phase.geometry.top_k;
  if (phase.weights != nullptr) return {row.channels, phase.weights[first + k], scales};
  const bool may_repeat = phase.geometry.layout == Layout::ExpertMajor;
  const bool repeats = may_repeat && repeats_earlier_slot(phase.routing.return_slots + first, k);
  return repeats ? Term{} : Term{row.channels, 1, scales};
}

// For sums that took rows whose exposure had ended. All bits set are NaN in every type.
TENSORFERRY_PORTABLE void spoil_sum(const Combine& phase, uint64_t token) {
  const uint32_t bytes = phase.geometry.sum_bytes();
  memset(phase.out_rows + token * bytes, 0xff, bytes);
}

}  // namespace tensorferry::detail::moe
