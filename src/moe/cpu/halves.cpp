#include "moe/cpu/halves.h"

#include <algorithm>
#include <numeric>

#include "moe/cpu/host.h"
#include "moe/cpu/rows.h"
#include "moe/protocol/combine.h"
#include "moe/protocol/dispatch.h"
#include "moe/waiting.h"

namespace tensorferry::detail::moe {
namespace {

using Messages = std::array<std::byte*, kMaxRanks>;
using RankCounts = std::array<uint32_t, kMaxRanks + 1>;

// A half's turns with all ranks, once their waits are over. Until it has recorded them a half has had no effect, so one
// that throws can be made again.
class Turns {
 public:
  template <class MakeTurn>
  Turns(const Group& group, MakeTurn make_turn) : Turns(group) {
    for (uint32_t peer = 0; peer < group.ranks; ++peer) turns_[peer] = make_turn(peer);
    await_all();
  }
  Turns(const Turns&) = delete;
  Turns& operator=(const Turns&) = delete;

  // Also runs if await_all() throws, since the constructor delegates.
  ~Turns() {
    for (uint32_t peer = 0; peer < group_.ranks; ++peer) group_.control->links[peer].verdict = 0;
  }

  const Turn<Host>* begin() const { return turns_.data(); }
  const Turn<Host>* end() const { return begin() + group_.ranks; }

 private:
  explicit Turns(const Group& group) : group_(group) {}

  // Ranks may share cores, so a wait yields at once and then sleeps for a sixteenth of what it has lasted.
  void await_all() {
    const TimePoint began = Clock::now();
    for (Interrupts interrupts(began);;) {
      bool all_over = true;
      for (Turn<Host>& turn : std::span(turns_).first(group_.ranks)) all_over &= turn.poll(group_);
      if (all_over) return;
      if (const auto waited = Clock::now() - began; waited < 1ms) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, 5ms));
        interrupts.check();
      }
    }
  }

  const Group& group_;
  std::array<Turn<Host>, kMaxRanks> turns_;
};

Messages messages_of(const Turns& turns) {
  Messages messages{};
  for (const Turn<Host>& turn : turns) messages[turn.peer()] = turn.message();
  return messages;
}

void sum_before_each(std::span<uint32_t> counts) {
  std::exclusive_scan(counts.begin(), counts.end(), counts.begin(), 0U);
}

// The rank and the row there of one of the rows of all ranks.
std::pair<uint32_t, uint32_t> locate(const RankCounts& firsts, size_t item) {
  const auto rank = std::upper_bound(firsts.begin(), firsts.end(), item) - firsts.begin() - 1;
  return {rank, item - firsts[rank]};
}

// Numbers a dispatch's choices, token by token.
class Router {
 public:
  Router(const Dispatch& half, const Messages& messages)
      : half_(half), geometry_(half.geometry), messages_(messages), expert_rows_(half.geometry.experts()) {}

  // True if the token's row is to be written anywhere.
  bool route(uint32_t token, std::span<Target> targets) {
    for (uint32_t k = 0; k < geometry_.top_k; ++k) number(token, k);
    bool travels = false;
    for (uint32_t k = 0; k < geometry_.top_k; ++k) {
      const Pick& pick = picks_[k];
      if (!pick.opens_rank || messages_[pick.rank] == nullptr) continue;
      std::byte* row = messages_[pick.rank] + geometry_.offset_of(rank_tokens_[pick.rank] - 1);
      for (uint32_t j = 0; j < geometry_.top_k; ++j) choices_in(geometry_, row)[j] = picks_[j].choice;
      if (half_.bypasses(pick.rank)) continue;
      targets[k] = target_in_message(geometry_, row);
      travels = true;
    }
    return travels;
  }

