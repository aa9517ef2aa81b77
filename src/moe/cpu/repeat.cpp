// The phases of a repeated dispatch on the CPU.
#include "moe/protocol/repeat.h"
#include "moe/cpu/peer_syncs.h"
#include "moe/cpu/phases.h"
#include "moe/cpu/rows.h"

namespace tensorferry::detail::moe {

void send_repeat_on_cpu(const Dispatch& phase, ThreadPool& pool) {
  const Geometry& geometry = phase.geometry;
  const PeerSyncs syncs(phase, RepeatSend());
  pool.for_each(phase.tokens, phase.input.row_bytes, [&](size_t token) {
    std::array<Target, kMaxTopK> targets;
    for (uint32_t k = 0; k < geometry.top_k; ++k) targets[k] = repeat_choice(phase, syncs.rows(), token, k);
    fan_out_row(phase, phase.source_of(token), std::span(targets).first(geometry.top_k));
  });
  for (const PeerStep<Host>& step : syncs) {
    record_repeated_send(phase, step);
    step.sync.signal();
  }
}

void receive_repeat_on_cpu(const Dispatch& phase, ThreadPool& pool) {
  const Geometry& geometry = phase.geometry;
  const PeerSyncs syncs(phase, RepeatReceive());
  pool.for_each(syncs.total_rows(), geometry.channel_bytes, [&](size_t item) {
    const auto [rank, row] = syncs.locate(item);
    std::byte* message = syncs.rows()[rank].message;
    std::byte* sent = message == nullptr ? nullptr : message + geometry.offset_of(row);
    std::array<Target, kMaxTopK> most_targets;
    const auto targets = std::span(most_targets).first(source_rows_per_return(geometry));
    for (uint32_t k = 0; k < targets.size(); ++k) {
      targets[k] = place_repeated(phase, source_rows_of(geometry, phase.routing, rank, row), k, sent);
    }
    sent == nullptr ? fill_row(phase, 0, targets) : fan_out_row(phase, source_in_message(geometry, sent), targets);
  });
  for (const PeerStep<Host>& step : syncs) {
    record_repeated_receive(phase, step, syncs.rows());
    step.sync.return_credit();
  }
}

}  // namespace tensorferry::detail::moe
