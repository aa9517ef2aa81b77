#pragma once

#include "moe/cuda/fan_out.cuh"
#include "moe/cuda/wait_kernel.cuh"
#include "moe/protocol/dispatch.h"

// Numbers this rank's choices, and writes each token once to every rank that has one of its experts.
namespace tensorferry::detail::moe::send_dispatch {

// One choice, as the thread that routes it knows it.
struct Pick {
  static constexpr uint32_t kNone = 0x3fff0000;
  static constexpr uint32_t kOpensExpert = 1U << 30;  // The token's first choice of this expert.
  static constexpr uint32_t kOpensRank = 1U << 31;    // The token's first choice on this rank.

  uint32_t bits = kNone;
  uint32_t same_rank = 0;    // A bit for each k of the token that goes to this rank.
  uint32_t first_match = 0;  // The first k with this expert.

  __device__ bool exists() const { return bits != kNone; }
  __device__ uint32_t expert() const { return bits & 0xffff; }
  __device__ uint32_t rank() const { return bits >> 16 & 0x3fff; }
  __device__ bool opens_expert() const { return (bits & kOpensExpert) != 0; }
  __device__ bool opens_rank() const { return (bits & kOpensRank) != 0; }
};

struct Shared {
  // Running counts over the tokens up to the end of the chunk.
  std::array<uint32_t, kMaxExperts> expert_rows;
  std::array<uint32_t, kMaxRanks> rank_rows;
  std::array<uint32_t, kMaxRanks> rank_tokens;

  std::array<uint32_t, kChunkChoices> picks;
  std::array<uint4, kChunkChoices> choices;
  std::array<std::byte*, kChunkChoices> rows;  // In the messages; null unless the choice opens a rank.
  FanOut fan_out;
};

__device__ __forceinline__ RawId load_choice(const Dispatch& phase, Chunk chunk, uint32_t token, uint32_t end) {
  const uint32_t top_k = phase.geometry.top_k;
  return token < end && chunk.k() < top_k ? load_id(phase, token * top_k + chunk.k()) : RawId{};
}

__device__ __forceinline__ float load_weight(const Dispatch& phase, Chunk chunk, Span tokens) {
  const uint32_t top_k = phase.geometry.top_k;
  const uint32_t token = tokens.begin + chunk.row();
  const bool has_weight = phase.weights != nullptr && token < tokens.end && chunk.k() < top_k;
  return has_weight ? phase.weights[token * top_k + chunk.k()] : 0;
}

// For whole warps. Adds the choice to the counts.
__device__ __forceinline__ Pick count(const Dispatch& phase, Shared& shared, Chunk chunk, RawId id) {
  constexpr uint32_t kAtOnce = 8;  // Shuffles wrap round within a token, which only sets bits above its own.
  const Geometry& geometry = phase.geometry;
  const int32_t expert = expert_for<Device>(phase, id);
  Pick pick{expert < 0 ? Pick::kNone : geometry.rank_of(expert) << 16 | expert};
  uint32_t same_expert = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < geometry.top_k; first += kAtOnce) {
    uint32_t experts = 0;
    uint32_t ranks = 0;
#pragma unroll
    for (uint32_t k = 0; k < kAtOnce; ++k) {
      const uint32_t difference = __shfl_sync(kAllLanes, pick.bits, first + k, 1 << chunk.bits) ^ pick.bits;
      if (difference == 0) experts |= 1U << k;
      if (difference >> 16 == 0) ranks |= 1U << k;
    }
    same_expert |= experts << first;
    pick.same_rank |= ranks << first;
  }
  pick.first_match = __ffs(same_expert) - 1;
  const bool is_first = pick.first_match == chunk.k();
  if (expert < 0 || (!is_first && geometry.has_expert_rows())) return pick;
  atomicAdd(&shared.expert_rows[expert], 1U);
  if (!is_first) return pick;
  atomicAdd(&shared.rank_rows[pick.rank()], 1U);
  pick.bits |= Pick::kOpensExpert;
  if ((pick.same_rank & bits_below(chunk.k())) != 0) return pick;
  atomicAdd(&shared.rank_tokens[pick.rank()], 1U);
  pick.bits |= Pick::kOpensRank;
  return pick;
}

