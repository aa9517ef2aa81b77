#pragma once

#include <cstring>

#include "moe/protocol/follow_up.h"

// The steps that both back ends take in a combine.
namespace tensorferry::detail::moe {

// In the layouts with a row for each token, the results for one rank lie one after the other. So a message that exposes
// them needs only the index of the first, which it has in its header's `rows`.
TENSORFERRY_PORTABLE bool has_consecutive_returns(const Geometry& geometry) { return !geometry.has_expert_rows(); }

template <class Machine>
TENSORFERRY_PORTABLE uint32_t returns_owed(const PeerStep<Machine>& step) {
  return routed_message(step) == nullptr ? 0 : step.dispatch.returns;
}

// How many rows of the peer's message the send phase writes to.
template <class Machine>
TENSORFERRY_PORTABLE uint32_t rows_to_write(const Combine& phase, const PeerStep<Machine>& step) {
  const bool header_suffices = exposes_to(phase, step.sync.link()) && has_consecutive_returns(phase.geometry) &&
                               phase.geometry.carried_weights == 0;
  const uint32_t returns = returns_owed(step);
  return returns == kWithheld || phase.bypasses(step.sync.peer()) || header_suffices ? 0 : returns;
}

// The result for one row of a rank's message. It may be asked for before the previous kernel has ended.
template <class Machine>
TENSORFERRY_PORTABLE SourceRow result_for(const Combine& phase, uint32_t rank, uint32_t row) {
  const Geometry& geometry = phase.geometry;
  if (geometry.layout == Layout::RankMajor) return {static_cast<int32_t>(rank * geometry.max_tokens + row)};
  return Machine::load_uncached(*source_rows_of(geometry, phase.routing, rank, row));
}

template <class Machine>
TENSORFERRY_PORTABLE MessageHeader combine_header(const Combine& phase, const PeerStep<Machine>& step) {
  const uint32_t returns = returns_owed(step);
  const uint32_t rows = rows_to_write(phase, step);
  if (!exposes_to(phase, step.sync.link())) return {phase.geometry.offset_of(rows), rows, returns};
  const bool has_first = has_consecutive_returns(phase.geometry) && returns != 0 && returns != kWithheld;
  const int32_t first = has_first ? result_for<Machine>(phase, step.sync.peer(), 0).row : 0;
  return {phase.exposure.place, static_cast<uint32_t>(first), returns};
}

template <class Machine>
TENSORFERRY_PORTABLE void write_combine_header(const Combine& phase, const PeerStep<Machine>& step) {
  if (step.sync.message() != nullptr) message_header(step.sync.message()) = combine_header(phase, step);
}

template <class Machine>
TENSORFERRY_PORTABLE void record_combine_send(const Combine& phase, const PeerStep<Machine>& step) {
  write_combine_header(phase, step);
  record_follow_up(phase, step);
}

struct CombineSend : FollowUpSend {
  static constexpr bool kCountsRows = true;

  template <class Machine>
  TENSORFERRY_PORTABLE static PeerRows describe(const Combine& phase, PeerStep<Machine>& step) {
    return {exposed_input(phase, step.sync.link()), step.sync.message(), rows_to_write(phase, step), 0};
  }
};

// What a receive phase's message says of its returns. It does not read this rank's own.
template <class Machine>
TENSORFERRY_PORTABLE uint32_t returns_received(const Combine& phase, const PeerStep<Machine>& step) {
  return step.sync.peer() == phase.group.rank ? step.dispatch.returns : step.sync.header().returns;
}

// The combine's message if it holds the rows that this rank expects, or else null.
template <class Machine>
TENSORFERRY_PORTABLE std::byte* with_expected_rows(const Combine& phase, const PeerStep<Machine>& step) {
  std::byte* message = routed_message(step);
  if (message == nullptr) return nullptr;
  const uint32_t returns = returns_received(phase, step);
  if (returns < kUnsignalled) return message;
  report_fault<Machine>(phase.group, returns == kWithheld ? Fault::RowsWithheld : Fault::PeerSignalMissing);
  return returns == kWithheld ? nullptr : message;
}

struct CombineReceive : FollowUpReceive {
  static constexpr bool kCountsRows = false;

  // The exposed row is the one from which the returns' indices count.
  template <class Machine>
  TENSORFERRY_PORTABLE static PeerRows describe(const Combine& phase, PeerStep<Machine>& step) {
    Source exposed = find_exposed(phase.group, step.sync, step.peer_buffers);
    if (exposed.channels != nullptr) exposed = exposed_row(phase.geometry, exposed, step.sync.header().rows);
    return {exposed, with_expected_rows(phase, step), 0, 0};
  }
};

template <class Machine>
TENSORFERRY_PORTABLE void record_receive(const Combine& phase, const PeerStep<Machine>& step) {
  step.sync.record_receive(phase.group);
  const uint32_t returns = returns_received(phase, step);
  count_message(phase, OperationKind::Combine, step.sync, returns < kUnsignalled ? returns : 0);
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

template <class Machine>
TENSORFERRY_PORTABLE Source row_to_receive(const Combine& phase, const PeerRows* peers, ReturnSlot slot) {
  if (!slot.exists() || peers[slot.rank()].message == nullptr) return {};
  const Geometry& geometry = phase.geometry;
  if (phase.bypasses(slot.rank())) return source_to_send(phase, result_for<Machine>(phase, slot.rank(), slot.row()));
  std::byte* row = peers[slot.rank()].message + geometry.offset_of(slot.row());
  const Source& exposed = peers[slot.rank()].exposed;
  if (!peers[slot.rank()].is_exposed(phase.group)) return source_in_message(geometry, row);
  if (has_consecutive_returns(geometry)) return exposed_row(geometry, exposed, slot.row());
  return exposed_index_in(row) < 0 ? Source{} : exposed_row(geometry, exposed, exposed_index_in(row));
}

TENSORFERRY_PORTABLE void receive_carried_weight(const Combine& phase, const PeerRows* peers, uint32_t choice) {
  const Geometry& geometry = phase.geometry;
  const uint32_t k = choice % geometry.top_k;
  const bool is_expert_major = geometry.layout == Layout::ExpertMajor;
  const ReturnSlot* slots = phase.routing.return_slots + (is_expert_major ? choice : choice - k);
  float sum = 0;
  for (uint32_t i = 0; i < geometry.carried_weights; ++i) {
    if (!slots[i].exists()) continue;
    std::byte* message = peers[slots[i].rank()].message;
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