  void write_header(uint32_t rank) const {
    if (messages_[rank] == nullptr) return leave_out<Host>(half_, rank, rank_tokens_[rank]);
    message_header(messages_[rank]) = dispatch_header(geometry_, rank_tokens_[rank], rank_rows_[rank]);
    for (uint32_t expert = 0; expert < geometry_.experts_per_rank; ++expert) {
      expert_counts_in(messages_[rank])[expert] =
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
    Pick& pick = picks_[k] = {expert_for<Host>(half_, load_id(half_, index))};
    pick.choice.token = token;
    half_.routing.homes[index] = {};
    if (pick.expert < 0) return;
    pick.rank = geometry_.rank_of(pick.expert);
    const auto earlier = std::span(picks_).first(k);
    pick.opens_rank = std::none_of(earlier.begin(), earlier.end(), [&](const Pick& e) { return e.rank == pick.rank; });
    if (pick.opens_rank) ++rank_tokens_[pick.rank];

    const bool each_returns = geometry_.layout == Layout::ExpertMajor;
    const auto twin =
        std::find_if(earlier.begin(), earlier.end(), [&](const Pick& e) { return e.expert == pick.expert; });
    if (twin != earlier.end()) {
      pick.choice = twin->choice;
      if (!geometry_.has_expert_rows()) ++expert_rows_[pick.expert];
    } else {
      const uint32_t expert_row = rank_rows_[pick.rank]++;
      pick.choice = {static_cast<int16_t>(pick.expert), static_cast<uint16_t>(expert_rows_[pick.expert]++), token,
                     each_returns ? expert_row : rank_tokens_[pick.rank] - 1};
    }
    pick.choice.weight = half_.weights == nullptr ? 0 : half_.weights[index];
    if (each_returns || pick.opens_rank) half_.routing.homes[index] = Home::at(pick.rank, pick.choice.return_row);
  }

  const Dispatch& half_;
  const Geometry& geometry_;
  const Messages& messages_;
  std::vector<uint32_t> expert_rows_;
  RankCounts rank_rows_{};
  RankCounts rank_tokens_{};
  std::array<Pick, kMaxTopK> picks_;
};

// What came from all ranks, and where it goes. It allocates nothing, so that a whole call that has sent also receives.
struct Census {
  Census(const Dispatch& half, const Messages& messages) {
    const Geometry& geometry = half.geometry;
    for (uint32_t rank = 0; rank < half.group.ranks; ++rank) {
      const MessageHeader header = read_header<Host>(half, rank, messages[rank]);
      rank_firsts[rank] = header.rows;
      returns[rank] = header.returns;
      if (rank < geometry.ranks && half.out_rank_counts != nullptr) {
        half.out_rank_counts[rank] = static_cast<int32_t>(header.rows);
      }
    }
    for (uint32_t expert = 0; expert < geometry.experts_per_rank; ++expert) {
      uint32_t rows = 0;
      for (uint32_t rank = 0; rank < geometry.ranks; ++rank) {
        const uint32_t count = read_count(geometry, messages[rank], expert);
        publish_range(half, expert, rank, within_expert[expert * geometry.ranks + rank] = rows, count);
        rows += count;
      }
      expert_firsts[expert] = extent_of_expert(geometry, rows);
    }
    sum_before_each(rank_firsts);
    expert_firsts[geometry.experts_per_rank] = 0;
    sum_before_each(std::span(expert_firsts).first(geometry.experts_per_rank + 1));
  }

  Placement placement() const { return {rank_firsts.data(), expert_firsts.data(), within_expert.data()}; }

  void withhold_all(const Dispatch& half) {
    rank_firsts = {};
    for (uint32_t& count : returns) count = count == 0 ? 0 : kWithheld;
    for (uint32_t index = 0; index < half.geometry.experts(); ++index) retract_counts<Host>(half, index);
  }

  RankCounts rank_firsts{};
  RankCounts returns{};
  std::array<uint32_t, kMaxExpertsPerRank + 1> expert_firsts;
  std::array<uint32_t, kMaxExperts> within_expert;
};

void deliver(const Dispatch& half, const Messages& messages, const Census& census, Team& team) {
  const Geometry& geometry = half.geometry;
  team.for_each(census.rank_firsts.back(), 2 * geometry.hidden, [&](size_t item) {
    const auto [rank, slot] = locate(census.rank_firsts, item);
    std::byte* sent = messages[rank] + geometry.offset_of(slot);
    const Choice* choices = choices_in(geometry, sent);
    std::array<Target, kMaxTopK> targets;
    for (uint32_t k = 0; k < geometry.top_k; ++k) {
      targets[k] = place_choice(half, census.placement(), rank, slot, k, choices[k]);
    }
    spread_row(geometry, source_of_arrival(half, rank, sent, choices->token), false,
               std::span(targets).first(geometry.top_k), half.out_scale_stride());
  });
  if (geometry.has_expert_rows()) return;
  for (uint32_t index = 0; index < half.capacity * geometry.top_k; ++index) {
    if (!is_filled(geometry, census.rank_firsts.data(), index)) blank(half, index);
  }
}

}  // namespace