// Each block counts the tokens before its own again, which is quicker than waiting for the blocks that have them.
// The last warps come first, since the first ones have the block's own tokens to count.
__device__ __forceinline__ void count_earlier(const Dispatch& phase, Shared& shared, Chunk chunk, uint32_t end) {
  const uint32_t step = worker_count() >> chunk.bits;
  const uint32_t first_of_warp = (worker_count() - kWarp - (threadIdx.x - lane_index())) >> chunk.bits;
  const uint32_t token = first_of_warp + (lane_index() >> chunk.bits);
  RawId id = load_choice(phase, chunk, token, end);
#pragma unroll 1
  for (uint32_t first = 0; first + first_of_warp < end; first += step) {
    const RawId next = load_choice(phase, chunk, first + step + token, end);
    count(phase, shared, chunk, id);
    id = next;
  }
}

struct Numbers {
  uint32_t position = 0;
  uint32_t message_row = 0;
  uint32_t expert_row = 0;  // Among all that go to the rank.
};

// For whole warps. The counts include the whole chunk, so this subtracts the choices of its later tokens.
__device__ __forceinline__ Numbers number(const Shared& shared, Chunk chunk, uint32_t rows, Pick pick) {
  const uint32_t within_token = __popc(chunk.vote(pick.opens_expert()) & pick.same_rank & bits_below(pick.first_match));
  if (!pick.exists()) return {};
  Numbers numbers{shared.expert_rows[pick.expert()] - 1, shared.rank_tokens[pick.rank()] - 1,
                  shared.rank_rows[pick.rank()] - 1 - within_token};
#pragma unroll 4
  for (uint32_t i = (chunk.row() + 1) << chunk.bits; i < rows << chunk.bits; ++i) {
    const Pick later{shared.picks[i]};
    const bool shares_rank = later.rank() == pick.rank();
    numbers.position -= later.opens_expert() && later.expert() == pick.expert() ? 1 : 0;
    numbers.message_row -= later.opens_rank() && shares_rank ? 1 : 0;
    numbers.expert_row -= later.opens_expert() && shares_rank ? 1 : 0;
  }
  return numbers;
}

// For whole warps. Says where the rows go, and what goes with them.
__device__ __forceinline__ void route(const Dispatch& phase, Shared& shared, const PeerRows* peers, Chunk chunk,
                                      Span tokens, Pick pick, float weight) {
  const Geometry& geometry = phase.geometry;
  const uint32_t token = tokens.begin + chunk.row();
  const Numbers numbers = number(shared, chunk, tokens.end - tokens.begin, pick);
  const bool each_returns = geometry.layout == Layout::ExpertMajor;
  const uint32_t return_row = each_returns ? numbers.expert_row : numbers.message_row;
  if (token < tokens.end && chunk.k() < geometry.top_k) {
    const bool returns = each_returns ? pick.exists() : pick.opens_rank();
    const uint32_t choice = token * geometry.top_k + chunk.k();
    phase.routing.return_slots[choice] = returns ? ReturnSlot::at(pick.rank(), return_row) : ReturnSlot{};
    if (each_returns && phase.weights != nullptr) phase.routing.dispatch_weights[choice] = weight;
  }
  const auto expert = static_cast<int16_t>(pick.exists() ? pick.expert() : ~0U);
  shared.choices[threadIdx.x] =
      with_bits_of<uint4>(Choice{expert, static_cast<uint16_t>(numbers.position), token, return_row, weight});
  std::byte* message = pick.opens_rank() ? peers[pick.rank()].message : nullptr;
  std::byte* row = shared.rows[threadIdx.x] =
      message == nullptr ? nullptr : message + geometry.offset_of(numbers.message_row);
  const bool travels = row != nullptr && !phase.bypasses(pick.rank()) && !peers[pick.rank()].is_exposed(phase.group);
  shared.fan_out.add(chunk, phase.source_of(token), travels ? target_in_message(geometry, row) : Target{});
}

// The last workers write these and the headers, since they have the least else to do.
__device__ __forceinline__ void write_choices(const Dispatch& phase, const Shared& shared, Chunk chunk, uint32_t rows) {
  const uint32_t workers = worker_count();
#pragma unroll 1
  for (uint32_t i = workers - 1 - threadIdx.x; i < rows << 2 * chunk.bits; i += workers) {
    const uint32_t opener = i >> chunk.bits;
    const uint32_t k = i & bits_below(chunk.bits);
    if (shared.rows[opener] == nullptr || k >= phase.geometry.top_k) continue;
    store_vector(choices_in(phase.geometry, shared.rows[opener]) + k,
                 shared.choices[(opener & ~bits_below(chunk.bits)) + k]);
  }
}

