// The phases of a dispatch on the CPU.
#include "moe/protocol/dispatch.h"
#include "moe/cpu/peer_syncs.h"
#include "moe/cpu/phases.h"
#include "moe/cpu/rows.h"

namespace tensorferry::detail::moe {
namespace {

// Numbers a dispatch's choices, token by token.
class Router {
 public:
  Router(const Dispatch& phase, const Messages& messages)
      : phase_(phase), geometry_(phase.geometry), messages_(messages), expert_rows_(phase.geometry.experts()) {}

  // True if the token's row is to be written anywhere.
  bool route(uint32_t token, std::span<Target> targets) {
    for (uint32_t k = 0; k < geometry_.top_k; ++k) number(token, k);
    bool travels = false;
    for (uint32_t k = 0; k < geometry_.top_k; ++k) {
      const Pick& pick = picks_[k];
      if (!pick.opens_rank || messages_[pick.rank] == nullptr) continue;
      std::byte* row = messages_[pick.rank] + geometry_.offset_of(rank_tokens_[pick.rank] - 1);
      for (uint32_t j = 0; j < geometry_.top_k; ++j) choices_in(geometry_, row)[j] = picks_[j].choice;
      if (phase_.bypasses(pick.rank) || exposes_to_rank(pick.rank)) continue;
      targets[k] = target_in_message(geometry_, row);
      travels = true;
    }
    return travels;
  }

  void write_counts(uint32_t rank) const {
    write_header<Host>(phase_, rank, messages_[rank], exposes_to_rank(rank), rank_tokens_[rank], rank_rows_[rank]);
    if (messages_[rank] == nullptr) return;
    for (uint32_t expert = 0; expert < geometry_.experts_per_rank; ++expert) {
      expert_counts_in(messages_[rank])[expert] =
          rank < geometry_.ranks ? expert_rows_[rank * geometry_.experts_per_rank + expert] : 0;
    }
  }

 private:
  bool exposes_to_rank(uint32_t rank) const { return exposes_to(phase_, phase_.group.control->links[rank]); }

  struct Pick {
    int32_t expert = -1;
    uint32_t rank = kMaxRanks;
    bool opens_rank = false;
    Choice choice = {};
  };

  void number(uint32_t token, uint32_t k) {
    const uint32_t index = token * geometry_.top_k + k;
    Pick& pick = picks_[k] = {expert_for<Host>(phase_, load_id(phase_, index))};
    pick.choice.token = token;
    phase_.routing.return_slots[index] = {};
    if (pick.expert < 0) return;
    pick.rank = geometry_.rank_of(pick.expert);
    const auto earlier = std::span(picks_).first(k);
    pick.opens_rank = std::none_of(earlier.begin(), earlier.end(), [&](const Pick& e) { return e.rank == pick.rank; });
    if (pick.opens_rank) ++rank_tokens_[pick.rank];

    const bool each_returns = geometry_.layout == Layout::ExpertMajor;
    const auto first_match =
        std::find_if(earlier.begin(), earlier.end(), [&](const Pick& e) { return e.expert == pick.expert; });
    if (first_match != earlier.end()) {
      pick.choice = first_match->choice;
      if (!geometry_.has_expert_rows()) ++expert_rows_[pick.expert];
    } else {
      const uint32_t expert_row = rank_rows_[pick.rank]++;
      pick.choice = {static_cast<int16_t>(pick.expert), static_cast<uint16_t>(expert_rows_[pick.expert]++), token,
                     each_returns ? expert_row : rank_tokens_[pick.rank] - 1};
    }
    pick.choice.weight = phase_.weights == nullptr ? 0 : phase_.weights[index];
    if (each_returns || pick.opens_rank)
      phase_.routing.return_slots[index] = ReturnSlot::at(pick.rank, pick.choice.return_row);
  }

  const Dispatch& phase_;
  const Geometry& geometry_;
  const Messages& messages_;
  std::vector<uint32_t> expert_rows_;
  RankCounts rank_rows_{};
  RankCounts rank_tokens_{};
  std::array<Pick, kMaxTopK> picks_;
};

// What came from all ranks, and where it goes. It allocates nothing, so a call cannot run out of memory between
// its two phases.
struct ReceivedCounts {
  ReceivedCounts(const Dispatch& phase, const PeerSyncs& syncs, const Messages& messages) {
    const Geometry& geometry = phase.geometry;
    for (const PeerSync<Host>& sync : syncs) {
      const uint32_t rank = sync.peer();
      const MessageHeader header = trusted_header(phase, sync);
      rank_firsts[rank] = header.rows;
      returns[rank] = header.returns;
      if (rank < geometry.ranks && phase.out_rank_counts != nullptr) {
        phase.out_rank_counts[rank] = static_cast<int32_t>(header.rows);
      }
    }
    for (uint32_t expert = 0; expert < geometry.experts_per_rank; ++expert) {
      uint32_t rows = 0;
      for (uint32_t rank = 0; rank < geometry.ranks; ++rank) {
        const uint32_t count = read_count(geometry, messages[rank], expert);
        publish_range(phase, expert, rank, within_expert[expert * geometry.ranks + rank] = rows, count);
        rows += count;
      }
      expert_firsts[expert] = extent_of_expert(geometry, rows);
    }
    exclusive_sum(rank_firsts);
    expert_firsts[geometry.experts_per_rank] = 0;
    exclusive_sum(std::span(expert_firsts).first(geometry.experts_per_rank + 1));
  }

