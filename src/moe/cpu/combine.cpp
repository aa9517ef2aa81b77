// The phases of a combine on the CPU.
#include "moe/protocol/combine.h"

#include <numeric>

#include "moe/cpu/peer_syncs.h"
#include "moe/cpu/phases.h"
#include "moe/cpu/rows.h"
#include "moe/protocol/row_signals.h"

namespace tensorferry::detail::moe {
namespace {

// The returns that a send phase owes, numbered across the ranks.
struct OwedReturns {
  const Combine& phase;
  const PeerSyncs& syncs;

  struct Return {
    const SourceRow* source_rows;
    std::byte* row;
    uint32_t rank;
  };

  uint32_t count() const { return syncs.total_rows(); }

  Return operator[](size_t item) const {
    const auto [rank, row] = syncs.locate(item);
    return {source_rows_of(phase.geometry, phase.routing, rank, row),
            syncs.rows()[rank].message + phase.geometry.offset_of(row), rank};
  }

  void send(size_t item) const {
    const Geometry& geometry = phase.geometry;
    const Return owed = (*this)[item];
    for (uint32_t k = 0; k < geometry.carried_weights; ++k) carry_weight(phase, owed.source_rows, k, owed.row);
    if (syncs.rows()[owed.rank].is_exposed(phase.group)) {
      exposed_index_in(owed.row) = owed.source_rows->row;
      return;
    }
    if (geometry.layout != Layout::Packed) {
      const Target target = target_in_message(geometry, owed.row);
      return fan_out_row(phase, source_to_send(phase, *owed.source_rows), {&target, 1});
    }
    std::array<Term, kMaxTopK> terms;
    for (uint32_t k = 0; k < geometry.top_k; ++k) terms[k] = term_to_send(phase, owed.source_rows, k);
    reduce_to_message(phase, std::span(terms).first(geometry.top_k), owed.row);
  }
};

// An interrupt leaves no flag set, so the phase can be repeated.
void send_as_signalled(const OwedReturns& returns, ThreadPool& pool) {
  const Combine& phase = returns.phase;
  std::vector<uint32_t> unsent(returns.count());
  std::iota(unsent.begin(), unsent.end(), 0U);
  SignalDeadline<Host> deadline;
  poll_until([&] {
    const bool is_late = deadline.has_passed(phase.group);
    const auto first_ready = std::partition(unsent.begin(), unsent.end(), [&](uint32_t item) {
      const int32_t row = returns[item].source_rows->row;
      return row >= 0 && !is_signalled<Host>(phase, row);
    });
    const std::span<const uint32_t> ready(first_ready, unsent.end());
    pool.for_each(ready.size(), phase.geometry.channel_bytes, [&](size_t i) { returns.send(ready[i]); });
    unsent.erase(first_ready, unsent.end());
    return unsent.empty() || is_late;
  });
  for (const uint32_t item : unsent) {
    const OwedReturns::Return owed = returns[item];
    const Target target = target_in_message(phase.geometry, owed.row);
    fill_row(phase, 0xff, {&target, 1});
    for (uint32_t k = 0; k < phase.geometry.carried_weights; ++k) carry_weight(phase, owed.source_rows, k, owed.row);
    report_unsignalled<Host>(phase.group, owed.rank);
  }
}

}  // namespace

void send_on_cpu(const Combine& phase, ThreadPool& pool) {
  const PeerSyncs syncs(phase, CombineSend());
  const OwedReturns returns{phase, syncs};
  std::copy_n(phase.weights, phase.weight_count(), phase.routing.combine_weights);
  if (phase.signals.words != nullptr) {
    send_as_signalled(returns, pool);
  } else {
    pool.for_each(returns.count(), phase.geometry.channel_bytes, [&](size_t item) { returns.send(item); });
  }
  for (const PeerStep<Host>& step : syncs) {
    record_combine_send(phase, step);
    tell_of_unsignalled(phase, step.sync);
    step.sync.signal();
  }
}

void receive_on_cpu(const Combine& phase, ThreadPool& pool) {
  const Geometry& geometry = phase.geometry;
  const PeerSyncs syncs(phase, CombineReceive());
  pool.for_each(phase.tokens, geometry.channel_bytes * geometry.top_k, [&](size_t token) {
    std::array<Term, kMaxTopK> terms;
    for (uint32_t k = 0; k < geometry.top_k; ++k) {
      const size_t choice = token * geometry.top_k + k;
      const ReturnSlot slot = phase.routing.return_slots[choice];
      terms[k] = term_to_receive(phase, slot, row_to_receive<Host>(phase, syncs.rows(), slot), token, k);
      if (phase.out_carried_weights != nullptr) receive_carried_weight(phase, syncs.rows(), choice);
    }
    reduce_to_output(phase, std::span(terms).first(geometry.top_k), token);
  });
  if (syncs.has_any_exposure_ended()) {
    for (uint32_t token = 0; token < phase.tokens; ++token) spoil_sum(phase, token);
  }
  for (const PeerStep<Host>& step : syncs) {
    record_receive(phase, step);
    step.sync.return_credit();
  }
}

}  // namespace tensorferry::detail::moe