__device__ __forceinline__ void write_headers(const Dispatch& phase, const Shared& shared, const PeerRows* peers) {
  const Geometry& geometry = phase.geometry;
  const uint32_t workers = worker_count();
  const uint32_t index = workers - 1 - threadIdx.x;
#pragma unroll 1
  for (uint32_t expert = index; expert < phase.group.ranks * geometry.experts_per_rank; expert += workers) {
    const uint32_t rank = geometry.rank_of(expert);
    if (peers[rank].message == nullptr) continue;
    expert_counts_in(peers[rank].message)[expert - rank * geometry.experts_per_rank] =
        rank < geometry.ranks ? shared.expert_rows[expert] : 0;
  }
  if (index >= phase.group.ranks) return;
  write_header<Device>(phase, index, peers[index].message, peers[index].is_exposed(phase.group),
                       shared.rank_tokens[index], shared.rank_rows[index]);
}

// For all workers. A block's first share also waits for its link threads.
__device__ __forceinline__ void send_share(const Dispatch& phase, Shared& shared, const PeerRows* peers, Share which,
                                           bool is_first) {
  const Geometry& geometry = phase.geometry;
  const Chunk chunk{geometry.top_k_bits};
  // For the totals, one block counts all tokens as earlier ones.
  const Span share = phase.totals_only ? Span{phase.tokens, phase.tokens} : Partitioner(which).share_of(phase.tokens);
  const uint32_t workers = worker_count();
#pragma unroll 1
  for (uint32_t expert = threadIdx.x; expert < geometry.experts(); expert += workers) shared.expert_rows[expert] = 0;
  if (threadIdx.x < phase.group.ranks) shared.rank_rows[threadIdx.x] = shared.rank_tokens[threadIdx.x] = 0;
  if (const uint32_t line = threadIdx.x * kRowAlignment; share.begin < share.end) {
    if (line < uint64_t{share.end - share.begin} * phase.input.row_bytes) prefetch(phase.row_of(share.begin) + line);
    if (threadIdx.x == 0) prefetch(phase.id_of(share.begin * geometry.top_k));
    if (threadIdx.x == 0 && phase.weights != nullptr) prefetch(phase.weights + share.begin * geometry.top_k);
  }
  sync_workers();
  await_previous_kernel();

  Span tokens{share.begin, lesser(share.begin + chunk.most_rows(), share.end)};
  RawId id = load_choice(phase, chunk, tokens.begin + chunk.row(), tokens.end);
  float weight = load_weight(phase, chunk, tokens);
  count_earlier(phase, shared, chunk, share.begin);
  do {
    const uint32_t rows = tokens.end - tokens.begin;
    const bool routes = threadIdx.x < round_up(rows << chunk.bits, kWarp);
    const Pick pick = routes ? count(phase, shared, chunk, id) : Pick{};
    if (routes) shared.picks[threadIdx.x] = pick.bits;
    is_first&& tokens.begin == share.begin ? barrier_sync<kPeersSynced>(blockDim.x) : sync_workers();
    if (routes) route(phase, shared, peers, chunk, tokens, pick, weight);
    if (which.is_last() && tokens.end == share.end) write_headers(phase, shared, peers);
    sync_workers();
    tokens = {tokens.end, lesser(tokens.end + chunk.most_rows(), share.end)};
    id = load_choice(phase, chunk, tokens.begin + chunk.row(), tokens.end);
    weight = load_weight(phase, chunk, tokens);
    write_choices(phase, shared, chunk, rows);
    fan_out_tokens(phase, shared.fan_out, chunk, rows);
  } while (tokens.begin < tokens.end);
}

__device__ __forceinline__ void run(const Dispatch& phase) {
  __shared__ Shared shared;
  const auto work = [&](const PeerRows* peers) {
    send_share(phase, shared, peers, share_of_block(), true);
    barrier_arrive<kRowsMoved>(blockDim.x);
  };
  run_send_phase<DispatchSend>(phase, work, [&](const PeerStep<Device>& step) { record_send(phase, step.sync); });
}

}  // namespace tensorferry::detail::moe::send_dispatch