  Placement placement() const { return {rank_firsts.data(), expert_firsts.data(), within_expert.data()}; }

  void withhold_all(const Dispatch& phase) {
    rank_firsts = {};
    for (uint32_t& count : returns) count = count == 0 ? 0 : kWithheld;
    for (uint32_t index = 0; index < phase.geometry.experts(); ++index) retract_counts<Host>(phase, index);
  }

  RankCounts rank_firsts{};
  RankCounts returns{};
  std::array<uint32_t, kMaxExpertsPerRank + 1> expert_firsts;
  std::array<uint32_t, kMaxExperts> within_expert;
};

void deliver(const Dispatch& phase, const Messages& messages, const ExposedRows& exposed,
             const ReceivedCounts& received, ThreadPool& pool) {
  const Geometry& geometry = phase.geometry;
  pool.for_each(received.rank_firsts.back(), 2 * geometry.hidden, [&](size_t item) {
    const auto [rank, message_row] = locate(received.rank_firsts, item);
    std::byte* sent = messages[rank] + geometry.offset_of(message_row);
    const Choice* choices = choices_in(geometry, sent);
    std::array<Target, kMaxTopK> targets;
    for (uint32_t k = 0; k < geometry.top_k; ++k) {
      targets[k] = place_choice(phase, received.placement(), rank, message_row, sent, k, choices[k]);
    }
    fan_out_row(phase, source_of_arrival(phase, rank, exposed[rank], sent, choices->token),
                std::span(targets).first(geometry.top_k));
  });
  if (geometry.has_expert_rows()) return;
  for (uint32_t row = 0; row < phase.capacity; ++row) {
    if (!is_filled(geometry, received.rank_firsts.data(), row)) clear_choices(phase, row);
  }
}

}  // namespace

void send_on_cpu(const Dispatch& phase, ThreadPool& pool) {
  const Geometry& geometry = phase.geometry;
  std::vector<Target> targets(size_t{phase.tokens} * geometry.top_k);
  std::vector<Source> sources(phase.tokens);
  const auto targets_of = [&](size_t token) {
    return std::span(targets).subspan(token * geometry.top_k, geometry.top_k);
  };
  const PeerSyncs syncs(phase.group, [&](uint32_t peer) { return sync_for_send<Host>(phase, peer); });
  const Messages messages = messages_of(syncs);
  Router router(phase, messages);
  for (uint32_t token = 0; token < phase.tokens; ++token) {
    if (router.route(token, targets_of(token))) sources[token] = phase.source_of(token);
  }
  if (phase.weights != nullptr && phase.routing.dispatch_weights != nullptr) {
    std::copy_n(phase.weights, targets.size(), phase.routing.dispatch_weights);
  }
  pool.for_each(phase.tokens, 2 * geometry.hidden,
                [&](size_t token) { fan_out_row(phase, sources[token], targets_of(token)); });
  for (const PeerSync<Host>& sync : syncs) {
    router.write_counts(sync.peer());
    record_send(phase, sync);
    sync.signal();
  }
}

void receive_on_cpu(const Dispatch& phase, ThreadPool& pool) {
  PeerSyncs syncs(phase.group, [&](uint32_t peer) { return sync_for_receive<Host>(phase, peer); });
  const Messages messages = messages_of(syncs);
  syncs[phase.group.rank].read_header();
  ReceivedCounts received(phase, syncs, messages);
  if (!phase.counts_only) {
    if (overflows(phase, received.placement())) received.withhold_all(phase);
    const ExposedRows exposed = find_all_exposed(phase.group, syncs);
    deliver(phase, messages, exposed, received, pool);
    has_any_exposure_ended(phase.group, syncs, exposed);
  }
  for (const PeerSync<Host>& sync : syncs) {
    record_receive(phase, sync, received.returns[sync.peer()]);
    if (!phase.counts_only) sync.return_credit();
  }
}

}  // namespace tensorferry::detail::moe
