#pragma once

#include "moe/protocol/peer_sync.h"
#include "moe/protocol/phases.h"

// The phases count in the control block, so the metrics include graph replays. Without metrics they count nothing.
namespace tensorferry::detail::moe {

// For after a receive phase has recorded its wait for one rank, whose message brought so many rows.
template <class Machine>
TENSORFERRY_PORTABLE void count_message(const Phase& phase, OperationKind kind, const PeerSync<Machine>& sync,
                                        uint32_t rows) {
  if (!phase.group.has_metrics || sync.message() == nullptr) return;
  Counters::Operations& counters = phase.group.control->counters.operations[static_cast<size_t>(kind)];
  const uint64_t bytes = uint64_t{rows} * (phase.geometry.channel_bytes + phase.geometry.scale_bytes);
  Machine::add(&counters.received_bytes[static_cast<size_t>(sync.link().kind)], bytes);
  if (sync.peer() != phase.group.rank) return;
  const uint64_t nanoseconds = Machine::now_ns() - Machine::load(sync.began_word(phase.group));
  uint32_t bucket = 0;
  while (bucket < Counters::kBuckets && nanoseconds > Counters::kFirstBoundNs << bucket) ++bucket;
  Machine::add(&counters.by_duration[bucket], 1);
  Machine::add(&counters.nanoseconds, nanoseconds);
}

// The same for a first dispatch.
template <class Machine>
TENSORFERRY_PORTABLE void count_tokens(const Dispatch& phase, const PeerSync<Machine>& sync, uint32_t tokens) {
  if (!phase.group.has_metrics || phase.totals_only) return;
  count_message(phase, OperationKind::Dispatch, sync, tokens);
  Counters& counters = phase.group.control->counters;
  Machine::add(&counters.received_tokens, tokens);
  if (sync.peer() == phase.group.rank) Machine::add(&counters.sent_tokens, phase.tokens);
}

template <class Machine>
TENSORFERRY_PORTABLE void count_load(const Dispatch& phase, uint32_t expert, uint32_t tokens) {
  if (!phase.group.has_metrics || phase.totals_only || phase.counts_only) return;
  Machine::add(&phase.group.control->counters.expert_tokens[expert], tokens);
}

}  // namespace tensorferry::detail::moe
