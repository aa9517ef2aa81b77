// The phases of a combine on the CPU.
#include "moe/protocol/combine.h"
#include "moe/cpu/peer_syncs.h"
#include "moe/cpu/phases.h"
#include "moe/cpu/rows.h"
#include "moe/protocol/row_signals.h"

namespace tensorferry::detail::moe {
namespace {

// The returns that a send phase owes, numbered across the ranks.
struct OwedReturns {
  const Combine& phase;
  Messages messages;
  RankCounts firsts{};

  struct Return {
    const SourceRow* source_rows;
    std::byte* row;
    uint32_t rank;
  };

  uint32_t count() const { return firsts.back(); }

  Return operator[](size_t item) const {
    const auto [rank, row] = locate(firsts, item);
    return {source_rows_of(phase.geometry, phase.routing, rank, row), messages[rank] + phase.geometry.offset_of(row),
            rank};
  }

  void send(size_t item) const {
    const Geometry& geometry = phase.geometry;
    const Return owed = (*this)[item];
    for (uint32_t k = 0; k < geometry.carried_weights; ++k) carry_weight(phase, owed.source_rows, k, owed.row);
    if (exposes_to(phase, phase.group.control->links[owed.rank])) {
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
  const auto record = [&](uint32_t peer) { return dispatch_record_for<Host>(phase, peer); };
  const PeerSyncs syncs(phase.group, [&](uint32_t peer) { return sync_for_send<Host>(phase, peer, record(peer)); });
  OwedReturns returns{phase, messages_of(syncs)};
  for (const PeerSync<Host>& sync : syncs) {
    if (sync.message() == nullptr) continue;
    message_header(sync.message()) = combine_header(phase, sync, record(sync.peer()));
    returns.firsts[sync.peer()] = rows_to_write(phase, sync, record(sync.peer()));
  }
  exclusive_sum(returns.firsts);
  std::copy_n(phase.weights, phase.weight_count(), phase.routing.combine_weights);
  if (phase.signals.words != nullptr) {
    send_as_signalled(returns, pool);
  } else {
    pool.for_each(returns.count(), phase.geometry.channel_bytes, [&](size_t item) { returns.send(item); });
  }
  for (const PeerSync<Host>& sync : syncs) {
    record_send(phase, sync, record(sync.peer()));
    tell_of_unsignalled(phase, sync);
    sync.signal();
  }
}

void receive_on_cpu(const Combine& phase, ThreadPool& pool) {
  const Geometry& geometry = phase.geometry;
  const auto record = [&](uint32_t peer) { return dispatch_record_for<Host>(phase, peer); };
  PeerSyncs syncs(phase.group, [&](uint32_t peer) { return sync_for_receive<Host>(phase, peer, record(peer)); });
  Replies replies{};
  for (uint32_t peer = 0; peer < phase.group.ranks; ++peer) {
    replies.messages[peer] = with_expected_rows(phase, syncs[peer], record(peer));
    replies.exposed[peer] = find_exposed_results(phase, syncs[peer], buffers_of<Host>(phase.group, peer));
  }
  pool.for_each(phase.tokens, geometry.channel_bytes * geometry.top_k, [&](size_t token) {
    std::array<Term, kMaxTopK> terms;
    for (uint32_t k = 0; k < geometry.top_k; ++k) {
      const size_t choice = token * geometry.top_k + k;
      const ReturnSlot slot = phase.routing.return_slots[choice];
      terms[k] = term_to_receive(phase, slot, row_to_receive<Host>(phase, replies, slot), token, k);
      if (phase.out_carried_weights != nullptr) receive_carried_weight(phase, replies, choice);
    }
    reduce_to_output(phase, std::span(terms).first(geometry.top_k), token);
  });
  if (has_any_exposure_ended(phase.group, syncs, replies.exposed)) {
    for (uint32_t token = 0; token < phase.tokens; ++token) spoil_sum(phase, token);
  }
  for (const PeerSync<Host>& sync : syncs) {
    sync.record_receive(phase.group);
    sync.return_credit();
  }
}

}  // namespace tensorferry::detail::moe