void send_on_cpu(const Dispatch& half, Team& team) {
  const Geometry& geometry = half.geometry;
  std::vector<Target> targets(size_t{half.tokens} * geometry.top_k);
  std::vector<Source> sources(half.tokens);
  const auto targets_of = [&](size_t token) {
    return std::span(targets).subspan(token * geometry.top_k, geometry.top_k);
  };
  const Turns turns(half.group, [&](uint32_t peer) { return turn_to_send<Host>(half, peer); });
  const Messages messages = messages_of(turns);
  Router router(half, messages);
  for (uint32_t token = 0; token < half.tokens; ++token) {
    if (router.route(token, targets_of(token))) sources[token] = source_in_input(half, token);
  }
  if (half.weights != nullptr && half.routing.dispatch_weights != nullptr) {
    std::copy_n(half.weights, targets.size(), half.routing.dispatch_weights);
  }
  team.for_each(half.tokens, 2 * geometry.hidden,
                [&](size_t token) { spread_row(geometry, sources[token], half.quantizes(), targets_of(token), 1); });
  for (const Turn<Host>& turn : turns) {
    router.write_header(turn.peer());
    record_send(half, turn);
    turn.signal();
  }
}

void receive_on_cpu(const Dispatch& half, Team& team) {
  const Turns turns(half.group, [&](uint32_t peer) { return turn_to_receive<Host>(half, peer); });
  const Messages messages = messages_of(turns);
  Census census(half, messages);
  if (!half.counts_only) {
    if (overflows(half, census.placement())) census.withhold_all(half);
    deliver(half, messages, census, team);
  }
  for (const Turn<Host>& turn : turns) {
    record_receive(half, turn, census.returns[turn.peer()]);
    if (!half.counts_only) turn.signal();
  }
}

void send_on_cpu(const Combine& half, Team& team) {
  const Geometry& geometry = half.geometry;
  const auto past = [&](uint32_t peer) { return past_with<Host>(half, peer); };
  const Turns turns(half.group, [&](uint32_t peer) { return turn_to_send<Host>(half, peer, past(peer)); });
  const Messages messages = messages_of(turns);
  RankCounts firsts{};
  for (const Turn<Host>& turn : turns) {
    if (turn.message() == nullptr) continue;
    firsts[turn.peer()] = (message_header(turn.message()) = combine_header(half, turn, past(turn.peer()))).rows;
  }
  sum_before_each(firsts);
  std::copy_n(half.weights, half.weight_count(), half.routing.combine_weights);
  team.for_each(firsts.back(), geometry.channel_bytes, [&](size_t item) {
    const auto [rank, row] = locate(firsts, item);
    const Origin* origins = origins_of(geometry, half.routing, rank, row);
    std::array<Term, kMaxTopK> terms;
    for (uint32_t k = 0; k < origins_per_return(geometry); ++k) terms[k] = term_to_send(half, origins[k]);
    const Target target{messages[rank] + geometry.offset_of(row), nullptr};
    if (geometry.layout == Layout::Packed) {
      reduce_row(geometry.hidden, std::span(terms).first(geometry.top_k), target.channels);
    } else {
      spread_row(geometry, {terms[0].row, nullptr}, false, {&target, 1}, 0);
    }
  });
  for (const Turn<Host>& turn : turns) {
    record_send(half, turn, past(turn.peer()));
    turn.signal();
  }
}

void receive_on_cpu(const Combine& half, Team& team) {
  const Geometry& geometry = half.geometry;
  const auto past = [&](uint32_t peer) { return past_with<Host>(half, peer); };
  const Turns turns(half.group, [&](uint32_t peer) { return turn_to_receive<Host>(half, peer, past(peer)); });
  Messages messages{};
  for (const Turn<Host>& turn : turns) messages[turn.peer()] = with_expected_rows(half, turn, past(turn.peer()));
  team.for_each(half.tokens, geometry.channel_bytes * geometry.top_k, [&](size_t token) {
    std::array<Term, kMaxTopK> terms;
    for (size_t k = 0, index = token * geometry.top_k; k < geometry.top_k; ++k, ++index) {
      const Home home = half.routing.homes[index];
      terms[k] = term_to_receive(half, home, row_to_receive<Host>(half, messages.data(), home), index);
    }
    reduce_row(geometry.hidden, std::span(terms).first(geometry.top_k), half.out_rows + token * geometry.channel_bytes);
  });
  for (const Turn<Host>& turn : turns) {
    turn.record_receive(half.group);
    turn.signal();
  }
}

}  // namespace tensorferry::detail::moe
