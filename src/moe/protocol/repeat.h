#pragma once

#include "moe/protocol/dispatch.h"
#include "moe/protocol/follow_up.h"

// The steps that both back ends take in a repeated dispatch. It is a combine in reverse: each token goes to its return
// slots, and each row of a message to its source rows. Nothing is counted, so no row can take another place than it
// did in the first dispatch, whoever has left since.
namespace tensorferry::detail::moe {

struct RepeatSend : FollowUpSend {
  static constexpr bool kCountsRows = false;

  template <class Machine>
  TENSORFERRY_PORTABLE static PeerRows describe(const Dispatch& /*phase*/, PeerStep<Machine>& step) {
    return {{}, routed_message(step), 0, 0};
  }
};

// It writes the message's header too.
template <class Machine>
TENSORFERRY_PORTABLE void record_repeated_send(const Dispatch& phase, const PeerStep<Machine>& step) {
  if (std::byte* message = step.sync.message(); message != nullptr) {
    const uint32_t rows = routed_message(step) == nullptr ? 0 : phase.routing.header->own_returns[step.sync.peer()];
    message_header(message) = {phase.geometry.offset_of(rows), rows, rows};
  }
  record_follow_up(phase, step);
}

// Writes the weight for one choice's row, and returns where the row is to be copied.
TENSORFERRY_PORTABLE Target repeat_choice(const Dispatch& phase, const PeerRows* peers, uint32_t token, uint32_t k) {
  const Geometry& geometry = phase.geometry;
  const ReturnSlot* slots = phase.routing.return_slots + token * geometry.top_k;
  const ReturnSlot slot = slots[k];
  if (!slot.exists() || peers[slot.rank()].message == nullptr) return {};
  std::byte* row = peers[slot.rank()].message + geometry.offset_of(slot.row());
  if (geometry.layout != Layout::ExpertMajor) return target_in_message(geometry, row);
  if (repeats_earlier_slot(slots, k)) return {};
  float weight = 0;
  for (uint32_t later = k; later < geometry.top_k && phase.weights != nullptr; ++later) {
    weight += slots[later].bits == slot.bits ? phase.weights[token * geometry.top_k + later] : 0;
  }
  *weights_in(geometry, row) = weight;
  return target_in_message(geometry, row);
}

struct RepeatReceive : FollowUpReceive {
  static constexpr bool kCountsRows = true;

  // It counts the peer's returns that have a place in the output.
  template <class Machine>
  TENSORFERRY_PORTABLE static PeerRows describe(const Dispatch& phase, PeerStep<Machine>& step) {
    const bool is_withheld = step.dispatch.returns == kWithheld;
    if (is_withheld) report_fault<Machine>(phase.group, Fault::TooManyRows);
    return {{}, routed_message(step), is_withheld ? 0 : step.dispatch.returns, 0};
  }
};

template <class Machine>
TENSORFERRY_PORTABLE void record_repeated_receive(const Dispatch& phase, const PeerStep<Machine>& step,
                                                  const PeerRows* peers) {
  step.sync.record_receive(phase.group);
  count_message(phase, OperationKind::Dispatch, step.sync, rows_from(peers, step.sync.peer()));
}

// Writes the weight for source row k of one return, and gives where the row is to be copied. `sent` is that row in the
// message, or null if its rank has been lost.
TENSORFERRY_PORTABLE Target place_repeated(const Dispatch& phase, const SourceRow* source_rows, uint32_t k,
                                           std::byte* sent) {
  const Geometry& geometry = phase.geometry;
  if (source_rows[k].row < 0 || repeats_earlier_row(source_rows, k)) return {};
  const auto row = static_cast<uint32_t>(source_rows[k].row);
  const bool is_expert_major = geometry.layout == Layout::ExpertMajor;
  if (phase.out_row_weights != nullptr) {
    float weight = is_expert_major && sent != nullptr ? *weights_in(geometry, sent) : 0;
    for (uint32_t later = k; later < geometry.top_k && !is_expert_major && sent != nullptr; ++later) {
      weight += source_rows[later].row == source_rows[k].row ? source_rows[later].weight : 0;
    }
    phase.out_row_weights[row] = weight;
  }
  return target_in_output(phase, row, is_expert_major ? row / geometry.rows_per_expert() : 0);
}

}  // namespace tensorferry::detail::moe
