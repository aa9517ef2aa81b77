// The phases of a repeated dispatch on the CPU.
#include "moe/protocol/repeat.h"
#include "moe/cpu/peer_syncs.h"
#include "moe/cpu/phases.h"
#include "moe/cpu/rows.h"

namespace tensorferry::detail::moe {

void send_repeat_on_cpu(const Dispatch& phase, ThreadPool& pool) {
  const Geometry& geometry = phase.geometry;
  const auto record = [&](uint32_t peer) { return dispatch_record_for<Host>(phase, peer); };
  const PeerSyncs syncs(phase.group, [&](uint32_t peer) { return sync_for_send<Host>(phase, peer, record(peer)); });
  Messages messages{};
  for (const PeerSync<Host>& sync : syncs) messages[sync.peer()] = routed_message(sync, record(sync.peer()));
  pool.for_each(phase.tokens, phase.input.row_bytes, [&](size_t token) {
    std::array<Target, kMaxTopK> targets;
    for (uint32_t k = 0; k < geometry.top_k; ++k) targets[k] = repeat_choice(phase, messages.data(), token, k);
    fan_out_row(phase, phase.source_of(token), std::span(targets).first(geometry.top_k));
  });
  for (const PeerSync<Host>& sync : syncs) {
    write_repeat_header(phase, sync, record(sync.peer()));
    record_send(phase, sync, record(sync.peer()));
    sync.signal();
  }
}

void receive_repeat_on_cpu(const Dispatch& phase, ThreadPool& pool) {
  const Geometry& geometry = phase.geometry;
  const auto record = [&](uint32_t peer) { return dispatch_record_for<Host>(phase, peer); };
  const PeerSyncs syncs(phase.group, [&](uint32_t peer) { return sync_for_receive<Host>(phase, peer, record(peer)); });
  Messages messages{};
  RankCounts firsts{};
  for (const PeerSync<Host>& sync : syncs) {
    messages[sync.peer()] = routed_message(sync, record(sync.peer()));
    firsts[sync.peer()] = placed_returns<Host>(phase, record(sync.peer()));
  }
  exclusive_sum(firsts);
  pool.for_each(firsts.back(), geometry.channel_bytes, [&](size_t item) {
    const auto [rank, row] = locate(firsts, item);
    std::byte* sent = messages[rank] == nullptr ? nullptr : messages[rank] + geometry.offset_of(row);
    std::array<Target, kMaxTopK> most_targets;
    const auto targets = std::span(most_targets).first(source_rows_per_return(geometry));
    for (uint32_t k = 0; k < targets.size(); ++k) {
      targets[k] = place_repeated(phase, source_rows_of(geometry, phase.routing, rank, row), k, sent);
    }
    sent == nullptr ? fill_row(phase, 0, targets) : fan_out_row(phase, source_in_message(geometry, sent), targets);
  });
  for (const PeerSync<Host>& sync : syncs) {
    sync.record_receive(phase.group);
    sync.return_credit();
  }
}

}  // namespace tensorferry::detail::moe
