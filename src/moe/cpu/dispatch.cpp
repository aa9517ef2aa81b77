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
  Router(const Dispatch& phase, const PeerRows* peers)
      : phase_(phase), geometry_(phase.geometry), peers_(peers), expert_rows_(phase.geometry.experts()) {}

  void count(uint32_t token) {
    for (uint32_t k = 0; k < geometry_.top_k; ++k) number(token, k);
  }

  // True if the token's row is to be written anywhere.
  bool route(uint32_t token, std::span<Target> targets) {
    count(token);
    bool travels = false;
    for (uint32_t k = 0; k < geometry_.top_k; ++k) {
      const Pick& pick = picks_[k];
      const bool returns = geometry_.layout == Layout::ExpertMajor ? pick.expert >= 0 : pick.opens_rank;
      phase_.routing.return_slots[token * geometry_.top_k + k] =
          returns ? ReturnSlot::at(pick.rank, pick.choice.return_row) : ReturnSlot{};
      if (!pick.opens_rank || peers_[pick.rank].message == nullptr) continue;
      std::byte* row = peers_[pick.rank].message + geometry_.offset_of(rank_tokens_[pick.rank] - 1);
      for (uint32_t j = 0; j < geometry_.top_k; ++j) choices_in(geometry_, row)[j] = picks_[j].choice;
      if (phase_.bypasses(pick.rank) || peers_[pick.rank].is_exposed(phase_.group)) continue;
      targets[k] = target_in_message(geometry_, row);
      travels = true;
    }
    return travels;
  }

  void write_counts(uint32_t rank) const {
    write_header<Host>(phase_, rank, peers_[rank].message, peers_[rank].is_exposed(phase_.group), rank_tokens_[rank],
                       rank_rows_[rank]);
    if (peers_[rank].message == nullptr) return;
    for (uint32_t expert = 0; expert < geometry_.experts_per_rank; ++expert) {
      expert_counts_in(peers_[rank].message)[expert] =
          rank < geometry_.ranks ? expert_rows_[rank * geometry_.experts_per_rank + expert] : 0;
    }
  }

 private:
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
  }

  const Dispatch& phase_;
  const Geometry& geometry_;
  const PeerRows* peers_;
  std::vector<uint32_t> expert_rows_;
  std::array<uint32_t, kMaxRanks> rank_rows_{};
  std::array<uint32_t, kMaxRanks> rank_tokens_{};
  std::array<Pick, kMaxTopK> picks_;
};

// What came from all ranks, and where it goes. It allocates nothing, so a call cannot run out of memory between
// its two phases.
struct ReceivedCounts {
  ReceivedCounts(const Dispatch& phase, const PeerRows* from) : peers(from) {
    const Geometry& geometry = phase.geometry;
    for (uint32_t rank = 0; rank < geometry.ranks && phase.out_rank_counts != nullptr; ++rank) {
      phase.out_rank_counts[rank] = static_cast<int32_t>(rows_from(peers, rank));
    }
    expert_firsts[0] = 0;
    for (uint32_t expert = 0; expert < geometry.experts_per_rank; ++expert) {
      uint32_t rows = 0;
      for (uint32_t rank = 0; rank < geometry.ranks; ++rank) {
        const uint32_t count = read_count(geometry, peers[rank].message, expert);
        publish_range(phase, expert, rank, within_expert[expert * geometry.ranks + rank] = rows, count);
        rows += count;
      }
      expert_counts[expert] = rows;
      expert_firsts[expert + 1] = expert_firsts[expert] + extent_of_expert(geometry, rows);
    }
  }

  Placement placement() const { return {peers, expert_firsts.data(), within_expert.data()}; }

  const PeerRows* peers;
  std::array<uint32_t, kMaxExpertsPerRank> expert_counts;
  std::array<uint32_t, kMaxExpertsPerRank + 1> expert_firsts;
  std::array<uint32_t, kMaxExperts> within_expert;
};

void deliver(const Dispatch& phase, const PeerSyncs& syncs, const ReceivedCounts& received, ThreadPool& pool) {
  const Geometry& geometry = phase.geometry;
  pool.for_each(tokens_to_deliver(phase, syncs.rows()), 2 * geometry.hidden, [&](size_t item) {
    const auto [rank, message_row] = syncs.locate(item);
    std::byte* sent = syncs.rows()[rank].message + geometry.offset_of(message_row);
    const Choice* choices = choices_in(geometry, sent);
    std::array<Target, kMaxTopK> targets;
    for (uint32_t k = 0; k < geometry.top_k; ++k) {
      targets[k] = place_choice(phase, received.placement(), rank, message_row, sent, k, choices[k]);
    }
    fan_out_row(phase, source_of_arrival(phase, syncs.rows(), rank, sent, choices->token),
                std::span(targets).first(geometry.top_k));
  });
  for (uint32_t expert = 0; expert < geometry.experts_per_rank; ++expert) {
    count_load<Host>(phase, expert, received.expert_counts[expert]);
  }
}

}  // namespace

void send_on_cpu(const Dispatch& phase, ThreadPool& pool) {
  const Geometry& geometry = phase.geometry;
  const uint32_t routed = phase.totals_only ? 0 : phase.tokens;
  std::vector<Target> targets(size_t{routed} * geometry.top_k);
  std::vector<Source> sources(routed);
  const auto targets_of = [&](size_t token) {
    return std::span(targets).subspan(token * geometry.top_k, geometry.top_k);
  };
  const PeerSyncs syncs(phase, DispatchSend());
  Router router(phase, syncs.rows());
  for (uint32_t token = 0; token < routed; ++token) {
    if (router.route(token, targets_of(token))) sources[token] = phase.source_of(token);
  }
  for (uint32_t token = routed; token < phase.tokens; ++token) router.count(token);
  if (phase.weights != nullptr && phase.routing.dispatch_weights != nullptr) {
    std::copy_n(phase.weights, targets.size(), phase.routing.dispatch_weights);
  }
  pool.for_each(routed, 2 * geometry.hidden,
                [&](size_t token) { fan_out_row(phase, sources[token], targets_of(token)); });
  for (const PeerStep<Host>& step : syncs) {
    router.write_counts(step.sync.peer());
    record_send(phase, step.sync);
    step.sync.signal();
  }
}

void receive_on_cpu(const Dispatch& phase, ThreadPool& pool) {
  const PeerSyncs syncs(phase, DispatchReceive());
  const ReceivedCounts received(phase, syncs.rows());
  const bool withholds = overflows(phase, received.placement());
  for (uint32_t index = 0; withholds && index < phase.geometry.experts(); ++index) retract_counts<Host>(phase, index);
  if (!phase.counts_only && !withholds) {
    deliver(phase, syncs, received, pool);
    syncs.has_any_exposure_ended();
  }
  for (uint32_t row = 0; row < rows_to_look_at(phase); ++row) {
    if (withholds || !is_filled(phase, syncs.rows(), row)) clear_choices(phase, row);
  }
  for (const PeerStep<Host>& step : syncs) {
    record_receive(phase, step.sync, received.placement());
    if (!phase.counts_only) step.sync.return_credit();
  }
}

}  // namespace tensorferry::detail::moe
